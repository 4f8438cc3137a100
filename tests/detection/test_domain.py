import json

import cv2
import numpy as np
import pytest

from builders import build_model_info
from edgecount.detection import ImageryCheck, ImagerySummary, TrainingImage, fit_imagery_summary
from edgecount.detection.domain_features import describe_patches
from edgecount.simulation import generate_colony

NO_POINTS = np.empty((0, 2))


@pytest.fixture(scope="module")
def colonies():
    return [generate_colony((320, 256), seed) for seed in range(7)]


@pytest.fixture(scope="module")
def summary(colonies):
    images = [TrainingImage(*colony, 1, fold) for fold, colony in enumerate(colonies[1:])]
    return ImagerySummary.decode(fit_imagery_summary(images, len(images), build_model_info()).encode())


def test_a_sinusoid_has_its_contrast_in_the_octave_of_its_period():
    for octave, period_px in enumerate((2, 4, 8, 16)):
        profile = 128 + 50 * np.sin(2 * np.pi * (np.arange(32) + 0.5) / period_px)
        pixels = np.broadcast_to(profile[:, None], (32, 32, 3)).astype(np.uint8)
        [descriptor], _ = describe_patches(pixels, np.array([[16.0, 16.0]]), 32)
        assert descriptor[4:8].argmax() == octave


@pytest.mark.parametrize(
    ("transform", "scale_factor", "is_familiar"),
    [
        (lambda pixels: pixels, 1, True),
        (lambda pixels: cv2.convertScaleAbs(pixels, alpha=0.7), 1, True),
        (lambda pixels: cv2.resize(pixels, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), 0.5, True),
        (lambda pixels: np.repeat(pixels[..., 1:2], 3, axis=2), 1, False),
        (lambda pixels: 255 - pixels, 1, False),
    ],
    ids=["unchanged", "darker", "enlarged", "grey", "inverted"],
)
def test_a_held_out_image_is_familiar_unless_its_appearance_changes(
    summary, colonies, transform, scale_factor, is_familiar
):
    pixels, xy = colonies[0]
    check = summary.check_frame(transform(pixels), xy / scale_factor, scale_factor)
    assert max(vars(check).values()) < 0.3 if is_familiar else min(vars(check).values()) > 0.7


def test_detections_on_a_small_unfamiliar_area_are_unfamiliar(summary, colonies):
    pixels = colonies[0][0].copy()
    pixels[:64, :64] = np.random.default_rng(0).integers(0, 255, (64, 64, 3))
    check = summary.check_frame(pixels, np.array([[20.0, 20], [40, 30], [2, 40]]), 1)
    assert check.unfamiliar_ground < 0.3 and check.unfamiliar_detections == 1


def test_defocused_animals_are_unfamiliar(summary, colonies):
    pixels, xy = colonies[0]
    assert summary.check_frame(cv2.GaussianBlur(pixels, (0, 0), 3), xy, 1).unfamiliar_detections > 0.7


def test_nodata_is_not_compared_and_any_image_size_is_accepted(summary):
    assert summary.check_frame(np.zeros((100, 100, 3), np.uint8), NO_POINTS, 1) == ImageryCheck(None, None)
    for shape, scale_factor in ((1, 1, 3), 1), ((7, 900, 3), 4), ((700, 601, 3), 1 / 32):
        check = summary.check_frame(np.full(shape, (255, 0, 255), np.uint8), np.zeros((1, 2)), scale_factor)
        assert check == ImageryCheck(1, 1)


def test_small_frames_are_sampled_but_their_detections_never_are(summary, colonies):
    checks = [summary.check_frame(*colonies[0], 1, frame_index) for frame_index in range(16, 116)]
    assert sum(check.unfamiliar_ground is not None for check in checks) == pytest.approx(25, abs=2)
    assert all(check.unfamiliar_detections is not None for check in checks)


@pytest.mark.parametrize(("image_count", "is_familiar"), [(5, True), (11, False)])
def test_only_a_small_set_of_similar_images_tolerates_a_slight_colour_cast(colonies, image_count, is_familiar):
    pixels, xy = colonies[0]
    images = [TrainingImage(pixels, xy, 1, fold) for fold in range(image_count)]
    summary = fit_imagery_summary(images, image_count, build_model_info())
    tinted = cv2.multiply(pixels, (0.9, 1, 1, 0))
    assert (summary.check_frame(tinted, xy, 1).unfamiliar_ground < 0.5) == is_familiar
    assert min(vars(summary.check_frame(255 - pixels, xy, 1)).values()) > 0.7


def test_one_image_suffices_but_no_labels_do_not(colonies):
    pixels, xy = colonies[0]
    summary = fit_imagery_summary([TrainingImage(pixels, xy, 1, 0)], 1, build_model_info())
    assert summary.check_frame(255 - pixels, xy, 1) == ImageryCheck(1, 1)
    assert fit_imagery_summary([TrainingImage(pixels, NO_POINTS, 1, 0)], 1, build_model_info()) is None


@pytest.mark.parametrize(
    "changes", [{"version": 2}, {"patch_px": 0}, {"ground": {"codes": "", "limit": 1}}, {"animals": None}]
)
def test_a_damaged_or_newer_summary_is_not_used(summary, changes):
    assert ImagerySummary.decode(json.dumps(json.loads(summary.encode()) | changes)) is None
