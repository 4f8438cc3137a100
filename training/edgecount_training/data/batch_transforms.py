"""Augmentations of a whole batch on the training device. Pixels are (N, 3, H, W) in [0, 1] between the steps."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional

from edgecount.structures import Detections, RgbImage, resize_image
from edgecount_training.data.clutter import CLUTTER_ANIMAL_PX, render_clutter
from edgecount_training.data.copy_paste import SpritePaster
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.sampler import Batch
from edgecount_training.recipe import AugmentationConfig, Recipe

_GREY_PROJECTION = np.full((3, 3), 1 / 3)
_GREY_AXIS_CROSS_PRODUCT = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
_RESOLUTIONS = (0.52, 0.67, 0.71, 0.71, 0.71, 0.71, 0.86, 1.0)  # relative to the crop; inference enlarges small animals
_MIN_RESAMPLED_ANIMAL_PX = 16
_BLOCK_PX = 8
_QUANTIZATION_STEPS = (12 + 7 * np.add.outer(np.arange(_BLOCK_PX), np.arange(_BLOCK_PX))) / 255  # near JPEG's table


class BatchAugmenter:
    """The result depends only on the seed, the step and the rank. Without these augmentations, a batch is unchanged."""

    def __init__(self, mixture: Mixture, recipe: Recipe, animal_px: float, seed: int, device: torch.device) -> None:
        """`animal_px` is the animal length in the crops."""
        self._config = recipe.augmentation
        self._grid_sizes = recipe.crops.grid_sizes
        self._animal_px = animal_px
        self._seed = seed
        self._device = device
        self._clutter_crops = _render_clutter_crops(recipe, animal_px) if self._config.clutter_share else []
        self._paster = SpritePaster(mixture, self._config, animal_px, device) if self._config.paste_share else None

    def augment_batch(self, batch: Batch, step: int, rank: int = 0) -> Batch:
        config = self._config
        rng = np.random.default_rng([self._seed, 3, step, rank])
        batch = replace(batch, grid_size=int(rng.choice(self._grid_sizes)))
        if self._clutter_crops:
            batch = self._replace_with_clutter(batch, rng)
        if not (self._paster or config.hue_share or config.grey_share or config.invert_share or config.camera_share):
            return batch
        pixels = torch.as_tensor(batch.pixels, device=self._device).permute(0, 3, 1, 2) / 255
        if self._paster:
            pixels, pasted_labels = self._paster.paste_sprites(pixels, batch.labels, rng)
            batch = replace(
                batch, labels=list(map(Detections.concatenate, zip(batch.labels, pasted_labels, strict=True)))
            )
        clean_pixels = pixels = transform_colours(pixels, config, rng)
        if rng.random() < config.camera_share:
            pixels = simulate_camera(
                pixels, max(rng.choice(_RESOLUTIONS), _MIN_RESAMPLED_ANIMAL_PX / self._animal_px), rng
            )
        return replace(batch, pixels=_convert_to_uint8(pixels), clean_pixels=_convert_to_uint8(clean_pixels))

    def _replace_with_clutter(self, batch: Batch, rng: np.random.Generator) -> Batch:
        pixels, clean_pixels, labels = np.array(batch.pixels), np.array(batch.clean_pixels), list(batch.labels)
        is_replaced = rng.random(len(batch)) < self._config.clutter_share
        for index in np.flatnonzero(is_replaced):
            crop = self._clutter_crops[rng.integers(len(self._clutter_crops))]
            pixels[index] = clean_pixels[index] = np.rot90(crop[:: rng.choice((-1, 1))], int(rng.integers(4)))
            labels[index] = Detections.from_arrays()
        ignore_masks = None if batch.ignore_masks is None else batch.ignore_masks * ~is_replaced[:, None, None]
        return replace(batch, pixels=pixels, clean_pixels=clean_pixels, labels=labels, ignore_masks=ignore_masks)


def _render_clutter_crops(recipe: Recipe, animal_px: float) -> list[RgbImage]:
    rng = np.random.default_rng(0)
    crop_px = recipe.crops.size_px
    zooms = recipe.augmentation.zoom ** rng.uniform(-1, 1, recipe.augmentation.sprite_count)
    sides_px = np.ceil(zooms * crop_px * CLUTTER_ANIMAL_PX / animal_px).astype(int).tolist()
    return [resize_image(render_clutter(side_px, rng), crop_px / side_px) for side_px in sides_px]


def transform_colours(pixels: Tensor, config: AugmentationConfig, rng: np.random.Generator) -> Tensor:
    """Rotate the hue, remove the colour or invert the luminance, so that no colour identifies an animal."""
    shares = np.array([config.hue_share, config.grey_share, config.invert_share])
    is_rotated, is_grey, is_inverted = (rng.random((3, len(pixels))) < shares[:, None])[..., None, None]
    hue = is_rotated * rng.uniform(-np.pi, np.pi, is_rotated.shape)
    chroma = np.cos(hue) * (np.eye(3) - _GREY_PROJECTION) + np.sin(hue) * _GREY_AXIS_CROSS_PRODUCT
    matrices = np.where(is_inverted, -1, 1) * _GREY_PROJECTION + ~is_grey * chroma
    transformed = pixels.new_tensor(matrices) @ pixels.flatten(2) + pixels.new_tensor(is_inverted)
    return transformed.view(pixels.shape).clamp(0, 1)


def simulate_camera(pixels: Tensor, resolution: float, rng: np.random.Generator) -> Tensor:
    """Blur or sharpen, add noise and quantize the luminance's DCT, at `resolution` times the crop's side.

    `degrade_image` precedes copy-paste, so with it alone a network would recognize sprites by their sharpness.
    """
    crop_count, _, crop_px, _ = pixels.shape
    block_count = max(1, round(min(resolution, 1) * crop_px / _BLOCK_PX))

    def sample_strengths(low: float, high: float, factors: NDArray[np.generic]) -> Tensor:
        return pixels.new_tensor(rng.uniform(low, high, crop_count) * factors.astype(float)).view(-1, 1, 1, 1)

    sharpening = sample_strengths(0.2, 1, rng.choice([0, -1, 1.5], crop_count, p=[0.45, 0.25, 0.3]))
    noise_std = sample_strengths(0, 0.025, rng.random(crop_count) < 0.35)
    compression = sample_strengths(0.1, 0.9, rng.random(crop_count) < 0.4) + 0.005
    generator = torch.Generator(pixels.device).manual_seed(int(rng.integers(2**31)))

    pixels = functional.interpolate(pixels, _BLOCK_PX * block_count, mode="bilinear", antialias=True)
    pixels = pixels + sharpening * (pixels - functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False))
    pixels = pixels + noise_std * torch.randn(pixels.shape, generator=generator, device=pixels.device)
    luminance = pixels.mean(1, keepdim=True)
    transform = pixels.new_tensor(np.kron(np.eye(block_count), dct(np.eye(_BLOCK_PX), axis=0, norm="ortho")))
    steps = compression * pixels.new_tensor(np.tile(_QUANTIZATION_STEPS, (block_count, block_count)))
    coefficients = (transform @ luminance @ transform.T / steps).round() * steps
    pixels = (pixels - luminance + transform.T @ coefficients @ transform).clamp(0, 1)
    return functional.interpolate(pixels, crop_px, mode="bicubic")


def _convert_to_uint8(pixels: Tensor) -> Tensor:
    return (255 * pixels.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).contiguous()
