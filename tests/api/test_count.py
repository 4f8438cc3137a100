import json
import os
import sys

import cv2
import numpy as np
import pytest

import edgecount
from builders import read_csv_rows, write_image
from edgecount.media import read_image


@pytest.fixture
def photo_path(tmp_path, colony):
    return write_image(tmp_path / "in" / "colony.jpg", colony[0])


def test_count_writes_the_tables_and_the_overlay(run_cli, tmp_path, photo_path, colony):
    pixels, true_xy = colony
    empty_path = write_image(photo_path.with_name("empty.jpg"))
    status, stdout, stderr = run_cli(
        "count", photo_path.parent, "--model", "penguin", "--out", tmp_path / "out", "--overlay", "--json"
    )
    summary = json.loads(stdout)
    frames = read_csv_rows(tmp_path / "out/frames.csv")
    detections = read_csv_rows(tmp_path / "out/detections.csv")
    assert (status, stderr) == (0, "")
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["detections"] == len(detections) == pytest.approx(len(true_xy), rel=0.05)
    expected_counts = [(str(photo_path), str(len(detections))), (str(empty_path), "0")]
    assert [(row["image"], row["count"]) for row in frames] == expected_counts
    frame_columns = "frame,image,time_utc,lat,lon,height_m,roll_deg,pitch_deg,yaw_deg,status,count"
    assert ",".join(list(frames[0])[:11]) == frame_columns
    assert ",".join(list(detections[0])[:11]) == "frame,image,species,score,x,y,w,h,lat,lon,animal"
    assert frames[0]["lat"] == frames[0]["time_utc"] == detections[0]["animal"] == ""
    assert (summary["frames_by_scale"]["estimated"], summary["frames_by_scale"]["unknown"]) == (1, 1)
    assert "scale is unknown in 1 of the frames" in summary["warnings"][0]

    is_drawn = np.abs(read_image(tmp_path / "out/overlays/000000_colony.jpg").astype(int) - pixels).max(axis=2) > 40
    is_marked = [is_drawn[max(y - 6, 0) : y + 7, max(x - 6, 0) : x + 7].any() for x, y in true_xy.astype(int)]
    assert np.mean(is_marked) > 0.95 and is_drawn.mean() < 0.2


def test_a_truncated_image_is_reported_and_the_others_are_counted(run_cli, tmp_path, photo_path):
    photo_path.with_name("a truncated.jpg").write_bytes(photo_path.read_bytes()[:50_000])
    status, stdout, stderr = run_cli("count", photo_path.parent, "--model", "penguin", "--out", tmp_path / "out")
    truncated, intact = read_csv_rows(tmp_path / "out/frames.csv")
    assert status == 1 and "1 used, 1 failed" in stdout
    assert stderr.count("\n") == 1 and "a truncated.jpg" in stderr
    assert (truncated["status"], truncated["count"], intact["status"]) == ("failed", "", "used")
    assert int(intact["count"]) > 100


@pytest.mark.parametrize(
    "path, model, flags, message",
    [
        ("missing", "penguin", [], "missing: no such file or directory"),
        ("text.jpg", "penguin", [], "text.jpg: not a readable JPEG"),
        ("empty", "penguin", [], "empty: contains no images"),
        ("clip.mp4", "penguin", [], "edgecount replay"),
        ("in", "text.jpg", [], "text.jpg: not a model"),
        ("in", "pengiun", [], "the shipped models are animal, penguin"),
        ("in", "penguin", ["--animal-px", "0"], "animal_px = 0.0: Input should be greater than 0"),
        ("in", "penguin", ["--backend", "npu"], "no backend named 'npu'"),
    ],
)
def test_bad_input_prints_one_line_and_leaves_no_database(
    run_cli, tmp_path, photo_path, monkeypatch, path, model, flags, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("text.jpg", "clip.mp4"):
        (tmp_path / name).write_text("words")
    (tmp_path / "empty").mkdir()
    status, stdout, stderr = run_cli("count", path, "--model", model, "--out", "out", *flags)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not (tmp_path / "out/flight.db").exists()


def test_a_complete_run_is_never_overwritten(tmp_path, photo_path):
    edgecount.count(photo_path, model="penguin", out=tmp_path / "out")
    expected = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(edgecount.InputError, match="already holds a run"):
        edgecount.count(photo_path, model="penguin", out=tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_file_name_that_is_not_unicode_is_counted(tmp_path, photo_path):
    photo_path.rename(photo_path.with_name(os.fsdecode(b"\xeele.jpg")))
    assert edgecount.count(photo_path.parent, model="penguin", out=tmp_path / "out", overlay=True).frames["used"] == 1


@pytest.mark.parametrize("scale", [{"animal_px": 18}, {"gsd_cm": 5 / 3}])
def test_a_stated_scale_resizes_animals_to_the_trained_size(tmp_path, colony, scale):
    path = write_image(tmp_path / "near.jpg", cv2.resize(colony[0], None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC))
    summary = edgecount.count(path, model="penguin", out=tmp_path / "out", **scale)
    assert summary.detections == pytest.approx(len(colony[1]), rel=0.05)
    assert "untested scale" in summary.warnings[0]


def test_demo_is_marked_as_simulated_and_writes_a_new_directory(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edgecount-demo").mkdir()
    status, stdout, _ = run_cli("demo", "--json")
    result = json.loads(stdout)
    assert status == 0 and result["simulated"]
    assert result["animals"] == pytest.approx(result["truth"], rel=0.01) and result["detections"] > 3 * result["truth"]
    assert result["frames"]["tagged"] == len(list((tmp_path / "edgecount-demo-2/overlays").iterdir()))


@pytest.mark.slow
def test_bench_counts_on_every_backend(run_cli, photo_path):
    _, stdout, stderr = run_cli("bench", photo_path, "--frames", 24, "--json")
    *backends, decoding = json.loads(stdout)["timings"]
    assert backends[-1]["name"] == "onnxruntime FP32" and decoding["name"] == "decoding alone"
    assert all(timing["detections"] > 100 for timing in backends)
    assert "--frames has no effect" in stderr
