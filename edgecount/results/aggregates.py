"""The accumulators that compute everything the output files need from one pass over a run's observations."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import GroundPoints, LocalProjection
from edgecount.results.frames import FrameObservations, StoredFrame
from edgecount.storage import FlightDatabase

if TYPE_CHECKING:
    from edgecount.results.coverage import GroundCoverage

_MAX_TRAJECTORY_GAP_S = 60.0  # between two frames; the path across a longer gap is unknown


class MappedDetections(NamedTuple):
    points: GroundPoints
    species: NDArray[np.int64]
    scores: NDArray[np.float64]
    frame_indices: NDArray[np.int64]


class MapLayers:
    """Accumulates georeferenced frames in the projection of the first one."""

    def __init__(self, is_exact: bool, detection_stride: int) -> None:
        """Start with no frames.

        Args:
            is_exact: Whether to reproject exactly. A shift and a rotation are faster, and suffice for display.
            detection_stride: One detection in this many is kept.
        """
        self._is_exact = is_exact
        self.detection_stride = detection_stride
        self.projection: LocalProjection | None = None
        self.outlines: list[GroundPoints] = []
        self.outline_frame_indices: list[int] = []
        self._detection_batches: list[MappedDetections] = []

    def add_footprints(self, frame: StoredFrame) -> None:
        self.projection = self.projection or frame.projection
        outlines = frame.examined_footprints
        self.outlines += [self._reproject(outline, frame) for outline in outlines]
        self.outline_frame_indices += [frame.row.frame_index] * len(outlines)

    def add_detections(self, observations: FrameObservations) -> None:
        """Selections are copied, since a view would keep the frame's whole arrays in memory."""
        frame, detections = observations.frame, observations.detections
        selection = slice(-frame.first_detection_id % self.detection_stride, None, self.detection_stride)
        points = self._reproject(observations.ground_estimates[0][selection], frame)
        species, scores = detections.species[selection].copy(), detections.score[selection].copy()
        frame_indices = np.full(len(points), frame.row.frame_index)
        self._detection_batches.append(MappedDetections(points, species, scores, frame_indices))

    def concatenate_detections(self) -> MappedDetections:
        return MappedDetections._make(map(np.concatenate, zip(*self._detection_batches, strict=True)))

    def _reproject(self, points: GroundPoints, frame: StoredFrame) -> GroundPoints:
        source, target = frame.projection, self.projection
        assert source and target
        if source == target:
            return points.copy()
        if self._is_exact:
            return target.lat_lon_to_ground(*source.ground_to_lat_lon(points).T)
        origin, rotation = target.project_with_convergence(source.lat_deg, source.lon_deg)
        return origin + rotation * points


class AnimalTable:
    """(N,) arrays in which animal number n has index n - 1.

    Attributes:
        species: Species indices.
        observation_counts: The number of detections of each animal.
        first_frame_indices: The first frame in which each animal was detected.
        errors_m: Position errors; NaN for an animal with no position.
    """

    def __init__(self, counted_tracks: NDArray[np.int64]) -> None:
        """`counted_tracks` is the result of `FlightDatabase.read_animals`."""
        track_ids, animal_numbers, species = counted_tracks.T
        self._index_by_track = np.full(track_ids.max(initial=-1) + 2, -1)  # the last entry is for all higher IDs
        self._index_by_track[track_ids] = animal_numbers - 1
        animal_count = animal_numbers.max(initial=0)
        self.species = np.zeros(animal_count, np.int64)
        self.species[animal_numbers - 1] = species
        self.observation_counts = np.zeros(animal_count, np.int64)
        self.first_frame_indices = np.full(animal_count, np.iinfo(np.int64).max)
        self.errors_m = np.full(animal_count, np.nan)
        self._weighted_sums = np.zeros(animal_count, complex)
        self._weights = np.zeros(animal_count)

    @property
    def ground_points(self) -> GroundPoints:
        """The inverse-variance weighted mean of each animal's observed positions, or NaN if it has none."""
        return np.asarray(self._weighted_sums * (1 / np.where(self._weights, self._weights, np.nan)))

    def find_indices(self, track_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the animal index of each track, or -1 for a track that is not counted."""
        return np.asarray(self._index_by_track[track_ids.clip(max=len(self._index_by_track) - 1)])

    def add_observations(self, observations: FrameObservations, *, should_use_positions: bool) -> None:
        if observations.track_ids is None:
            return
        indices = self.find_indices(observations.track_ids)
        counted_indices = indices[indices >= 0]
        np.add.at(self.observation_counts, counted_indices, 1)
        frame_index = observations.frame.row.frame_index
        self.first_frame_indices[counted_indices] = np.minimum(self.first_frame_indices[counted_indices], frame_index)
        if not should_use_positions:
            return
        points, errors_m = observations.ground_estimates
        is_located = (indices >= 0) & np.isfinite(points)
        indices, points, errors_m = indices[is_located], points[is_located], errors_m[is_located]
        weights = errors_m**-2
        np.add.at(self._weighted_sums, indices, weights * points)
        np.add.at(self._weights, indices, weights)
        # The GPS error is common to all observations of an animal, so averaging does not reduce it.
        self.errors_m[indices] = np.fmin(self.errors_m[indices], errors_m)


class RunAggregates:
    """Accumulators for the results of `iter_observations`. The properties are valid once every frame has been added.

    Attributes:
        animals: None if the run has no census.
        counts_by_frame: The number of detections of each species, by the index of each examined frame.
        unlocated_detection_count: The number of detections with no geographic position.
    """

    def __init__(self, database: FlightDatabase, max_map_points: int | None = None) -> None:
        """With `max_map_points`, the map is only for display: it is approximate, and its detections are subsampled."""
        self.metadata = database.read_metadata()
        self.species_names = database.read_species_names()
        self.timeline = database.read_timeline()
        self.animals = AnimalTable(database.read_animals()) if self.metadata.has_census else None
        detection_stride = 1 + database.count_detections() // max_map_points if max_map_points else 1
        self.layers = MapLayers(max_map_points is None, detection_stride)
        self.counts_by_frame: dict[int, list[int]] = {}
        self.unlocated_detection_count = 0

    def add_observations(self, observations: FrameObservations) -> None:
        frame, detections = observations.frame, observations.detections
        counts = np.bincount(detections.species, minlength=len(self.species_names))
        self.counts_by_frame[frame.row.frame_index] = counts.tolist()
        if self.animals:
            self.animals.add_observations(observations, should_use_positions=frame.projection is not None)
        if not frame.projection:
            self.unlocated_detection_count += len(detections)
            return
        self.unlocated_detection_count += int(np.isnan(observations.ground_estimates[0]).sum())
        if frame.row.census_status or not self.animals:
            self.layers.add_footprints(frame)
        if not self.animals:
            self.layers.add_detections(observations)

    @cached_property
    def detection_counts(self) -> NDArray[np.int64]:
        """(examined frames, species), in the order of `counts_by_frame`."""
        shape = len(self.counts_by_frame), len(self.species_names)
        return np.array(list(self.counts_by_frame.values()), np.int64).reshape(shape)

    @cached_property
    def trajectory(self) -> list[GroundPoints]:
        """The aircraft's path as segments, between which its position is unknown."""
        if not self.layers.projection:
            return []
        points = self.layers.projection.lat_lon_to_ground(self.timeline.lat, self.timeline.lon)
        is_connected = np.isfinite(np.diff(points)) & (np.abs(np.diff(self.timeline.clock_s)) <= _MAX_TRAJECTORY_GAP_S)
        segments = np.split(points, np.flatnonzero(~is_connected) + 1)
        return [segment for segment in segments if len(segment) > 1 and (segment != segment[0]).any()]

    @cached_property
    def coverage(self) -> GroundCoverage | None:
        """None unless the run has a census with geographic positions."""
        if not (self.animals and self.layers.projection):
            return None
        from edgecount.results.coverage import GroundCoverage  # `count` must not import Shapely

        return GroundCoverage(self.layers.projection, self.layers.outlines, self.metadata.boundaries)

    def count_along_timeline(self) -> NDArray[np.int64]:
        """Return (all frames, species) counts: of detections or, in a census, of animals where first detected."""
        frame_indices = self.timeline.frame_indices
        counts = np.zeros((len(frame_indices), len(self.species_names)), np.int64)
        if self.animals:
            rows = np.searchsorted(frame_indices, self.animals.first_frame_indices).clip(max=len(counts) - 1)
            np.add.at(counts, (rows, self.animals.species), 1)
        else:
            counts[np.searchsorted(frame_indices, list(self.counts_by_frame))] = self.detection_counts
        return counts
