"""The data sets of a training run, each with its own animal size and sampling weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from edgecount.datasets import Dataset, LabelledImage, sample_within_pixel_budget
from edgecount.structures import Detections

_BORDER_LENGTHS = 0.35  # a cut animal's visible part is centred within this many animal lengths of the border


@dataclass(frozen=True)
class TrainingSet:
    """One data set of a mixture. Its labels are in the pixels of its own images."""

    name: str
    dataset: Dataset
    weight: float = 1.0
    is_background: bool = False  # it has no labels, and everything in it is a negative
    has_unlabelled_borders: bool = False
    positive_share: float | None = None  # in place of the recipe's
    animal_px: float | None = None  # the median; None until it is measured, or for background that is not resized
    animal_px_by_path: Mapping[Path, float] = field(default_factory=dict)  # if the user gave the size

    def get_animal_px(self, image: LabelledImage) -> float | None:
        return self.animal_px_by_path.get(image.path, self.animal_px)

    def get_border_px(self, image: LabelledImage) -> float:
        """Return the width of the image's border in which animals may be unlabelled."""
        return _BORDER_LENGTHS * (self.get_animal_px(image) or 0) * self.has_unlabelled_borders

    def convert_points_to_boxes(self, default_px: float) -> TrainingSet:
        """Give each point label a square box, of the size that the user gave for its image or else of `default_px`."""

        def convert_labels(image: LabelledImage) -> Detections:
            side_px = self.animal_px_by_path.get(image.path, default_px)
            return replace(image.labels, wh=np.nan_to_num(image.labels.wh, nan=side_px))

        return replace(self, dataset=_map_labels(self.dataset, convert_labels))


@dataclass(frozen=True)
class Mixture:
    """Data sets whose labels index the same species. Each image is resized so that its animals measure `animal_px`."""

    sets: tuple[TrainingSet, ...]
    animal_px: float | None = None
    is_general: bool = False  # the sets stand for any species
    credit: str = ""

    @classmethod
    def from_images(cls, images: Sequence[LabelledImage], species: tuple[str, ...] = ("animal",)) -> Mixture:
        """Return a mixture of one set of training images, which are not resized."""
        return cls((TrainingSet("", Dataset(species, tuple(images), ())),))

    @property
    def species(self) -> tuple[str, ...]:
        return self.sets[0].dataset.species

    @property
    def labelled_sets(self) -> list[TrainingSet]:
        return [member for member in self.sets if not member.is_background]

    def list_training_images(self) -> list[tuple[TrainingSet, LabelledImage]]:
        """Return the training images of all sets. Hard negatives index this list."""
        return [(member, image) for member in self.sets for image in member.dataset.train]

    def get_scale_factor(self, member: TrainingSet, image: LabelledImage | None = None) -> float:
        """Return the factor that resizes the animals of `image`, or the median animal of `member`, to `animal_px`."""
        own_px = member.get_animal_px(image) if image else member.animal_px
        return self.animal_px / own_px if self.animal_px and own_px else 1.0

    def sample_images(
        self, member: TrainingSet, images: Sequence[LabelledImage], max_pixels: float, seed: int = 0
    ) -> list[LabelledImage]:
        """Return a random subset of the `images` of `member` that has up to `max_pixels` after resizing."""
        own_max_pixels = max_pixels / self.get_scale_factor(member) ** 2
        return sample_within_pixel_budget(images, own_max_pixels, seed) if images else []

    def map_labelled_sets(self, transform: Callable[[TrainingSet], TrainingSet]) -> Mixture:
        return replace(self, sets=tuple(member if member.is_background else transform(member) for member in self.sets))

    def describe(self) -> list[str]:
        if len(self.sets) == 1:
            return self.sets[0].dataset.describe()
        total_weight = sum(member.weight for member in self.sets)
        lines = []
        for member in self.sets:
            role = "background, " if member.is_background else ""
            lines.append(f"{member.name}: {role}{member.weight / total_weight:.0%} of the crops")
            lines += [f"  {line}" for line in member.dataset.describe()]
        return lines


def reindex_species(dataset: Dataset, species: tuple[str, ...], new_names: Sequence[str]) -> Dataset:
    """Return `dataset` with labels that index `species`. `new_names` has one of those for each of its own species."""
    folded_names = [name.casefold() for name in species]
    indices = np.array([folded_names.index(name.casefold()) for name in new_names], int)
    dataset = _map_labels(dataset, lambda image: replace(image.labels, species=indices[image.labels.species]))
    return replace(dataset, species=species)


def _map_labels(dataset: Dataset, transform: Callable[[LabelledImage], Detections]) -> Dataset:
    train = tuple(replace(image, labels=transform(image)) for image in dataset.train)
    val = tuple(replace(image, labels=transform(image)) for image in dataset.val)
    return replace(dataset, train=train, val=val)
