"""Out-of-domain detection: the nearest-neighbour distance from a frame's patches to those of the training images.

Patches of ground are compared with the training ground, and patches around detections with the labelled animals.
"""

from __future__ import annotations

import base64
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgecount.detection.domain_features import (
    DESCRIPTOR_SIZE,
    GROUND_DESCRIPTOR_SIZE,
    PATCH_SIDE_PX,
    Descriptors,
    describe_patches,
    sample_ground_points,
    select_evenly,
)
from edgecount.inference import ModelInfo
from edgecount.structures import RgbImage

logger = logging.getLogger(__name__)

_VERSION = 1
_STEPS_PER_UNIT = 8  # descriptors are stored as int8
_PATCH_ANIMAL_LENGTHS = 2
_MAX_PROTOTYPES = 1024
_TRAINING_PATCH_COUNT = 3072  # of each kind, over all images
_MIN_TRAINING_PATCHES = 4
_LIMIT_QUANTILE = 0.9  # of the distances of held-out patches
_MIN_LIMIT = 1.0  # nearly identical training images, such as synthetic ones, would otherwise reject sensor noise
# A few images can resemble each other by chance. Their limits are raised towards those that a few images usually give.
_MAX_SMALL_SET_IMAGES = 10
_SMALL_SET_GROUND_LIMIT, _SMALL_SET_ANIMAL_LIMIT = 2.2, 3.8
_MAX_LIMIT_RATIO = 1.5

_MIN_FRAME_PATCHES, _MAX_FRAME_PATCHES = 5, 15  # of each kind
_FULLY_CHECKED_FRAMES = 16  # at the start, so that a short run has the largest sample
_FULLY_CHECKED_AREA_PATCHES = 1500  # a frame's area, in patches
_MIN_GROUND_SAMPLING_RATE = 0.25
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class TrainingImage:
    pixels: RgbImage
    labels_xy: NDArray[np.float64]  # (N, 2)
    scale_factor: float  # that brings its animals to the model's `animal_px`
    fold: int  # images of one fold are held out together


@dataclass(frozen=True)
class ImageryCheck:
    """The fractions of a frame's sampled patches that are unfamiliar. None if no such patch could be sampled."""

    unfamiliar_ground: float | None = None
    unfamiliar_detections: float | None = None


@dataclass(frozen=True)
class _Prototypes:
    """Descriptors of training patches. A patch is unfamiliar if none is within a distance of `limit`."""

    codes: NDArray[np.int8]  # (M, D)
    limit: float

    @cached_property
    def _projection(self) -> tuple[Descriptors, NDArray[np.float32]]:
        descriptors: Descriptors = np.divide(self.codes, _STEPS_PER_UNIT, dtype=np.float32)
        return np.ascontiguousarray(-2 * descriptors.T), (descriptors * descriptors).sum(axis=1)

    def compute_squared_distances(self, descriptors: Descriptors) -> NDArray[np.float32]:
        """Return (N, M) squared distances, over the leading features that the prototypes have."""
        weights, squared_norms = self._projection
        descriptors = descriptors[:, : len(weights)]
        return np.asarray(descriptors @ weights + squared_norms + (descriptors * descriptors).sum(axis=1)[:, None])

    def compute_unfamiliar_fraction(self, descriptors: Descriptors) -> float | None:
        if not len(descriptors):
            return None
        is_unfamiliar = self.compute_squared_distances(descriptors).min(axis=1) > self.limit**2
        return int(np.count_nonzero(is_unfamiliar)) / len(descriptors)

    def raise_limit(self, target_limit: float) -> _Prototypes:
        """Return a copy whose limit is raised towards `target_limit`, by at most `_MAX_LIMIT_RATIO`."""
        return _Prototypes(self.codes, max(self.limit, min(target_limit, _MAX_LIMIT_RATIO * self.limit)))

    def to_json(self) -> dict[str, Any]:
        return {"codes": base64.b64encode(self.codes.tobytes()).decode(), "limit": round(self.limit, 4)}

    @classmethod
    def from_json(cls, values: dict[str, Any], size: int) -> _Prototypes:
        codes = np.frombuffer(base64.b64decode(values["codes"], validate=True), np.int8).reshape(-1, size)
        if not (len(codes) and 0 < values["limit"] < np.inf):
            raise ValueError(f"{len(codes)} prototypes with limit={values['limit']}")
        return cls(codes, values["limit"])


@dataclass(frozen=True)
class ImagerySummary:
    """What a model's training images look like. `ModelInfo.imagery` is its encoded form. Thread-safe."""

    patch_px: float  # the side of a patch, at a scale factor of 1
    ground: _Prototypes
    animals: _Prototypes

    def check_frame(
        self, pixels: RgbImage, detections_xy: NDArray[np.float64], scale_factor: float, frame_index: int = 0
    ) -> ImageryCheck:
        """Compare patches of the ground, and around some of the (N, 2) detections, with the training images.

        The number of patches grows with the frame's area, and the ground of small frames is checked only in a fraction
        of them. The choice depends on `frame_index` alone, so a resumed or distributed run gives the same results.
        """
        side_px = self.patch_px / scale_factor
        area_patches = pixels.shape[0] * pixels.shape[1] / side_px**2
        is_early = frame_index < _FULLY_CHECKED_FRAMES
        sampling_rate = 1.0 if is_early else min(area_patches / _FULLY_CHECKED_AREA_PATCHES, 1)
        patch_count = max(round(sampling_rate * _MAX_FRAME_PATCHES), _MIN_FRAME_PATCHES)
        is_ground_sampled = frame_index * _GOLDEN_RATIO % 1 < max(2 * sampling_rate, _MIN_GROUND_SAMPLING_RATE)
        if not (is_ground_sampled or len(detections_xy)):
            return ImageryCheck()
        ground, animals = _describe_image(pixels, detections_xy, side_px, patch_count * is_ground_sampled, patch_count)
        return ImageryCheck(
            self.ground.compute_unfamiliar_fraction(ground), self.animals.compute_unfamiliar_fraction(animals)
        )

    def encode(self) -> str:
        prototypes = {"ground": self.ground.to_json(), "animals": self.animals.to_json()}
        return json.dumps({"version": _VERSION, "patch_px": self.patch_px, **prototypes})

    @classmethod
    def decode(cls, text: str | None) -> ImagerySummary | None:
        """Return None if `text` is None, damaged or of another version. The imagery is then reported as unchecked."""
        if text is None:
            return None
        try:
            values = json.loads(text)
            if values["version"] != _VERSION or not 0 < values["patch_px"] < np.inf:
                raise ValueError(f"version={values['version']}, patch_px={values['patch_px']}")
            ground = _Prototypes.from_json(values["ground"], GROUND_DESCRIPTOR_SIZE)
            return cls(values["patch_px"], ground, _Prototypes.from_json(values["animals"], DESCRIPTOR_SIZE))
        except (KeyError, TypeError, ValueError) as error:
            logger.warning("The model's summary of its training imagery cannot be read: %r", error)
            return None


def fit_imagery_summary(images: Iterable[TrainingImage], image_count: int, info: ModelInfo) -> ImagerySummary | None:
    """Summarize `image_count` images, of which one at a time is in memory. Return None if they have too few labels."""
    patch_px = max(PATCH_SIDE_PX / info.input_scale, _PATCH_ANIMAL_LENGTHS * (info.animal_px or 0))
    patch_count = -(-_TRAINING_PATCH_COUNT // max(image_count, 1))
    ground_by_image, animals_by_image, folds = [], [], []
    for image in images:
        # Many images have few animals or none, so the others contribute more.
        side_px = patch_px / image.scale_factor
        ground, animals = _describe_image(image.pixels, image.labels_xy, side_px, patch_count, 2 * patch_count)
        ground_by_image.append(ground[:, :GROUND_DESCRIPTOR_SIZE])
        animals_by_image.append(animals)
        folds.append(image.fold)
    if min(sum(map(len, ground_by_image)), sum(map(len, animals_by_image))) < _MIN_TRAINING_PATCHES:
        return None
    ground_prototypes = _fit_prototypes(ground_by_image, folds)
    animal_prototypes = _fit_prototypes(animals_by_image, folds)
    if 1 < image_count <= _MAX_SMALL_SET_IMAGES:  # one image is no evidence about any other
        ground_prototypes = ground_prototypes.raise_limit(_SMALL_SET_GROUND_LIMIT)
        animal_prototypes = animal_prototypes.raise_limit(_SMALL_SET_ANIMAL_LIMIT)
    return ImagerySummary(patch_px, ground_prototypes, animal_prototypes)


def _describe_image(
    pixels: RgbImage, animals_xy: NDArray[np.float64], side_px: float, ground_count: int, max_animal_count: int
) -> tuple[Descriptors, Descriptors]:
    """Return the descriptors of the ground and of the animals, without the patches that have nodata."""
    centres_xy = sample_ground_points(pixels, side_px, ground_count), select_evenly(animals_xy, max_animal_count)
    descriptors, is_valid = describe_patches(pixels, np.concatenate(centres_xy), side_px)
    return descriptors[:ground_count][is_valid[:ground_count]], descriptors[ground_count:][is_valid[ground_count:]]


def _fit_prototypes(descriptors_by_image: Sequence[Descriptors], image_folds: Sequence[int]) -> _Prototypes:
    """Sample the prototypes, and set the limit from each patch's distance to the prototypes of the other folds."""
    descriptors = np.concatenate(descriptors_by_image)
    counts = list(map(len, descriptors_by_image))
    indices = np.random.default_rng(0).permutation(len(descriptors))[:_MAX_PROTOTYPES]
    # With one fold, images are held out instead; with one image, each half of its patches.
    fold_choices = (
        np.repeat(image_folds, counts),
        np.repeat(np.arange(len(counts)), counts),
        2 * np.arange(len(descriptors)) // len(descriptors),
    )
    folds = next(folds for folds in fold_choices if np.ptp(folds[indices]))
    codes = np.round(descriptors[indices] * _STEPS_PER_UNIT).astype(np.int8)
    squared_distances = _Prototypes(codes, 0).compute_squared_distances(descriptors)
    squared_distances[folds[:, None] == folds[indices]] = np.inf
    squared_limit = float(np.quantile(squared_distances.min(axis=1), _LIMIT_QUANTILE))
    return _Prototypes(codes, max(squared_limit, _MIN_LIMIT**2) ** 0.5)
