"""Each command's verdict on imagery that is like or unlike a model's training images."""

import json

import numpy as np
import pytest

import edgecount
from autopilot import MockAutopilot, RunThread, get_hover_pose, wait_until
from builders import read_csv_rows, write_image, write_video
from edgecount.datasets import load_dataset
from edgecount.evaluation import summarize_imagery
from edgecount.inference import load_model
from edgecount.simulation import generate_colony
from surveys import build_lawnmower_route, write_census_run


@pytest.fixture(scope="module")
def model_path(tmp_path_factory, labelled_directory):
    """The shipped network, with a summary of generated colonies."""
    model, path = load_model("penguin"), tmp_path_factory.mktemp("imagery") / "model.onnx"
    model.replace_info(imagery=summarize_imagery(load_dataset(labelled_directory).train, model.info)).save(path)
    return path


@pytest.fixture(scope="module")
def familiar_image():
    return generate_colony((320, 256), seed=30)[0]


@pytest.fixture(scope="module")
def grey_image(familiar_image):
    return np.repeat(familiar_image[..., 1:2], 3, axis=2)


def test_count_marks_unfamiliar_imagery_in_every_output(tmp_path, run_cli, model_path, familiar_image, grey_image):
    for index, pixels in enumerate([familiar_image, familiar_image[::-1], grey_image, grey_image[::-1]]):
        write_image(tmp_path / f"in/{index}.png", pixels)
    out = tmp_path / "out"
    _, stdout, _ = run_cli("count", tmp_path / "in", "--model", model_path, "--animal-px", 6, "--out", out)
    assert "detections (unvalidated)" in stdout and "50% of the frames" in stdout
    summary = json.loads((out / "summary.json").read_text())
    assert summary["validation"]["reasons"] == ["unfamiliar_imagery"] and "imagery" not in summary["model"]
    assert summary["validation"]["unfamiliar_detection_fraction"] == pytest.approx(0.5, abs=0.12)
    assert [round(float(row["unfamiliar_ground"])) for row in read_csv_rows(out / "frames.csv")] == [0, 0, 1, 1]
    assert edgecount.report_flight(out, no_coordinates=True).summary.to_json()["validation"] == summary["validation"]
    for name in ("report.html", "report-no-coordinates.html"):
        assert "<mark>unvalidated</mark>" in (out / name).read_text("utf-8")


def test_familiar_imagery_is_validated_only_by_a_model_that_has_a_summary(tmp_path, model_path, familiar_image):
    options = {"paths": write_image(tmp_path / "a.png", familiar_image), "animal_px": 6}
    summary = edgecount.count(**options, model=model_path, out=tmp_path / "a")
    assert summary.validation.status == "validated" and not summary.warnings
    assert "<mark>" not in (tmp_path / "a/report.html").read_text("utf-8")
    load_model(model_path).replace_info(imagery=None).save(tmp_path / "old.onnx")
    summary = edgecount.count(**options, model=tmp_path / "old.onnx", out=tmp_path / "b")
    assert summary.validation.status == "unchecked" and "total is unchecked" in summary.warnings[0]


def test_the_population_estimate_has_each_flights_verdict(tmp_path, run_cli):
    route = build_lawnmower_route(2, 150)
    overrides = {index: {"unfamiliar_ground": 1.0} for index in range(len(route))}
    write_census_run(tmp_path, route, [10 + 20j], frame_overrides=overrides)
    _, stdout, _ = run_cli("estimate", tmp_path, "--area-km2", 1, "--save", tmp_path / "estimate")
    assert "(unreviewed, unvalidated)" in stdout and "100% of the frames are unlike" in stdout
    assert json.loads((tmp_path / "estimate/estimate.json").read_text())["validation"] == {str(tmp_path): "unvalidated"}


def test_the_ground_station_is_warned_of_unfamiliar_imagery(tmp_path, model_path, grey_image):
    video = write_video(
        tmp_path / "hover.mp4", [grey_image] * 120, range(0, 60_000, 500), codec_options={"preset": "ultrafast"}
    )
    with (
        MockAutopilot(get_hover_pose) as autopilot,
        RunThread(tmp_path / "out", video, model_path, mavlink=autopilot.url, animal_px=6, every_frame=True) as run,
    ):
        for ending in ("unvalidated, unfamiliar imagery", "animals, unvalidated"):
            wait_until(
                lambda ending=ending: (
                    ending in " ".join(message.text for message in autopilot.get_messages("STATUSTEXT"))
                )
            )
        assert run.finish()["validation"]["reasons"] == ["unfamiliar_imagery"]
