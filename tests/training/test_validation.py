import pytest

from edgecount.cli import format_evaluation, format_validation_metrics
from edgecount_training import evaluate


@pytest.fixture
def fine_tune_penguin(run_cli, data_directory, tmp_path):
    """A function that transforms the rows of the validation labels, and fine-tunes for one epoch into `out`."""

    def fine_tune(transform_rows):
        table_path = data_directory / "val/points.csv"
        header, *rows = table_path.read_text().splitlines()
        table_path.write_text("\n".join([header, *transform_rows(rows)]) + "\n")
        paths = ("--data", data_directory, "--out", tmp_path / "out")
        return run_cli("train", "unet-fast", "--init", "penguin", "--epochs", 1, *paths)

    return fine_tune


def test_reported_total_error_is_cross_validated(fine_tune_penguin, data_directory, tmp_path, skip_plots):
    def drop_a_third_of_the_first_image(rows):
        first_name = rows[0].split(",")[0]
        return [row for index, row in enumerate(rows) if index % 3 or not row.startswith(first_name)]

    status, output, _ = fine_tune_penguin(drop_a_third_of_the_first_image)
    result = evaluate(tmp_path / "out/model.onnx", data_directory)
    assert status == 0 and "held-out folds" in output and "too small" in output
    assert abs(result.metrics["total_error"]) < 0.03 and abs(result.held_out["total_error"]) > 0.3
    assert not any(line.startswith("Total: error") for line in format_evaluation(result))
    assert any(line.startswith("Total: error") for line in format_evaluation(evaluate("penguin", data_directory)))


def test_single_validation_image_uses_a_threshold_from_the_training_images(
    fine_tune_penguin, data_directory, tmp_path, skip_plots
):
    removed_path = min((data_directory / "val").glob("*.png"))
    removed_path.unlink()
    status, _, _ = fine_tune_penguin(
        lambda rows: [row for index, row in enumerate(rows) if index % 3 and not row.startswith(removed_path.name)]
    )
    metrics = evaluate(tmp_path / "out/model.onnx", data_directory).held_out
    assert status == 0 and metrics["folds"] == 1 and metrics["total_error"] == pytest.approx(0.5, abs=0.1)


def test_failed_validation_fails_the_run_and_keeps_the_checkpoint(fine_tune_penguin, tmp_path):
    def mirror_x(rows):
        return [f"{name},{320 - float(x)},{others}" for name, x, others in (row.split(",", 2) for row in rows)]

    status, output, error = fine_tune_penguin(mirror_x)
    assert (status, output) == (2, "") and "failed validation" in error
    assert {path.name for path in (tmp_path / "out").glob("[!.]*")} == {"best.pt", "curves.png", "samples.png"}


def test_total_error_that_was_stored_without_cross_validation_is_not_printed():
    text = format_validation_metrics({"f1": 0.8, "radius_px": 5, "mae": 0.0, "total_error": 0.0})
    assert "F1 0.800" in text and "total" not in text and "MAE" not in text


@pytest.mark.parametrize("command", ["train", "eval", "export"])
def test_user_file_is_not_overwritten(run_cli, labelled_directory, tmp_path, command):
    name, *arguments = {
        "train": ("curves.png", "unet-fast", "--data", labelled_directory, "--out", tmp_path),
        "eval": ("worst.png", "--model", "penguin", "--data", labelled_directory, "--out", tmp_path),
        "export": ("user.onnx", "penguin", "--out", tmp_path / "user.onnx"),
    }[command]
    (tmp_path / name).write_bytes(b"user data")
    status, _, error = run_cli(command, *arguments)
    assert status == 2 and name in error and (tmp_path / name).read_bytes() == b"user data"
