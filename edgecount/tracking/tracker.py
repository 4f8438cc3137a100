"""Multi-object tracking by detection, across overlapping keyframes.

Each keyframe stores every track within it, detected or not, in its own pixel coordinates. Image registration
propagates those tracks to a new frame, where they are associated with its detections. Overlaps that cannot be
associated fall back to nearest-keyframe assignment.
"""

from collections.abc import Callable, Set
from copy import copy

import numpy as np
from numpy.typing import NDArray

from edgecount import registration
from edgecount.geometry import Points
from edgecount.registration import CovisibleKeyframe, ImageTransform, Keyframe, KeyframeRegistration, Resolution
from edgecount.structures import Detections
from edgecount.tracking.association import MAX_TRACKING_GAP_S, AssociationProblem, MotionModel
from edgecount.tracking.frame_tracks import FrameTracks, KeyframeTracks
from edgecount.tracking.overlap_assignment import KeyframeOverlap
from edgecount.tracking.track_table import TrackIds, TrackTable
from edgecount.utils import KeyframeCache

_MIN_GATE_PX = 3.4  # separates birds that are 7 px apart
_GATE_FRACTION = 0.35  # of an animal's length
_MAX_EXTRA_REGISTRATIONS = 3  # per frame
_MIN_TELEMETRY_MATCH_FRACTION = 0.6  # of the animals in an overlap, to accept a transform from the poses alone


class Tracker:
    """Assigns a track ID to each detection.

    Args:
        species_count: The number of classes.
        should_confirm: Whether a track counts only if most of the frames that show it detect it.
        is_marine: Whether the animals swim, and the frames are georeferenced by their telemetry alone.
        load_tracks: Reads a stored keyframe's tracks by its ID.
    """

    def __init__(
        self, species_count: int, should_confirm: bool, is_marine: bool, load_tracks: Callable[[int], KeyframeTracks]
    ) -> None:
        self.table = TrackTable(species_count)
        self.motion = MotionModel(is_marine)
        self.keyframe_tracks = KeyframeCache(load_tracks)
        self._should_confirm = should_confirm
        self._is_marine = is_marine

    def update(
        self, registered: KeyframeRegistration, detections: Detections | None, animal_px: float, resolution: Resolution
    ) -> tuple[TrackIds, bool]:
        """Associate a keyframe's detections with the existing tracks, and create tracks for the others.

        Args:
            registered: The keyframe, and its transforms from the covisible keyframes.
            detections: In the EXIF-oriented image. None if the detector did not run: tracks are then only propagated.
            animal_px: An animal's length in the image.
            resolution: Ranks the frame's votes against those of other frames.

        Returns:
            Each detection's track ID, and whether much of the frame fell back to nearest-keyframe assignment.
        """
        keyframe = registered.keyframe
        covisible = registered.covisible
        xy = keyframe.georeference.camera.undistort_points(detections.xy) if detections else np.empty((0, 2))
        gate_px = max(_MIN_GATE_PX, _GATE_FRACTION * animal_px)
        frame = FrameTracks(keyframe, xy, gate_px, Resolution() if detections is None else resolution)

        # Coarser keyframes come last, since their positions are less accurate.
        for other in sorted(covisible, key=lambda other: self._compare_resolution(frame, other.keyframe) > 0):
            self._associate_covisible(frame, other, is_previous=other is covisible[0])
        self._associate_uncovered(frame, registered)
        inherited_ids = (self.keyframe_tracks[other_id].linked_keyframe_ids for other_id in frame.associated_ids)
        linked_ids = frozenset(frame.associated_ids.union(*inherited_ids)) & {other.keyframe.id for other in covisible}
        if self.motion.is_moving:  # an old keyframe shows other animals
            linked_ids &= {other.keyframe.id for other in covisible if _is_recent(other.keyframe, keyframe)}
        new_indices = np.flatnonzero(frame.track_ids < 0)
        visibility = frame.visible_counts[new_indices], frame.resolutions[new_indices]
        frame.track_ids[new_indices] = self.table.create_tracks(keyframe.id, *visibility)

        is_assigned = False
        if detections is not None:
            self._record_votes(frame, detections, animal_px)
            is_assigned = self._assign_overlaps(frame, covisible, linked_ids)
        is_pruned = self.table.should_prune_tracks(frame.track_ids) & self._should_confirm
        self.keyframe_tracks[keyframe.id] = frame.to_keyframe_tracks(is_pruned, linked_ids)
        if registered.superseded_id is not None:
            self.keyframe_tracks.discard(registered.superseded_id)
        return frame.track_ids[: frame.detection_count], is_assigned

    def select_counted_tracks(self) -> NDArray[np.bool_]:
        """Return the mask, by track ID, of the tracks that count as animals."""
        return self.table.select_counted_tracks(self._should_confirm, self.motion.is_moving_between_frames)

    def _compare_resolution(self, frame: FrameTracks, other: Keyframe) -> int:
        """Return 1 if `frame` is much finer than `other`, -1 if it is much coarser, and otherwise 0."""
        if np.isnan(resolution := frame.resolution.log_px_per_m):  # the tracks need not be loaded
            return 0
        return int(registration.compare_resolutions(resolution, self.keyframe_tracks[other.id].resolution))

    def _align_keyframe(self, frame: FrameTracks, other: CovisibleKeyframe) -> KeyframeOverlap:
        """Choose the most accurate relative pose of the frame and a keyframe that it did not register to.

        GPS drifts slowly, so the anchor nearest in time is the most accurate. If the ground drifts, registration is
        biased, and the telemetry is used alone.
        """
        earlier = other.keyframe
        predicted = other.current_georeference
        source, target = earlier.telemetry_georeference, frame.keyframe.telemetry_georeference
        if not (self.motion.is_ground_drifting and source and target):
            radius_m = earlier.diameter_m / 4
            near_ids = [key for key, anchor in frame.anchors.items() if abs(anchor.nadir - predicted.nadir) < radius_m]
            nearest_id = min([*near_ids, frame.keyframe.id], key=lambda anchor_id: abs(anchor_id - earlier.id))
            source, target = earlier.georeference, frame.anchors.get(nearest_id, predicted)
        return KeyframeOverlap(self.table, frame, earlier, self.keyframe_tracks[earlier.id], source, target)

    def _associate_covisible(self, frame: FrameTracks, other: CovisibleKeyframe, is_previous: bool) -> None:
        """Propagate through the registration. Over water or featureless ground, the poses map the previous frame."""
        earlier = other.keyframe
        keyframe = frame.keyframe
        transform = other.transform
        source, target = earlier.telemetry_georeference, keyframe.telemetry_georeference
        if transform and (other.is_from_animals or not (self.motion.is_ground_drifting and source and target)):
            frame.ground_transforms.append((earlier, transform))
            self._propagate_tracks(frame, earlier, transform, other.is_pose_consistent, np.zeros(2))
        elif is_previous and _is_recent(earlier, keyframe):
            if self._is_marine:
                source, target = earlier.georeference, keyframe.georeference
            if source and target and (predicted := ImageTransform.from_georeferences(source, target)):
                residuals = transform.target_xy - predicted(transform.source_xy) if transform else None
                shift_px = None if residuals is None else np.median(residuals, axis=0)
                self._propagate_tracks(frame, earlier, predicted, self._is_marine or other.is_pose_consistent, shift_px)

    def _associate_uncovered(self, frame: FrameTracks, registered: KeyframeRegistration) -> None:
        """Register more keyframes where the frame has new detections on ground that no associated keyframe shows."""
        if not frame.select_uncovered_detections().any() or self.motion.is_moving_between_frames:
            return
        # Evenly spaced nests also match at wrong offsets, so point patterns are used only where keypoints fail.
        is_from_animals = any(other.is_from_animals for other in registered.covisible[:1])
        should_match_patterns = self.motion.is_ground_drifting or is_from_animals
        xy = frame.detection_xy
        size_wh = frame.camera.size_wh
        candidates = {}
        for other in registered.covisible:
            if other.keyframe.id not in frame.associated_ids and len(self.keyframe_tracks[other.keyframe.id].xy):
                overlap = self._align_keyframe(frame, other)
                mask = overlap.earlier.contains_ground_points(overlap.current.image_to_ground(xy), -0.05 * min(size_wh))
                candidates[other.keyframe.id] = other, mask
        for _ in range(_MAX_EXTRA_REGISTRATIONS):
            is_uncovered = frame.select_uncovered_detections()
            gains = [((mask & is_uncovered).sum(), other_id) for other_id, (_, mask) in candidates.items()]
            gain, other_id = max(gains, default=(0, 0))
            if not gain:
                return
            other, _ = candidates.pop(other_id)
            overlap = self._align_keyframe(frame, other)
            if np.isin(self.table.find_roots(overlap.tracks.track_ids), frame.track_ids).all():
                continue
            should_match_features = not (other.is_attempted or self.motion.is_ground_drifting or self.motion.is_moving)
            transform = registered.register_keyframe(other) if should_match_features else None
            should_use_prior = should_match_patterns and not transform
            if should_use_prior and (prior := ImageTransform.from_georeferences(overlap.earlier, overlap.current)):
                radius_px = overlap.current.search_radius_px
                transform = registration.register_point_patterns(overlap.tracks.xy, xy, size_wh, prior, radius_px)
            if transform and overlap.is_transform_consistent(transform):
                frame.ground_transforms.append((other.keyframe, transform))
                self._propagate_tracks(frame, other.keyframe, transform, False, np.zeros(2))

    def _propagate_tracks(
        self,
        frame: FrameTracks,
        earlier: Keyframe,
        transform: ImageTransform,
        is_pose_consistent: bool,
        ground_shift_px: Points | None,
    ) -> None:
        """Map a keyframe's tracks into the frame and associate them, unless the two frames are inconsistent.

        Args:
            frame: Receives the track IDs, the missed tracks and the visibility counts.
            earlier: The source keyframe.
            transform: From the keyframe's pixels to the frame's.
            is_pose_consistent: Whether the telemetry confirms `transform`.
            ground_shift_px: (2,) the displacement of the registered ground relative to `transform`. None if the
                images did not register, in which case the animals must confirm `transform`.
        """
        tracks = self.keyframe_tracks[earlier.id]
        earlier_camera = earlier.georeference.camera
        elapsed_s = abs(frame.keyframe.clock_s - earlier.clock_s)
        gsd_m = frame.keyframe.georeference.gsd_m or np.inf
        motion_gate_px = self.motion.compute_motion_gate_px(elapsed_s, gsd_m, frame.gate_px)
        track_xy = transform(tracks.xy)
        is_near = frame.camera.contains_points(track_xy, -motion_gate_px)
        track_ids, unique_indices = np.unique(self.table.find_roots(tracks.track_ids)[is_near], return_index=True)
        track_xy = track_xy[is_near][unique_indices]
        inverse = transform.invert()
        earlier_xy = inverse(frame.xy)
        overlap_indices = np.flatnonzero(earlier_camera.contains_points(earlier_xy, -motion_gate_px))
        counts = frame.camera.contains_points(track_xy).sum(), earlier_camera.contains_points(earlier_xy).sum()
        problem = AssociationProblem(
            track_xy=track_xy,
            detection_xy=frame.xy[overlap_indices],
            is_last_hit=self.table.rows["is_last_hit"][track_ids],
            is_revisited=earlier_camera.contains_points(earlier_xy[overlap_indices], motion_gate_px),
            max_match_count=int(min(counts)),
            elapsed_s=elapsed_s,
            gsd_m=gsd_m,
            gate_px=frame.gate_px,
            motion_gate_px=motion_gate_px,
            ground_shift_px=ground_shift_px,
        )

        motion = copy(self.motion)
        track_xy, matches, is_consistent = motion.associate(problem)
        # False positives never match. They must not break a link that the poses confirm, or they would accumulate.
        is_trusted = is_pose_consistent and elapsed_s <= MAX_TRACKING_GAP_S
        has_enough_matches = len(matches) >= _MIN_TELEMETRY_MATCH_FRACTION * max(problem.max_match_count, 1)
        if ground_shift_px is None and not (is_trusted or has_enough_matches):
            return
        if self._compare_resolution(frame, earlier):  # a difference of resolution is no evidence of motion
            is_trusted = False
        else:
            self.motion = motion
        if not (is_consistent or is_trusted):
            return

        frame.associated_ids.add(earlier.id)
        matches = matches[~np.isin(track_ids[matches[:, 0]], frame.track_ids)]  # a newer keyframe's match has priority
        indices = overlap_indices[matches[:, 1]]
        matched_ids = track_ids[matches[:, 0]]
        current_ids = frame.track_ids[indices]
        is_duplicate = (current_ids >= 0) & ~np.isin(current_ids, track_ids) & (not self.motion.is_moving)
        self.table.merge_tracks(current_ids[is_duplicate], matched_ids[is_duplicate])
        frame.track_ids[indices] = np.where(current_ids < 0, matched_ids, current_ids)
        is_missed = frame.camera.contains_points(track_xy) & ~np.isin(self.table.find_roots(track_ids), frame.track_ids)
        frame.xy = np.vstack([frame.xy, track_xy[is_missed]])
        frame.track_ids = np.r_[frame.track_ids, track_ids[is_missed]]
        grid_xy = inverse(frame.grid_xy, should_ignore_parallax=True)
        frame.inherit_visibility(tracks, earlier_camera, np.vstack([earlier_xy[: frame.detection_count], grid_xy]))

    def _record_votes(self, frame: FrameTracks, detections: Detections, animal_px: float) -> None:
        """Record hits and misses for the tracks and grid nodes that no frame of higher rank has shown.

        An undetected animal that is truncated by the image border is not a miss.
        """
        table = self.table
        track_ids = frame.track_ids
        resolution = frame.resolution.log_px_per_m
        is_hit = np.arange(len(track_ids)) < frame.detection_count
        is_visible = is_hit | frame.camera.contains_points(frame.xy, animal_px / 2)
        resolutions = table.rows["resolution"][track_ids]
        is_other_resolution = registration.compare_resolutions(resolution, resolutions) != 0
        counts = (is_other_resolution & is_hit).sum(), (is_other_resolution & table.is_confirmed(track_ids)).sum()
        ranks = frame.resolution.rank_against(resolutions, *counts)
        table.reset_votes(track_ids[is_visible & (ranks > 0)], resolution)
        table.rows["resolution"][track_ids[is_visible & np.isnan(resolutions)]] = resolution
        table.record_species(track_ids[is_hit], detections.species)
        table.record_votes(track_ids[is_visible & (ranks >= 0)], track_ids[is_hit & (ranks >= 0)])
        georeference = frame.keyframe.georeference
        distances_m = np.abs(georeference.image_to_ground(frame.xy) - georeference.centre)
        table.record_distances(track_ids[ranks >= 0], distances_m[ranks >= 0])

        ranks = frame.resolution.rank_against(frame.resolutions, *counts)
        frame.visible_counts = np.where(ranks > 0, 0, frame.visible_counts) + (ranks >= 0)
        frame.resolutions[(ranks > 0) | np.isnan(frame.resolutions)] = resolution

    def _assign_overlaps(self, frame: FrameTracks, covisible: list[CovisibleKeyframe], linked_ids: Set[int]) -> bool:
        """Apply nearest-keyframe assignment to unassociated keyframes. Return whether it affects much of the frame."""
        for other in covisible if self.motion.is_moving else ():
            if other.keyframe.id in linked_ids and not self._compare_resolution(frame, other.keyframe):
                self._align_keyframe(frame, other).update_nearest_distances()
        unassociated = [other for other in covisible if other.keyframe.id not in frame.associated_ids]
        for earlier, transform in frame.ground_transforms if unassociated else ():
            if edge := earlier.fit_edge(frame.keyframe.id, frame.keyframe.georeference, transform):
                frame.anchors[earlier.id] = edge.align_georeference(earlier.georeference, frame.keyframe.georeference)
        is_assigned = False
        for other in unassociated:
            if not other.is_dead_reckoned or any(map(other.keyframe.is_near_anchor, frame.anchors)):
                overlap = self._align_keyframe(frame, other)
                if other.keyframe.id not in linked_ids or overlap.has_unpropagated_tracks(other.current_georeference):
                    is_assigned |= overlap.assign_overlap()
        return is_assigned


def _is_recent(earlier: Keyframe, keyframe: Keyframe) -> bool:
    return abs(keyframe.clock_s - earlier.clock_s) <= MAX_TRACKING_GAP_S
