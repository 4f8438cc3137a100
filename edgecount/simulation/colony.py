"""A procedural ground texture with a penguin colony, and the true position of every bird."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.structures import RgbImage

COLONY_GSD_M = 0.05
_NEST_SPACING_PX = 13
_SNOW_RGB = (196, 216, 214)
_ROCK_RGB = (88, 108, 80)
_GUANO_RGB = (112, 96, 84)
_BIRD_RGB = (10, 14, 12)
_SUBPIXEL_BITS = 4


def generate_noise(size_wh: tuple[int, int], rng: np.random.Generator, *periods_px: float) -> NDArray[np.float32]:
    """Return (H, W) value noise with a standard deviation near 1. Each octave has half the previous amplitude."""
    noise = np.zeros(size_wh[::-1], np.float32)
    for octave, period_px in enumerate(periods_px):
        coarse = rng.standard_normal([int(side / period_px) + 2 for side in size_wh[::-1]], np.float32) / 2**octave
        noise += cv2.resize(coarse, size_wh, interpolation=cv2.INTER_CUBIC)
    return noise


def generate_colony(
    size_wh: tuple[int, int], seed: int = 0, nests_xyxy: Sequence[int] | None = None
) -> tuple[RgbImage, NDArray[np.float64]]:
    """Generate snow, rock and guano-stained nesting ground at a GSD of 5 cm.

    Args:
        size_wh: The image size in pixels.
        seed: The same seed gives the same image.
        nests_xyxy: The rectangle that contains all birds; by default the whole image.

    Returns:
        The (H, W, 3) image, and the (N, 2) centres of the birds in pixels.
    """
    rng = np.random.default_rng(seed)
    nests_xyxy = nests_xyxy or (0, 0, *size_wh)
    noise = partial(generate_noise, size_wh, rng)
    ground = np.full((*size_wh[::-1], 3), _SNOW_RGB, np.float32)
    nesting = noise(170, 60)
    for rgb, opacity in ((_ROCK_RGB, 2.5 * noise(420, 130, 40, 12) + 0.8), (_GUANO_RGB, 1.6 * nesting)):
        ground += opacity.clip(0, 1)[..., None] * (np.array(rgb, np.float32) - ground)
    ground *= (1 + 0.035 * noise(28, 9) + 0.04 * noise(3))[..., None]
    pixels = ground.clip(0, 255).astype(np.uint8)

    # Birds nest just out of each other's reach, so the nests lie near a hexagonal lattice.
    rows, columns = np.mgrid[: size_wh[1] / (0.87 * _NEST_SPACING_PX), : size_wh[0] / _NEST_SPACING_PX]
    xy = np.column_stack([(columns + rows % 2 / 2).ravel(), 0.87 * rows.ravel()]) * _NEST_SPACING_PX
    xy += rng.uniform(-2, 2, xy.shape)
    xy = xy[((xy > np.add(nests_xyxy[:2], 4)) & (xy < np.subtract(nests_xyxy[2:], 4))).all(axis=1)]
    xy = xy[(nesting[xy[:, 1].astype(int), xy[:, 0].astype(int)] > 0.7) & (rng.random(len(xy)) < 0.85)]
    unit = 1 << _SUBPIXEL_BITS
    for x, y in np.rint((xy - 0.5) * unit).astype(int).tolist():
        half_axes = round(unit * rng.uniform(2.0, 2.8)), round(unit * rng.uniform(0.9, 1.3))
        cv2.ellipse(pixels, (x, y), half_axes, rng.uniform(0, 180), 0, 360, _BIRD_RGB, -1, cv2.LINE_AA, _SUBPIXEL_BITS)
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), 0.6)), xy
