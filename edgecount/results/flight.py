"""Random access to what a run counted, for the review and for estimates."""

from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.geometry import GroundPoints
from edgecount.results.aggregates import AnimalTable
from edgecount.results.coverage import build_polygon
from edgecount.results.frames import StoredFrame, iter_observations, iter_stored_frames
from edgecount.storage import FlightDatabase
from edgecount.structures import Detections

_BORDER_FRACTION = 0.05  # of a frame's shorter side


class FlightResults:
    """A run's animals, in memory. Without a census, each detection is one animal.

    Attributes:
        frames: The examined frames; of a census, only those that are in it.
        frame_offsets: The offset in `frames` of each frame index.
        projection: Of the census. None without a census, where each frame has its own, or without positions.
        detection_xy: (D, 2) pixel coordinates, by detection ID. ID 0 is unused.
        detection_scores: (D,) by detection ID.
        animal_indices: (D,) by detection ID; -1 for a detection that is not counted.
        animal_species: (A,) species indices.
        animal_points: (A,) ground points; NaN without a census.
        first_detection_ids: (A,) the earliest detection of each animal.
        best_detection_ids: (A,) the detection with the highest score, away from the frame's border if possible.
    """

    def __init__(self, database: FlightDatabase) -> None:
        self._database = database
        self.metadata = database.read_metadata()
        self.species_names = database.read_species_names()
        self.has_census = self.metadata.has_census
        all_frames = list(iter_stored_frames(database))
        self.frames = [frame for frame in all_frames if frame.row.census_status or not self.has_census]
        self.frame_offsets = {frame.row.frame_index: offset for offset, frame in enumerate(self.frames)}
        projections = (frame.projection for frame in self.frames if frame.projection)
        self.projection = next(projections, None) if self.has_census else None
        self._first_ids_by_frame = np.array([frame.first_detection_id for frame in self.frames], np.int64)

        id_count = all_frames[-1].detection_ids.stop if all_frames else 1
        self.animal_indices = np.full(id_count, -1, np.int64)
        self.detection_scores = np.zeros(id_count, np.float32)
        self.detection_xy = np.zeros((id_count, 2), np.float32)
        detection_species = np.zeros(id_count, np.int64)
        is_interior = np.zeros(id_count, bool)
        animals = AnimalTable(database.read_animals())
        for observations in iter_observations(database, self.frames):
            frame, detections = observations.frame, observations.detections
            self.detection_xy[frame.detection_ids] = detections.xy
            self.detection_scores[frame.detection_ids] = detections.score
            detection_species[frame.detection_ids] = detections.species
            border_distances_px = np.minimum(detections.xy, frame.size_wh - detections.xy).min(axis=1)
            is_interior[frame.detection_ids] = border_distances_px > _BORDER_FRACTION * min(frame.size_wh)
            if self.has_census and frame.georeference and observations.track_ids is not None:
                self.animal_indices[frame.detection_ids] = animals.find_indices(observations.track_ids)
                animals.add_observations(observations, should_use_positions=frame.projection == self.projection)
        if not self.has_census:
            self.animal_indices[1:] = np.arange(id_count - 1)
        self.animal_species = animals.species if self.has_census else detection_species[1:]
        self.animal_points = animals.ground_points if self.has_census else np.full(id_count - 1, np.nan, complex)

        counted_ids = np.flatnonzero(self.animal_indices >= 0)
        self.first_detection_ids = self._select_last_per_animal(counted_ids[::-1])
        ranking = np.lexsort((self.detection_scores[counted_ids], is_interior[counted_ids]))
        self.best_detection_ids = self._select_last_per_animal(counted_ids[ranking])

    def get_frame(self, frame_index: int) -> StoredFrame:
        return self.frames[self.frame_offsets[frame_index]]

    def find_frame_offsets(self, detection_ids: int | NDArray[np.int64]) -> NDArray[np.intp]:
        """Return the offset in `frames` of each detection's frame."""
        return np.asarray(np.searchsorted(self._first_ids_by_frame, detection_ids, "right") - 1)

    def read_detections(self, frame: StoredFrame) -> Detections:
        """Return the detections of `frame`, with their boxes. The database must still be open."""
        return self._database.read_detections(frame.row, frame.first_detection_id)

    def count_covering_frames(self, points: GroundPoints) -> np.ndarray:
        """Return the number of census frames whose footprints contain each of `points`; at least 1."""
        if not self.has_census:
            return np.ones(len(points))
        point_indices, _ = self._footprint_tree.query(shapely.points(points.real, points.imag), "intersects")
        return np.maximum(np.bincount(point_indices, minlength=len(points)), 1)

    @cached_property
    def _footprint_tree(self) -> shapely.STRtree:
        return shapely.STRtree([build_polygon(frame.footprint) for frame in self.frames])

    def _select_last_per_animal(self, detection_ids: NDArray[np.intp]) -> NDArray[np.int64]:
        selected_ids = np.zeros(len(self.animal_species), np.int64)
        selected_ids[self.animal_indices[detection_ids]] = detection_ids  # of repeated indices, the last one wins
        return selected_ids
