"""Estimation of the animal size, if neither the labels nor the user give it."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.datasets import LabelledImage, sample_within_pixel_budget
from edgecount.media import read_image, read_photo
from edgecount.sources import get_recorded_gsd_m
from edgecount.structures import RgbImage

_MAX_SAMPLE_PIXELS = 200_000_000
_MAX_POINTS_PER_IMAGE = 20
_SIGMAS_PX = 2 ** np.arange(0, 6.1, 0.25)
_LENGTH_PER_SIGMA = 4.4  # an animal's length, in units of its characteristic scale
_MIN_MEAN_RESPONSE = 0.5  # identical animals would give 1


def measure_animal_px(images: Sequence[LabelledImage]) -> float | None:
    """Return the animal length by Laplacian of Gaussian scale selection at the point labels; None without a peak."""
    rng = np.random.default_rng(0)
    responses = []  # (point, sigma, colour channel)
    for image in sample_within_pixel_budget([image for image in images if len(image.labels)], _MAX_SAMPLE_PIXELS):
        pyramid = [read_image(image.path)]
        for _ in range(6):
            pyramid.append(np.asarray(cv2.pyrDown(pyramid[-1]), np.uint8))
        for xy in rng.permutation(image.labels.xy)[:_MAX_POINTS_PER_IMAGE] - 0.5:
            responses.append([_compute_blob_response(pyramid, xy, sigma_px) for sigma_px in _SIGMAS_PX])
    # Normalization weights all points equally. In the mean, the animals add up and the background cancels.
    normalized = responses / (np.linalg.norm(responses, axis=2).max(axis=1)[:, None, None] + 1e-6)
    mean_response = np.linalg.norm(normalized.mean(axis=0), axis=1)
    # The first peak is used, because a herd is a blob at a larger scale.
    is_peak = (mean_response[:-1] >= mean_response[1:]) & (mean_response[:-1] > _MIN_MEAN_RESPONSE)
    return round(_LENGTH_PER_SIGMA * float(_SIGMAS_PX[is_peak.argmax()]), 1) if is_peak.any() else None


def measure_animal_m(images: Sequence[LabelledImage], animal_px: float) -> float | None:
    """Return `animal_px` in metres, or None unless more than half of the images with labels record their GSD."""
    gsds_m = [get_recorded_gsd_m(read_photo(image.path).frame) for image in images if len(image.labels)]
    valid_gsds_m = list(filter(None, gsds_m))
    return round(animal_px * float(np.median(valid_gsds_m)), 3) if 2 * len(valid_gsds_m) > len(gsds_m) else None


def _compute_blob_response(pyramid: list[RgbImage], xy: NDArray[np.float64], sigma_px: float) -> NDArray[np.float64]:
    """Return the negated Laplacian of Gaussian of each colour channel at `xy`: positive for a bright blob."""
    level = max(0, int(np.log2(sigma_px)) - 1)
    offsets = np.arange(-14, 15) / (sigma_px / 2**level)
    exponent = (offsets**2 + offsets[:, None] ** 2) / 2
    kernel = (1 - exponent) * np.exp(-exponent)
    patch = cv2.getRectSubPix(pyramid[level], (29, 29), tuple(xy / 2**level), patchType=cv2.CV_32F)
    return np.asarray(np.tensordot(kernel - kernel.mean(), patch, 2) / np.abs(kernel).sum())
