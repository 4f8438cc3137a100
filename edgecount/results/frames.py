"""Streaming access to a run's examined frames and their detections."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Camera, Georeference, GroundPoints, LocalProjection, Points
from edgecount.storage import DATABASE_NAME, FlightDatabase, FrameRow
from edgecount.structures import Detections
from edgecount.utils import InputError

_CORNERS_FROM_XYXY = [[0, 1], [2, 1], [2, 3], [0, 3]]


@dataclass(frozen=True)
class StoredFrame:
    """An examined frame. Ground points are complex metres, east + i·north, in the frame's projection."""

    row: FrameRow
    georeference: Georeference | None
    first_detection_id: int  # the frame's other detections follow consecutively

    @property
    def detection_ids(self) -> slice:
        return slice(self.first_detection_id, self.first_detection_id + (self.row.detection_count or 0))

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.row.width_px or 0, self.row.height_px or 0

    @property
    def offset_xy(self) -> tuple[int, int]:
        """The offset of a window in its orthomosaic, in pixels."""
        return self.row.left_px or 0, self.row.top_px or 0

    @property
    def projection(self) -> LocalProjection | None:
        """None if the frame has no geographic position."""
        return self.georeference.projection if self.georeference else None

    @cached_property
    def footprint(self) -> GroundPoints:
        return self.georeference.footprint if self.georeference else np.empty(0, complex)

    @property
    def examined_footprints(self) -> list[GroundPoints]:
        """The ground outline of each region that the detector examined."""
        regions_xyxy = json.loads(self.row.examined_regions) if self.row.examined_regions else None
        if regions_xyxy in (None, [[0, 0, *self.size_wh]]):
            outlines = [self.footprint]
        else:
            outlines = [self.image_to_ground(np.array(xyxy)[_CORNERS_FROM_XYXY]) for xyxy in regions_xyxy]
        return [outline for outline in outlines if len(outline) > 2 and np.isfinite(outline).all()]

    def image_to_ground(self, image_xy: Points) -> GroundPoints:
        """Project (N, 2) pixels of the EXIF-oriented image to (N,) ground points; NaN without a georeference."""
        if self.georeference is None:
            return np.full(len(image_xy), np.nan, complex)
        return self.georeference.image_to_ground(self.georeference.camera.undistort_points(image_xy))


@dataclass(frozen=True)
class FrameObservations:
    """One frame's detections. Their ground positions are computed on first use, once for all consumers."""

    frame: StoredFrame
    detections: Detections
    track_ids: NDArray[np.int64] | None  # (N,); None if the frame is not in the census

    @cached_property
    def ground_estimates(self) -> tuple[GroundPoints, NDArray[np.float64]]:
        """The (N,) ground points and their (N,) position errors in metres. The frame must have a georeference."""
        georeference = self.frame.georeference
        assert georeference
        undistorted_xy = georeference.camera.undistort_points(self.detections.xy)
        return georeference.image_to_ground(undistorted_xy), georeference.estimate_errors_m(undistorted_xy)


def open_results(directory: Path) -> FlightDatabase:
    """Open the database of the run in `directory`. An interrupted run's census is not finalized.

    Raises:
        InputError: `directory` has no readable `flight.db`.
    """
    if not (directory / DATABASE_NAME).is_file():
        nested_paths = sorted(directory.glob(f"*/{DATABASE_NAME}"))
        hint = f"one flight, such as {nested_paths[-1].parent}" if nested_paths else "the output directory of a run"
        raise InputError(f"{directory}: contains no {DATABASE_NAME}; specify {hint}")
    return FlightDatabase.open(directory / DATABASE_NAME)


def iter_stored_frames(database: FlightDatabase) -> Iterator[StoredFrame]:
    """Yield the frames of status `used`, in index order."""
    cameras: dict[Camera, Camera] = {}  # equal cameras share one instance, and so its cached outline
    first_detection_id = 1
    for row, georeference in database.iter_examined_frames():
        if georeference:
            georeference = replace(georeference, camera=cameras.setdefault(georeference.camera, georeference.camera))
        yield StoredFrame(row, georeference, first_detection_id)
        first_detection_id += row.detection_count or 0


def iter_observations(
    database: FlightDatabase, frames: Iterable[StoredFrame] | None = None
) -> Iterator[FrameObservations]:
    """Yield the detections of one frame at a time, so that memory does not grow with the length of the run.

    Args:
        database: The run's database.
        frames: The frames to read; by default, all examined frames.

    Raises:
        InputError: Detections are missing from the database.
    """
    for frame in iter_stored_frames(database) if frames is None else frames:
        detections = database.read_detections(frame.row, frame.first_detection_id)
        yield FrameObservations(frame, detections, database.read_track_ids(frame.row, frame.first_detection_id))
