"""Reader of PX4 ULog (`.ulg`) files."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from pyulog import ULog

from edgecount.telemetry.firmware import PX4, FirmwareInfo
from edgecount.telemetry.logs import GPS_CLOCK_NAME
from edgecount.telemetry.sensors import GimbalReport, merge_ranges, select_gimbal
from edgecount.telemetry.trajectory import (
    TelemetrySeries,
    Trajectory,
    build_series,
    convert_quaternions_to_euler,
    interpolate_attitudes_rad,
)
from edgecount.utils import InputError

_TOPICS = [
    *("vehicle_global_position", "vehicle_gps_position", "home_position", "vehicle_attitude", "distance_sensor"),
    *("gimbal_device_attitude_status", "camera_capture", "camera_trigger"),
]
_ORIENTATION_DOWN = 25
_YAW_LOCK = 16
_YAW_IN_VEHICLE_FRAME = 32
_YAW_IN_EARTH_FRAME = 64
_GIMBAL_DISABLED = -1  # a value of MNT_MODE_IN
_MIN_GIMBAL_PITCH_RAD = np.radians(5)  # from the airframe's; without a gimbal, a capture has the airframe's attitude


def read_ulog(path: Path) -> Trajectory:
    try:
        with redirect_stdout(io.StringIO()):
            log = ULog(str(path), _TOPICS)
    except Exception as error:  # pyulog defines no exception type
        raise InputError(f"{path}: not a readable PX4 log: {error}") from None
    topics = {topic.name: topic.data for topic in log.data_list if topic.multi_id == 0}

    def list_instances(name: str) -> list[dict[str, Any]]:
        return [topic.data for topic in log.data_list if topic.name == name]

    offsets_s = [
        (gps["time_utc_usec"] / 1e6 - gps["timestamp"] / 1e6)[gps["time_utc_usec"] > 0]
        for gps in list_instances("vehicle_gps_position")
    ]
    position = topics.get("vehicle_global_position")
    if position is None or not any(map(len, offsets_s)):
        raise InputError(f"{path}: contains no GPS position with a UTC time; expected a PX4 flight log")
    offset_s = np.median(np.concatenate(offsets_s))

    def extract_series(topic: dict[str, Any], *columns: Any, required_count: int | None = None) -> Any:
        table = np.column_stack([topic["timestamp"] / 1e6 + offset_s, *columns])
        return build_series(table, table.shape[1], required_count)

    def extract_angles_rad(topic: dict[str, Any]) -> Any:
        return convert_quaternions_to_euler(np.column_stack([topic[f"q[{index}]"] for index in range(4)]))

    home_m = topics["home_position"]["alt"][0] if "home_position" in topics else np.nan
    coordinates = position["lat"], position["lon"], position["alt"] - home_m, position["alt"]
    fixes = extract_series(position, *coordinates, required_count=3)
    attitude = topics.get("vehicle_attitude")
    attitudes = extract_series(attitude, extract_angles_rad(attitude)) if attitude else np.empty((0, 4))

    version = log.get_version_info()
    firmware = FirmwareInfo(PX4, version and version[:2], log.initial_parameters)
    reports = []
    for gimbal in list_instances("gimbal_device_attitude_status"):
        has_frame_flag = (flags := gimbal["device_flags"]) & (_YAW_IN_VEHICLE_FRAME | _YAW_IN_EARTH_FRAME)
        is_earth_frame = np.where(has_frame_flag, flags & _YAW_IN_EARTH_FRAME, flags & _YAW_LOCK)
        device_ids = gimbal.get("gimbal_device_id", np.zeros(len(flags)))
        for device_id in np.unique(device_ids):
            rows = {name: column[device_ids == device_id] for name, column in gimbal.items()}
            series = extract_series(rows, extract_angles_rad(rows), is_earth_frame[device_ids == device_id] == 0)
            reports.append(GimbalReport(int(device_id), True, series))
    gimbals, notes = select_gimbal(reports, attitudes, firmware)
    capture = topics.get("camera_capture")
    if not reports and len(attitudes) and firmware.parameters.get("MNT_MODE_IN", _GIMBAL_DISABLED) != _GIMBAL_DISABLED:
        # A capture's attitude is computed from the gimbal's flags, so it is wrong where they are.
        has_angles = capture and "q[0]" in capture and firmware.get_gimbal_frame(0) == "reported"
        captures = extract_series(capture, extract_angles_rad(capture)) if capture and has_angles else np.empty((0, 4))
        gimbals, notes = _infer_gimbal(captures, attitudes)

    sensors = []
    for sensor in list_instances("distance_sensor"):
        range_m = sensor["current_distance"]
        is_in_range = (sensor["min_distance"] < range_m) & (range_m < sensor["max_distance"])
        is_valid = is_in_range & (sensor["orientation"] == _ORIENTATION_DOWN) & (sensor.get("signal_quality", -1) != 0)
        if is_valid.any():
            sensors.append(extract_series(sensor, np.where(is_valid, range_m, np.nan), required_count=1))
    trigger = capture or topics.get("camera_trigger")
    triggers = extract_series(trigger) if trigger else np.empty((0, 1))
    return Trajectory(fixes, GPS_CLOCK_NAME, attitudes, gimbals, merge_ranges(sensors), triggers=triggers, notes=notes)


def _infer_gimbal(captures: TelemetrySeries, attitudes: TelemetrySeries) -> tuple[TelemetrySeries, tuple[str, ...]]:
    """Estimate the angles of a gimbal that is enabled, but that PX4's logging profiles omit.

    Args:
        captures: (N, 4) the time and the camera's earth-frame angles for each photo. N may be 0.
        attitudes: (M, 4) the airframe's.

    Returns:
        (M, 4) times and earth-frame angles, and a note.
    """
    airframe_rad = interpolate_attitudes_rad(attitudes, captures[:, 0])
    has_gimbal = np.abs(captures[:, 2] - airframe_rad[:, 1]) > _MIN_GIMBAL_PITCH_RAD
    gimbals = attitudes * [1, 0, 0, 1]
    if has_gimbal.any():
        relative = (captures - np.outer(airframe_rad[:, 2], [0, 0, 0, 1]))[has_gimbal]
        gimbals[:, 1:] += relative[np.searchsorted((relative[1:, 0] + relative[:-1, 0]) / 2, gimbals[:, 0]), 1:]
        return gimbals, ("The log has gimbal angles only for its photos, so those of the nearest photo are used",)
    gimbals[:, 2] = -np.pi / 2
    return gimbals, (
        "A gimbal is enabled (MNT_MODE_IN), but the log lacks its angles. It is assumed to point straight down and to "
        "follow the heading. Use the flight's .tlog instead, or --no-gimbal if the camera is fixed to the airframe",
    )
