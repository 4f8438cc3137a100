"""The public `Detector.detect`: its arguments, errors and result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgecount
from builders import FunctionBackend, build_model_info, write_image
from edgecount.detection import Detector
from edgecount.media import read_image
from edgecount.structures import resize_image

BLACK_IMAGE = np.zeros((32, 32, 3), np.uint8)


@pytest.fixture
def detector():
    """Detects red pixels as gulls and green pixels as seals."""
    info = build_model_info(species=("gull", "seal", "whale"))
    with Detector(info, FunctionBackend(lambda tile: tile.transpose(2, 0, 1) / 16 - 8.0)) as detector:
        yield detector


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        ("a.jpg", r"not a path; use edgecount\.read_image\('a\.jpg'\)"),
        (Path("a.jpg"), r"not a path; use edgecount\.read_image\('a\.jpg'\)"),
        (Image.new("RGB", (32, 32)), "not a PIL image; use numpy.asarray"),
        (None, "not NoneType"),
        (b"\xff\xd8", "not bytes"),
        ([BLACK_IMAGE], "not list"),
        (BLACK_IMAGE.astype(np.float32), "uint8 RGB .* not dtype float32"),
        (BLACK_IMAGE.astype(np.uint16), "not dtype uint16"),
        (BLACK_IMAGE[..., 0], r"not shape \(32, 32\)"),
        (BLACK_IMAGE[None], r"not shape \(1, 32, 32, 3\)"),
        (BLACK_IMAGE.T, r"not shape \(3, 32, 32\)"),
        (np.zeros((32, 32, 4), np.uint8), r"not shape \(32, 32, 4\)"),
        (BLACK_IMAGE[:0], r"pixels is empty.*\(0, 32, 3\)"),
    ],
)
def test_invalid_image_raises_input_error_with_cause(detector, pixels, message):
    with pytest.raises(edgecount.InputError, match=message):
        detector.detect(pixels)


@pytest.mark.parametrize("name", ["zoom", "animal_px"])
@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "2", True, (1, 2), np.ones(2)])
def test_invalid_scale_raises_input_error(detector, name, value):
    with pytest.raises(edgecount.InputError, match=f"{name} must be a positive finite number"):
        detector.detect(BLACK_IMAGE, **{name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"zoom": 2, "animal_px": 6}, "either zoom or animal_px"),
        ({"zoom": 1e3}, "exceeds 500,000,000 pixels"),
        ({"zoom": 1e200}, "exceeds 500,000,000 pixels"),
        ({"near_xy": (5, 5)}, r"near_xy .* shape \(N, 2\)"),
        ({"near_xy": [(5, 5, 5)]}, "near_xy"),
        ({"near_xy": [(5, np.nan)]}, "near_xy"),
        ({"near_xy": "centre"}, "near_xy"),
    ],
)
def test_invalid_arguments_raise_input_error(detector, arguments, message):
    with pytest.raises(edgecount.InputError, match=message):
        detector.detect(BLACK_IMAGE, **arguments)


def test_closed_detector_raises_input_error():
    with edgecount.open_detector("penguin", "onnxruntime") as detector:
        pass
    with pytest.raises(edgecount.InputError, match="the detector is closed"):
        detector.detect(BLACK_IMAGE)


@pytest.mark.parametrize(
    ("model", "backend", "message"),
    [(None, "auto", "not NoneType"), ("pengiun", "auto", "penguin, sheep"), ("penguin", "gpu", "choose from auto")],
)
def test_invalid_model_or_backend_raises_input_error(model, backend, message):
    with pytest.raises(edgecount.InputError, match=message), edgecount.open_detector(model, backend):
        pass


def test_result_and_its_subsets_have_species_names(detector):
    pixels = BLACK_IMAGE.copy()
    pixels[[5, 15, 25], 10] = (0, 255, 0), (255, 0, 0), (0, 200, 0)
    detections = detector.detect(pixels)
    assert detections.species.tolist() == [1, 0, 1]
    assert detections.species_names.tolist() == ["seal", "gull", "seal"]
    assert detections.count_by_species() == {"gull": 1, "seal": 2, "whale": 0}
    assert detections[detections.score > 0.995].species_names.tolist() == ["seal", "gull"]
    assert detector.detect(BLACK_IMAGE).species_names.tolist() == []


def test_near_xy_accepts_lists(detector):
    pixels = np.zeros((1000, 1000, 3), np.uint8)
    pixels[[100, 900], [100, 900], 0] = 255
    assert detector.detect(pixels, near_xy=[(100, 100)]).xy.tolist() == [[100.5, 100.5]]
    assert len(detector.detect(pixels, near_xy=[])) == 0


def test_animal_px_sets_zoom(colony, tmp_path):
    pixels = colony[0][:256, 300:556]
    enlarged = read_image(str(write_image(tmp_path / "a.png", resize_image(pixels, 2))))
    with edgecount.open_detector("penguin", "cpu") as detector:
        detections = detector.detect(enlarged, animal_px=2 * detector.info.animal_px)
        assert np.array_equal(detections.xy, detector.detect(enlarged, 0.5).xy)
        assert len(detections) == pytest.approx(len(detector.detect(pixels)), rel=0.05) and len(detections) > 20
        with pytest.warns(UserWarning, match="untested at animal_px=100"):
            detector.detect(enlarged, animal_px=100)


def test_read_only_and_strided_arrays_give_the_same_detections(colony):
    pixels = colony[0][:256, 300:556].copy()
    with edgecount.open_detector("penguin", "cpu") as detector:
        for view in (
            np.asarray(Image.fromarray(pixels)),
            pixels[..., ::-1].copy()[..., ::-1],
            np.asfortranarray(pixels),
        ):
            for zoom in (1, 0.75):
                assert np.array_equal(detector.detect(view, zoom).xy, detector.detect(pixels, zoom).xy)


def test_heatmap_model_does_not_import_scipy():
    script = """
import sys, edgecount, numpy
with edgecount.open_detector("penguin", "onnxruntime") as detector:
    detector.detect(numpy.zeros((32, 32, 3), numpy.uint8))
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
