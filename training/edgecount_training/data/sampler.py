"""Sampling of training batches from images of any size, in bounded memory."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray

from edgecount.datasets import LabelledImage
from edgecount.media import read_image
from edgecount.structures import Detections, resize_image
from edgecount.utils import count_usable_cores
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.transforms import (
    Sample,
    build_border_mask,
    degrade_image,
    extract_crop,
    splice_crops,
    stack_ignore_masks,
)
from edgecount_training.models.base import Targets
from edgecount_training.recipe import Recipe

_CACHE_BYTES = 1_500_000_000  # of decoded images
_GPU_HOST_CACHE_BYTES = 6_000_000_000  # larger, because the GPU is idle while the next shard is decoded
_MAX_PREFETCH_THREADS = 8


@dataclass(frozen=True)
class Batch:
    pixels: NDArray[np.uint8] | torch.Tensor  # (N, size, size, 3)
    labels: list[Detections]
    clean_pixels: (
        NDArray[np.uint8] | torch.Tensor
    )  # before the simulated camera's degradations, as the input of a teacher
    ignore_masks: NDArray[np.uint8] | None = None  # (N, size, size); 1 where the loss is ignored
    teacher_logits: torch.Tensor | None = None
    grid_size: int = 1  # the network runs on this many windows along each side of a crop

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice) -> "Batch":
        return replace(self, **{name: value[index] for name, value in vars(self).items() if hasattr(value, "__len__")})

    def to_tensors(self, device: torch.device) -> tuple[torch.Tensor, Targets]:
        batch_index = np.repeat(np.arange(len(self)), [len(crop_labels) for crop_labels in self.labels])
        labels = Detections.concatenate(self.labels)
        arrays = (batch_index, labels.species, labels.xy.astype(np.float32), labels.wh.astype(np.float32))
        targets = Targets(*(torch.from_numpy(array).to(device) for array in arrays))
        return torch.as_tensor(self.pixels, device=device), targets


class CropSampler:
    """Divides each image into a grid of tiles. A crop is a tile, sampled by weight and translated at random.

    If the decoded images exceed the cache, they are split into shards that are used in shuffled order. A batch depends
    only on the seed, the step, the rank and `hard_negatives`, so a resumed run gets the batches of an unbroken run.
    """

    def __init__(
        self,
        data: Mixture | Sequence[LabelledImage],
        scale: float,
        recipe: Recipe,
        seed: int,
        has_gpu: bool = False,
    ) -> None:
        """`scale` is the network's input scale, which multiplies the scale factor of each image of a mixture."""
        mixture = data if isinstance(data, Mixture) else Mixture.from_images(data)
        members_and_images = mixture.list_training_images()
        self._images = images = [image for _, image in members_and_images]
        self._scales = scale * np.array([mixture.get_scale_factor(*pair) for pair in members_and_images])
        self._borders_px = [member.get_border_px(image) for member, image in members_and_images]
        self._sets = mixture.sets
        image_counts = [len(member.dataset.train) for member in mixture.sets]
        self._set_indices = np.repeat(np.arange(len(mixture.sets)), image_counts)
        self._recipe = recipe
        self._seed = seed
        self._has_gpu = has_gpu
        self._cache_bytes = _GPU_HOST_CACHE_BYTES if has_gpu else _CACHE_BYTES
        self._sizes_wh = np.array([image.size_wh for image in images]) * self._scales[:, None]
        self._stride_px = recipe.crops.size_px - recipe.crops.overlap_px
        centres, label_counts = zip(*map(self._plan_tiles, range(len(images))), strict=True)
        self._tile_image_indices = np.repeat(np.arange(len(images)), [len(tiles_xy) for tiles_xy in centres])
        self._tile_xy = np.concatenate(centres)
        self._tile_label_counts = np.concatenate(label_counts)
        labelled_share = sum(member.weight for member in mixture.labelled_sets) / sum(
            member.weight for member in mixture.sets
        )
        positive_share = max(labelled_share * recipe.crops.positive_share, 0.01)
        self.crops_per_epoch = ceil(np.count_nonzero(self._tile_label_counts) / positive_share)
        self.hard_negatives = np.empty((0, 3))  # image index, and x and y in the unscaled image
        self._shards = self._split_shards()
        self._cache: dict[int, Sample] = {}
        self._lock = threading.Lock()

    def iter_batches(self, first_step: int, batch_size: int, rank: int = 0) -> Iterator[Batch]:
        """Yield the batch of each step from `first_step`. Threads prefetch only for a GPU: a CPU has no idle core.

        The workers of a `DataLoader` are processes, each of which would decode and cache the whole shard.
        """
        if not self._has_gpu:
            yield from (self.sample_batch(step, batch_size, rank) for step in count(first_step))
        thread_count = min(count_usable_cores(), _MAX_PREFETCH_THREADS)
        queue: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(thread_count) as pool:
            for step in count(first_step):
                queue.append(pool.submit(self.sample_batch, step, batch_size, rank))
                if len(queue) > thread_count:
                    yield queue.popleft().result()

    def sample_batch(self, step: int, batch_size: int, rank: int = 0) -> Batch:
        rng = np.random.default_rng([self._seed, 0, step, rank])
        size_px = self._recipe.crops.size_px
        augmentation = self._recipe.augmentation
        shard = self._get_shard(step)
        tiles = self._sample_tiles(shard, batch_size, rng)
        image_indices = self._tile_image_indices[tiles]
        centres_xy = self._tile_xy[tiles]
        hard_negatives = self.hard_negatives[np.isin(self.hard_negatives[:, 0], shard)]
        if len(hard_negatives):
            is_hard = rng.random(batch_size) < self._recipe.crops.hard_share
            hard_negatives = rng.choice(hard_negatives, is_hard.sum())
            image_indices[is_hard] = hard_negatives[:, 0]
            centres_xy[is_hard] = hard_negatives[:, 1:] * self._scales[image_indices[is_hard], None]
        centres_xy += rng.uniform(-0.5, 0.5, centres_xy.shape) * self._stride_px
        # A crop extends only slightly past the image: enough to learn the black padding of the last inference tile.
        sizes_wh = self._sizes_wh[image_indices]
        max_offset_xy = np.abs(sizes_wh - size_px) / 2 + size_px / 16
        centres_xy = centres_xy.clip(sizes_wh / 2 - max_offset_xy, sizes_wh / 2 + max_offset_xy)
        upscales = self._scales[image_indices].clip(1)
        crops = [
            extract_crop(self._load_image(index, shard), centre_xy / upscale, size_px, augmentation, rng, upscale)
            for index, centre_xy, upscale in zip(image_indices, centres_xy, upscales, strict=True)
        ]
        if augmentation.splice_share:
            crops = [
                splice_crops(crop, crops[index - 1], rng) if rng.random() < augmentation.splice_share else crop
                for index, crop in enumerate(crops)
            ]
        clean_pixels = np.stack([crop.pixels for crop in crops])
        pixels = np.stack([degrade_image(crop, augmentation, rng) for crop in clean_pixels])
        return Batch(pixels, [crop.labels for crop in crops], clean_pixels, stack_ignore_masks(crops))

    def _plan_tiles(self, image_index: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return the centre and the label count of each tile of an image."""
        label_xy = self._images[image_index].labels.xy * self._scales[image_index]
        centres = []
        masks = []  # for each axis, (tile, label): whether the label is in the tile's range
        for axis, length_px in enumerate(self._sizes_wh[image_index]):
            half_px = min(self._recipe.crops.size_px, length_px) / 2
            tile_count = ceil((length_px - 2 * half_px) / self._stride_px) + 1
            centres.append(np.linspace(half_px, length_px - half_px, tile_count))
            masks.append((np.abs(label_xy[:, axis] - centres[-1][:, None]) <= half_px).astype(np.float32))
        return np.dstack(np.meshgrid(*centres)).reshape(-1, 2), (masks[1] @ masks[0].T).astype(int).ravel()

    def _sample_tiles(self, shard: NDArray[np.intp], tile_count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        config = self._recipe.crops
        tiles = np.flatnonzero(np.isin(self._tile_image_indices, shard))
        set_indices = self._set_indices[self._tile_image_indices[tiles]]
        weights = np.zeros(len(tiles))
        for set_index in np.unique(set_indices):
            member = self._sets[set_index]
            positive_share = config.positive_share if member.positive_share is None else member.positive_share
            label_counts = self._tile_label_counts[tiles[set_indices == set_index]]
            is_negative = label_counts == 0
            positive_weights = np.where(is_negative, 0, label_counts**config.crowd_exponent)
            tile_weights = positive_share * positive_weights / max(float(positive_weights.sum()), 1)
            tile_weights += (1 - positive_share) * is_negative / max(int(is_negative.sum()), 1) + 1e-12
            weights[set_indices == set_index] = member.weight * tile_weights / tile_weights.sum()
        return np.asarray(rng.choice(tiles, tile_count, p=weights / weights.sum()), np.intp)

    def _split_shards(self) -> list[NDArray[np.intp]]:
        """Assign each set's images round-robin by descending label count, so that the shards have similar labels.

        Every shard has an image of every set, which keeps the sets' weights.
        """
        cached_pixels = (self._sizes_wh / self._scales.clip(1)[:, None]).prod(axis=1).sum()
        shard_count = min(ceil(3 * cached_pixels / self._cache_bytes), np.bincount(self._set_indices).max())
        shuffled = np.random.default_rng([self._seed, 1]).permutation(len(self._images))
        order = shuffled[np.argsort([-len(self._images[index].labels) for index in shuffled], kind="stable")]
        set_orders = [order[self._set_indices[order] == set_index] for set_index in np.unique(self._set_indices)]
        return [
            np.sort(np.concatenate([indices[start % len(indices) :: shard_count] for indices in set_orders]))
            for start in range(shard_count)
        ]

    def _get_shard(self, step: int) -> NDArray[np.intp]:
        # A shard supplies crops of a quarter of its pixel count, so that decoding costs less than training.
        batch_bytes = 3 * self._recipe.schedule.batch * self._recipe.crops.size_px**2
        steps_per_shard = ceil(self._cache_bytes / 4 / batch_bytes)
        cycle, index = divmod(step // steps_per_shard, len(self._shards))
        order = np.random.default_rng([self._seed, 2, cycle]).permutation(len(self._shards))
        return self._shards[int(order[index])]

    def _load_image(self, index: int, shard: NDArray[np.intp]) -> Sample:
        with self._lock:
            if index in self._cache:
                return self._cache[index]
            self._cache = {member: self._cache[member] for member in shard if member in self._cache}
        image = self._images[index]  # decoded outside the lock, so that the prefetch threads decode in parallel
        scale = min(self._scales[index], 1.0)
        pixels = resize_image(read_image(image.path), scale)
        labels = image.labels.scale_coordinates(np.divide(pixels.shape[1::-1], image.size_wh))
        border_px = scale * self._borders_px[index]
        ignore_mask = build_border_mask(pixels.shape[:2], labels, border_px) if border_px else None
        with self._lock:
            return self._cache.setdefault(index, Sample(pixels, labels, ignore_mask))
