"""Copy-paste augmentation: groups of animals and of distractors, with cast shadows, composited on the device."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from edgecount.evaluation import is_far_from_labels
from edgecount.structures import Detections
from edgecount.utils import InputError
from edgecount_training.data.herds import POSES_PER_HERD, render_herd
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.sprites import SPRITE_LENGTH_PX, SPRITE_PX, extract_cutouts, render_distractor
from edgecount_training.recipe import AugmentationConfig

_POSITIVE_CROP_FACTOR = 0.35  # on `paste_share`, for a crop that already has animals
_PATCH_LENGTHS = 3.3  # the side of the patch that holds a sprite and its shadow
_MAX_LENGTHS = 1.9  # of a sprite, relative to the animal length
_BOX_PER_LENGTH = 0.78  # the side of a square with the area of a typical animal's box
_MIN_CONTRAST_RATIO = 1.3  # to the clutter around a sprite; an invisible animal would teach the network to guess
_DISTRACTOR_SPECIES = -1

_PLACEMENT = np.dtype(
    [
        ("crop_index", int),
        ("sprite_index", int),
        ("xy", float, 2),
        ("length_px", float),
        ("angle", float),
        ("aspect", float),  # negative for a mirror image
        ("gain_rgb", float, 3),
        ("shadow_xy", float, 2),  # the tip of the shadow, in lengths
        ("shadow_strength", float),
        ("depth_weight", float),  # where sprites overlap, the one with the far larger weight is on top
    ]
)


class SpritePaster:
    def __init__(self, mixture: Mixture, config: AugmentationConfig, animal_px: float, device: torch.device) -> None:
        """Cut out and render the sprites. `animal_px` is the animal length in the crops.

        Raises:
            InputError: Rendered animals have no one species, or there are no sprites of animals.
        """
        if config.rendered_share and len(mixture.species) > 1:
            raise InputError(
                f"augmentation.rendered_share needs one species, and the labels have {', '.join(mixture.species)}; "
                "map them to one, or set it to 0"
            )
        self._config = config
        self._animal_px = animal_px
        rng = np.random.default_rng(0)
        cutouts, species = extract_cutouts(mixture, config.sprite_count) if config.rendered_share < 1 else ([], [])
        distractors = [render_distractor(rng) for _ in range(config.sprite_count if config.distractor_share else 0)]
        herds = [render_herd(rng) for _ in range(config.sprite_count if config.rendered_share else 0)]
        if not (cutouts or herds):
            raise InputError("augmentation.paste_share: no animal could be cut out; it needs boxes of over 22 px")
        self._cutout_indices = np.arange(len(cutouts))
        self._distractor_indices = len(cutouts) + np.arange(len(distractors))
        self._herd_indices = (
            len(cutouts) + len(distractors) + np.arange(len(herds) * POSES_PER_HERD).reshape(-1, POSES_PER_HERD)
        )
        self._species = np.array(species + [_DISTRACTOR_SPECIES] * len(distractors) + [0] * self._herd_indices.size)
        sprites = np.stack([*cutouts, *distractors, *(sprite for herd in herds for sprite in herd)])
        self._sprites = torch.from_numpy(sprites).to(device).permute(0, 3, 1, 2)

    def paste_sprites(
        self, pixels: Tensor, labels: Sequence[Detections], rng: np.random.Generator
    ) -> tuple[Tensor, list[Detections]]:
        """Return the (N, 3, H, W) `pixels` with sprites that avoid `labels`, and the labels of the pasted animals."""
        groups = [np.zeros(0, _PLACEMENT)]
        for crop_index, crop_labels in enumerate(labels):
            probability = self._config.paste_share * (_POSITIVE_CROP_FACTOR if len(crop_labels) else 1)
            shadow_xy = _rotate_points(np.array([rng.uniform(0.05, 0.8) ** 1.5, 0]), rng.uniform(0, 2 * np.pi))
            shadow_strength = rng.uniform(0.25, 0.8) * (rng.random() < 0.65)
            occupied = crop_labels
            for is_animal, share in ((True, 1), (False, self._config.distractor_share)):
                if rng.random() < probability * share:
                    group = self._sample_group(is_animal, occupied, pixels.shape[2], shadow_strength, rng)
                    group["crop_index"], group["shadow_xy"] = crop_index, shadow_xy
                    occupied = Detections.concatenate([occupied, Detections.from_arrays(group["xy"])])
                    groups.append(group)
        placements = np.concatenate(groups)
        if len(placements):
            pixels, is_visible = self._composite_sprites(pixels, placements)
            placements = placements[is_visible & (self._species[placements["sprite_index"]] != _DISTRACTOR_SPECIES)]
        box_px = _BOX_PER_LENGTH * placements["length_px"][:, None]
        pasted = Detections.from_arrays(placements["xy"], box_px, species=self._species[placements["sprite_index"]])
        return pixels, [pasted[placements["crop_index"] == index] for index in range(len(labels))]

    def _sample_group(
        self, is_animal: bool, occupied: Detections, crop_px: int, shadow_strength: float, rng: np.random.Generator
    ) -> NDArray[np.void]:
        """Return the placements of up to 24 similar sprites on a jittered grid."""
        length_px = self._animal_px * np.exp(rng.uniform(-0.35, 0.3) if is_animal else rng.uniform(-1, 0.4))
        spacing = np.exp(rng.uniform(-0.2, 1)) if is_animal else rng.uniform(1.1, 3.5)  # in lengths
        is_aligned = is_animal and (spacing < 1.1 or rng.random() < 0.3)
        heading = rng.uniform(0, 2 * np.pi)
        offsets = _sample_grid_offsets(rng) * spacing * length_px * (1.15, 0.7 if is_aligned else 1)
        points = Detections.from_arrays(_rotate_points(offsets, heading) + crop_px * rng.uniform(0.15, 0.85, 2))
        points = points.select_within((2, 2, crop_px - 2, crop_px - 2))
        points = points[is_far_from_labels(points, occupied, 1.1 * self._animal_px)]

        group = np.zeros(count := len(points), _PLACEMENT)
        group["xy"] = points.xy
        lengths_px = length_px * rng.lognormal(0, 0.14 if is_animal else 0.3, count)
        group["length_px"] = lengths_px.clip(max=_MAX_LENGTHS * self._animal_px)
        group["aspect"] = rng.lognormal(0, 0.12, count)
        group["gain_rgb"] = rng.lognormal(0, 0.1, (count, 1)) * rng.lognormal(0, 0.04, (count, 3))
        group["depth_weight"] = np.exp(rng.uniform(0, 6, count))
        if is_animal and (rng.random() < self._config.rendered_share or not len(self._cutout_indices)):
            # A rendered herd has its own shadows, and a common rotation keeps their direction.
            group["sprite_index"] = rng.choice(rng.choice(self._herd_indices), count)
            group["angle"] = rng.normal(heading, 0.1, count)
            group["aspect"] *= rng.choice((-1, 1))
            group["gain_rgb"] *= rng.lognormal(0, 0.15)
            return group
        indices = self._cutout_indices if is_animal else self._distractor_indices
        group["sprite_index"] = rng.choice(rng.choice(indices, rng.integers(1, 12)), count)
        group["angle"] = rng.normal(heading, 0.3 if is_aligned else 3, count)
        group["aspect"] *= rng.choice((-1, 1), count)
        group["shadow_strength"] = shadow_strength
        if is_animal and rng.random() < 0.6:  # a darker and browner coat
            group["gain_rgb"] *= np.exp(rng.uniform(-1.4, 0.3) + rng.uniform(0, 0.35) * np.array([1, 0, -1]))
        return group

    def _composite_sprites(self, pixels: Tensor, placements: NDArray[np.void]) -> tuple[Tensor, NDArray[np.bool_]]:
        """Return the pixels, and a mask of the placements that had enough contrast to be pasted."""

        def get_field(name: str) -> Tensor:
            """Return (sprite, component, 1, 1) values."""
            return pixels.new_tensor(placements[name].copy()).view(len(placements), -1, 1, 1)

        crop_count, _, crop_px, _ = pixels.shape
        radius_px = ceil(_PATCH_LENGTHS * self._animal_px / 2)
        offsets = torch.arange(-radius_px, radius_px, device=pixels.device)
        patch_xy = get_field("xy").floor() + torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"))
        local_xy = (patch_xy + 0.5 - get_field("xy")) / get_field("length_px")  # (sprite, 2, side, side), in lengths
        is_inside = ((patch_xy >= 0) & (patch_xy < crop_px)).all(1, keepdim=True)
        columns, rows = patch_xy.long().clamp(0, crop_px - 1).unbind(1)
        crop_indices = get_field("crop_index").long()[:, 0]

        sprites = self._sprites[placements["sprite_index"].tolist()] / 255
        side_px = min(SPRITE_PX, ceil(1.3 * self._animal_px * SPRITE_PX / SPRITE_LENGTH_PX))
        sprites = functional.interpolate(sprites, side_px, mode="bilinear", antialias=True)
        angle, aspect, shadow_xy = get_field("angle")[:, 0], get_field("aspect")[:, 0], get_field("shadow_xy")

        def warp_sprites(channels: Tensor, xy: Tensor) -> Tensor:
            x, y = (2 * SPRITE_LENGTH_PX / SPRITE_PX * xy).unbind(1)
            grid = torch.stack([x * angle.cos() + y * angle.sin(), (y * angle.cos() - x * angle.sin()) * aspect], -1)
            return functional.grid_sample(channels, grid, align_corners=False)

        colour, alpha, own_shadow = warp_sprites(sprites, local_xy).split([3, 1, 1], 1)
        silhouettes = [warp_sprites(sprites[:, 3:4], local_xy - step / 3 * shadow_xy) for step in (1, 2, 3)]
        shadow = own_shadow.maximum(torch.stack(silhouettes).amax(0) * get_field("shadow_strength"))
        illumination = (pixels.mean((1, 2, 3))[crop_indices] / 0.42).clamp(0.2, 1.3).sqrt()[:, None]
        colour = (colour * get_field("gain_rgb") * illumination).clamp(max=1)

        ground = pixels[crop_indices, :, rows, columns].permute(0, 3, 1, 2)
        is_near = local_xy.square().sum(1, keepdim=True) < 1
        ground_mean = _compute_weighted_mean(ground, is_near)
        clutter = _compute_weighted_mean((ground - ground_mean).abs(), is_near).mean(1, keepdim=True)
        contrast = _compute_weighted_mean((colour - ground_mean).abs(), alpha).mean(1, keepdim=True)
        is_visible = contrast > _MIN_CONTRAST_RATIO * (clutter + 0.02)

        weight = alpha * get_field("depth_weight")
        layers = torch.cat([colour * weight, weight, alpha, shadow], 1) * (is_inside & is_visible)
        flat_indices = ((crop_indices * crop_px + rows) * crop_px + columns).flatten()
        canvas = pixels.new_zeros(6, crop_count * crop_px**2).index_add_(
            1, flat_indices, layers.transpose(0, 1).flatten(1)
        )
        canvas = canvas.view(6, crop_count, crop_px, crop_px).transpose(0, 1)
        foreground = canvas[:, :3] / canvas[:, 3:4].clamp(min=1e-6)
        shaded = pixels * (1 - canvas[:, 5:].clamp(max=0.8))
        return torch.lerp(shaded, foreground, canvas[:, 4:5].clamp(max=1)), is_visible.flatten().cpu().numpy()


def _sample_grid_offsets(rng: np.random.Generator) -> NDArray[np.float64]:
    """Return (N, 2) jittered positions in some of the cells of a centred square grid with unit spacing."""
    count = int(np.exp(rng.uniform(0, 3.2)))
    side = ceil(np.sqrt(count * rng.uniform(1.2, 2.5)))
    cells = np.column_stack(np.divmod(rng.permutation(side**2)[:count], side)) - (side - 1) / 2
    return np.asarray(cells + rng.uniform(-1, 1, (count, 2)) * (0.3, 0.17))


def _rotate_points(xy: NDArray[np.float64], angle: float) -> NDArray[np.float64]:
    return np.asarray(xy @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]))


def _compute_weighted_mean(patches: Tensor, weights: Tensor) -> Tensor:
    return (patches * weights).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True).clamp(min=1)
