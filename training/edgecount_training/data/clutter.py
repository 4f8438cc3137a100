"""Procedural ground without animals: a dead-leaves model of branches, boulders or ice floes.

Dense clutter resembles a tight flock, and few data sets have much of it.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.structures import RgbImage
from edgecount_training.data.sprites import generate_value_noise

CLUTTER_ANIMAL_PX = 34  # the animal length for which the objects are sized

_LAYER_COUNT = 5
_GROUND_COLOURS = np.array(
    [(20, 25, 20), (45, 65, 35), (80, 110, 55), (110, 95, 70), (50, 100, 105), (40, 60, 80), (160, 145, 115)]
)
_OBJECT_COLOURS = np.array(
    [(235, 235, 235), (215, 205, 190), (150, 145, 140), (170, 140, 100), (70, 62, 55), (110, 150, 70), (200, 215, 230)]
)


def render_clutter(side_px: int, rng: np.random.Generator) -> RgbImage:
    """Return a square image with layers of similar objects, each of which occludes and shades those below it."""

    def generate_noise(cell_px: float) -> NDArray[np.float32]:
        return generate_value_noise(side_px, max(2, round(side_px / cell_px)), rng)

    texture = 1 + 0.1 * generate_noise(56) + 0.3 * rng.random() ** 2 * (generate_noise(11) + generate_noise(3.5))
    pixels = rng.choice(_GROUND_COLOURS) * rng.lognormal(0, 0.12, 3) * texture[..., None]
    size_px = rng.uniform(7, 20)
    draw_object: Callable[..., None] = _draw_boulder
    objects_per_pixel = 0.11 / size_px**2
    if rng.random() < 0.45:
        draw_object = partial(_draw_branch, direction=rng.uniform(0, 2 * np.pi), spread=rng.uniform(0.2, 2))
        objects_per_pixel = 3.5e-4
    object_count = 1 + int(np.exp(rng.uniform(-2.3, 0.3)) * objects_per_pixel * side_px**2)
    colour = rng.choice(_OBJECT_COLOURS)
    shadow_strength = rng.uniform(0, 0.8)
    shadow_yx = rng.normal(0, 3, 2)
    for layer in range(_LAYER_COUNT):
        mask = np.zeros((side_px, side_px), np.uint8)
        for xy in rng.uniform(0, side_px, (object_count, 2)):
            draw_object(mask, xy, size_px, rng)
        height = cv2.GaussianBlur(np.sqrt(cv2.distanceTransform(mask, cv2.DIST_L2, 3)), (0, 0), 1)
        slope = np.tensordot(shadow_yx, np.gradient(height + rng.uniform(0.05, 0.4) * generate_noise(6.4)), 1)
        light = (0.7 + 0.07 * layer) * (1 + 0.22 * (shadow_strength + 0.2) * slope).clip(0.4, 1.2)
        light *= 1 + 0.08 * generate_noise(18) + 0.04 * generate_noise(3)
        alpha = cv2.GaussianBlur(mask, (0, 0), 0.8) / np.float32(255)
        shadow = cv2.GaussianBlur(np.roll(alpha, shadow_yx.astype(int), (0, 1)), (0, 0), 1.5)
        pixels *= 1 - shadow_strength * shadow[..., None]
        pixels += alpha[..., None] * (colour * rng.lognormal(0, 0.03, 3) * light[..., None] - pixels)
    return np.asarray(pixels.clip(0, 255), np.uint8)


def _draw_branch(
    mask: NDArray[np.uint8],
    xy: NDArray[np.float64],
    size_px: float,
    rng: np.random.Generator,
    direction: float,
    spread: float,
) -> None:
    angles = rng.normal(direction, spread) + rng.normal(0, 0.3, rng.integers(2, 9)).cumsum()
    offsets = (rng.uniform(8, 22) * np.exp(1j * angles)).cumsum()
    points = (xy + np.column_stack([offsets.real, offsets.imag])).astype(np.int32)
    width_px = 1 + int(size_px * rng.uniform(0.1, 0.45))
    cv2.polylines(mask, [points], False, 0, width_px + 3)  # a gap that separates it from the earlier objects
    cv2.polylines(mask, [points], False, 255, width_px)


def _draw_boulder(mask: NDArray[np.uint8], xy: NDArray[np.float64], size_px: float, rng: np.random.Generator) -> None:
    corner_count = rng.integers(5, 12)
    angles = np.pi * (np.sort(rng.random(corner_count)) + np.arange(corner_count) / corner_count)
    radii_px = size_px * rng.lognormal(-0.35, 0.55) * rng.uniform(0.7, 1.15, corner_count)
    offsets = (
        radii_px * (np.cos(angles) + 1j * rng.uniform(0.55, 1) * np.sin(angles)) * np.exp(2j * np.pi * rng.random())
    )
    points = (xy + np.column_stack([offsets.real, offsets.imag])).astype(np.int32)
    cv2.polylines(mask, [points], True, 0, 4)
    cv2.fillPoly(mask, [points], 255)
