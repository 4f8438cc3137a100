"""Colour and texture descriptors of image patches. They need no network, so they serve every model family."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.structures import RgbImage, resize_image

# Model files store descriptors. Any change to their definition needs a new version in `domain.py`.
PATCH_SIDE_PX = 32  # after resizing
DESCRIPTOR_SIZE = 14
GROUND_DESCRIPTOR_SIZE = 9  # the leading features, which do not depend on where the patch is centred
MAX_FEATURE_VALUE = 15.875

Descriptors = NDArray[np.float32]  # (N, DESCRIPTOR_SIZE), or its leading columns

_OPPONENT_FROM_RGB = np.array([[1 / 3, 1 / 3, 1 / 3], [0.5, -0.5, 0], [0.25, 0.25, -0.5]], np.float32)
# The change of each feature that counts as a distance of 1. Luminance has a large one, since exposure varies.
_FEATURE_UNITS = np.array([1, 0.04, 0.06, 0.6, 0.2, 0.15, 0.15, 0.2, 0.5, 0.6, 0.8, 0.15, 0.2, 0.7], np.float32)
_LUMINANCE_OFFSET = 8  # these three keep sensor noise from dominating dark or flat patches
_MIN_CONTRAST = 0.004
_MIN_CHROMA_CONTRAST = 0.002
_MAX_NODATA_LUMINANCE = 2
_MAX_NODATA_FRACTION = 0.1


def sample_ground_points(pixels: RgbImage, side_px: float, count: int) -> NDArray[np.float64]:
    """Return the (count, 2) centres of patches inside the image, from a fixed low-discrepancy (R2) sequence."""
    fractions = (0.5 + np.arange(count)[:, None] * (0.7548776662, 0.5698402910)) % 1
    return np.asarray(side_px / 2 + fractions * (pixels.shape[1] - side_px, pixels.shape[0] - side_px))


def select_evenly(points_xy: NDArray[np.float64], max_count: int) -> NDArray[np.float64]:
    """Return at most `max_count` of the (N, 2) points, at equal intervals of their order."""
    if len(points_xy) <= max_count:
        return points_xy
    return points_xy[np.arange(1, 2 * max_count, 2) * len(points_xy) // (2 * max_count)]


def describe_patches(
    pixels: RgbImage, centres_xy: NDArray[np.float64], side_px: float
) -> tuple[Descriptors, NDArray[np.bool_]]:
    """Describe the square patches at (N, 2) `centres_xy`, N > 0. A patch that crosses the border is moved inside.

    The features are the log luminance, two chromaticities, the mean log contrast of four octaves, each octave's
    difference from that mean, the ratio of chromatic to luminance contrast, four centre-surround differences, and the
    skewness of the luminance.

    Returns:
        The (N, DESCRIPTOR_SIZE) descriptors, and an (N,) mask that is False for patches with black nodata areas.
    """
    count = len(centres_xy)
    strip = cv2.transform(_crop_patches(pixels, centres_xy, side_px).astype(np.float32), _OPPONENT_FROM_RGB)
    luminance = np.array(strip[..., 0], np.float32).reshape(count, -1)
    is_valid = (luminance < _MAX_NODATA_LUMINANCE).sum(axis=1) < _MAX_NODATA_FRACTION * PATCH_SIDE_PX**2

    # In a Haar pyramid, an octave's energy is the difference between the variances of adjacent levels.
    pyramid = [strip]
    for _ in range(5):
        pyramid.append(cv2.resize(pyramid[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    means = pyramid[5][:, 0]
    luminance -= means[:, :1]
    squares = luminance * luminance
    variances = np.empty((count, 5, 3), np.float32)
    variances[:, 0] = squares.sum(axis=1, keepdims=True) / PATCH_SIDE_PX**2
    for level in range(1, 5):
        values = pyramid[level].reshape(count, -1, 3)
        variances[:, level] = np.full(values.shape[1], 1 / values.shape[1], np.float32) @ (values * values)
    variances[:, 1:] -= (means * means)[:, None]
    brightness = means[:, :1] + _LUMINANCE_OFFSET
    energies = np.maximum(variances[:, :-1] - variances[:, 1:], 0)
    contrasts = np.log(np.sqrt(energies[..., 0]) / brightness + _MIN_CONTRAST)
    chroma_contrast = np.log(np.sqrt(energies[:, 2, 1:2] + energies[:, 2, 2:]) / brightness + _MIN_CHROMA_CONTRAST)
    mean_contrast = contrasts.sum(axis=1, keepdims=True) / 4

    deviation = np.sqrt(variances[:, 0, :1]) + 1
    centre = pyramid[2].reshape(count, 8, 8, 3)[:, 3:5, 3:5].sum(axis=(1, 2)) / 4 - means
    inner_centre = pyramid[1].reshape(count, 16, 16, 3)[:, 7:9, 7:9, :1].sum(axis=(1, 2)) / 4 - means[:, :1]
    skewness = np.einsum("ij,ij->i", squares, luminance)[:, None] / PATCH_SIDE_PX**2 / deviation**3
    features = (
        np.log(brightness),
        means[:, 1:] / brightness,
        mean_contrast,
        contrasts - mean_contrast,
        chroma_contrast - contrasts[:, 2:3],
        centre[:, :1] / deviation,
        inner_centre / deviation,
        centre[:, 1:] / deviation,
        np.arcsinh(skewness),
    )
    descriptors = np.concatenate(features, axis=1) / _FEATURE_UNITS
    return np.maximum(np.minimum(descriptors, MAX_FEATURE_VALUE), -MAX_FEATURE_VALUE), is_valid


def _crop_patches(pixels: RgbImage, centres_xy: NDArray[np.float64], side_px: float) -> RgbImage:
    """Return the resized patches, stacked vertically in one (N * PATCH_SIDE_PX, PATCH_SIDE_PX, 3) image."""
    height_px, width_px = pixels.shape[:2]
    side = max(min(round(side_px), height_px, width_px), 1)
    origins_xy = np.minimum(np.maximum(centres_xy - (side - 1) / 2, 0), (width_px - side, height_px - side)).astype(int)
    crops = [pixels[top : top + side, left : left + side] for left, top in origins_xy.tolist()]
    if side > PATCH_SIDE_PX:  # supersampling approximates area averaging, at a cost that does not depend on `side`
        crops = [np.asarray(cv2.resize(crop, (2 * PATCH_SIDE_PX,) * 2)) for crop in crops]
    return resize_image(np.concatenate(crops), PATCH_SIDE_PX / len(crops[0]))
