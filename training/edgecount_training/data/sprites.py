"""Sprites for copy-paste augmentation: animals that GrabCut segments from their boxes, and procedural distractors.

A sprite is (SPRITE_PX, SPRITE_PX, 5) uint8: RGB, alpha and shadow. Its object is centred, and SPRITE_LENGTH_PX long.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.datasets import LabelledImage
from edgecount.media import read_image
from edgecount.structures import RgbImage
from edgecount_training.data.mixture import Mixture

SPRITE_PX = 96
SPRITE_LENGTH_PX = 44
COAT_COLOURS = np.array(
    [
        (22, 21, 24), (45, 40, 40), (80, 50, 35), (135, 80, 48), (165, 115, 75),
        (190, 155, 115), (120, 115, 110), (80, 78, 78), (230, 225, 212), (250, 250, 250),
    ]
)  # fmt: skip

Sprite = NDArray[np.uint8]

_FOLIAGE_COLOUR = np.array([60, 75, 40])
_MIN_BOX_PX = 22
_MAX_CUTOUTS_PER_IMAGE = 4
_MAX_WIDTH_PER_LENGTH = 0.6  # a wider mask has usually leaked into a shadow or a neighbour
_SEGMENTATION_PX = 72
_DISTRACTOR_PX = 128


def extract_cutouts(mixture: Mixture, max_count: int) -> tuple[list[Sprite], list[int]]:
    """Return up to `max_count` sprites from the training images of each labelled set, and their species indices."""
    cv2.setRNGSeed(0)  # of GrabCut's k-means
    pairs = [pair for member in mixture.sets for pair in islice(_iter_cutouts(member.dataset.train), max_count)]
    return [sprite for sprite, _ in pairs], [species for _, species in pairs]


def _iter_cutouts(images: Sequence[LabelledImage]) -> Iterator[tuple[Sprite, int]]:
    rng = np.random.default_rng(0)
    for image in (images[index] for index in rng.permutation(len(images))):
        labels = image.labels
        is_fitted = labels.wh[:, 0] != labels.wh[:, 1]  # a point label has a square box
        is_inside = ((labels.xyxy[:, :2] > 4) & (labels.xyxy[:, 2:] < np.subtract(image.size_wh, 4))).all(axis=1)
        candidates = rng.permutation(np.flatnonzero(is_fitted & is_inside & (labels.wh.max(axis=1) > _MIN_BOX_PX)))
        isolated = (
            index
            for index in candidates
            if (np.abs(labels.xy - labels.xy[index]) < 0.45 * (labels.wh + labels.wh[index])).all(axis=1).sum() == 1
        )
        if indices := list(islice(isolated, _MAX_CUTOUTS_PER_IMAGE)):
            pixels = read_image(image.path)
            for index in indices:
                if (sprite := _segment_animal(pixels, labels.xy[index], labels.wh[index])) is not None:
                    yield sprite, int(labels.species[index])


def _segment_animal(pixels: RgbImage, xy: NDArray[np.float64], wh: NDArray[np.float64]) -> Sprite | None:
    """Return None unless the mask is elongated and nearly convex, and spans the box without filling it."""
    scale = SPRITE_LENGTH_PX / wh.max()
    patch = cv2.getRectSubPix(pixels, (round(_SEGMENTATION_PX / scale),) * 2, tuple(xy - 0.5))
    patch = cv2.resize(patch, (_SEGMENTATION_PX,) * 2, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    box_wh = wh * scale + 2
    box_xywh = np.r_[(_SEGMENTATION_PX - box_wh) / 2, box_wh].astype(int).tolist()
    mask = np.zeros(patch.shape[:2], np.uint8)
    cv2.grabCut(patch, mask, box_xywh, np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_RECT)
    foreground = cv2.morphologyEx(mask & 1, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    if not (contours := cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]):
        return None
    contour = max(contours, key=cv2.contourArea)
    area = cv2.contourArea(contour)
    width, length = sorted(cv2.minAreaRect(contour)[1])
    is_plausible = (
        0.22 < area / box_wh.prod() < 0.8
        and area > 0.8 * cv2.contourArea(cv2.convexHull(contour))
        and (np.array(cv2.boundingRect(contour)[2:]) > 0.75 * box_wh).all()
        and width < _MAX_WIDTH_PER_LENGTH * length
    )
    alpha = cv2.GaussianBlur(cv2.drawContours(np.zeros_like(mask), [contour], 0, 255, -1), (0, 0), 0.7)
    return _normalize_sprite(np.dstack([patch, alpha])) if is_plausible else None


def _normalize_sprite(rgba: NDArray[Any]) -> Sprite:
    """Centre the mask, rotate its major axis to x, scale it to `SPRITE_LENGTH_PX`, and add an empty shadow channel."""
    xy = np.argwhere(rgba[..., 3] > 127)[:, ::-1].astype(float)
    axes = np.linalg.eigh(np.cov(xy.T))[1][:, ::-1].T
    projected = xy @ axes.T
    scale = 2 * SPRITE_LENGTH_PX / np.ptp(projected, axis=0).max()  # supersampled
    centre_xy = (projected.min(axis=0) + projected.max(axis=0)) / 2
    affine = np.column_stack([axes * scale, SPRITE_PX - 0.5 - centre_xy * scale])
    warped = cv2.resize(
        cv2.warpAffine(rgba, affine, (2 * SPRITE_PX,) * 2), (SPRITE_PX,) * 2, interpolation=cv2.INTER_AREA
    )
    return np.dstack([warped, np.zeros((SPRITE_PX, SPRITE_PX))]).astype(np.uint8)


def generate_value_noise(side_px: int, cell_count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return a square field that interpolates `cell_count`² standard normal values."""
    cells = rng.standard_normal((cell_count, cell_count), np.float32)
    return np.asarray(cv2.resize(cells, (side_px, side_px), interpolation=cv2.INTER_CUBIC))


def render_distractor(rng: np.random.Generator) -> Sprite:
    """Return a bush, a rock, branches or a rectangular object. As negatives, they keep pasting from being a cue."""
    generate_noise = partial(generate_value_noise, _DISTRACTOR_PX, rng=rng)
    centre_px = _DISTRACTOR_PX // 2
    y, x = np.mgrid[-centre_px:centre_px, -centre_px:centre_px]
    mask = np.zeros(x.shape, np.uint8)
    shape = rng.choice(["bush", "mound", "rock", "branches", "rectangle"], p=[0.2, 0.35, 0.17, 0.16, 0.12])
    roughness = 0.2 if shape == "rectangle" else np.exp(rng.uniform(-1.5, 1.4))
    if shape in ("bush", "mound"):
        outline_noise = rng.uniform(2, 7) * generate_noise(9) + 1.6 * roughness * generate_noise(30)
        mask[np.hypot(x, y * rng.uniform(1, 1.6)) + outline_noise < 34] = 255
    elif shape == "rock":
        corners = centre_px + rng.uniform(-40, 40, (rng.integers(6, 11), 2)) * (1, rng.uniform(0.65, 1))
        cv2.fillConvexPoly(mask, cv2.convexHull(corners.astype(np.int32)), 255)
        mask[np.hypot(x, y) < 4] = 255
    elif shape == "branches":
        for _ in range(rng.integers(1, 5)):
            points = centre_px + np.column_stack([np.linspace(-44, 44, 4), rng.normal(0, 12, 4)])
            cv2.polylines(mask, [points.astype(np.int32)], False, 255, int(rng.integers(3, 7)))
    else:
        mask[(np.abs(x) < 40) & (np.abs(y) < rng.uniform(10, 36))] = 255
    colour = COAT_COLOURS[-1] * rng.uniform(0.7, 1) if rng.random() < 0.3 else rng.choice(COAT_COLOURS)
    if shape == "bush":
        colour = _FOLIAGE_COLOUR * rng.uniform(0.4, 1.8)
    albedo = colour * rng.lognormal(0, 0.07, 3) * (1 + 0.06 * roughness * generate_noise(30))[..., None]

    # Lambertian shading of a height field that is inflated from the mask.
    height = cv2.GaussianBlur(4 * np.sqrt(cv2.distanceTransform(mask, cv2.DIST_L2, 3)), (0, 0), 1.5)
    slope_y, slope_x = np.gradient(height + roughness * (generate_noise(14) + 0.5 * generate_noise(36)))
    light_x, light_y = rng.normal(0, 0.55, 2)
    diffuse = ((1 - slope_x * light_x - slope_y * light_y) / np.sqrt(1 + slope_x**2 + slope_y**2)).clip(0)[..., None]
    ambient = rng.uniform(0.35, 0.8)
    rgb = albedo * (ambient + 1.15 * (1 - ambient) * diffuse) + rng.uniform(0, 30) * diffuse.clip(max=1.3) ** 4
    return _normalize_sprite(np.dstack([rgb.clip(0, 255).astype(np.uint8), cv2.GaussianBlur(mask, (0, 0), 0.9)]))
