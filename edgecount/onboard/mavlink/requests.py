"""The schedule of requests to the autopilot. They read a value or set a message rate, and have no other effect."""

import logging
from collections import Counter
from math import inf
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from edgecount.onboard.mavlink.vehicle import VehicleState

logger = logging.getLogger(__name__)

# Requested with SET_MESSAGE_INTERVAL only, since ArduPlane persists a REQUEST_DATA_STREAM in its parameters.
_REQUIRED_RATES_HZ = {"GLOBAL_POSITION_INT": 20, "ATTITUDE": 20, "SYSTEM_TIME": 1, "GPS_RAW_INT": 1}
_OPTIONAL_RATES_HZ = {"GIMBAL_DEVICE_ATTITUDE_STATUS": 10, "DISTANCE_SENSOR": 5, "GPS2_RAW": 1}
_ARDUPILOT_RATES_HZ = {"TERRAIN_REPORT": 1}
# PX4 sends these once for each photo, at up to this rate. ArduPilot needs no request for its CAMERA_FEEDBACK.
_PX4_EVENT_RATES_HZ = {"CAMERA_IMAGE_CAPTURED": 50, "CAMERA_TRIGGER": 50}
# By a denied request: the ID to request instead, and the message that then arrives. They are for ArduPilot up to 4.2
# and up to 4.5, respectively.
_FALLBACKS = {
    "GIMBAL_DEVICE_ATTITUDE_STATUS": ("MOUNT_STATUS", "MOUNT_STATUS"),
    "TERRAIN_REPORT": ("TERRAIN_REQUEST", "TERRAIN_REPORT"),
}
_RETRY_INTERVAL_S = 10.0
_MAX_ATTEMPTS = 3  # for an optional message that has never arrived
_ACK_TIMEOUT_S = 1.0
_DENIALS = (mavlink.MAV_RESULT_DENIED, mavlink.MAV_RESULT_UNSUPPORTED, mavlink.MAV_RESULT_FAILED)


class RequestScheduler:
    """Chooses the next request. Times are on the monotonic clock.

    COMMAND_ACK does not name the requested message, so call `encode_rate_request` at most once a second.
    """

    def __init__(self, vehicle: VehicleState) -> None:
        self._vehicle = vehicle
        self._reset()

    def _reset(self) -> None:
        self._reboot_count = self._vehicle.boot_clock.reboot_count
        self._request_times_s: dict[str, float] = {}  # the latest, by message or parameter name
        self._attempt_counts: Counter[str] = Counter()
        self._is_accepted: dict[str, bool] = {}  # by message name, for the requests that were acknowledged
        self._pending_name: str | None = None
        self._answered_names: set[str] = set()  # of parameters and AUTOPILOT_VERSION

    def handle_message(self, message: Any, received_s: float) -> None:
        """Record the autopilot's answer to a request."""
        if (message.get_srcSystem(), message.get_srcComponent()) != self._target:
            return
        if (name := message.get_type()) in ("PARAM_VALUE", "AUTOPILOT_VERSION"):
            self._answered_names.add(getattr(message, "param_id", name))
        elif (
            name == "COMMAND_ACK"
            and message.command == mavlink.MAV_CMD_SET_MESSAGE_INTERVAL
            and message.target_component in (0, mavlink.MAV_COMP_ID_ONBOARD_COMPUTER)
            and message.result in (mavlink.MAV_RESULT_ACCEPTED, *_DENIALS)
            and self._pending_name
            and received_s - self._request_times_s[self._pending_name] < _ACK_TIMEOUT_S
        ):
            logger.info("The request for %s has MAV_RESULT %d", self._pending_name, message.result)
            self._is_accepted[self._pending_name] = message.result == mavlink.MAV_RESULT_ACCEPTED
            self._pending_name = None

    def list_denied_messages(self) -> list[str]:
        """Return the messages that the autopilot neither sends nor accepts a request for, under any ID."""
        return [
            name
            for request_name, name, _ in self._list_streams()
            if self._is_accepted.get(request_name) is False and name not in self._vehicle.received_times_s
        ]

    def encode_rate_request(self, codec: Any, now_s: float) -> Any:
        """Request a stream that is below its target rate, or return None. A ground station may reset the rates."""
        vehicle = self._vehicle
        if not vehicle.is_connected(now_s) or vehicle.boot_clock.reboot_count != self._reboot_count:
            self._reset()
            return None
        rates_hz = {
            request_name: rate_hz
            for request_name, name, rate_hz in self._list_streams()
            if self._should_request_stream(request_name, name, rate_hz, now_s)
        }
        if not (request_name := self._select_request(list(rates_hz), now_s)):
            return None
        self._pending_name = request_name
        message_id = getattr(mavlink, f"MAVLINK_MSG_ID_{request_name}")
        parameters = message_id, 1e6 / rates_hz[request_name], *[0] * 5
        return codec.command_long_encode(*self._target, mavlink.MAV_CMD_SET_MESSAGE_INTERVAL, 0, *parameters)

    def encode_firmware_request(self, codec: Any, now_s: float) -> Any:
        """Request the version or a parameter that determines a gimbal's reference frame, or return None."""
        vehicle = self._vehicle
        names = [name for mount in sorted(vehicle.mount_ids) for name in vehicle.firmware.list_gimbal_parameters(mount)]
        if not (names and vehicle.is_connected(now_s)):
            return None
        unanswered_names = [name for name in ("AUTOPILOT_VERSION", *names) if name not in self._answered_names]
        if not (name := self._select_request(unanswered_names, now_s)):
            return None
        if name != "AUTOPILOT_VERSION":
            return codec.param_request_read_encode(*self._target, name.encode(), -1)
        parameters = mavlink.MAVLINK_MSG_ID_AUTOPILOT_VERSION, *[0] * 6
        return codec.command_long_encode(*self._target, mavlink.MAV_CMD_REQUEST_MESSAGE, 0, *parameters)

    @property
    def _target(self) -> tuple[int | None, int | None]:
        return self._vehicle.system_id, self._vehicle.component_id

    def _list_streams(self) -> list[tuple[str, str, int]]:
        """Return (the name to request, the name of the message that arrives, its rate in Hz)."""
        is_px4 = self._vehicle.firmware.autopilot == mavlink.MAV_AUTOPILOT_PX4
        rates_hz = _REQUIRED_RATES_HZ | _OPTIONAL_RATES_HZ | (_PX4_EVENT_RATES_HZ if is_px4 else _ARDUPILOT_RATES_HZ)
        streams = []
        for name, rate_hz in rates_hz.items():
            has_fallback = not is_px4 and name in _FALLBACKS and self._is_accepted.get(name) is False
            request_name, message_name = _FALLBACKS[name] if has_fallback else (name, name)
            streams.append((request_name, message_name, rate_hz))
        return streams

    def _should_request_stream(self, request_name: str, name: str, rate_hz: int, now_s: float) -> bool:
        received_s = self._vehicle.received_times_s.get(name)
        if name not in _REQUIRED_RATES_HZ:
            if received_s is None or name in _PX4_EVENT_RATES_HZ:  # the aircraft may have no such sensor
                return request_name not in self._is_accepted and self._attempt_counts[request_name] < _MAX_ATTEMPTS
            if self._is_accepted.get(request_name) is False:
                return False
        interval_s = max(self._vehicle.intervals_s.get(name, inf), now_s - (received_s or 0) - 0.5)
        return interval_s > 1.5 / rate_hz

    def _select_request(self, names: list[str], now_s: float) -> str | None:
        """Return and record the least recently requested of `names`, unless its retry is not due yet."""
        name = min(names, key=lambda name: self._request_times_s.get(name, -inf), default=None)
        if name is None or now_s - self._request_times_s.get(name, -inf) < _RETRY_INTERVAL_S:
            return None
        self._request_times_s[name] = now_s
        self._attempt_counts[name] += 1
        return name
