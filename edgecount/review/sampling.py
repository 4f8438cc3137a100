"""The stratified random order in which a flight's animals and frames are reviewed.

The order is fixed, so the sample is its longest reviewed prefix, over any number of sessions. Items further down,
which the reviewer selected, never enter the sample.
"""

import zlib
from collections.abc import Sequence
from functools import cached_property
from math import ceil, log2

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Points
from edgecount.results import FlightResults, StoredFrame
from edgecount.review.estimators import compute_sampling_error_weight

PartBox = tuple[float, float, float, float]  # left, top, right, bottom, in pixels

MAX_DETECTIONS_PER_PART = 50
MIN_THUMBNAILS = 96  # of each species
MIN_FRAMES = 24
MAX_REQUIRED_FRAMES = 48
MIN_FRAMES_PER_STRATUM = 4

_CROWDED_MIN_COUNT = 5  # detections in a frame
_FRAME_STRATA = range(4)  # no detection, fewer than _CROWDED_MIN_COUNT, and the two below
_CROWDED = 2
_CROWDED_LOW_SCORE = 3
_LOW_SCORE_FRACTION = 0.25  # of the crowded parts
_LOW_SCORE_SAMPLING_RATIO = 2  # to the sampling rate of the other crowded parts
_CLUSTER_FRACTION = 0.7  # the prior size of a cluster of misses, as a fraction of a group of detections
_MAX_GROUP_SIZE = 100
_MAX_CLUSTER_INFLUENCE = 0.15  # of one such cluster on the total, as a fraction of the detections


def count_parts(frame: StoredFrame) -> int:
    """Returns the smallest power of two that leaves at most MAX_DETECTIONS_PER_PART in each part."""
    return int(2 ** max(0, ceil(log2(max(frame.row.detection_count or 0, 1) / MAX_DETECTIONS_PER_PART))))


def get_part_box(results: FlightResults, frame_index: int, part: int | None) -> PartBox:
    """Returns the pixel bounds of a part of a frame, or of the whole frame if `part` is None.

    The parts are the leaves of a k-d tree: each split halves the detections, along the longer side of the box.
    """
    frame = results.get_frame(frame_index)
    xy = results.detection_xy[frame.detection_ids]
    box = [0.0, 0.0, *map(float, frame.size_wh)]
    part_count = count_parts(frame)
    while part is not None and (part_count := part_count // 2):
        axis = int(box[3] - box[1] > box[2] - box[0])
        xy = xy[np.argsort(xy[:, axis], kind="stable")]
        middle = len(xy) // 2
        split_px = np.clip(round(xy[middle - 1 : middle + 1, axis].mean()), box[axis], box[axis + 2])
        box[axis if part & part_count else axis + 2] = float(split_px)
        xy = xy[middle:] if part & part_count else xy[:middle]
    return box[0], box[1], box[2], box[3]


def is_inside_box(xy: Points, box: PartBox) -> NDArray[np.bool_]:
    return np.asarray(((xy >= box[:2]) & (xy < box[2:])).all(axis=1))


def find_counted_detections(results: FlightResults, frame_index: int, part: int | None) -> NDArray[np.intp]:
    """Returns the IDs of the detections that belong to an animal, in one part or (for None) the whole frame."""
    ids = results.get_frame(frame_index).detection_ids
    is_selected = results.animal_indices[ids] >= 0
    if part is not None:
        is_selected &= is_inside_box(results.detection_xy[ids], get_part_box(results, frame_index, part))
    return np.asarray(ids.start + np.flatnonzero(is_selected))


class ReviewSample:
    """Stratified random orders of a flight's animals, and of the parts of its frames.

    Attributes:
        animal_strata: For each of the model's species, its animal indices in random order.
        frame_parts: The frame index and part index of every sampling unit.
        strata: For each frame stratum, indices into `frame_parts` in random order.
        legacy_strata: The same for design 1, which did not divide the crowded frames by score.
    """

    def __init__(self, results: FlightResults, seed: int | None = None) -> None:
        """Sort keys are drawn in storage order, so a resumed flight and a design 1 review keep theirs."""
        seed = _derive_seed(results.frames) if seed is None else seed
        self._results = results
        animal_keys = np.random.default_rng([seed, 0]).random(len(results.animal_indices))[results.first_detection_ids]
        self.animal_strata = _sort_strata(results.animal_species, len(results.species_names), animal_keys)

        frames = results.frames
        self._part_counts = np.array([count_parts(frame) for frame in frames], np.intp)
        self._detection_counts = np.array([frame.row.detection_count or 0 for frame in frames], np.intp)
        self._frame_offsets = np.repeat(np.arange(len(frames)), self._part_counts)
        self.frame_parts = [(frame.row.frame_index, part) for frame in frames for part in range(count_parts(frame))]
        part_keys = np.random.default_rng([seed, 1]).random(len(self.frame_parts))
        labels = np.digitize(self._detection_counts[self._frame_offsets], (1, _CROWDED_MIN_COUNT))
        self.legacy_strata = _sort_strata(labels, _CROWDED + 1, part_keys)
        labels[self._select_low_score_parts(np.flatnonzero(labels == _CROWDED))] = _CROWDED_LOW_SCORE
        self.strata = _sort_strata(labels, len(_FRAME_STRATA), part_keys)

    @property
    def animal_order(self) -> NDArray[np.intp]:
        """Animal indices in the order of review: round-robin over the species."""
        ranks = np.concatenate([np.arange(len(stratum)) for stratum in self.animal_strata])
        return np.concatenate(self.animal_strata)[np.argsort(ranks, kind="stable")]

    @property
    def frame_order(self) -> list[tuple[int, int]]:
        """`frame_parts` in the order of review."""
        return [self.frame_parts[index] for index in np.concatenate(self.strata)[self._allocation_order].tolist()]

    @cached_property
    def min_sizes(self) -> list[int]:
        """The minimum sample size of each stratum. The sum exceeds MIN_FRAMES where animals are in few frames."""
        population_sizes = [len(stratum) for stratum in self.strata]
        labels = np.repeat(_FRAME_STRATA, population_sizes)[self._allocation_order]
        cluster_sizes = self.get_cluster_sizes(self.strata)
        for frame_count in range(MIN_FRAMES, MAX_REQUIRED_FRAMES + 1):
            sizes: list[int] = np.bincount(labels[:frame_count], minlength=len(_FRAME_STRATA)).tolist()
            influences = np.multiply(list(map(compute_sampling_error_weight, population_sizes, sizes)), cluster_sizes)
            if influences.max() <= _MAX_CLUSTER_INFLUENCE * self._detection_counts.sum():
                break
        return sizes

    def get_cluster_sizes(self, strata: Sequence[NDArray[np.intp]], species: int | None = None) -> list[float]:
        """For each stratum, the prior number of misses in a part on which the model failed.

        In a crowded part it scales with that part's detections. Any other part may hold a group that was missed
        entirely, so there it scales with the size of the group that the average detection belongs to.

        Args:
            strata: Indices into `frame_parts`.
            species: The species index, or None for all detections.
        """
        results = self._results
        counts = self._detection_counts
        if species is not None:
            ids = np.flatnonzero(results.animal_indices >= 0)
            ids = ids[results.animal_species[results.animal_indices[ids]] == species]
            counts = np.bincount(results.find_frame_offsets(ids), minlength=len(results.frames))
        group_size = min(float(counts @ counts) / max(int(counts.sum()), 1), _MAX_GROUP_SIZE)
        sizes = np.where(counts >= _CROWDED_MIN_COUNT, counts / self._part_counts, group_size)[self._frame_offsets]
        return [max(1.0, _CLUSTER_FRACTION * float(sizes[stratum].sum()) / max(len(stratum), 1)) for stratum in strata]

    def _select_low_score_parts(self, parts: NDArray[np.intp]) -> NDArray[np.intp]:
        """Misses concentrate in the frames whose detections have a low mean score."""
        offsets = self._frame_offsets[parts]
        score_sums = np.r_[0, np.cumsum(self._results.detection_scores, dtype=np.float64)]
        starts = np.array([self._results.frames[offset].first_detection_id for offset in offsets], np.intp)
        counts = self._detection_counts[offsets]
        mean_scores = (score_sums[starts + counts] - score_sums[starts]) / counts
        return parts[np.argsort(mean_scores, kind="stable")[: ceil(_LOW_SCORE_FRACTION * len(parts))]]

    @cached_property
    def _allocation_order(self) -> NDArray[np.intp]:
        """Interleaves the concatenated strata, so that every prefix is a Neyman allocation by the cluster sizes."""
        deviations = self.get_cluster_sizes(self.strata)
        deviations[_CROWDED_LOW_SCORE] *= _LOW_SCORE_SAMPLING_RATIO
        keys = []
        for stratum, deviation in zip(self.strata, deviations, strict=True):
            ranks = np.arange(len(stratum))
            proportional_keys = (ranks + 0.5) / deviation / len(stratum)
            keys.append(np.where(ranks < MIN_FRAMES_PER_STRATUM, ranks - MIN_FRAMES_PER_STRATUM, proportional_keys))
        return np.argsort(np.concatenate(keys), kind="stable")


def _derive_seed(frames: Sequence[StoredFrame]) -> int:
    """A stored format: any change to the hashed text reorders the sample of every unfinished review."""
    text = f"[({frames[0].row.image!r}, {frames[0].row.detection_count})]" if frames else "[]"
    return zlib.crc32(text.encode())


def _sort_strata(labels: NDArray[np.int64], stratum_count: int, keys: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    order = np.argsort(keys)
    return [order[labels[order] == label] for label in range(stratum_count)]
