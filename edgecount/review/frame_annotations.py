"""The annotations of one frame: its detections, and the animals projected into it from other frames."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.spatial import cKDTree

from edgecount.geometry import GroundPoints, Points
from edgecount.results import FlightResults, StoredFrame
from edgecount.review.sampling import is_inside_box
from edgecount.review.state import ReviewState

_DEFAULT_ANIMAL_PX = 12.0
_NEIGHBOUR_COUNT = 5  # residuals whose median corrects a projected point
_PROJECTION_MARGIN = 0.05  # outside the frame, as a fraction of its longer side

AnnotationKind = Literal["detected", "projected", "approximate", "tentative", "added"]


@dataclass(frozen=True)
class Annotation:
    """One marker in a frame, in the pixels of the EXIF-oriented image.

    Attributes:
        kind: "detected" in this frame and counted; "projected" from another frame; "approximate", counted in another
            frame and at an unreliable position in this one, because animals move or the ground is steep; "tentative",
            detected in this frame on a track that the census did not confirm; or "added" by the reviewer.
        id: The ID of the detection, or of the decision if `is_addition`.
        species: An index into `ReviewState.species_names`, or REJECTED.
        wh: The box size, or None for a point.
        is_addition: True for "added", and for an "approximate" annotation that was added in another frame.
    """

    kind: AnnotationKind
    id: int
    xy: list[float]
    species: int
    wh: list[float] | None = None
    is_addition: bool = False


def get_frame_animal_px(results: FlightResults, frame: StoredFrame) -> float:
    """Returns the length of an animal in `frame`, in pixels: the measured one, else the model's, else a default."""
    return float(frame.row.animal_px or (results.metadata.model or {}).get("animal_px") or _DEFAULT_ANIMAL_PX)


class FrameAnnotations:
    """Projects the animals of `state` into `frame`.

    The georeference has an error of a few pixels. The reprojection residuals of the frame's own detections correct it.
    """

    def __init__(self, state: ReviewState, frame: StoredFrame) -> None:
        self._state = state
        self._results = state.results
        self._frame = frame
        self._animals = self._results.animal_indices[frame.detection_ids]
        is_counted = self._animals >= 0
        detected_xy = self._results.detection_xy[frame.detection_ids][is_counted].astype(np.float64)
        projected_xy = self._project_points(self._results.animal_points[self._animals[is_counted]])
        is_valid = np.isfinite(projected_xy[:, 0])
        self._anchor_xy = projected_xy[is_valid]
        self._residuals = (detected_xy - projected_xy)[is_valid]

    def project_additions(self) -> Points:
        """Returns (additions, 2) pixel coordinates; NaN for those outside the frame."""
        is_in_frame = self._state.added_frames == self._frame.row.frame_index
        xy = self._project_with_correction(self._state.added_ground_points) if self._results.has_census else np.nan
        return np.where(is_in_frame[:, None], self._state.added_xy, xy)

    def list_annotations(self) -> list[Annotation]:
        """Returns the additions, then the frame's detections, then the animals projected from other frames."""
        state = self._state
        results = self._results
        frame = self._frame
        animal_px = get_frame_animal_px(results, frame)
        is_accurate = self._is_projection_accurate(animal_px)
        added_xy = self.project_additions()
        annotations = []
        kind: AnnotationKind
        for index, (addition_id, addition) in enumerate(state.additions.items()):
            if np.isfinite(added_xy[index, 0]):
                kind = "added" if is_accurate or addition.frame_index == frame.row.frame_index else "approximate"
                wh = [addition.w, addition.h] if addition.w and addition.h else None
                species = int(state.added_species[index])
                annotations.append(Annotation(kind, addition_id, added_xy[index].tolist(), species, wh, True))
        detections = results.read_detections(frame)
        for index, (xy, wh) in enumerate(zip(detections.xy.tolist(), detections.wh.tolist(), strict=True)):
            animal = self._animals[index]
            if animal >= 0:
                kind = "detected"
            elif frame.row.census_status == "owned":  # this ground is assigned to a nearer keyframe
                kind = "approximate"
            elif (np.abs(added_xy - xy).max(axis=1) < animal_px / 3).any():
                continue  # an addition replaces it
            else:
                kind = "tentative"
            species = int(state.current_species[animal] if animal >= 0 else detections.species[index])
            has_box = wh[0] > 0 and wh[1] > 0
            annotations.append(Annotation(kind, frame.first_detection_id + index, xy, species, wh if has_box else None))
        if results.has_census and len(frame.footprint):
            kind = "projected" if is_accurate else "approximate"
            radius_m = np.abs(frame.footprint - frame.footprint[0]).max()
            nearby_animals = np.flatnonzero(np.abs(results.animal_points - frame.footprint[0]) <= radius_m)
            animals = np.setdiff1d(nearby_animals, self._animals)
            projected_xy = self._project_with_correction(results.animal_points[animals])
            for animal, xy in zip(animals.tolist(), projected_xy.tolist(), strict=True):
                if np.isfinite(xy[0]):
                    species = int(state.current_species[animal])
                    annotations.append(Annotation(kind, int(results.best_detection_ids[animal]), xy, species))
        return annotations

    def _is_projection_accurate(self, animal_px: float) -> bool:
        """Whether neighbouring residuals agree well enough for a projected point to fall on its animal."""
        if self._frame.row.census_status != "registered" or len(self._anchor_xy) < 2:
            return False
        nearest = cKDTree(self._anchor_xy).query(self._anchor_xy, 2)[1][:, 1]
        return bool(np.quantile(np.hypot(*(self._residuals - self._residuals[nearest]).T), 0.75) < animal_px / 2)

    def _project_with_correction(self, points: GroundPoints) -> Points:
        xy = self._project_points(points)
        is_valid = np.isfinite(xy[:, 0])
        if len(self._anchor_xy) and is_valid.any():
            ranks = np.arange(min(_NEIGHBOUR_COUNT, len(self._anchor_xy))) + 1
            xy[is_valid] += np.median(self._residuals[cKDTree(self._anchor_xy).query(xy[is_valid], ranks)[1]], axis=1)
        return np.where(is_inside_box(xy, (0, 0, *self._frame.size_wh))[:, None], xy, np.nan)

    def _project_points(self, points: GroundPoints) -> Points:
        """Returns pixel coordinates in the EXIF-oriented image; NaN beyond _PROJECTION_MARGIN."""
        xy = np.full((len(points), 2), np.nan)
        if (georeference := self._frame.georeference) and self._results.has_census:
            undistorted_xy = georeference.ground_to_image(points)
            margin_px = _PROJECTION_MARGIN * max(self._frame.size_wh)
            is_visible = georeference.camera.contains_points(undistorted_xy, -margin_px)
            xy[is_visible] = georeference.camera.distort_points(undistorted_xy[is_visible])
        return xy
