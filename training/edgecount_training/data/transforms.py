"""Geometric and photometric augmentation of one crop and its labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.structures import Detections, RgbImage, resize_image
from edgecount_training.recipe import AugmentationConfig

_INTENSITIES = np.arange(256, dtype=np.float32)[:, None] / 255
_SUPERSAMPLE_BELOW_SCALE = 0.65


@dataclass(frozen=True)
class Sample:
    """A decoded image or a crop, with labels in its pixel coordinates."""

    pixels: RgbImage
    labels: Detections
    ignore_mask: NDArray[np.uint8] | None = None  # (H, W); 1 where an animal may be unlabelled


def extract_crop(
    image: Sample,
    centre_xy: NDArray[np.float64],
    size_px: int,
    config: AugmentationConfig,
    rng: np.random.Generator,
    upscale: float = 1.0,
) -> Sample:
    """Return a randomly warped and colour-jittered crop, padded with black, and the labels that intersect it.

    `upscale` enlarges the image as well, which takes far less memory than caching an enlarged image.
    """
    angle = rng.integers(4) * np.pi / 2
    scale_xy = np.ones(2)
    is_warped = rng.random() < config.warp_share
    if is_warped:
        scale = np.exp(rng.uniform(-np.log(config.zoom * config.shrink), np.log(config.zoom)))
        scale_xy = scale * config.stretch ** (rng.uniform(-1, 1) * np.array([0.5, -0.5]))
        angle += rng.uniform(0, np.pi / 2 if config.turn else 0)
    scale_xy = scale_xy * upscale
    flip = rng.choice((-1, 1))
    rotation = np.array([[np.cos(angle) * flip, -np.sin(angle)], [np.sin(angle) * flip, np.cos(angle)]])
    crop_from_image = rotation * scale_xy
    translation = size_px / 2 - crop_from_image @ centre_xy.round()

    # Strong downscaling is supersampled, because fine texture such as grass would alias.
    supersampling = 2 if scale_xy.min() < _SUPERSAMPLE_BELOW_SCALE else 1
    # In OpenCV, pixel centres are at integer coordinates, half a pixel from ours.
    affine = np.column_stack([crop_from_image, translation + crop_from_image.sum(axis=1) / 2])
    affine = supersampling * affine - [0, 0, 0.5]
    interpolation = cv2.INTER_CUBIC if upscale > 1 else cv2.INTER_LINEAR if is_warped else cv2.INTER_NEAREST
    warped = cv2.warpAffine(image.pixels, affine, (supersampling * size_px,) * 2, flags=interpolation)
    pixels = resize_image(np.asarray(warped, np.uint8), 1 / supersampling)
    ignore_mask = None
    if image.ignore_mask is not None:
        warped = cv2.warpAffine(image.ignore_mask, affine, warped.shape[:2], flags=cv2.INTER_NEAREST)
        ignore_mask = np.asarray(warped[::supersampling, ::supersampling], np.uint8)

    labels = image.labels[(np.abs(image.labels.xy - centre_xy) < size_px / scale_xy).all(axis=1)]
    labels = replace(labels, xy=labels.xy @ crop_from_image.T + translation, wh=labels.wh @ np.abs(crop_from_image).T)
    is_visible = (np.abs(labels.xy - size_px / 2) < (size_px + labels.wh) / 2).all(axis=1)
    return Sample(
        _jitter_colour(pixels, config.light, rng) if config.light else pixels, labels[is_visible], ignore_mask
    )


def splice_crops(first: Sample, second: Sample, rng: np.random.Generator) -> Sample:
    """Join two crops along a line. Without this, a network misses the animals next to an orthomosaic's seams."""
    size_px = len(first.pixels)
    angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.05)
    normal = np.array([np.cos(angle), np.sin(angle)])
    seam_offset = rng.uniform(0.15, 0.85, 2) * size_px @ normal
    pixel_centres = np.arange(size_px) + 0.5
    is_second = normal[0] * pixel_centres + normal[1] * pixel_centres[:, None] > seam_offset
    pixels = cv2.copyTo(second.pixels, is_second.view(np.uint8), first.pixels.copy())
    first_labels = first.labels[first.labels.xy @ normal <= seam_offset]
    second_labels = second.labels[second.labels.xy @ normal > seam_offset]
    masks = stack_ignore_masks([first, second])
    ignore_mask = None if masks is None else np.where(is_second, masks[1], masks[0])
    return Sample(np.asarray(pixels, np.uint8), Detections.concatenate([first_labels, second_labels]), ignore_mask)


def build_border_mask(size_hw: tuple[int, int], labels: Detections, border_px: float) -> NDArray[np.uint8]:
    """Return a mask that is 1 within `border_px` of the image's border, except in the boxes of `labels`."""
    mask = np.ones(size_hw, np.uint8)
    width = max(1, round(border_px))
    mask[width:-width, width:-width] = 0
    for left, top, right, bottom in labels.xyxy.clip(0).astype(int).tolist():
        mask[top : bottom + 1, left : right + 1] = 0
    return mask


def stack_ignore_masks(crops: Sequence[Sample]) -> NDArray[np.uint8] | None:
    """Return (N, H, W) masks, or None if no crop has one."""
    if all(crop.ignore_mask is None for crop in crops):
        return None
    empty_mask = np.zeros(crops[0].pixels.shape[:2], np.uint8)
    return np.stack([empty_mask if crop.ignore_mask is None else crop.ignore_mask for crop in crops])


def _jitter_colour(crop: RgbImage, log_std: float, rng: np.random.Generator) -> RgbImage:
    exposure, gamma, saturation, *gains = np.exp(rng.normal(0, log_std * np.array([1, 0.5, 1, 0.3, 0.3, 0.3])))
    lookup_table = (255 * exposure * np.array(gains) * _INTENSITIES**gamma).clip(0, 255).round().astype(np.uint8)
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    return np.asarray(cv2.LUT(cv2.transform(crop, saturation_matrix), lookup_table[:, None]))


def degrade_image(crop: RgbImage, config: AugmentationConfig, rng: np.random.Generator) -> RgbImage:
    """Simulate another camera: its exposure, lens blur, sensor noise, sharpening and compression, in that order."""
    if rng.random() < config.metering_share:
        crop = _randomize_exposure(crop, rng)
    if rng.random() < config.blur_share:
        crop = np.asarray(cv2.GaussianBlur(crop, (0, 0), rng.uniform(0.4, 1.1)))
    if rng.random() < config.noise_share:
        noise = rng.uniform(1, 5) * rng.standard_normal(crop.shape, np.float32)
        crop = np.asarray(cv2.add(crop, noise, dtype=cv2.CV_8U))
    if rng.random() < config.sharpen_share:
        amount = rng.uniform(0.2, 1.8)
        blurred = cv2.GaussianBlur(crop, (0, 0), rng.uniform(0.6, 2.5))
        crop = np.asarray(cv2.addWeighted(crop, 1 + amount, blurred, -amount, 0))
    if rng.random() < config.video_share:  # a WebP image is a VP8 keyframe, whose artifacts resemble H.264's
        crop = _compress_image(crop, ".webp", cv2.IMWRITE_WEBP_QUALITY, rng)
    if rng.random() < config.jpeg_share:
        crop = _compress_image(crop, ".jpg", cv2.IMWRITE_JPEG_QUALITY, rng)
    return crop


def _randomize_exposure(crop: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Set a random mean colour, so that a network does not associate its animals with one background colour."""
    target_mean = np.exp(rng.uniform(np.log(0.1), np.log(0.75)) + rng.normal(0, 0.1, 3))
    gains = (255 * target_mean / np.maximum(cv2.mean(crop)[:3], 1)).clip(0.3, 6)
    return np.asarray(cv2.LUT(crop, (255 * _INTENSITIES * gains).clip(0, 255).round().astype(np.uint8)[:, None]))


def _compress_image(crop: RgbImage, suffix: str, quality_flag: int, rng: np.random.Generator) -> RgbImage:
    _, encoded = cv2.imencode(suffix, crop[..., ::-1], [quality_flag, int(rng.integers(40, 90))])
    return np.asarray(cv2.cvtColor(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)), cv2.COLOR_BGR2RGB))
