"""Time series of an aircraft's position and attitude, and pose interpolation."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import cos, isfinite, radians
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from edgecount.structures import GPS_ERROR_M, HeightSource, Pose

MAX_TELEMETRY_GAP_S = 3.0  # tolerates one lost message at 1 Hz; no pose is interpolated across a longer gap
_MAX_LINEAR_STEP_RAD = radians(1)  # up to this step, linear interpolation of Euler angles is within 0.005° of slerp
_TIME_TOLERANCE_S = 0.002  # MAVLink timestamps have a resolution of 1 ms

TelemetrySeries = NDArray[np.float64]  # (N, 1 + value count), sorted by column 0, the time in seconds
_Values = NDArray[np.float64]


def build_series(rows: ArrayLike, column_count: int, required_count: int | None = None) -> TelemetrySeries:
    """Sort `rows` by time and remove duplicate times.

    Args:
        rows: (N, column_count) samples, with the time in seconds in column 0.
        column_count: Including the time.
        required_count: Rows with a non-finite value in this many leading columns are dropped. None means all columns.
    """
    table = np.asarray(rows, np.float64).reshape(-1, column_count)
    table = table[np.isfinite(table[:, :required_count]).all(axis=1)]
    return np.asarray(table[np.unique(table[:, 0], return_index=True)[1]])


@dataclass(frozen=True)
class Trajectory:
    """The telemetry of a flight. Column 0 of each series is the time in seconds.

    Attributes:
        fixes: (N, 5) time, latitude and longitude in degrees, and the altitude in metres above the take-off point and
            above mean sea level. An unknown altitude is NaN.
        clock_name: The source of the times, for display.
        attitudes: (N, 4) time, and the airframe's roll, pitch and yaw in radians.
        gimbals: (N, 4) time, and the camera's roll, pitch and yaw in radians. Yaw is relative to north.
        ranges: (N, 2) time, and the rangefinder distance in metres along the airframe's down axis. NaN if invalid.
        terrain: (N, 2) time, and the height in metres above the autopilot's terrain model.
        triggers: (N, 1) camera trigger times.
        is_utc: Whether the times are Unix times. Otherwise they are relative to the start of a video or a log.
        position_error_m: The RMS horizontal error of the fixes.
        zooms: (N, 3) time, the lens's focal length in millimetres or NaN, and the digital zoom ratio.
        is_zone_known: False if `is_utc` is set, but the times are a local clock's readings, parsed as if they were UTC.
        geotag_times_s: If each fix belongs to one photo, its time by that photo's name in the file.
        notes: For the user: what the reader assumed, and the columns or fields that it could not interpret.
    """

    fixes: TelemetrySeries
    clock_name: str
    attitudes: TelemetrySeries = field(default_factory=lambda: np.empty((0, 4)))
    gimbals: TelemetrySeries = field(default_factory=lambda: np.empty((0, 4)))
    ranges: TelemetrySeries = field(default_factory=lambda: np.empty((0, 2)))
    terrain: TelemetrySeries = field(default_factory=lambda: np.empty((0, 2)))
    triggers: TelemetrySeries = field(default_factory=lambda: np.empty((0, 1)))
    is_utc: bool = True
    position_error_m: float = GPS_ERROR_M
    zooms: TelemetrySeries = field(default_factory=lambda: np.empty((0, 3)))
    is_zone_known: bool = True
    geotag_times_s: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @classmethod
    def concatenate(cls, trajectories: Sequence[Trajectory]) -> Trajectory:
        """Merge trajectories that have the same time base."""
        series: dict[str, Any] = {
            name: build_series(np.vstack([getattr(part, name) for part in trajectories]), rows.shape[1], 1)
            for name, rows in vars(trajectories[0]).items()
            if isinstance(rows, np.ndarray)
        }
        clock_name = " and ".join(dict.fromkeys(part.clock_name for part in trajectories))
        error_m = max(part.position_error_m for part in trajectories)
        notes = tuple(dict.fromkeys(note for part in trajectories for note in part.notes))
        return replace(trajectories[0], **series, clock_name=clock_name, position_error_m=error_m, notes=notes)

    def convert_to_utc(self, zone_h: float) -> Trajectory:
        """Return a copy in UTC, given that the times are in the zone that is `zone_h` hours ahead of it."""
        series: dict[str, Any] = {
            name: np.column_stack([rows[:, 0] - 3600 * zone_h, rows[:, 1:]])
            for name, rows in vars(self).items()
            if isinstance(rows, np.ndarray)
        }
        return replace(self, **series, clock_name=f"the table's local clock, as UTC{zone_h:+g} h", is_zone_known=True)

    @property
    def time_range_s(self) -> tuple[float, float]:
        """The times of the first and the last fix."""
        return float(self.fixes[0, 0]), float(self.fixes[-1, 0])

    def contains_times(self, times_s: ArrayLike) -> NDArray[np.bool_]:
        """Return a mask of the `times_s` at which `interpolate_pose` has a result."""
        fixes_s = self.fixes[:, 0]
        upper = np.searchsorted(fixes_s, np.subtract(times_s, _TIME_TOLERANCE_S)).clip(max=len(fixes_s) - 1)
        is_bracketed = (fixes_s[upper] > times_s) & (upper > 0)
        is_bracketed &= fixes_s[upper] - fixes_s[upper - 1] <= MAX_TELEMETRY_GAP_S
        return np.asarray(is_bracketed | (np.abs(fixes_s[upper] - times_s) <= _TIME_TOLERANCE_S))

    def interpolate_pose(self, time_s: float) -> Pose | None:
        """Interpolate the position linearly and the attitude by slerp.

        The height is the first available of the rangefinder's, the terrain model's and the relative altitude.

        Returns:
            None if `time_s` is outside the fixes or in a gap. If only the attitude is missing, the angles are None.
        """
        if (bracket := _find_bracket(self.fixes, time_s)) is None:
            return None
        lower, upper, fraction = bracket
        step = upper - lower
        step[1] = wrap_angle_deg(step[1])  # across the antimeridian
        lat_deg, lon_deg, *altitudes_m = (lower + fraction * step).tolist()
        relative_alt_m, altitude_m = (value_m if isfinite(value_m) else None for value_m in altitudes_m)
        attitude_deg = _interpolate_angles_deg(self.attitudes, time_s)
        tilt_cosine = cos(radians(attitude_deg[0])) * cos(radians(attitude_deg[1])) if attitude_deg else 1
        source: HeightSource = "home"
        if (height_m := tilt_cosine * _interpolate_scalar(self.ranges, time_s)) > 0:
            source = "rangefinder"
        elif (height_m := _interpolate_scalar(self.terrain, time_s)) > 0:
            source = "terrain"
        position = lat_deg, wrap_angle_deg(lon_deg), relative_alt_m if source == "home" else height_m
        roll, pitch, yaw = attitude_deg or (None, None, None)
        gimbal_deg = _interpolate_angles_deg(self.gimbals, time_s)
        return Pose(*position, roll, pitch, yaw, source, relative_alt_m, altitude_m, gimbal_deg, self.position_error_m)


def interpolate_attitudes_rad(attitudes: TelemetrySeries, times_s: ArrayLike) -> NDArray[np.float64]:
    """Return the unwrapped roll, pitch and yaw of (N, 4) `attitudes` at `times_s` in the last axis. NaN if N is 0."""
    if not len(attitudes):
        return np.full((*np.shape(times_s), 3), np.nan)
    angles_rad = np.unwrap(attitudes[:, 1:].T)
    return np.stack([np.interp(np.asarray(times_s), attitudes[:, 0], column) for column in angles_rad], axis=-1)


def interpolate_yaw_rad(attitudes: TelemetrySeries, times_s: ArrayLike) -> NDArray[np.float64]:
    """Return the unwrapped yaw of the (N, 4) `attitudes` at `times_s`, or NaN if N is 0."""
    return interpolate_attitudes_rad(attitudes, times_s)[..., 2]


def convert_quaternions_to_euler(wxyz: ArrayLike) -> NDArray[np.float64]:
    """Convert (N, 4) quaternions to (N, 3) roll, pitch and yaw in radians. A non-unit quaternion gives NaN."""
    xyzw = np.roll(np.asarray(wxyz, np.float64).reshape(-1, 4), -1, axis=1)
    angles_rad = np.full((len(xyzw), 3), np.nan)
    if (is_unit := np.abs(np.linalg.norm(xyzw, axis=1) - 1) < 0.1).any():
        angles_rad[is_unit] = convert_rotation_to_euler(Rotation.from_quat(xyzw[is_unit]))
    return angles_rad


def wrap_angle_deg(angle_deg: float) -> float:
    """Wrap to [-180, 180)."""
    return (angle_deg + 180) % 360 - 180


def convert_rotation_to_euler(rotation: Rotation) -> NDArray[np.float64]:
    """Return the roll, pitch and yaw in radians, along the last axis."""
    with warnings.catch_warnings():
        # A nadir camera is in gimbal lock. The angles are not unique, but they represent the correct rotation.
        warnings.simplefilter("ignore", UserWarning)
        return np.asarray(rotation.as_euler("ZYX")[..., ::-1])


def _interpolate_angles_deg(series: TelemetrySeries, time_s: float) -> tuple[float, float, float] | None:
    if (bracket := _find_bracket(series, time_s)) is None:
        return None
    lower, upper, fraction = bracket
    step_rad = (upper - lower + np.pi) % (2 * np.pi) - np.pi
    if np.abs(step_rad).max() < _MAX_LINEAR_STEP_RAD:  # the usual case, and much faster than SciPy's rotations
        roll, pitch, yaw = map(wrap_angle_deg, np.degrees(lower + fraction * step_rad).tolist())
        return roll, pitch, yaw
    start, end = (Rotation.from_euler("ZYX", angles[::-1]) for angles in (lower, upper))
    rotation = start * Rotation.from_rotvec(fraction * (start.inv() * end).as_rotvec())
    roll, pitch, yaw = np.degrees(convert_rotation_to_euler(rotation)).tolist()
    return roll, pitch, yaw


def _interpolate_scalar(series: TelemetrySeries, time_s: float) -> float:
    if (bracket := _find_bracket(series, time_s)) is None:
        return np.nan
    lower, upper, fraction = bracket
    return float(lower[0] + fraction * (upper[0] - lower[0]))


def _find_bracket(rows: TelemetrySeries, time_s: float) -> tuple[_Values, _Values, float] | None:
    """Return the values of the samples before and after `time_s`, and the interpolation weight of the latter."""
    upper = bisect_left(rows, time_s - _TIME_TOLERANCE_S, key=lambda row: row[0])
    if upper == len(rows):
        return None
    if rows[upper, 0] <= time_s + _TIME_TOLERANCE_S:
        return rows[upper, 1:], rows[upper, 1:], 0.0
    if upper == 0 or (gap_s := rows[upper, 0] - rows[upper - 1, 0]) > MAX_TELEMETRY_GAP_S:
        return None
    return rows[upper - 1, 1:], rows[upper, 1:], (time_s - rows[upper - 1, 0]) / gap_s
