"""Nearest-keyframe assignment: where overlapping frames cannot be associated, the nearest centre counts each point."""

from dataclasses import dataclass, replace

import numpy as np

from edgecount.geometry import Georeference, Points
from edgecount.registration import ImageTransform, Keyframe
from edgecount.tracking.frame_tracks import FrameTracks, KeyframeTracks
from edgecount.tracking.track_table import TrackIds, TrackTable

_MIN_ASSIGNED_FRACTION = 0.1  # of the frame, for its status to report the assignment
_MAX_UNPROPAGATED_FRACTION = 0.1  # of a linked keyframe's tracks
_INTERIOR_MARGIN = 0.12  # of the frame's shorter side


@dataclass(frozen=True)
class KeyframeOverlap:
    """The current frame and an earlier keyframe, related only by their georeferences.

    Attributes:
        table: Receives the distances.
        frame: The current frame's tracks.
        keyframe: The earlier keyframe.
        tracks: Its tracks.
        earlier: Its georeference.
        current: The current frame's georeference, in the same ground coordinates.
    """

    table: TrackTable
    frame: FrameTracks
    keyframe: Keyframe
    tracks: KeyframeTracks
    earlier: Georeference
    current: Georeference

    def assign_overlap(self) -> bool:
        """Make each frame compete for the other's tracks in the overlap.

        A frame that outranks a track's resolution takes that ground at any distance.

        Returns:
            Whether a substantial part of the current frame is nearer to the earlier keyframe's centre.
        """
        frame, tracks, earlier, current = self.frame, self.tracks, self.earlier, self.current
        earlier_ids = self.table.find_roots(tracks.track_ids)
        points, earlier_points = current.image_to_ground(frame.xy), earlier.image_to_ground(tracks.xy)
        is_in_earlier = earlier.contains_ground_points(points)
        is_in_current = current.contains_ground_points(earlier_points)
        count = int(is_in_earlier[: frame.detection_count].sum())
        earlier_count = int(is_in_current[: tracks.detection_count].sum())
        earlier_resolution = replace(frame.resolution, log_px_per_m=tracks.resolution)

        # Each offset is rescaled to the georeference in which the track's `nearest_distance_m` was measured.
        offsets_m = (points - earlier.centre) * frame.keyframe.georeference.scale_rotation / current.scale_rotation
        ranks = earlier_resolution.rank_against(self.table.rows["resolution"][frame.track_ids], earlier_count, count)
        mask = is_in_earlier & ~np.isin(frame.track_ids, earlier_ids)
        self.table.record_competitor(frame.track_ids[mask], np.abs(offsets_m)[mask], ranks[mask])

        original = self.keyframe.georeference
        offsets_m = (earlier_points - current.centre) * original.scale_rotation / earlier.scale_rotation
        ranks = frame.resolution.rank_against(self.table.rows["resolution"][earlier_ids], count, earlier_count)
        mask = is_in_current & ~np.isin(earlier_ids, frame.track_ids)
        self.table.record_competitor(earlier_ids[mask], np.abs(offsets_m)[mask], ranks[mask])

        samples = current.image_to_ground(frame.grid_xy[::7])
        is_nearer_to_earlier = np.abs(samples - earlier.centre) < np.abs(samples - current.centre)
        return bool((is_nearer_to_earlier & earlier.contains_ground_points(samples)).mean() > _MIN_ASSIGNED_FRACTION)

    def update_nearest_distances(self) -> None:
        """Measure each position of a moving track from each of its frames, as `assign_overlap` does from competitors.

        Otherwise `competing_distance_m` is a minimum over more distances than `nearest_distance_m`, and neither flight
        line counts the animals on the seam.
        """
        track_ids, xy, earlier_xy = self._find_common_tracks()
        self.table.record_distances(track_ids, np.abs(self.current.image_to_ground(xy) - self.earlier.centre))
        self.table.record_distances(track_ids, np.abs(self.earlier.image_to_ground(earlier_xy) - self.current.centre))

    def is_transform_consistent(self, transform: ImageTransform) -> bool:
        """Test whether `transform` maps the tracks that both frames already contain onto their current positions."""
        _, xy, earlier_xy = self._find_common_tracks()
        errors_px = np.linalg.norm(transform(earlier_xy) - xy, axis=1)
        return not len(errors_px) or bool(np.median(errors_px) < 2 * self.frame.gate_px)

    def has_unpropagated_tracks(self, predicted: Georeference) -> bool:
        """Test whether many of the keyframe's tracks lie well inside the frame at `predicted`, but are not in it."""
        track_ids = self.table.find_roots(self.tracks.track_ids)
        is_missing = ~np.isin(track_ids, self.frame.track_ids) & ~self.table.should_prune_tracks(track_ids)
        points = self.keyframe.georeference.image_to_ground(self.tracks.xy[is_missing])
        is_inside = predicted.contains_ground_points(points, _INTERIOR_MARGIN * min(predicted.camera.size_wh))
        return bool(is_inside.sum() > _MAX_UNPROPAGATED_FRACTION * len(track_ids))

    def _find_common_tracks(self) -> tuple[TrackIds, Points, Points]:
        """Return the IDs of the tracks in both frames, and their positions in the current and the earlier frame."""
        earlier_ids = self.table.find_roots(self.tracks.track_ids)
        track_ids, indices, earlier_indices = np.intersect1d(self.frame.track_ids, earlier_ids, return_indices=True)
        return track_ids, self.frame.xy[indices], self.tracks.xy[earlier_indices]
