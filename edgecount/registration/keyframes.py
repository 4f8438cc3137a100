"""Keyframes, and the index that retrieves them by ground position or by appearance."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import ceil, log2

import numpy as np

from edgecount.geometry import Georeference
from edgecount.registration.features import Features
from edgecount.registration.homography import ImageTransform
from edgecount.registration.place_recognition import PlaceIndex
from edgecount.registration.pose_graph import PoseGraphEdge
from edgecount.utils import KeyframeCache

_MAX_COVISIBLE_KEYFRAMES = 60
_CELL_CAPACITY = 4 * _MAX_COVISIBLE_KEYFRAMES
_MAX_ANCHOR_DISTANCE = 20  # in keyframes: without positions, an overlap predicted across more is unreliable

Anchors = dict[int, Georeference]  # a frame's pose in the ground coordinates of other keyframes, by their IDs


@dataclass(frozen=True)
class Keyframe:
    """A frame that takes part in registration and tracking.

    Attributes:
        id: Consecutive, from 0.
        clock_s: The exposure time on the flight's clock.
        georeference: The online estimate.
        telemetry_georeference: From the telemetry alone, if that has the position, the scale and the heading.
    """

    id: int
    clock_s: float
    georeference: Georeference
    telemetry_georeference: Georeference | None = None

    @cached_property
    def diameter_m(self) -> float:
        """The diameter of the circle about the georeference's `centre` that encloses the footprint."""
        return 2 * float(np.abs(self.georeference.footprint - self.georeference.centre).max(initial=0.5))

    @property
    def grid_level(self) -> int:
        """The first level of the spatial hash whose cells, `2**level` metres wide, are as wide as the footprint."""
        return ceil(log2(self.diameter_m))

    def is_near_anchor(self, anchor_id: int) -> bool:
        """Test whether dead reckoning from an anchor keyframe to this one is reliable."""
        return abs(self.id - anchor_id) <= _MAX_ANCHOR_DISTANCE

    def fit_edge(self, target_id: int, target: Georeference, transform: ImageTransform) -> PoseGraphEdge | None:
        """Return the pose graph edge from this keyframe to the later one that `transform` maps it to."""
        return PoseGraphEdge.from_transform((self.id, target_id), self.georeference, target, transform)


@dataclass(frozen=True)
class CovisibleKeyframe:
    """An earlier keyframe that overlaps the current one.

    Attributes:
        keyframe: The earlier keyframe.
        current_georeference: The current frame's predicted pose in the earlier keyframe's ground coordinates.
        transform: From its pixels to the current frame's. None if registration failed or was not attempted.
        is_attempted: Whether feature registration was attempted.
        is_pose_consistent: Whether the telemetry, if any, agrees with `transform`.
        is_from_animals: Whether keypoints failed, so that `transform`, if any, is from point pattern matching.
        is_dead_reckoned: Whether `current_georeference` depends on a long chain of edges without positions.
    """

    keyframe: Keyframe
    current_georeference: Georeference
    transform: ImageTransform | None = None
    is_attempted: bool = False
    is_pose_consistent: bool = False
    is_from_animals: bool = False
    is_dead_reckoned: bool = False


class KeyframeIndex:
    """The retained keyframes in a multi-level spatial hash, whose query time is independent of the flight's length.

    Attributes:
        keyframes: By ID.
        features: By keyframe ID. Evicted entries are read back with `load_features`.
        last: The keyframe that was added last.
    """

    def __init__(self, load_features: Callable[[int], Features]) -> None:
        self.keyframes: dict[int, Keyframe] = {}
        self.features = KeyframeCache(load_features)
        self.last: Keyframe | None = None
        self._cells: dict[tuple[int, int, int], deque[Keyframe]] = defaultdict(lambda: deque(maxlen=_CELL_CAPACITY))
        self._levels: set[int] = set()
        self._place_index = PlaceIndex()
        self._unindexed_ids: list[int] = []  # the place index is built on its first query

    def add_keyframe(self, keyframe: Keyframe) -> None:
        self._levels.add(keyframe.grid_level)
        self._cells[_get_cell(keyframe.georeference.centre, keyframe.grid_level)].append(keyframe)
        self.last = self.keyframes[keyframe.id] = keyframe
        self._unindexed_ids.append(keyframe.id)

    def query_by_anchors(self, keyframe: Keyframe, anchors: Anchors) -> dict[int, int]:
        """Map the ID of each nearby keyframe, except the previous one, to the ID of the anchor nearest in time."""
        candidates = []
        for anchor_id, anchor in anchors.items():
            nearby = self._query_cells(replace(keyframe, georeference=anchor), anchor_id)
            candidates += [(abs(other.id - anchor_id), anchor_id, other.id) for other in nearby]
        anchor_ids: dict[int, int] = {}
        for _, anchor_id, other_id in sorted(candidates, key=lambda candidate: candidate[:2]):
            if other_id != keyframe.id - 1 and len(anchor_ids) < _MAX_COVISIBLE_KEYFRAMES:
                anchor_ids.setdefault(other_id, anchor_id)
        return anchor_ids

    def _query_cells(self, query: Keyframe, anchor_id: int) -> list[Keyframe]:
        """Return the keyframes whose enclosing circles meet the query's, nearest in ID to `anchor_id` first."""
        centre = query.georeference.centre
        nearby = []
        for level in self._levels:
            _, column, row = _get_cell(centre, level)
            radius = min(4, ceil((1 + 2 ** (query.grid_level - level)) / 2))
            for column_step, row_step in product(range(-radius, radius + 1), repeat=2):
                for other in self._cells.get((level, column + column_step, row + row_step), ()):
                    if abs(other.georeference.centre - centre) < (other.diameter_m + query.diameter_m) / 2:
                        nearby.append(other)
        return sorted(nearby, key=lambda other: abs(other.id - anchor_id))[:_MAX_COVISIBLE_KEYFRAMES]

    def query_by_appearance(self, features: Features) -> list[Keyframe]:
        """Return the loop closure candidates, best first."""
        for keyframe_id in self._unindexed_ids:
            self._place_index.add_keyframe(keyframe_id, self.features.peek(keyframe_id))
        self._unindexed_ids.clear()
        return [self.keyframes[keyframe_id] for keyframe_id in self._place_index.rank_keyframes(features)]


def _get_cell(point: complex, level: int) -> tuple[int, int, int]:
    return level, int(point.real // 2**level), int(point.imag // 2**level)
