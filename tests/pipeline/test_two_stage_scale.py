"""The scale estimate of a two-stage model. The shipped `penguin` serves as both stages."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import edgecount
from builders import write_image
from edgecount.inference import load_model
from edgecount.pipeline import create_scale_estimator
from edgecount.simulation import generate_colony
from edgecount.sources import ScaleSample
from edgecount.structures import Frame, resize_image

BIRD_PX = 7


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    model, path = load_model("penguin"), tmp_path_factory.mktemp("two-stage") / "model.onnx"
    replace(model, proposal=model).save(path)
    return path


@pytest.fixture(scope="module")
def detector(model_path):
    with edgecount.open_detector(model_path, "onnxruntime") as detector:
        yield detector


@pytest.fixture(scope="module")
def small_colony():
    return generate_colony((320, 256), seed=20)


def estimate_scale(estimator, detector, pixels, gsd_m=None):
    frame = Frame(Path("a.jpg"), pixels.copy, pixels.shape[1::-1])
    return estimator.detect_frame(frame, pixels, gsd_m, lambda _, scale: detector.detect(pixels, scale.scale_factor))[1]


def test_crops_of_any_size_share_an_estimate_that_is_reported_as_imprecise(tmp_path, model_path, small_colony):
    pixels, xy = small_colony
    write_image(tmp_path / "in/colony.png", resize_image(pixels, 3))
    write_image(tmp_path / "in/empty.png")
    summary = edgecount.count(tmp_path / "in", model=model_path, out=tmp_path / "out", backend="onnxruntime")
    assert summary.detections == pytest.approx(len(xy), rel=0.1) and summary.frames_by_scale["estimated"] == 2
    assert summary.estimated_animal_px["median"] == pytest.approx(3 * BIRD_PX, rel=0.25)
    assert "imprecise_scale" in summary.validation.reasons


def test_a_frame_is_searched_if_the_sample_has_no_animals(detector, small_colony):
    empty = np.full((32, 32, 3), 200, np.uint8)
    samples = [ScaleSample(Frame(Path("b.jpg"), empty.copy), None)] * 20
    estimator = create_scale_estimator(detector, lambda _: samples, None)
    assert estimate_scale(estimator, detector, empty).status == "unknown"
    scale = estimate_scale(estimator, detector, resize_image(small_colony[0], 1.7))
    assert scale.animal_px == pytest.approx(1.7 * BIRD_PX, rel=0.25)


def test_a_live_estimate_follows_the_gsd(detector, small_colony):
    estimator = create_scale_estimator(detector, None, None, is_live=True)
    empty = np.full((64, 64, 3), 200, np.uint8)
    assert estimate_scale(estimator, detector, empty, 0.05).status == "unknown"
    scale = estimate_scale(estimator, detector, resize_image(small_colony[0], 2), 0.02)
    assert scale.animal_px == pytest.approx(2 * BIRD_PX, rel=0.25)
    assert estimate_scale(estimator, detector, empty, 0.04).animal_px == pytest.approx(scale.animal_px / 2)
