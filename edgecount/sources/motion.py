"""Estimation of a recording's clock offset, by matching the motion in its images to the trajectory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgecount import geometry
from edgecount.registration import Features, PoseGraphEdge, extract_features, register_features
from edgecount.structures import Frame, Pose
from edgecount.telemetry import Trajectory, interpolate_yaw_rad
from edgecount.utils import InputError, map_ordered

# A step is the motion between two consecutive sampled frames. Lengths of steps are in flight heights.
_MAX_STEP_S = 6.0
_MIN_STEP_COUNT = 4
_DEFAULT_HEIGHT_M = 50
_COARSE_GRID_S, _FINE_GRID_S = 0.2, 0.01
_DISTINCT_OFFSET_S = 1.5  # an offset further than this from the best one is a separate minimum
_STEP_NOISE = 0.01  # the residual that attitude and GPS errors leave
_ROTATION_WEIGHT = 0.3  # flight heights per radian
_MAX_SAMPLES, _RANGE_LENGTH, _MAX_TURN_RANGES = 120, 4, 4
_MIN_TURN_M_S, _MIN_TURN_FRACTION = 1.0, 0.3  # the velocity change of a turn, and the same as a fraction of the speed
_MAX_CONFIRMING_RESIDUAL = 0.15  # as a fraction of a step's length
_MIN_COVERAGE = 0.5  # the fraction of the steps that the trajectory must cover
_OUTLIER_FACTOR, _MIN_OUTLIER_COUNT = 9, 2
_MAX_GEOTAGS, _MAX_GEOTAG_ERROR_M = 30, 10.0
GEOTAG_TOLERANCE_S = 2.0  # a tag may hold the previous fix of a 1 Hz receiver
_MIN_TRIGGER_MATCH_FRACTION, _MAX_TRIGGER_LAG_S = 0.7, 1.5


@dataclass(frozen=True)
class ImageMotion:
    """The motion of the ground in the image, over N steps."""

    times_s: NDArray[np.float64]  # (N, 2), by the recording's clock
    shift: NDArray[np.complex128]  # (N,), in flight heights: right + i·forward, as if the aircraft were level
    rotation_rad: NDArray[np.float64]  # (N,)


@dataclass(frozen=True)
class _FrameFeatures:
    clock_s: float
    georeference: geometry.Georeference
    features: Features


def measure_image_motion(frames: Iterable[Frame], camera_config: geometry.CameraConfig) -> ImageMotion:
    """Register each frame to the next. Their `clock_s` is the recording's clock. Pairs that fail are omitted."""

    def describe_frame(frame: Frame) -> _FrameFeatures | None:
        try:
            pixels = frame.load()
            georeference = geometry.georeference_from_telemetry(replace(frame, pose=None), camera_config).georeference
        except InputError:
            return None
        return _FrameFeatures(frame.clock_s, georeference, extract_features(pixels, georeference.camera))

    rows = []
    for earlier, later in pairwise(filter(None, map_ordered(frames, describe_frame))):
        if not 0 < later.clock_s - earlier.clock_s <= _MAX_STEP_S:
            continue
        transform = register_features(earlier.features, later.features, max(later.georeference.camera.size_wh), None)
        edge = transform and PoseGraphEdge.from_transform((0, 0), earlier.georeference, later.georeference, transform)
        if edge:
            rows.append((earlier.clock_s, later.clock_s, edge.translation, np.angle(edge.scale_rotation)))
    table = np.array(rows, complex).reshape(-1, 4)
    return ImageMotion(table[:, :2].real, table[:, 2], table[:, 3].real)


def select_turn_ranges(times_s: NDArray[np.float64], trajectory: Trajectory) -> list[range]:
    """Return ranges of indices into `times_s`, on the trajectory's clock, over which the velocity changes most.

    A timing error shows in the image motion only there.
    """
    if len(times_s) < _RANGE_LENGTH:
        return []
    intervals_s = np.diff(times_s)
    positions = np.interp(times_s, trajectory.fixes[:, 0], _project_fixes(trajectory))
    velocities = np.diff(positions) / intervals_s.clip(0.01)
    is_covered = trajectory.contains_times(times_s)
    is_usable = is_covered[1:] & is_covered[:-1] & (intervals_s > 0) & (intervals_s <= _MAX_STEP_S)
    windows = sliding_window_view(np.where(is_usable, velocities, np.nan), _RANGE_LENGTH - 1)
    changes = np.nan_to_num(np.abs(np.diff(windows)).sum(axis=1))
    min_change = max(_MIN_TURN_M_S, _MIN_TURN_FRACTION * float(np.median(np.abs(velocities))))
    starts: list[int] = []
    while len(starts) < _MAX_TURN_RANGES and changes[start := int(changes.argmax())] > min_change:
        starts.append(start)
        changes[max(0, start - _RANGE_LENGTH) : start + _RANGE_LENGTH + 1] = 0
    return [range(start, start + _RANGE_LENGTH) for start in sorted(starts)]


def select_search_ranges(sample_count: int, turn_ranges: Sequence[range]) -> list[range]:
    """Return `turn_ranges`, and ranges from all over a recording that has `sample_count` possible samples."""
    if sample_count <= _MAX_SAMPLES:
        return [range(sample_count)] if sample_count else []
    starts = np.linspace(0, sample_count - _RANGE_LENGTH, _MAX_SAMPLES // _RANGE_LENGTH - len(turn_ranges)).astype(int)
    indices = np.unique(np.add.outer([*starts, *(turn.start for turn in turn_ranges)], np.arange(_RANGE_LENGTH)))
    return [range(group[0], group[-1] + 1) for group in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)]


def is_offset_confirmed(
    motion: ImageMotion, trajectory: Trajectory, camera_config: geometry.CameraConfig, offset_s: float
) -> bool:
    """Return True if the trajectory, at `offset_s` from the recording's clock, explains every step."""
    if len(motion.shift) < _MIN_STEP_COUNT:
        return False
    residuals = _MotionPredictor(trajectory, motion, camera_config).compute_residuals(np.array([offset_s]))
    return bool((residuals < _MAX_CONFIRMING_RESIDUAL**2 * np.mean(np.abs(motion.shift) ** 2) + _STEP_NOISE**2).all())


def find_clock_offsets_s(
    motion: ImageMotion, trajectory: Trajectory, camera_config: geometry.CameraConfig, hint_s: float | None
) -> list[float]:
    """Return the offsets from the recording's clock to the trajectory's that fit the image motion, the best first.

    The result is `[hint_s]` if the motion is consistent with `hint_s`, and empty if no offset explains the motion.
    """
    if len(motion.shift) < _MIN_STEP_COUNT:
        return []
    start_s, end_s = trajectory.time_range_s
    offsets_s = np.arange(start_s - motion.times_s.max(), end_s - motion.times_s.min(), _COARSE_GRID_S)
    offsets_s = offsets_s[trajectory.contains_times(offsets_s + np.median(motion.times_s))]
    predictors = [_MotionPredictor(trajectory, motion, camera_config)]
    if predictors[0].uses_attitude:  # a camera on an unrecorded gimbal does not follow the attitude
        predictors.append(_MotionPredictor(trajectory, motion, None))
    for predictor in predictors if len(offsets_s) else ():
        if matches_s := _search_offsets_s(predictor, offsets_s, hint_s):
            return matches_s
    return []


def _search_offsets_s(predictor: _MotionPredictor, offsets_s: NDArray[np.float64], hint_s: float | None) -> list[float]:
    costs = np.concatenate([predictor.compute_costs(batch).mean(axis=1) for batch in _split_batches(offsets_s)])
    best_s = predictor.refine_offset_s(offsets_s[costs.argmin()])
    [best_residuals] = predictor.compute_residuals(np.array([best_s]))
    is_covered = np.isfinite(best_residuals)
    if is_covered.mean() < _MIN_COVERAGE or best_residuals[is_covered].mean() >= 0.1 * predictor.mean_square_motion:
        return []
    if hint_s is not None:
        hint_residuals = predictor.compute_residuals(np.array([hint_s]))
        # A log may cover only part of a recording, so steps outside it do not count against the hint.
        is_shared = np.isfinite(hint_residuals[0]) & is_covered
        is_testable = np.isfinite(hint_residuals).sum() >= min(_MIN_STEP_COUNT, is_covered.sum())
        if is_testable and not _is_worse(hint_residuals[:, is_shared], best_residuals[is_shared]):
            return [hint_s]

    [best_costs] = predictor.compute_costs(np.array([best_s]))
    indices = np.flatnonzero(costs < 2 * (best_costs.mean() + _STEP_NOISE**2))
    is_worse = [_is_worse(predictor.compute_costs(offsets_s[batch]), best_costs) for batch in _split_batches(indices)]
    indices = indices[~np.concatenate(is_worse) & (np.abs(offsets_s[indices] - best_s) > _DISTINCT_OFFSET_S)]
    # One representative for each interval of offsets that fit.
    bins = np.round((offsets_s[indices] - best_s) / (2 * _DISTINCT_OFFSET_S))
    groups = np.split(indices, np.flatnonzero(np.diff(bins)) + 1)
    return [best_s, *(float(offsets_s[group[costs[group].argmin()]]) for group in groups if len(group))]


def _is_worse(residuals: NDArray[np.float64], best_residuals: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each row of (offsets, steps) `residuals`, return whether it fits clearly worse than `best_residuals`.

    On a long flight a timing error shows in a few steps only, so these are counted as well as averaged.
    """
    if not len(best_residuals):
        return np.zeros(len(residuals), bool)
    threshold = _OUTLIER_FACTOR * (np.median(best_residuals) + _STEP_NOISE**2)
    worse_count = ((residuals > threshold) & (residuals > 4 * best_residuals)).sum(axis=1)
    better_count = ((best_residuals > threshold) & (best_residuals > 4 * residuals)).sum(axis=1)
    is_worse_on_average = residuals.mean(axis=1) >= 2 * (best_residuals.mean() + _STEP_NOISE**2)
    return np.asarray(is_worse_on_average | (worse_count >= _MIN_OUTLIER_COUNT + 2 * better_count))


def _split_batches(values: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(values, 1 + len(values) // 2000)


def _project_fixes(trajectory: Trajectory) -> geometry.GroundPoints:
    return geometry.LocalProjection(*trajectory.fixes[0, 1:3]).lat_lon_to_ground(*trajectory.fixes[:, 1:3].T)


class _MotionPredictor:
    """Predicts `motion` from `trajectory`. With no `camera_config` or no recorded angles, it compares path shapes."""

    def __init__(
        self, trajectory: Trajectory, motion: ImageMotion, camera_config: geometry.CameraConfig | None
    ) -> None:
        self._trajectory = trajectory
        self._motion = motion
        self._positions = _project_fixes(trajectory)
        self._has_gimbal = bool(camera_config and camera_config.has_gimbal and len(trajectory.gimbals))
        self._angles = trajectory.gimbals if self._has_gimbal else trajectory.attitudes
        self.uses_attitude = bool(camera_config and len(self._angles))
        square_shifts = np.abs(motion.shift) ** 2
        self.mean_square_motion = float(np.mean(square_shifts + (_ROTATION_WEIGHT * motion.rotation_rad) ** 2))
        # Residuals are capped, so that one false registration decides nothing.
        self._max_residual = float(np.mean(square_shifts)) / 4 + 25 * _STEP_NOISE**2
        self._is_chain_start = np.r_[True, motion.times_s[1:, 0] != motion.times_s[:-1, 1]]

    def refine_offset_s(self, offset_s: float) -> float:
        offsets_s = offset_s + np.arange(-_COARSE_GRID_S, _COARSE_GRID_S, _FINE_GRID_S)
        return float(offsets_s[self.compute_costs(offsets_s).mean(axis=1).argmin()])

    def compute_costs(self, offsets_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """As `compute_residuals`, with the maximum for steps that the trajectory does not cover."""
        return np.nan_to_num(self.compute_residuals(offsets_s), nan=self._max_residual)

    def compute_residuals(self, offsets_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return (offsets, steps) squared errors after one fitted scale and rotation. NaN outside the trajectory."""
        motion = self._motion
        fixes = self._trajectory.fixes
        times_s = offsets_s[:, None, None] + motion.times_s  # (offsets, steps, 2)
        is_covered = self._trajectory.contains_times(times_s).all(axis=2)
        positions = np.interp(times_s, fixes[:, 0], self._positions)
        height_m = np.nan_to_num(np.interp(times_s[..., 1], fixes[:, 0], fixes[:, 3]), nan=_DEFAULT_HEIGHT_M)
        predicted = (positions[..., 0] - positions[..., 1]) / height_m.clip(geometry.MIN_FLIGHT_HEIGHT_M)
        observed = np.broadcast_to(motion.shift, predicted.shape)
        rotation_residuals = np.zeros(predicted.shape)
        if self.uses_attitude:
            yaw = interpolate_yaw_rad(self._angles, times_s)
            rotation = np.exp(1j * (yaw[..., 1] - yaw[..., 0]))
            predicted = predicted * np.exp(1j * yaw[..., 1])
            rotation_residuals = (_ROTATION_WEIGHT * np.abs(rotation - np.exp(1j * motion.rotation_rad))) ** 2
            if not self._has_gimbal:  # a camera that is fixed to the airframe tilts with it
                roll, pitch = (np.interp(times_s, self._angles[:, 0], self._angles[:, axis]) for axis in (1, 2))
                tilt = -np.tan(roll) + 1j * np.tan(pitch)
                observed = observed - (rotation * tilt[..., 0] - tilt[..., 1])
        else:  # the images give the yaw along each chain of consecutive steps, up to one fitted angle
            predicted = predicted * np.exp(1j * np.cumsum(motion.rotation_rad))
            chain_starts = np.flatnonzero(self._is_chain_start)
            correlations = np.add.reduceat(is_covered * predicted.conj() * observed, chain_starts, axis=1)
            predicted = predicted * np.exp(1j * np.angle(correlations))[:, np.cumsum(self._is_chain_start) - 1]
        square_norms = (is_covered * np.abs(predicted) ** 2).sum(axis=1) + 1e-9
        factor = (is_covered * predicted.conj() * observed).sum(axis=1) / square_norms
        factor = np.abs(factor).clip(0.3, 3) * np.exp(1j * np.angle(factor))
        residuals = np.abs(observed - factor[:, None] * predicted) ** 2 + rotation_residuals
        return np.asarray(np.where(is_covered, np.minimum(residuals, self._max_residual), np.nan))


def match_geotags_s(camera_times_s: Sequence[float], poses: Sequence[Pose], trajectory: Trajectory) -> float | None:
    """Return the offset from the camera's clock to the trajectory's at which the photos' GPS tags lie on it.

    None if no offset fits, or several do.
    """
    if len(poses) < _MIN_STEP_COUNT:
        return None
    indices = np.unique(np.linspace(0, len(poses) - 1, _MAX_GEOTAGS).astype(int))
    lat_lon = np.array([(poses[index].lat_deg, poses[index].lon_deg) for index in indices])
    tag_positions = geometry.LocalProjection(*trajectory.fixes[0, 1:3]).lat_lon_to_ground(*lat_lon.T)
    fix_positions = _project_fixes(trajectory)
    times_s = np.array(camera_times_s)[indices]
    offsets_s = np.arange(*trajectory.time_range_s, _COARSE_GRID_S / 2) - np.median(times_s)
    offsets_s = offsets_s[trajectory.contains_times(offsets_s + np.median(times_s))]
    if not len(offsets_s):
        return None
    batches = _split_batches(offsets_s)
    positions = (np.interp(batch[:, None] + times_s, trajectory.fixes[:, 0], fix_positions) for batch in batches)
    distances_m = np.concatenate([np.median(np.abs(batch - tag_positions), axis=1) for batch in positions])
    best_s = float(offsets_s[distances_m.argmin()])
    other_distances_m = distances_m[np.abs(offsets_s - best_s) > GEOTAG_TOLERANCE_S]
    is_unique = other_distances_m.min(initial=np.inf) > 2 * distances_m.min() + 1
    return best_s if is_unique and distances_m.min() < _MAX_GEOTAG_ERROR_M else None


def snap_to_triggers(times_s: Sequence[float], triggers_s: NDArray[np.float64]) -> list[float] | None:
    """Return the time of each photo's camera trigger, or None if few photos match one.

    Photos are matched by time and not by order, so that a missed trigger shifts no other photo.
    """
    photo_times_s = np.array(times_s)
    if len(triggers_s) < 2:
        return None
    tolerance_s = min(1.0, 0.45 * float(np.median(np.diff(triggers_s))))
    midpoints_s = (triggers_s[1:] + triggers_s[:-1]) / 2
    lag_s = float(np.median(triggers_s[np.searchsorted(midpoints_s, photo_times_s)] - photo_times_s))
    nearest_s = triggers_s[np.searchsorted(midpoints_s, photo_times_s + lag_s)]
    is_matched = np.abs(nearest_s - photo_times_s - lag_s) <= tolerance_s
    is_consistent = is_matched.mean() > _MIN_TRIGGER_MATCH_FRACTION and abs(lag_s) < _MAX_TRIGGER_LAG_S
    return np.where(is_matched, nearest_s, photo_times_s + lag_s).tolist() if is_consistent else None
