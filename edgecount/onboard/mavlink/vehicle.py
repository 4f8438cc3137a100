"""The aircraft's state, accumulated from its MAVLink messages."""

from dataclasses import replace
from math import inf, isnan
from typing import Any

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from edgecount import telemetry
from edgecount.onboard.mavlink.clocks import BootClock, UtcClock
from edgecount.telemetry import MAX_TELEMETRY_GAP_S, SAMPLE_COLUMN_COUNT, SampleKind, TelemetrySeries, Trajectory

_HISTORY_S = 900.0  # retained when the sample buffer is full
_MIN_BUFFER_SAMPLES = 10_000
_MAX_RETAINED_SAMPLES = 500_000  # PX4's Onboard mode sends about 200 a second
_MAX_SHUTTER_LAG_S = 0.5
_MAX_GROUND_ALTITUDE_M = 0.5
_HEIGHT_HOLD_S = 1.5  # a rangefinder or terrain height remains valid until the next is due
_POSE_TIMEOUT_RANGE_S = (0.3, 1.3)  # bounds of the wait for the pose after an exposure, which is 2.5 pose intervals
_CLOCK_NAME = "the monotonic clock"


class VehicleState:
    """One thread calls `handle_message`; any thread may read. All times are on the host's monotonic clock."""

    def __init__(self, system_id: int | None = None) -> None:
        self.system_id = system_id
        self.component_id: int | None = None  # of the autopilot, from its first heartbeat
        self.boot_clock = BootClock()
        self.utc_clock = UtcClock()
        self.last_message_s = self.last_fix_s = -inf
        self.received_times_s: dict[str, float] = {}  # the latest, by message type
        self.intervals_s: dict[str, float] = {}  # exponential moving average, by message type
        self.relative_alt_m = 0.0
        self.arming_changes: list[tuple[float, bool]] = []  # (time, is armed)
        self.is_mavlink_v1 = False
        self.firmware = telemetry.FirmwareInfo()
        self.firmware_packets: dict[str, bytes] = {}  # the latest that `firmware` was read from, by value name
        self.mount_ids: set[int] = set()  # of the gimbals that the autopilot reports
        self._gps_status = telemetry.GpsStatus()
        self._timed_instance_ids: dict[str, int] = {}  # by message type, the instance that `intervals_s` measures
        self._home_sample: list[float] | None = None  # the last fix at the altitude of the take-off point
        self._buffer = np.empty((_MIN_BUFFER_SAMPLES, SAMPLE_COLUMN_COUNT)), 0  # with the count, replaced atomically

    def handle_message(self, message: Any, received_s: float) -> None:
        name = message.get_type()
        system_id = message.get_srcSystem()
        if self.component_id is None and self.system_id in (None, system_id) and _is_autopilot_heartbeat(message):
            self.system_id = system_id
            self.component_id = message.get_srcComponent()
        if system_id != self.system_id or self.component_id is None:
            return
        if is_from_autopilot := message.get_srcComponent() == self.component_id:
            self._handle_autopilot_message(name, message, received_s)
        if not (sample := telemetry.parse_mavlink_sample(name, message)) or sample[0] == SampleKind.CLOCK:
            return
        kind, boot_s, *values = sample
        instance_id = telemetry.get_instance_id(name, message)
        has_boot_time = is_from_autopilot and not isnan(boot_s)
        time_s = self.boot_clock.convert_to_monotonic_s(name, boot_s, received_s) if has_boot_time else received_s
        if kind == SampleKind.FIX:
            if not (is_from_autopilot and self._gps_status.has_fix):
                return
            self.relative_alt_m = values[2]
            self.last_fix_s = received_s
            if abs(self.relative_alt_m) < _MAX_GROUND_ALTITUDE_M:
                self._home_sample = [time_s, is_from_autopilot, kind, instance_id, *values]
        elif kind == SampleKind.TRIGGER:
            offsets_s = -(self.utc_clock.autopilot_offset_s or 0), self.boot_clock.offset_s or 0
            time_s = float(telemetry.resolve_trigger_time_s(values[0], received_s, *offsets_s))
        elif is_from_autopilot and (kind == SampleKind.GIMBAL or (kind == SampleKind.MOUNT and any(values[:3]))):
            self.mount_ids.add(instance_id % 256)
        self._append_sample([time_s, is_from_autopilot, kind, instance_id, *values, *[0.0] * (4 - len(values))])

    def _handle_autopilot_message(self, name: str, message: Any, received_s: float) -> None:
        self.last_message_s = received_s
        instance_id = telemetry.get_instance_id(name, message)
        interval_s = received_s - self.received_times_s.get(name, -inf)
        if interval_s >= MAX_TELEMETRY_GAP_S:
            self._timed_instance_ids[name] = instance_id
            self.received_times_s[name] = received_s
        elif instance_id == self._timed_instance_ids[name]:
            self.intervals_s[name] = 0.8 * self.intervals_s.get(name, interval_s) + 0.2 * interval_s
            self.received_times_s[name] = received_s
        self._gps_status.handle_message(name, message, received_s)
        if value_name := self.firmware.handle_message(name, message):
            self.firmware_packets = {**self.firmware_packets, value_name: bytes(message.get_msgbuf())}
        if name == "HEARTBEAT":
            self.is_mavlink_v1 = message.get_msgbuf()[0] == mavlink.PROTOCOL_MARKER_V1
            if (is_armed := bool(message.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED)) != self.is_armed():
                self.arming_changes.append((received_s, is_armed))
        elif name == "SYSTEM_TIME":
            monotonic_s = self.boot_clock.convert_to_monotonic_s(name, message.time_boot_ms / 1e3, received_s)
            self.utc_clock.add_sample(message.time_unix_usec / 1e6, monotonic_s)
        # A TIMESYNC reply whose `ts1` is not a recent time on this clock answers another component's request.
        elif name == "TIMESYNC" and message.tc1 and 0 <= received_s - message.ts1 / 1e9 < 1:
            self.boot_clock.add_timesync(message.ts1 / 1e9, message.tc1 / 1e9, received_s)

    def _append_sample(self, sample: list[float]) -> None:
        samples, count = self._buffer
        if count == len(samples):
            retained = samples[samples[:, 0] > sample[0] - _HISTORY_S][-_MAX_RETAINED_SAMPLES:]
            count = len(retained)
            samples = np.vstack([retained, np.empty((max(count, _MIN_BUFFER_SAMPLES), SAMPLE_COLUMN_COUNT))])
        samples[count] = sample
        self._buffer = samples, count + 1

    def is_armed(self, time_s: float = inf) -> bool | None:
        """Return the arming state at `time_s`, by default the latest, or None if it is unknown."""
        return next((is_armed for change_s, is_armed in reversed(self.arming_changes) if change_s <= time_s), None)

    def is_connected(self, now_s: float) -> bool:
        return now_s - self.last_message_s < MAX_TELEMETRY_GAP_S

    def has_fix(self, now_s: float) -> bool:
        return now_s - self.last_fix_s < MAX_TELEMETRY_GAP_S

    @property
    def pose_interval_s(self) -> float:
        return max(self.intervals_s.get(name, 0) for name in ("GLOBAL_POSITION_INT", "ATTITUDE"))

    def get_home_trajectory(self) -> Trajectory | None:
        """Return the last fix on the ground, which a long flight evicts from the sample buffer."""
        sample = self._home_sample
        return telemetry.assemble_trajectory(np.array([sample]), _CLOCK_NAME, self.firmware) if sample else None

    def get_trajectory(self, start_s: float, now_s: float) -> Trajectory:
        """Return the samples that are needed to interpolate poses from `start_s` onwards."""
        samples, count = self._buffer
        # The samples are sorted to within a few seconds, which the margin covers.
        first_index = np.searchsorted(samples[:count, 0], start_s - 3 * MAX_TELEMETRY_GAP_S)
        samples = samples[first_index:count]
        if self.firmware.autopilot == mavlink.MAV_AUTOPILOT_PX4:  # the hot shoe's time may yet replace a trigger's
            is_command = (samples[:, 2] == SampleKind.TRIGGER) & (samples[:, 5] == 0)
            samples = samples[~(is_command & (samples[:, 0] > now_s - _MAX_SHUTTER_LAG_S))]
        trajectory = telemetry.assemble_trajectory(samples, _CLOCK_NAME, self.firmware)

        def extend_heights(heights: TelemetrySeries) -> TelemetrySeries:
            is_recent = len(heights) and 0 < now_s - heights[-1, 0] < _HEIGHT_HOLD_S + _POSE_TIMEOUT_RANGE_S[1]
            return np.vstack([heights, heights[-1] + (_HEIGHT_HOLD_S, 0)]) if is_recent else heights

        return replace(trajectory, ranges=extend_heights(trajectory.ranges), terrain=extend_heights(trajectory.terrain))


def compute_pose_watermark_s(trajectory: Trajectory, now_s: float) -> float:
    """Return the latest time whose interpolated pose no future message can change."""
    watermark_s = now_s
    for series in (trajectory.fixes, trajectory.attitudes, trajectory.gimbals):
        if len(series) and now_s - series[-1, 0] < MAX_TELEMETRY_GAP_S:
            interval_s = np.median(np.diff(series[-6:, 0])) if len(series) > 1 else inf
            timeout_s = np.clip(2.5 * interval_s, *_POSE_TIMEOUT_RANGE_S)
            watermark_s = min(watermark_s, max(series[-1, 0], now_s - timeout_s))
    return float(watermark_s)


def _is_autopilot_heartbeat(message: Any) -> bool:
    has_autopilot = message.get_type() == "HEARTBEAT" and message.autopilot != mavlink.MAV_AUTOPILOT_INVALID
    return has_autopilot and message.type not in telemetry.GROUND_STATION_TYPES
