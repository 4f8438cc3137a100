import json
import subprocess
import sys
from functools import partial

import pytest
import torch

import edgecount
from builders import read_csv_rows
from edgecount.utils import InputError
from edgecount_training import evaluate, train
from edgecount_training.api import training
from edgecount_training.checkpoint import load_checkpoint
from edgecount_training.data.mixture_reader import load_mixture
from edgecount_training.engine import train_step, trainer


class Killed(BaseException):
    pass


class KillAtFraction(edgecount.Progress):
    def __init__(self, fraction):
        self.fraction = fraction

    def advance(self, done, total, status):
        if done >= self.fraction:
            raise Killed


@pytest.fixture
def heatmap_result(train_model):
    return train_model("heatmap")


def has_equal_weights(first_path, second_path):
    first, second = (load_checkpoint(path).network.state_dict().values() for path in (first_path, second_path))
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


def read_step(directory):
    return load_checkpoint(directory / "last.pt").training_state.step


@pytest.mark.parametrize("family, min_f1", [("heatmap", 0.9), ("density", 0.7), ("boxes", 0.7)])
def test_each_family_trains_and_eval_agrees_with_count(train_model, labelled_directory, tmp_path, family, min_f1):
    result = train_model(family)
    evaluation = evaluate(result.model, labelled_directory, out=tmp_path / "plots")
    summary = edgecount.count(labelled_directory / "val", model=result.model, out=tmp_path / "count")
    assert result.info.family == family and evaluation.metrics["f1"] >= min_f1
    assert evaluation.metrics["detected"] == summary.detections
    assert evaluation.is_fitted and evaluation.held_out == result.info.validation[summary.precision]
    assert evaluation.held_out["folds"] == 2 and evaluation.held_out["f1"] >= min_f1
    assert ("map50" in evaluation.metrics) == (family == "boxes")
    file_names = {path.name for path in result.model.parent.glob("[!.]*")}
    assert file_names == {"best.pt", "model.onnx", "curves.png", "samples.png"}
    assert (tmp_path / "plots/worst.png").exists()
    assert (tmp_path / "plots/sweep.png").exists() == (family != "density")


@pytest.mark.slow
def test_very_short_run_on_point_labels_writes_a_model(run_cli, recipe_paths, data_directory, tmp_path, skip_plots):
    unsplit_directory = data_directory / "train"
    rows = read_csv_rows(unsplit_directory / "points.csv")
    (unsplit_directory / "points.csv").write_text("".join(f"{row['image']},{row['x']},{row['y']}\n" for row in rows))
    options = ("--data", unsplit_directory, "--out", tmp_path / "out", "--minutes", 0.001, "--init", "penguin")
    status, output, error = run_cli("train", recipe_paths["heatmap"], *options, "--json")
    assert status == 0 and 4 < json.loads(output)["animal_px"] < 10
    assert "held out, by source image" in error and "images of 320×256 px" in error and "--animal-px" in error
    summary = edgecount.count(unsplit_directory, model=tmp_path / "out/model.onnx", out=tmp_path / "count")
    assert summary.frames["used"] == 4
    with pytest.raises(InputError, match="give their side with --animal-px"):
        train(recipe_paths["boxes"], unsplit_directory, tmp_path / "boxes")


def test_killed_run_resumes_to_the_same_weights(
    heatmap_result, recipe_paths, labelled_directory, tmp_path, monkeypatch, skip_plots
):
    arguments = (recipe_paths["heatmap"], labelled_directory, tmp_path)
    # The first kill is between validations, and the second after hard negative mining.
    for fraction, checkpoint_interval_s in ((0.03, 0), (0.55, 1e9)):
        monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_S", checkpoint_interval_s)
        with pytest.raises(Killed):
            train(*arguments, device="cpu", progress=KillAtFraction(fraction))
    assert read_step(tmp_path) > 50
    with pytest.raises(InputError, match="unfinished run with other labels or settings"):
        train(*arguments, seed=1)
    assert has_equal_weights(train(*arguments, device="cpu").checkpoint, heatmap_result.checkpoint)
    with pytest.raises(InputError, match="already holds a trained model"):
        train(*arguments)


def test_run_that_started_with_duplicate_labels_resumes(recipe_paths, data_directory, tmp_path, monkeypatch):
    table_path = data_directory / "train/points.csv"
    table_path.write_text(table_path.read_text() + table_path.read_text().splitlines()[1] + "\n")
    arguments = (recipe_paths["heatmap"], data_directory, tmp_path / "out")
    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL_S", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(training, "load_mixture", partial(load_mixture, keep_duplicates=True))
        train(*arguments, progress=KillAtFraction(0.02))
    first_step = read_step(tmp_path / "out")
    with pytest.raises(Killed):
        train(*arguments, progress=KillAtFraction(0.04))
    assert read_step(tmp_path / "out") > first_step


def test_batches_are_split_to_fit_memory_and_seeds_change_the_weights(
    run_cli, recipe_paths, labelled_directory, tmp_path, monkeypatch, skip_plots
):
    monkeypatch.setattr(train_step, "_MAX_CPU_ACTIVATION_BYTES", 1)
    for seed in (1, 2):
        paths = ("--data", labelled_directory, "--out", tmp_path / str(seed))
        options = ("--epochs", 0.5, "--seed", seed, "--device", "cpu")
        status, _, error = run_cli("train", recipe_paths["heatmap"], *paths, *options)
        assert status == 0 and "batch size 8, micro-batch size 1" in error
    assert not has_equal_weights(tmp_path / "1/best.pt", tmp_path / "2/best.pt")


@pytest.mark.slow
def test_student_learns_unlabelled_animals_from_its_teacher(
    heatmap_result, recipe_paths, data_directory, tmp_path, skip_plots
):
    rows = (data_directory / "train/points.csv").read_text().splitlines(keepends=True)
    (data_directory / "train/points.csv").write_text("".join(rows[::6]))
    train_heatmap = partial(train, recipe_paths["heatmap"], data_directory, epochs=12)
    baseline = train_heatmap(tmp_path / "baseline").info
    student = train_heatmap(tmp_path / "student", teacher=heatmap_result.model).info
    assert student.thresholds["fp32"][0] > baseline.thresholds["fp32"][0] + 0.1  # all birds have higher scores
    with pytest.raises(InputError, match="has other species"):
        train_heatmap(tmp_path / "mismatched", teacher="sheep")


def run_two_processes(*arguments):
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_two_processes_train_one_model(recipe_paths, labelled_directory, tmp_path):
    options = ("--data", labelled_directory, "--out", tmp_path, "--epochs", "12", "--device", "cpu", "--json")
    result = run_two_processes("-m", "edgecount", "train", recipe_paths["heatmap"], *options)
    assert result.stderr.count("batch size 4") == 1
    assert json.loads(result.stdout)["validation"]["fp32"]["f1"] > 0.9


def test_fine_tuning_on_another_species_starts_from_the_shipped_weights(data_directory, tmp_path, skip_plots):
    for table_path in data_directory.glob("*/points.csv"):
        table_path.write_text(table_path.read_text().replace("penguin", "shag"))
    info = train("unet-fast", data_directory, tmp_path / "out", init="penguin", epochs=1, credit="Qian, Humphries").info
    assert info.species == ("shag",) and info.credit.count("Qian") == 1 and "zenodo" in info.credit
    assert info.validation["fp32"]["f1"] > 0.9  # after a single step
