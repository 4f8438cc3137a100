"""Incremental image registration: each frame against the previous keyframe, covisible keyframes and loop closures."""

import cmath
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Georeference, Points, TelemetryGeoreference
from edgecount.registration.features import Features, NamedArrays, register_features
from edgecount.registration.homography import ImageTransform
from edgecount.registration.keyframes import Anchors, CovisibleKeyframe, Keyframe, KeyframeIndex
from edgecount.registration.point_patterns import register_animals
from edgecount.registration.pose_estimator import COMPONENT_SPACING_M, PoseEstimator
from edgecount.registration.pose_graph import PoseGraphEdge
from edgecount.registration.resolution import compare_resolutions

logger = logging.getLogger(__name__)

_MIN_RETAINED_MOTION = 0.12  # of the shorter side: a keyframe that has moved less is superseded by the next
_MAX_REGISTRATION_ATTEMPTS = 5
_MAX_LOOP_CLOSURE_ATTEMPTS = 3
_MIN_OVERLAP_FRACTION = 0.06  # of the frame, to attempt a registration
_OVERLAP_MARGIN = 0.025  # of the shorter side: the error of a predicted image border
_MAX_SCALE_VARIANCE = 0.07**2  # of the log height, for it to count as measured
_MAX_DRIFT_FRACTION = 0.3  # of the distance flown without positions
_MIN_STATIONARY_COVERAGE = 0.4  # of an 8×8 grid; a text overlay or the airframe matches in fewer cells
_COVERAGE_SAMPLES = np.mgrid[0.002:0.998:15j, 0.002:0.998:11j].reshape(2, -1).T  # as fractions of the frame

AnimalLoader = Callable[[], tuple[Points, Points]]  # the previous keyframe's detections and the frame's, undistorted


@dataclass(frozen=True)
class KeyframeRegistration:
    """The result of registering a frame.

    Attributes:
        keyframe: The new keyframe.
        covisible: The overlapping keyframes. The previous keyframe is first, and the others follow newest first.
        superseded_id: A keyframe that will never be covisible again, so that its features and tracks can be deleted.
        height_m: The height above the ground from the images and GPS, if that is precise. With a nominal focal
            length the height is nominal too, but the GSD that it implies is correct.
        features: The keyframe's features.
        changes: The argument of `ImageRegistrar.apply_changes`.
        register_keyframe: Registers a keyframe of `covisible` for which that was not attempted.
    """

    keyframe: Keyframe
    covisible: list[CovisibleKeyframe]
    superseded_id: int | None
    height_m: float | None
    features: Features
    changes: NamedArrays
    register_keyframe: Callable[[CovisibleKeyframe], ImageTransform | None]


class ImageRegistrar:
    """Registers frames in order of arrival, and adds them to a `KeyframeIndex` and a `PoseEstimator`.

    Args:
        load_features: Reads a stored keyframe's features by its ID.
        should_match_images: If False, as over water, frames are georeferenced from their telemetry alone.
    """

    def __init__(self, load_features: Callable[[int], Features], should_match_images: bool) -> None:
        self.index = KeyframeIndex(load_features)
        self.poses = PoseEstimator()
        self.previous: Keyframe | None = None  # the newest keyframe, which may not be in the index
        self._should_match_images = should_match_images
        self._has_unpositioned_keyframes = False

    def register_frame(
        self, raw: TelemetryGeoreference, features: Features, clock_s: float, load_animals: AnimalLoader | None
    ) -> KeyframeRegistration | None:
        """Register a frame, and make it a keyframe.

        Args:
            raw: The frame's telemetry as recorded.
            features: The frame's keypoints.
            clock_s: The exposure time.
            load_animals: May run the model, and must cache its result. It is called only if the keypoints fail.

        Returns:
            None for a redundant frame: one that does not register, and has not moved since the previous keyframe.
        """
        poses = self.poses
        previous = self.previous
        keyframe_id = len(poses.nodes)
        telemetry = poses.correct_scale(raw)
        transform = edge = None
        is_from_animals = False
        if previous:
            transform = self._register_previous(previous, telemetry, features) if self._should_match_images else None
            is_from_animals = not transform
            if not transform and load_animals:
                animals_xy = load_animals()
                if self._should_match_images:
                    transform = register_animals(previous.georeference, raw.georeference, *animals_xy, raw.has_heading)
                telemetry = poses.correct_scale(raw, is_registered=False)
                features = replace(features, animal_xy=animals_xy[1])
            if transform:
                edge = previous.fit_edge(keyframe_id, telemetry.georeference, transform)
            elif self._should_match_images and telemetry.has_scale:
                predicted = poses.predict_georeference(telemetry)
                if predicted and not _has_moved(previous, predicted):
                    return None
            if not edge and load_animals:
                self._measure_scale(previous, raw, *load_animals())
                telemetry = poses.correct_scale(raw, is_registered=False)
        keyframe = self._create_keyframe(clock_s, poses.add_node(raw, telemetry, edge))
        if edge and transform and not telemetry.has_tilt:
            poses.measure_tilt(edge, transform, keyframe.georeference)

        anchors = self._predict_anchors(keyframe, edge)
        if edge:
            poses.edges.append(edge)
        covisible = []
        is_covered = np.zeros(len(_COVERAGE_SAMPLES), bool)
        if previous:
            is_consistent = bool(edge and poses.is_pose_consistent(edge, telemetry))
            anchor = anchors.get(previous.id, keyframe.georeference)
            covisible.append(CovisibleKeyframe(previous, anchor, transform, True, is_consistent, is_from_animals))
            if transform:
                is_covered = _compute_coverage(previous, transform, keyframe.georeference)
        others = self._register_covisible(keyframe, features, anchors, is_covered)
        has_failed = not transform and self._should_match_images
        is_retained = has_failed or not self.index.last or _has_moved(self.index.last, keyframe.georeference)
        if is_retained and self._should_match_images and (self._has_unpositioned_keyframes or not raw.has_position):
            keyframe = self._close_loops(keyframe, features, others)
        covisible += [others[other_id] for other_id in sorted(others, reverse=True)]
        if raw.has_position:
            covisible = [replace(other, keyframe=self._correct_initial_scale(other.keyframe)) for other in covisible]

        is_previous_temporary = previous is not None and previous is not self.index.last
        # The last keyframe before a registration failure is retained, since it has the tracks of its sequence.
        should_retain_previous = is_previous_temporary and has_failed
        superseded_id = keyframe_id - 1 if is_previous_temporary and not has_failed else None
        if superseded_id is not None:
            self.index.features.discard(superseded_id)
        self.index.features[keyframe_id] = features
        self._advance(keyframe, should_retain_previous, is_retained)
        changes = {"clock_s": clock_s, "placement": keyframe.georeference.to_json().encode()}
        changes |= {"kept": [should_retain_previous, is_retained], **poses.collect_changes()}
        estimate = poses.nodes[-1].estimate
        height_m = abs(estimate.scale_rotation) if edge and estimate.scale_variance < _MAX_SCALE_VARIANCE else None
        register = partial(self._register_guided, features=features)
        return KeyframeRegistration(keyframe, covisible, superseded_id, height_m, features, changes, register)

    def _register_guided(self, other: CovisibleKeyframe, features: Features) -> ImageTransform | None:
        """Match a covisible keyframe's features to a frame's `features`, guided by the predicted pose."""
        if not self._should_match_images:
            return None
        predicted = other.current_georeference
        source = self.index.features[other.keyframe.id]
        predicted_xy = predicted.ground_to_image(other.keyframe.georeference.image_to_ground(source.xy))
        prior = predicted_xy, predicted.search_radius_px
        return register_features(source, features, max(predicted.camera.size_wh), prior)

    def apply_changes(self, changes: NamedArrays) -> None:
        """Repeat the effect of one `register_frame` call from its stored `changes`."""
        self.poses.apply_changes(changes)
        keyframe = self._create_keyframe(float(changes["clock_s"]), Georeference.from_json(changes["placement"].item()))
        self._advance(keyframe, *changes["kept"].tolist())

    def _create_keyframe(self, clock_s: float, georeference: Georeference) -> Keyframe:
        """Create the keyframe of the last pose graph node."""
        node = self.poses.nodes[-1]
        recorded = None
        if node.gps is not None and node.telemetry_scale_rotation:
            recorded = replace(georeference, nadir=node.gps, scale_rotation=node.telemetry_scale_rotation)
        return Keyframe(len(self.poses.nodes) - 1, clock_s, georeference, recorded)

    def _advance(self, keyframe: Keyframe, should_retain_previous: bool, is_retained: bool) -> None:
        for candidate, should_add in ((self.previous, should_retain_previous), (keyframe, is_retained)):
            if candidate and should_add:
                self.index.add_keyframe(candidate)
                self._has_unpositioned_keyframes |= not self.poses.have_positions(candidate.id)
        self.previous = keyframe

    def _correct_initial_scale(self, keyframe: Keyframe) -> Keyframe:
        """Rescale a keyframe that was georeferenced before the first scale measurement."""
        scale = self.poses.scale
        recorded = keyframe.telemetry_georeference
        if not (recorded and scale.measurements and keyframe.id < scale.measurements[0].keyframe_id):
            return keyframe
        factor = scale.get_initial_factor(is_registered=True)
        return Keyframe(keyframe.id, keyframe.clock_s, keyframe.georeference.rescale(factor), recorded.rescale(factor))

    def _measure_scale(self, previous: Keyframe, raw: TelemetryGeoreference, previous_xy: Points, xy: Points) -> None:
        if previous.telemetry_georeference and raw.has_position and raw.has_scale and raw.has_heading:
            current = raw.georeference
            previous_m = current.scale_rotation * previous.georeference.image_to_normalized(previous_xy)
            current_m = current.scale_rotation * current.image_to_normalized(xy)
            baseline_m = current.nadir - previous.telemetry_georeference.nadir
            self.poses.scale.add_animals(previous.id + 1, previous_m, current_m, baseline_m)

    def _register_previous(
        self, previous: Keyframe, telemetry: TelemetryGeoreference, features: Features
    ) -> ImageTransform | None:
        """Try guided matching, and then exhaustive matching, since the recorded heading can be wrong."""
        current = telemetry.georeference
        previous_gps = self.poses.nodes[-1].gps if telemetry.has_position and telemetry.has_scale else None
        if previous_gps is not None and telemetry.has_heading:
            predicted = current.rescale(self.poses.correction or 1)
            if transform := self._register_guided(CovisibleKeyframe(previous, predicted), features):
                return transform
        transform = register_features(self.index.features[previous.id], features, max(current.camera.size_wh))
        if transform and previous_gps is not None:
            edge = previous.fit_edge(previous.id + 1, current, transform)
            gps_m = abs(current.nadir - previous_gps)
            visual_m = abs(edge.translation * current.scale_rotation) if edge else gps_m
            if max(visual_m, gps_m) > 3 * min(visual_m, gps_m) + 5 * current.position_error_m:  # perceptual aliasing
                return None
        return transform

    def _predict_anchors(self, keyframe: Keyframe, edge: PoseGraphEdge | None) -> Anchors:
        """Express the keyframe's pose in the coordinates of each keyframe linked to the previous one, by that ID.

        Without positions the ground coordinates drift, so they are consistent only between keyframes close in time.
        """
        anchors = {keyframe.id: keyframe.georeference}
        if not (edge and (previous := self.previous)):
            return anchors
        if not self.poses.have_positions(previous.id):
            anchors[previous.id] = edge.align_georeference(previous.georeference, keyframe.georeference)
        for incoming in takewhile(lambda incoming: incoming.target_id == previous.id, reversed(self.poses.edges)):
            other = self.index.keyframes.get(incoming.source_id)
            if other and not self.poses.have_positions(other.id, keyframe.id):
                anchors[other.id] = incoming.compose(edge).align_georeference(other.georeference, keyframe.georeference)
        return anchors

    def _register_covisible(
        self, keyframe: Keyframe, features: Features, anchors: Anchors, is_covered: NDArray[np.bool_]
    ) -> dict[int, CovisibleKeyframe]:
        """Register overlapping keyframes greedily until they cover the frame. Return all that overlap, by ID."""
        sample_xy = _COVERAGE_SAMPLES * keyframe.georeference.camera.size_wh
        samples = {anchor_id: anchor.image_to_ground(sample_xy) for anchor_id, anchor in anchors.items()}
        covisible = {}
        overlap_masks = {}
        for other_id, anchor_id in self.index.query_by_anchors(keyframe, anchors).items():
            earlier = self.index.keyframes[other_id]
            margin_px = -_OVERLAP_MARGIN * min(earlier.georeference.camera.size_wh)
            if (mask := earlier.georeference.contains_ground_points(samples[anchor_id], margin_px)).any():
                is_reliable = earlier.is_near_anchor(anchor_id) or self.poses.have_positions(other_id, keyframe.id)
                covisible[other_id] = CovisibleKeyframe(earlier, anchors[anchor_id], is_dead_reckoned=not is_reliable)
                overlap_masks[other_id] = mask

        pending_ids = [other_id for other_id, mask in overlap_masks.items() if mask.mean() > _MIN_OVERLAP_FRACTION]
        for _ in range(_MAX_REGISTRATION_ATTEMPTS if self._should_match_images else 0):
            gains = {other_id: (overlap_masks[other_id] & ~is_covered).sum() for other_id in pending_ids}
            if not any(gains.values()):
                break
            # Prefer the newest keyframe, which has the most tracks, unless it adds much less coverage than another.
            other_id = max(other_id for other_id, gain in gains.items() if gain >= max(gains.values()) / 2)
            pending_ids.remove(other_id)
            other = covisible[other_id]
            transform = self._register_guided(other, features)
            covisible[other_id] = replace(other, transform=transform, is_attempted=True)
            if transform:
                is_covered = is_covered | _compute_coverage(other.keyframe, transform, keyframe.georeference)
                if edge := other.keyframe.fit_edge(keyframe.id, keyframe.georeference, transform):
                    self.poses.edges.append(edge)
        return covisible

    def _close_loops(self, keyframe: Keyframe, features: Features, covisible: dict[int, CovisibleKeyframe]) -> Keyframe:
        """Add to `covisible` the keyframes that place recognition finds, and those that overlap near them.

        Returns:
            `keyframe`, relocalized to the matched keyframe's ground coordinates if it had unrelated ones.
        """
        candidates = (
            other
            for other in self.index.query_by_appearance(features)
            if other is not self.previous
            and not self.poses.have_positions(other.id, keyframe.id)
            and (other.id not in covisible or (covisible[other.id].is_attempted and not covisible[other.id].transform))
        )
        for other in islice(candidates, _MAX_LOOP_CLOSURE_ATTEMPTS):
            current = keyframe.georeference
            other_features = self.index.features[other.id]
            transform = register_features(other_features, features, max(current.camera.size_wh))
            animals_xy = other_features.animal_xy, features.animal_xy
            transform = transform or register_animals(other.georeference, current, *animals_xy, False)
            edge = transform and other.fit_edge(keyframe.id, current, transform)
            if not (transform and edge) or _is_overlay(transform, current.camera.size_wh):
                continue
            anchor = edge.align_georeference(other.georeference, current)
            if abs(anchor.nadir - current.nadir) > self._estimate_max_drift_m(other, keyframe):  # perceptual aliasing
                continue
            logger.debug("loop closure between keyframes %d and %d", other.id, keyframe.id)
            self.poses.edges.append(edge)
            is_covered = _compute_coverage(other, transform, anchor)
            nearby = self._register_covisible(keyframe, features, {other.id: anchor}, is_covered)
            covisible |= nearby | {other_id: linked for other_id, linked in covisible.items() if linked.transform}
            covisible[other.id] = CovisibleKeyframe(other, anchor, transform, is_attempted=True)
            node = self.poses.nodes[-1]
            if node.gps is None and node.nadir.real - anchor.nadir.real > COMPONENT_SPACING_M / 2:  # an older component
                estimate = replace(node.estimate, mean=cmath.log(anchor.scale_rotation))
                self.poses.nodes[-1] = replace(node, nadir=anchor.nadir, estimate=estimate)
                keyframe = replace(keyframe, georeference=anchor)
        return keyframe

    def _estimate_max_drift_m(self, source: Keyframe, keyframe: Keyframe) -> float:
        """Bound the dead reckoning error between two keyframes. It is infinite if the chain of edges has a gap."""
        edges = (edge for edge in self.poses.edges if edge.source_id >= source.id)
        if sum(edge.target_id == edge.source_id + 1 for edge in edges) < keyframe.id - source.id:
            return np.inf
        path_m = np.abs(np.diff([node.nadir for node in self.poses.nodes[source.id :]])).sum()
        return float(keyframe.diameter_m / 2 + _MAX_DRIFT_FRACTION * path_m)


def _has_moved(source: Keyframe, target: Georeference) -> bool:
    corners_xy = np.array([[0, 0], target.camera.size_wh], float)
    offsets = target.ground_to_image(source.georeference.image_to_ground(corners_xy)) - corners_xy
    return not np.linalg.norm(offsets, axis=1).max() < _MIN_RETAINED_MOTION * min(target.camera.size_wh)  # True for NaN


def _compute_coverage(source: Keyframe, transform: ImageTransform, target: Georeference) -> NDArray[np.bool_]:
    """Select the target's samples that lie in `source`. A much coarser source covers none, since it misses animals."""
    target_scale, source_scale = (np.log(xy.std(axis=0).sum()) for xy in (transform.target_xy, transform.source_xy))
    is_coarser = compare_resolutions(target_scale, source_scale) > 0
    source_xy = transform.invert()(_COVERAGE_SAMPLES * target.camera.size_wh, should_ignore_parallax=True)
    return source.georeference.camera.contains_points(source_xy) & ~is_coarser


def _is_overlay(transform: ImageTransform, size_wh: tuple[int, int]) -> bool:
    """Test whether the matches are on something fixed in the image, such as text, and not on the ground."""
    motion_px = np.median(np.linalg.norm(transform.target_xy - transform.source_xy, axis=1))
    cell_count = len(np.unique(transform.target_xy * 8 // size_wh, axis=0))
    return bool(motion_px < 0.002 * max(size_wh) and cell_count < _MIN_STATIONARY_COVERAGE * 64)
