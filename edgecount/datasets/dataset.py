"""A dataset with a training and a validation split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecount.datasets.directory import LabelledImage, read_labelled_directory
from edgecount.datasets.split import split_by_source
from edgecount.structures import Detections
from edgecount.utils import InputError


@dataclass(frozen=True)
class Dataset:
    """Labelled images. The pixels are not loaded."""

    species: tuple[str, ...]  # the names that `labels.species` indexes
    train: tuple[LabelledImage, ...]
    val: tuple[LabelledImage, ...]
    notes: tuple[str, ...] = ()  # for the user: what the reader found, assumed or skipped

    @property
    def no_entry_image_count(self) -> int:
        """The number of training and validation images that have no label entry, and are therefore treated as empty."""
        return sum(not image.has_label_entry for image in (*self.train, *self.val))

    def describe(self) -> list[str]:
        """Return the notes, and lines with the image and label counts of each split and the animal size."""
        lines = list(self.notes)
        for split_name, images in (("Training", self.train), ("Validation", self.val)):
            if images:
                counts = np.bincount(concatenate_labels(images).species, minlength=len(self.species))
                totals = ", ".join(f"{count:,} {species}" for species, count in zip(self.species, counts, strict=True))
                sizes = sorted({image.size_wh for image in images}, key=prod)
                size_range = " to ".join(dict.fromkeys(f"{width}×{height}" for width, height in (sizes[0], sizes[-1])))
                lines.append(f"{split_name}: {len(images):,} images of {size_range} px, {totals}")
        if len(sizes_px := measure_animal_sizes_px(self.train or self.val)):
            low, median, high = np.percentile(sizes_px, (5, 50, 95))
            lines.append(f"Animal size: {median:.1f} px (5th to 95th percentile: {low:.1f} to {high:.1f})")
        return lines

    def align_species(self, species: tuple[str, ...]) -> Dataset:
        """Reindex the labels so that a model's `species` come first. If both have one species, the names may differ."""
        if len(species) == len(self.species) == 1 and species[0].casefold() != self.species[0].casefold():
            note = f"Labels of {self.species[0]} are scored against the model's {species[0]}"
            return replace(self, species=species, notes=(*self.notes, note))
        model_names = [name.casefold() for name in species]
        names = (*species, *(name for name in self.species if name.casefold() not in model_names))
        folded_names = [name.casefold() for name in names]
        indices = np.array([folded_names.index(name.casefold()) for name in self.species], int)
        return replace(self._map_labels(lambda labels: replace(labels, species=indices[labels.species])), species=names)

    def convert_points_to_boxes(self, animal_px: float) -> Dataset:
        """Give each point label a square box with a side of `animal_px`."""
        return self._map_labels(lambda labels: replace(labels, wh=np.nan_to_num(labels.wh, nan=animal_px)))

    def _map_labels(self, transform: Callable[[Detections], Detections]) -> Dataset:
        train = tuple(replace(image, labels=transform(image.labels)) for image in self.train)
        val = tuple(replace(image, labels=transform(image.labels)) for image in self.val)
        return replace(self, train=train, val=val)


def load_dataset(directory: Path, keep_duplicates: bool = False) -> Dataset:
    """Read a dataset for training. Without a validation split, one is held out by source image.

    Args:
        keep_duplicates: Keep duplicate labels, and allow overlapping photos in both splits, to resume a run of 0.2.0.

    Raises:
        InputError: A label is invalid, or a split has no labels.
    """
    content = read_labelled_directory(directory, keep_duplicates)
    train = [*content.splits.get("train", ()), *content.splits.get(None, ())]
    if "val" in content.splits:
        val = content.splits["val"]
    else:
        train, val = split_by_source(train, directory, merge_overlaps=not keep_duplicates)
        content.notes.append(f"No validation split, so {len(val)} images are held out, by source image")
    if content.splits.get("test"):
        content.notes.append(f"The {len(content.splits['test'])} test images are not used")
    for name, images in (("training", train), ("validation", val)):
        if not any(len(image.labels) for image in images):
            raise InputError("\n".join([f"{directory}: the {name} split has no labelled animal", *content.notes[1:]]))
    return Dataset(content.species, tuple(train), tuple(val), tuple(content.notes))


def load_validation_dataset(directory: Path) -> Dataset:
    """Read a dataset for evaluation. `val` is the validation split or, if there is no training split, all images.

    Raises:
        InputError: A label is invalid, or there are no images to evaluate on.
    """
    content = read_labelled_directory(directory)
    splits = content.splits
    if "val" not in splits and "train" in splits:
        raise InputError(f"{directory}: has a training split but no validation split; pass the directory to evaluate")
    val = splits["val"] if "val" in splits else [image for images in splits.values() for image in images]
    if not val:
        raise InputError("\n".join([f"{directory}: the validation split has no labels", *content.notes[1:]]))
    return Dataset(content.species, tuple(splits.get("train", ())), tuple(val), tuple(content.notes))


def concatenate_labels(images: Sequence[LabelledImage]) -> Detections:
    """Return the labels of all `images`, each in the pixels of its image."""
    return Detections.concatenate([image.labels for image in images])


def measure_animal_sizes_px(images: Sequence[LabelledImage]) -> NDArray[np.float64]:
    """Return the longer side of each box, which approximates the animal's length. Points are omitted."""
    sizes_px = concatenate_labels(images).wh.max(axis=1)
    return np.asarray(sizes_px[np.isfinite(sizes_px)])


def sample_within_pixel_budget(
    images: Sequence[LabelledImage], max_pixels: float, seed: int = 0
) -> list[LabelledImage]:
    """Return a random subset of up to `max_pixels` in total, in input order. It always has one image with labels."""
    order = np.random.default_rng(seed).permutation(len(images))
    order = np.roll(order, -np.argmax([len(images[index].labels) > 0 for index in order]))
    is_within_budget = np.cumsum([prod(images[index].size_wh) for index in order]) <= max_pixels
    return [images[index] for index in sorted(order[: max(1, is_within_budget.sum())])]
