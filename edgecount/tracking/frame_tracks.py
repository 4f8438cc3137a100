"""The tracks within one frame: mutable during association, and then stored with the keyframe."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from edgecount.geometry import Camera, Points
from edgecount.registration import Anchors, ImageTransform, Keyframe, NamedArrays, Resolution, compare_resolutions
from edgecount.tracking.track_table import TrackIds

_GRID_SHAPE = (49, 65)  # rows and columns of the visibility grid
_UNIT_GRID_XY = np.mgrid[0 : 1 : _GRID_SHAPE[0] * 1j, 0 : 1 : _GRID_SHAPE[1] * 1j][::-1].reshape(2, -1).T


@dataclass(frozen=True)
class KeyframeTracks:
    """Every track within a keyframe, whether detected there or not.

    Attributes:
        track_ids: (N,) IDs, which may have been merged since.
        xy: (N, 2) positions in undistorted pixels.
        visible_counts: The visibility grid: how many voting frames, including this one, have shown each node.
        linked_keyframe_ids: The keyframes whose tracks were propagated to this one, directly or indirectly.
        grid_resolutions: The log resolution of the frames in `visible_counts`.
        resolution: This keyframe's log resolution.
        detection_count: The number of leading entries of `track_ids` and `xy` that are detections.
    """

    track_ids: TrackIds
    xy: Points
    visible_counts: NDArray[np.float32]
    linked_keyframe_ids: frozenset[int]
    grid_resolutions: NDArray[np.float32]
    resolution: float
    detection_count: int

    @property
    def detection_xy(self) -> Points:
        return self.xy[: self.detection_count]

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> "KeyframeTracks":
        """Deserialize the result of `to_arrays`. Version 0.2.0 did not store the last three fields."""
        fields = arrays["ids"], arrays["xy"], arrays["looks"], frozenset(arrays["kin"].tolist())
        grid_resolutions = arrays.get("levels", np.full(_GRID_SHAPE, np.nan, np.float32))
        detection_count = int(arrays.get("detection_count", len(arrays["ids"])))
        return cls(*fields, grid_resolutions, float(arrays.get("level", np.nan)), detection_count)

    def to_arrays(self) -> NamedArrays:
        arrays = {"ids": self.track_ids, "xy": self.xy, "looks": self.visible_counts}
        arrays |= {"kin": np.array(sorted(self.linked_keyframe_ids)), "levels": self.grid_resolutions}
        return {**arrays, "level": self.resolution, "detection_count": self.detection_count}


class FrameTracks:
    """The current frame during association.

    Attributes:
        xy: (N, 2) undistorted pixels: the detections, followed by the propagated tracks that the frame missed.
        track_ids: (N,) IDs, or -1 for a detection that is not yet associated.
        gate_px: The association gate for a stationary animal.
        visible_counts: For each detection and then each node of `grid_xy`, the voting frames that have shown it.
        resolutions: The log resolution of the frames in `visible_counts`.
        is_covered: For each detection, whether an associated keyframe shows its position.
        associated_ids: The keyframes whose tracks have been propagated to this frame.
        ground_transforms: From the keyframes that registered by something fixed to the ground.
        anchors: This frame's pose relative to those keyframes. Empty until nearest-keyframe assignment.
    """

    def __init__(self, keyframe: Keyframe, detection_xy: Points, gate_px: float, resolution: Resolution) -> None:
        self.keyframe = keyframe
        self.camera = keyframe.georeference.camera
        self.xy = self.detection_xy = detection_xy
        self.detection_count = len(detection_xy)
        self.track_ids = np.full(len(detection_xy), -1)
        self.gate_px = gate_px
        self.resolution = resolution
        self.grid_xy = _UNIT_GRID_XY * self.camera.size_wh
        self.visible_counts = np.zeros(len(detection_xy) + len(self.grid_xy))
        self.resolutions = np.full(len(self.visible_counts), np.nan)
        self.is_covered = np.zeros(len(detection_xy), bool)
        self.associated_ids: set[int] = set()
        self.ground_transforms: list[tuple[Keyframe, ImageTransform]] = []
        self.anchors: Anchors = {}

    def select_uncovered_detections(self) -> NDArray[np.bool_]:
        """Select the unassociated detections on ground that no associated keyframe shows."""
        return (self.track_ids[: self.detection_count] < 0) & ~self.is_covered

    def inherit_visibility(self, other: KeyframeTracks, camera: Camera, sample_xy: Points) -> None:
        """Take the counts of `other` where they have a higher resolution, or are larger at the same resolution.

        Args:
            other: An associated keyframe's tracks.
            camera: That keyframe's camera.
            sample_xy: This frame's detections and then its grid nodes, in that keyframe's pixels.
        """
        is_inside = camera.contains_points(sample_xy, -1e-3)
        if compare_resolutions(self.resolution.log_px_per_m, other.resolution) <= 0:
            self.is_covered |= is_inside[: self.detection_count]
        coordinates = ((sample_xy / camera.size_wh)[:, ::-1] * np.subtract(_GRID_SHAPE, 1)).T
        visible_counts = map_coordinates(other.visible_counts, coordinates, order=1, mode="nearest")
        resolutions = map_coordinates(other.grid_resolutions, coordinates, order=0, mode="nearest")
        ranks = compare_resolutions(resolutions, self.resolutions)
        is_better = is_inside & ((ranks > 0) | ((ranks == 0) & (visible_counts > self.visible_counts)))
        self.visible_counts[is_better] = visible_counts[is_better]
        self.resolutions[is_better] = resolutions[is_better]

    def to_keyframe_tracks(self, is_pruned: NDArray[np.bool_], linked_ids: frozenset[int]) -> KeyframeTracks:
        """Return the stored form, without the pruned tracks that the frame did not detect."""
        is_retained = ~is_pruned | (np.arange(len(self.xy)) < self.detection_count)
        visible_counts = self.visible_counts[self.detection_count :].astype(np.float32).reshape(_GRID_SHAPE)
        resolutions = self.resolutions[self.detection_count :].astype(np.float32).reshape(_GRID_SHAPE)
        fields = self.track_ids[is_retained], self.xy[is_retained], visible_counts, linked_ids, resolutions
        return KeyframeTracks(*fields, self.resolution.log_px_per_m, self.detection_count)
