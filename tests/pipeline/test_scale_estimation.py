"""Counting with no scale given: the animals' size is estimated from the images."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest

import edgecount
from builders import read_csv_rows, write_image, write_video
from edgecount.detection import open_detector
from edgecount.inference import load_model
from edgecount.pipeline.scale_estimation import LiveScaleEstimator, ScaleEstimator
from edgecount.simulation import generate_colony
from edgecount.sources import ScaleSample
from edgecount.structures import Frame, resize_image
from peers import require_dependency

BIRD_PX = 7  # a generated bird with its shadow, as the shipped model measures it


@pytest.fixture(scope="module")
def colonies():
    return [generate_colony((320, 256), seed) for seed in range(20, 24)]


@pytest.fixture(scope="module")
def detector():
    with open_detector("penguin") as detector:
        yield detector


def write_colonies(directory, colonies, factors, size_px=None):
    """Return each image's number of animals. With `size_px`, all are cropped to that size after resizing."""
    counts = []
    for index, ((pixels, xy), factor) in enumerate(zip(colonies, factors, strict=False)):
        write_image(directory / f"{index}.jpg", np.ascontiguousarray(resize_image(pixels, factor)[:size_px, :size_px]))
        counts.append(int((xy * factor < (size_px or np.inf)).all(axis=1).sum()))
    return counts


def detect_at_scale(detector, pixels, scale):
    return detector.detect(pixels, scale.scale_factor)


def read_scale_factors(output_directory):
    return [float(row["zoom"]) for row in read_csv_rows(output_directory / "frames.csv") if row["status"] == "used"]


@pytest.mark.parametrize("factor", [0.5, 2, 4])
def test_resized_images_give_the_true_count_and_record_the_size(tmp_path, colonies, factor):
    counts = write_colonies(tmp_path / "in", colonies, [factor] * 2)
    summary = edgecount.count(tmp_path / "in", model="penguin", out=tmp_path / "out")
    assert summary.detections == pytest.approx(sum(counts), rel=0.1)
    assert summary.estimated_animal_px["median"] == pytest.approx(BIRD_PX * factor, rel=0.2)
    assert summary.frames_by_scale["estimated"] == 2
    assert {row["scale"] for row in read_csv_rows(tmp_path / "out/frames.csv")} == {"estimated"}


def test_images_at_the_trained_size_are_not_resized(tmp_path, colonies):
    write_colonies(tmp_path / "in", colonies, [1] * 4)
    edgecount.count(tmp_path / "in", model="penguin", out=tmp_path / "out")
    assert read_scale_factors(tmp_path / "out") == [1] * 4


def test_images_without_animals_are_not_resized(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    write_image(tmp_path / "in/ground.jpg", cv2.GaussianBlur(noise, (0, 0), 1.0))
    summary = edgecount.count(tmp_path / "in", model="penguin", out=tmp_path / "out")
    assert (summary.detections, summary.frames_by_scale["unknown"], summary.estimated_animal_px) == (0, 1, None)


@pytest.mark.parametrize("size_px", [None, 256])
def test_each_image_of_a_mixed_directory_gets_an_individual_scale_factor(tmp_path, colony, size_px):
    pixels, xy = colony
    colonies = [(pixels[top : top + 256, 300:620], xy - (300, top)) for top in range(0, 40, 10)]
    write_colonies(tmp_path / "in", colonies, [1, 2.2, 1, 2.2], size_px)
    edgecount.count(tmp_path / "in", model="penguin", out=tmp_path / "out")
    assert read_scale_factors(tmp_path / "out") == pytest.approx([1, 6 / BIRD_PX / 2.2] * 2, rel=0.2)


def test_a_small_group_in_a_large_frame_sets_the_scale_factor(tmp_path, colonies):
    pixels, xy = colonies[0]
    frame = np.full((2160, 3840, 3), np.median(pixels, axis=(0, 1)), np.uint8)
    frame[1200:1968, 2500:3460] = resize_image(pixels, 3)
    write_image(tmp_path / "frame.jpg", frame)
    summary = edgecount.count(tmp_path / "frame.jpg", model="penguin", out=tmp_path / "out")
    assert summary.detections == pytest.approx(len(xy), rel=0.1)


def test_a_large_frame_at_another_height_than_the_sample_is_searched(detector, colonies):
    frames = []
    for factor in (1, 3):
        image = np.full((1200, 1800, 3), np.median(colonies[0][0], axis=(0, 1)), np.uint8)
        image[: 256 * factor, : 320 * factor] = resize_image(colonies[0][0], factor)
        frames.append(Frame(Path(f"{factor}.jpg"), image.copy, (1800, 1200)))
    estimator = ScaleEstimator(detector, lambda _: [ScaleSample(frames[0], None)] * 4, None)
    detections, _ = estimator.detect_frame(frames[1], image, None, partial(detect_at_scale, detector))
    assert len(detections) == pytest.approx(len(colonies[0][1]), rel=0.1)


def test_frames_are_scaled_by_their_relative_gsd_in_any_order(detector, colonies):
    pixels = resize_image(colonies[0][0], 2)
    frames = [Frame(Path(f"{index}.jpg"), lambda: pixels, pixels.shape[1::-1]) for index in range(2)]
    blank = np.zeros_like(pixels)
    estimator = ScaleEstimator(detector, lambda _: [ScaleSample(frames[0], 0.02)], None)
    other = Frame(Path("2.jpg"), lambda: blank, frames[1].size_wh)
    _, scale = estimator.detect_frame(other, blank, 0.08, partial(detect_at_scale, detector))
    assert scale.scale_factor == pytest.approx(4 * 6 / BIRD_PX / 2, rel=0.2) and scale.status == "estimated"


def test_a_model_without_a_size_in_metres_accepts_a_gsd(tmp_path, colonies):
    load_model("penguin").replace_info(animal_m=None).save(tmp_path / "model.onnx")
    [count] = write_colonies(tmp_path / "in", colonies, [3])
    summary = edgecount.count(tmp_path / "in", model=tmp_path / "model.onnx", out=tmp_path / "out", gsd_cm=5)
    assert summary.detections == pytest.approx(count, rel=0.1)


def test_a_resumed_run_and_a_cluster_use_the_same_sample(tmp_path, monkeypatch, colonies):
    require_dependency(find_spec("distributed"), "pip install '.[cluster]'")
    from distributed import LocalCluster

    class InterruptingProgress(edgecount.Progress):
        def advance(self, done, total, status):
            if done == 2:
                raise KeyboardInterrupt

    monkeypatch.setattr("edgecount.pipeline.writer._COMMIT_INTERVAL_S", -1)
    write_colonies(tmp_path / "in", colonies, [2.5] * 2)
    write_image(tmp_path / "in/2.jpg", size_wh=(800, 640))  # it has no animals, so only the sample can give its scale
    options = {"paths": tmp_path / "in", "model": "penguin"}
    edgecount.count(**options, out=tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        edgecount.count(**options, out=tmp_path / "resumed", progress=InterruptingProgress())
    edgecount.count(**options, out=tmp_path / "resumed")
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "protocol": "tcp"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **cluster_options) as cluster:
        edgecount.count(**options, out=tmp_path / "cluster", scheduler=cluster.scheduler_address)
    uninterrupted, resumed, clustered = (
        read_csv_rows(tmp_path / name / "frames.csv") for name in ("uninterrupted", "resumed", "cluster")
    )
    assert uninterrupted == resumed == clustered and float(uninterrupted[2]["zoom"]) == pytest.approx(
        6 / BIRD_PX / 2.5, rel=0.2
    )


def test_a_video_without_telemetry_is_sampled_past_its_empty_start(tmp_path, colonies):
    pixels, xy = colonies[0]
    frames = [np.full((512, 640, 3), 200, np.uint8)] * 3 + [resize_image(pixels, 2)] * 9
    video = write_video(tmp_path / "hover.mp4", frames, range(0, 3600, 300), codec_options={"g": "3"})
    summary = edgecount.replay(video, model="penguin", out=tmp_path / "out")
    assert read_scale_factors(tmp_path / "out") == pytest.approx([6 / BIRD_PX / 2] * summary.frames["used"], rel=0.2)
    assert summary.detections == pytest.approx(9 * len(xy), rel=0.1)


def test_a_live_stream_follows_a_change_of_height(detector, colonies):
    pixels, xy = colonies[0]
    estimator = LiveScaleEstimator(detector)
    counts = []
    for index, factor in enumerate([2, 2, 0.5, 0.5, 0.5, 0.5, 0.5]):
        image = np.full((512, 640, 3), np.median(pixels, axis=(0, 1)), np.uint8)
        image[: round(256 * factor), : round(320 * factor)] = resize_image(pixels, factor)
        frame = Frame(Path("camera"), image.copy, (640, 512), video_index=index)
        detections, _ = estimator.detect_frame(frame, image, None, partial(detect_at_scale, detector))
        counts.append(len(detections))
    assert [counts[0], counts[-1]] == pytest.approx([len(xy)] * 2, rel=0.15)


@pytest.mark.skipif(not find_spec("torch"), reason="training needs torch")
@pytest.mark.parametrize("family", ["heatmap", "density"])
def test_a_trained_model_estimates_the_size(tmp_path, colonies, train_model, family):
    write_colonies(tmp_path / "in", colonies, [2.8] * 2)
    summary = edgecount.count(tmp_path / "in", model=train_model(family).model, out=tmp_path / "out")
    assert summary.estimated_animal_px["median"] == pytest.approx(6 * 2.8, rel=0.25)


@pytest.mark.parametrize("model_animal_m", [None, 0.3])
def test_a_stated_length_and_gsd_give_the_scale_for_any_model(tmp_path, colonies, model_animal_m):
    load_model("penguin").replace_info(animal_m=model_animal_m).save(tmp_path / "model.onnx")
    [count] = write_colonies(tmp_path / "in", colonies, [2])
    options = {"paths": tmp_path / "in", "model": tmp_path / "model.onnx", "animal_m": 1.2}
    summary = edgecount.count(**options, out=tmp_path / "out", gsd_cm=10)
    assert read_scale_factors(tmp_path / "out") == [0.5] and summary.frames_by_scale["tested"] == 1
    assert summary.detections == pytest.approx(count, rel=0.1)
    with pytest.raises(edgecount.InputError, match="either --animal-px or --animal-m"):
        edgecount.count(**options, out=tmp_path / "both", animal_px=12)


def test_a_stated_length_without_a_gsd_is_reported_as_unused(tmp_path):
    summary = edgecount.count(write_image(tmp_path / "a.jpg"), model="penguin", out=tmp_path / "out", animal_m=1.2)
    assert any(warning.startswith("--animal-m has no effect in 1 frames") for warning in summary.warnings)
