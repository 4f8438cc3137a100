"""Conversion of MAVLink messages to a trajectory, from a telemetry log (`.tlog`) or from the live connection."""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from math import nan, radians
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from scipy.ndimage import minimum_filter1d

from edgecount.telemetry.firmware import FirmwareInfo
from edgecount.telemetry.logs import GPS_CLOCK_NAME
from edgecount.telemetry.sensors import GimbalReport, merge_ranges, select_gimbal
from edgecount.telemetry.trajectory import Trajectory, build_series, convert_quaternions_to_euler
from edgecount.utils import InputError

GROUND_STATION_TYPES = (mavlink.MAV_TYPE_ANTENNA_TRACKER, mavlink.MAV_TYPE_GCS)
_MIN_UNIX_TIMESTAMP_S = 1e9  # a smaller `time_usec` is relative to boot
_MAX_TRIGGER_DELAY_S = 5
_TRIGGER_WRAP_S = 2**32 / 1e6  # ArduPilot stores the hot shoe's time since boot in 32 bits
_RECEIVER_TIMEOUT_S = 5.0
SAMPLE_COLUMN_COUNT = 8  # the time, is-from-autopilot, the kind, the instance and four values
MIN_UNIX_TIME_S = 1.2e9  # 2008
MAX_UNIX_TIME_S = 4.1e9  # 2099
_MAX_REORDERING_S = 5.0  # a larger backward step is a reboot or a clock reset
_DELAY_WINDOW = 101  # messages
_MESSAGE_NAMES = (
    *("HEARTBEAT", "SYSTEM_TIME", "GPS_RAW_INT", "ATTITUDE", "GLOBAL_POSITION_INT", "DISTANCE_SENSOR"),
    *("TERRAIN_REPORT", "MOUNT_STATUS", "GIMBAL_DEVICE_ATTITUDE_STATUS", "CAMERA_TRIGGER", "CAMERA_FEEDBACK"),
    *("CAMERA_IMAGE_CAPTURED", "GPS2_RAW", "AUTOPILOT_VERSION", "PARAM_VALUE", "STATUSTEXT"),
)
_MESSAGE_IDS = [getattr(mavlink, f"MAVLINK_MSG_ID_{name}") for name in _MESSAGE_NAMES]
_V1_IDS = re.escape(bytes(message_id for message_id in _MESSAGE_IDS if message_id < 256))
_V2_IDS = b"|".join(re.escape(message_id.to_bytes(3, "little")) for message_id in _MESSAGE_IDS)
# Matches the start of a MAVLink 1 or 2 packet with one of those IDs; the checksum rejects false matches.
# The search skips corrupt data of any length, and all other messages, without parsing them.
_PACKET_START = re.compile(rb"\xfe(?=.{4}[%s])|\xfd(?=.{6}(?:%s))" % (_V1_IDS, _V2_IDS), re.DOTALL)
_TIMESTAMP_BYTES = 8


class SampleKind:
    """Plain integers, since they are stored in float arrays."""

    FIX, ATTITUDE, CLOCK, RANGE, TERRAIN, GIMBAL, MOUNT, TRIGGER = range(8)


class GpsStatus:
    """Whether any of an autopilot's receivers has a 3D fix. It is True until a receiver reports."""

    def __init__(self) -> None:
        self.has_fix = True
        self._fix_times_s: dict[str, float] = {}  # by message type, of the receivers whose last message had a fix

    def handle_message(self, name: str, message: Any, received_s: float) -> None:
        if name in ("GPS_RAW_INT", "GPS2_RAW"):
            self._fix_times_s[name] = received_s if message.fix_type >= mavlink.GPS_FIX_TYPE_3D_FIX else nan
            self.has_fix = any(abs(received_s - fix_s) < _RECEIVER_TIMEOUT_S for fix_s in self._fix_times_s.values())


def get_instance_id(name: str, message: Any) -> int:
    """Return 256 times the sender's component ID, plus the ID of the rangefinder or gimbal that `message` describes."""
    device_id = message.id if name == "DISTANCE_SENSOR" else getattr(message, "gimbal_device_id", 0)
    return int(256 * message.get_srcComponent() + device_id)


def parse_mavlink_sample(name: str, message: Any) -> tuple[float, ...] | None:
    """Extract a sample from a pymavlink `message` whose type is `name`.

    Returns:
        The `SampleKind`, the time since boot in seconds or NaN, and up to four values. None if the message is
        irrelevant or invalid.
    """
    boot_s = getattr(message, "time_boot_ms", nan) / 1e3
    if name == "GLOBAL_POSITION_INT" and (message.lat or message.lon) and abs(message.lat) <= 9e8:
        altitudes_m = message.relative_alt / 1e3, message.alt / 1e3
        return SampleKind.FIX, boot_s, message.lat / 1e7, message.lon / 1e7, *altitudes_m
    if name == "ATTITUDE":
        return SampleKind.ATTITUDE, boot_s, message.roll, message.pitch, message.yaw
    if name == "SYSTEM_TIME" and boot_s:
        return SampleKind.CLOCK, boot_s, message.time_unix_usec / 1e6
    if name == "DISTANCE_SENSOR" and message.orientation == mavlink.MAV_SENSOR_ROTATION_PITCH_270:
        is_in_range = message.min_distance < message.current_distance < message.max_distance
        is_valid = is_in_range and message.signal_quality != 1
        return SampleKind.RANGE, nan, message.current_distance / 100 if is_valid else nan
    if name == "TERRAIN_REPORT" and message.spacing:
        return SampleKind.TERRAIN, nan, message.current_height
    if name == "MOUNT_STATUS":
        angles_cdeg = message.pointing_b, message.pointing_a, message.pointing_c
        return SampleKind.MOUNT, nan, *(radians(angle_cdeg / 100) for angle_cdeg in angles_cdeg), True
    if name == "GIMBAL_DEVICE_ATTITUDE_STATUS":
        earth_flag = mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME
        if not message.flags & (earth_flag | mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME):
            earth_flag = mavlink.GIMBAL_DEVICE_FLAGS_YAW_LOCK
        return SampleKind.GIMBAL, nan, *convert_quaternions_to_euler(message.q)[0], not message.flags & earth_flag
    if name in ("CAMERA_TRIGGER", "CAMERA_FEEDBACK"):
        return SampleKind.TRIGGER, nan, message.time_usec / 1e6, name == "CAMERA_FEEDBACK"
    # PX4 sends the hot shoe's time in this message. A camera component sends it too, but late and on its own clock.
    is_from_autopilot = message.get_srcComponent() == mavlink.MAV_COMP_ID_AUTOPILOT1
    if name == "CAMERA_IMAGE_CAPTURED" and is_from_autopilot and message.capture_result:
        return SampleKind.TRIGGER, nan, boot_s, True
    return None


def assemble_trajectory(samples: NDArray[np.float64], clock_name: str, firmware: FirmwareInfo) -> Trajectory:
    """Split (N, SAMPLE_COLUMN_COUNT) `samples` into series."""
    is_from_autopilot, kinds, instance_ids = samples[:, 1] > 0, samples[:, 2], samples[:, 3]

    def extract_series(mask: Any, value_count: int, required_count: int | None = None) -> NDArray[np.float64]:
        return build_series(samples[mask][:, [0, *range(4, 4 + value_count)]], 1 + value_count, required_count)

    def split_by_instance(kind: int) -> dict[int, Any]:
        is_kind = kinds == kind
        return {int(instance): is_kind & (instance_ids == instance) for instance in np.unique(instance_ids[is_kind])}

    def list_gimbal_reports(kind: int) -> list[GimbalReport]:
        return [
            GimbalReport(instance % 256, bool(is_from_autopilot[mask][0]), series)
            for instance, mask in split_by_instance(kind).items()
            # ArduPilot sends MOUNT_STATUS with zeros if it has no mount.
            if len(series := extract_series(mask, 4)) and (kind == SampleKind.GIMBAL or series[:, 1:4].any())
        ]

    fixes = extract_series((kinds == SampleKind.FIX) & is_from_autopilot, 4)
    attitudes = extract_series((kinds == SampleKind.ATTITUDE) & is_from_autopilot, 3)
    reports = list_gimbal_reports(SampleKind.GIMBAL) or list_gimbal_reports(SampleKind.MOUNT)
    gimbals, notes = select_gimbal(reports, attitudes, firmware)
    ranges = merge_ranges([extract_series(mask, 1, 1) for mask in split_by_instance(SampleKind.RANGE).values()])
    terrain = extract_series(kinds == SampleKind.TERRAIN, 1)
    triggers = samples[kinds == SampleKind.TRIGGER]
    triggers = build_series(triggers[triggers[:, 5] == triggers[:, 5].max(initial=0), 0], 1)  # prefer the feedback
    return Trajectory(fixes, clock_name, attitudes, gimbals, ranges, terrain, triggers, notes=notes)


def resolve_trigger_time_s(timestamp_s: Any, received_s: Any, unix_offset_s: Any, boot_offset_s: Any) -> Any:
    """Convert a trigger's timestamp to the clock of `received_s`. Arguments are scalars or broadcastable arrays.

    Args:
        timestamp_s: The message's Unix time or time since boot.
        received_s: The reception time, which is the result if the converted timestamp is implausibly far from it.
        unix_offset_s: The offset to add to a Unix time.
        boot_offset_s: The offset to add to a time since boot.
    """
    boot_time_s = timestamp_s + boot_offset_s
    boot_time_s = boot_time_s + _TRIGGER_WRAP_S * np.round((received_s - boot_time_s) / _TRIGGER_WRAP_S)
    time_s = np.where(timestamp_s > _MIN_UNIX_TIMESTAMP_S, timestamp_s + unix_offset_s, boot_time_s)
    return np.where(np.abs(time_s - received_s) < _MAX_TRIGGER_DELAY_S, time_s, received_s)


def read_tlog(path: Path, system_id: int | None = None) -> Trajectory:
    """Read the trajectory of one aircraft.

    Raises:
        InputError: The log has no GPS position, has no aircraft `system_id`, or has several and `system_id` is None.
    """
    # By system ID: the instance, the reception time and the sample.
    rows: dict[int, list[tuple[float, ...]]] = defaultdict(list)
    gps_statuses: dict[tuple[int, int], GpsStatus] = defaultdict(GpsStatus)
    firmwares: dict[tuple[int, int], FirmwareInfo] = defaultdict(FirmwareInfo)
    ground_stations = set()
    for recorded_s, message in iter_tlog_messages(path):
        sender = message.get_srcSystem(), message.get_srcComponent()
        if (name := message.get_type()) == "HEARTBEAT" and message.type in GROUND_STATION_TYPES:
            ground_stations.add(sender)
        if not (sample := parse_mavlink_sample(name, message)):
            gps_statuses[sender].handle_message(name, message, recorded_s)
            firmwares[sender].handle_message(name, message)
        elif sample[0] != SampleKind.FIX or gps_statuses[sender].has_fix:
            rows[sender[0]].append((get_instance_id(name, message), recorded_s, *sample, *[0.0] * (6 - len(sample))))

    senders = {(system, int(row[0]) // 256) for system in rows for row in rows[system] if row[2] == SampleKind.FIX}
    aircraft = sorted(senders - ground_stations)
    systems = sorted({system for system, _ in aircraft})
    if not systems:
        raise InputError(f"{path}: contains no GPS position (GLOBAL_POSITION_INT); expected a MAVLink .tlog")
    if (system_id is None and len(systems) > 1) or system_id not in (None, *systems):
        raise InputError(f"{path}: contains the aircraft {', '.join(map(str, systems))}; choose with --system-id")
    system, autopilot_id = next(sender for sender in aircraft if system_id in (None, sender[0]))
    return _build_trajectory(np.array(rows[system]), autopilot_id, firmwares[system, autopilot_id])


def iter_tlog_messages(path: Path) -> Iterator[tuple[float, Any]]:
    """Yield the recorder's Unix time and the pymavlink message, for each valid packet of a type that is used."""
    if not path.stat().st_size:
        return
    decoder = mavlink.MAVLink(None)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        for start in [match.start() for match in _PACKET_START.finditer(log, _TIMESTAMP_BYTES)]:
            overhead = 8 if log[start] == 0xFE else 12 + 13 * (log[start + 2] & mavlink.MAVLINK_IFLAG_SIGNED)
            try:
                message = decoder.decode(bytearray(log[start : start + overhead + log[start + 1]]))
            except mavlink.MAVError:
                continue
            yield int.from_bytes(log[start - _TIMESTAMP_BYTES : start], "big") / 1e6, message


def _build_trajectory(rows: NDArray[np.float64], autopilot_id: int, firmware: FirmwareInfo) -> Trajectory:
    instance_ids, recorded_s, kinds, boot_s = rows[:, :4].T
    component_ids = instance_ids // 256
    values = rows[:, 4:]
    timestamped = np.flatnonzero((component_ids == autopilot_id) & np.isfinite(boot_s))
    gps_s = np.where(kinds == SampleKind.CLOCK, values[:, 0], nan)
    unix_s, clock_name = _convert_boot_to_unix_time(boot_s[timestamped], recorded_s[timestamped], gps_s[timestamped])
    # Other components have independent clocks, or none. Time their messages from the autopilot's previous message.
    previous = (np.searchsorted(timestamped, np.arange(len(rows)), "right") - 1).clip(0)
    time_s = unix_s[previous] + (recorded_s - recorded_s[timestamped][previous])

    is_trigger = kinds == SampleKind.TRIGGER
    boot_offsets_s = (unix_s - boot_s[timestamped])[previous][is_trigger]
    time_s[is_trigger] = resolve_trigger_time_s(values[is_trigger, 0], time_s[is_trigger], 0, boot_offsets_s)
    samples = np.column_stack([time_s, component_ids == autopilot_id, kinds, instance_ids, values])
    return assemble_trajectory(samples, clock_name, firmware)


def _convert_boot_to_unix_time(
    boot_s: NDArray[np.float64], recorded_s: NDArray[np.float64], gps_s: NDArray[np.float64]
) -> tuple[NDArray[np.float64], str]:
    """Use the autopilot's GPS time if it is ever valid, and otherwise the recorder's time minus the link delay.

    Args:
        boot_s: (N,) the autopilot's time since boot in each message, in log order.
        recorded_s: (N,) the recorder's Unix time of reception.
        gps_s: (N,) the autopilot's Unix time, or NaN for messages that have none.

    Returns:
        (N,) Unix times, with NaN where the time is ambiguous or unknown, and the name of the clock.
    """
    has_gps_time = (gps_s > MIN_UNIX_TIME_S) & (gps_s < MAX_UNIX_TIME_S)
    is_discontinuity = np.diff(boot_s) < -_MAX_REORDERING_S
    if not has_gps_time.any():
        is_discontinuity |= np.diff(recorded_s) < -_MAX_REORDERING_S
    segments = np.split(np.arange(len(boot_s)), np.flatnonzero(is_discontinuity) + 1)

    time_s = np.full(len(boot_s), np.nan)
    for indices in segments:
        if not has_gps_time.any():  # the minimum delay in a window is close to zero
            offsets_s = minimum_filter1d((recorded_s - boot_s)[indices], _DELAY_WINDOW, mode="nearest")
            time_s[indices] = boot_s[indices] + offsets_s
        elif len(gps_indices := indices[has_gps_time[indices]]):
            # SciPy 1.15's median_filter returns zeros for an input that is shorter than its window.
            offsets_s = np.median(sliding_window_view(np.pad((gps_s - boot_s)[gps_indices], 4, "edge"), 9), axis=1)
            nearest = np.searchsorted(gps_indices, indices).clip(max=len(gps_indices) - 1)
            time_s[indices] = boot_s[indices] + offsets_s[nearest]

    # Where two segments overlap in time, a photo cannot be assigned to either.
    ranges_s = [(time_s[part].min(), time_s[part].max()) for part in segments if np.isfinite(time_s[part]).all()]
    for first, second in combinations(ranges_s, 2):
        if (start_s := max(first[0], second[0])) < (end_s := min(first[1], second[1])):
            time_s[(time_s >= start_s) & (time_s <= end_s)] = np.nan
    return time_s, GPS_CLOCK_NAME if has_gps_time.any() else "the recorder's clock"
