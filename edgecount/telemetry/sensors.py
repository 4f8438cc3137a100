"""Reduction of an aircraft's gimbals and rangefinders to one series each, for all log formats and the live link."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import pi, radians

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from edgecount.telemetry.firmware import FirmwareInfo
from edgecount.telemetry.trajectory import (
    MAX_TELEMETRY_GAP_S,
    TelemetrySeries,
    build_series,
    convert_rotation_to_euler,
    interpolate_attitudes_rad,
)

_MAX_DOWNWARD_PITCH_RAD = radians(-45)
_DOWNWARD_PERCENTILE = 10  # a gimbal usually points forward on the ground and in transit
_GIMBAL_LOCK_TOLERANCE_RAD = 2e-3  # nearer to the nadir, a float32 quaternion does not separate roll from yaw


@dataclass(frozen=True)
class GimbalReport:
    """The angles of one gimbal, as they were recorded.

    Attributes:
        device_id: From 1 for the autopilot's mounts, or 0 if the sender gives none.
        is_from_autopilot: False if the gimbal itself is the sender.
        series: (N, 5) time, roll, pitch and yaw in radians, and 1 where the flags make yaw relative to the heading.
    """

    device_id: int
    is_from_autopilot: bool
    series: TelemetrySeries


def select_gimbal(
    reports: Iterable[GimbalReport], attitudes: TelemetrySeries, firmware: FirmwareInfo
) -> tuple[TelemetrySeries, tuple[str, ...]]:
    """Select the first gimbal that points down, or the first of all if none does.

    Returns:
        Its (N, 4) times and earth-frame angles, and notes on what was assumed.
    """
    reports = [report for report in reports if len(report.series)]
    if not reports:
        return np.empty((0, 4)), ()
    report = min(reports, key=lambda report: not _is_downward(report))
    frame = firmware.get_gimbal_frame(report.device_id) if report.is_from_autopilot else "reported"
    notes = []
    # One gimbal can be reported twice: by itself and by the autopilot.
    if (gimbal_count := sum(other.is_from_autopilot == report.is_from_autopilot for other in reports)) > 1:
        notes.append(f"There are {gimbal_count} gimbals; the camera is assumed to be on gimbal {report.device_id}")
    if frame is None:
        names = " and ".join(firmware.list_gimbal_parameters(report.device_id))
        notes.append(f"No value of {names} was received, so the gimbal is assumed not to be driven by servos")
    elif frame == "servo" and not firmware.version:
        notes.append("The firmware version is unknown, so the servo gimbal's angles are taken from the airframe's axes")

    times_s, angles_rad = report.series[:, 0], report.series[:, 1:4].copy()
    airframe_rad = interpolate_attitudes_rad(attitudes, times_s)
    if frame != "servo":
        angles_rad[:, 2] += np.where((report.series[:, 4] > 0) | (frame == "heading"), airframe_rad[:, 2], 0)
    elif len(attitudes):
        angles_rad = _convert_servo_angles(angles_rad, airframe_rad)
    else:
        angles_rad[:] = np.nan
    return build_series(np.column_stack([times_s, angles_rad]), 4), tuple(notes)


def _is_downward(report: GimbalReport) -> bool:
    return bool(np.percentile(report.series[:, 2], _DOWNWARD_PERCENTILE) < _MAX_DOWNWARD_PITCH_RAD)


def _convert_servo_angles(servo_rad: NDArray[np.float64], airframe_rad: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert (N, 3) joint angles to the earth frame, given the airframe's (N, 3) roll, pitch and yaw.

    The autopilots pack the joint angles into a yaw-pitch-roll quaternion. The joints' order is yaw, roll, pitch,
    since no other lets the roll servo level a nadir camera. The joint angles are therefore recovered first.
    """
    roll, pitch, yaw = servo_rad.T
    is_past_nadir = np.cos(roll) < 0  # a pitch below -90° decodes with half a turn of roll and of yaw
    roll, pitch, yaw = np.where(is_past_nadir, [roll + pi, -pi - pitch, yaw + pi], [roll, pitch, yaw])
    # At the nadir, only roll + yaw is known. Unless that is 0, the roll servo is taken to cancel the airframe's tilt.
    total = roll + yaw
    nadir_roll = np.zeros(len(total))
    for _ in range(3):  # a fixed-point iteration, since the tilt about the roll joint depends on the yaw
        nadir_roll = -airframe_rad[:, 0] * np.cos(total - nadir_roll) - airframe_rad[:, 1] * np.sin(total - nadir_roll)
    nadir_roll[np.abs(np.sin(total / 2)) < _GIMBAL_LOCK_TOLERANCE_RAD] = 0
    roll = np.where(np.abs(pitch + pi / 2) < _GIMBAL_LOCK_TOLERANCE_RAD, nadir_roll, roll)
    body_from_gimbal = Rotation.from_euler("ZXY", np.column_stack([total - roll, roll, pitch]))
    return convert_rotation_to_euler(Rotation.from_euler("ZYX", airframe_rad[:, ::-1]) * body_from_gimbal)


def merge_ranges(sensors: Sequence[TelemetrySeries]) -> TelemetrySeries:
    """Merge the (N, 2) times and distances of downward rangefinders. An invalid distance is NaN.

    A reading is dropped where another sensor has a longer valid one: a landing sensor is out of range at survey
    height, and a false echo is nearer than the ground.
    """
    sensors = [series for series in sensors if len(series)]
    retained = [np.empty((0, 2))]
    for series in sensors:
        times_s = series[:, 0]
        is_superseded = np.zeros(len(series), bool)
        for other in (other for other in sensors if other is not series):
            margin_s = MAX_TELEMETRY_GAP_S / 2
            first, last = np.searchsorted(other[:, 0], [times_s - margin_s, times_s + margin_s])
            is_superseded |= (last > first) & (np.interp(times_s, *other.T) > np.nan_to_num(series[:, 1]))
        retained.append(series[~is_superseded])
    return build_series(np.vstack(retained), 2, required_count=1)
