"""The thread that exchanges MAVLink messages with the autopilot. `_encode_slot` lists every message that is sent."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from io import FileIO
from itertools import cycle
from math import inf
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from edgecount.onboard.mavlink.clocks import get_system_clock_offset_s
from edgecount.onboard.mavlink.playback import PlaybackPort
from edgecount.onboard.mavlink.ports import MavlinkPort, create_port_factory
from edgecount.onboard.mavlink.requests import RequestScheduler
from edgecount.onboard.mavlink.vehicle import VehicleState
from edgecount.options import is_telemetry_log

logger = logging.getLogger(__name__)

_SLOTS_PER_SECOND = 5  # one message per slot keeps the transmit rate under 200 bytes/s
_MAX_TEXT_BYTES = 50
_RECEIVE_TIMEOUT_S = 6.0  # then the port is reopened
_STATUS_INTERVAL_S = 10.0
_SPEECH_INTERVAL_S = 60.0


class MavlinkConnection:
    """A context manager that runs the MAVLink thread. It reconnects after any port error.

    Args:
        url: The value of `--mavlink`. With None, nothing is sent or received.
        system_id: The aircraft to follow. With None, the first autopilot that sends a heartbeat.
        start_s: If `url` is a `.tlog`, the Unix time of a video's first frame. Playback then waits for the first
            `status_text`, which is set once the camera has started. With None, playback begins immediately.

    Raises:
        InputError: `url` is malformed, or is a log that cannot be played.
    """

    def __init__(self, url: str | None, system_id: int | None, start_s: float | None = None) -> None:
        self.vehicle = VehicleState(system_id)
        self.animal_count: float | None = None  # sent every second
        self.status_text: str | None = None  # sent every `_STATUS_INTERVAL_S`
        self.error: str | None = None  # the reason that the port is closed
        self.requests = RequestScheduler(self.vehicle)
        self.received_byte_count = self.corrupt_byte_count = 0
        self._open_port = self._create_port_factory(url, start_s) if url else None
        self._warnings: deque[str] = deque(maxlen=6)
        self._last_status_s = self._last_speech_s = -inf
        self._spoken_text: str | None = None
        self._start_s = time.monotonic()
        self._log_file: FileIO | None = None
        self._log_buffer: deque[bytes] = deque(maxlen=2000)  # retains packets until a log file is set
        self._log_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._maintain_connection, name="mavlink", daemon=True)

    def _create_port_factory(self, url: str, start_s: float | None) -> Callable[[], MavlinkPort]:
        if not is_telemetry_log(url):
            return create_port_factory(url)
        port = PlaybackPort(Path(url), start_s, lambda: start_s is None or self.status_text is not None)
        return lambda: port

    def __enter__(self) -> "MavlinkConnection":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(3)
        self.set_log_path(None)

    def queue_warning(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)

    def set_log_path(self, path: Path | None) -> None:
        """Append all packets to the `.tlog` at `path`. None closes the log."""
        self.sync_log()
        with self._log_lock:
            if self._log_file:
                self._log_file.close()
            self._log_file = FileIO(path, "a") if path and self._open_port else None
            if self._log_file:  # the autopilot sends these once, but each flight's log needs them
                timestamp = self._encode_timestamp(time.monotonic())
                self._log_buffer.extend(timestamp + packet for packet in self.vehicle.firmware_packets.values())

    def sync_log(self) -> None:
        if self._log_file:
            with suppress(OSError):  # FlightWriter reports a full disk
                os.fsync(self._log_file.fileno())

    def _maintain_connection(self) -> None:
        while self._open_port and not self._stop_event.is_set():
            try:
                with closing(self._open_port()) as port:
                    self.error = None
                    self._exchange_messages(port)
            except OSError as error:
                logger.debug("MAVLink port error, reopening: %s", error)
                self.error = str(error)
                self._stop_event.wait(0.5)

    def _exchange_messages(self, port: MavlinkPort) -> None:
        codec = mavlink.MAVLink(None, srcComponent=mavlink.MAV_COMP_ID_ONBOARD_COMPUTER)
        codec.robust_parsing = True
        received_s = slot_end_s = time.monotonic()
        for slot in cycle(range(2 * _SLOTS_PER_SECOND)):
            codec.srcSystem = self.vehicle.system_id or 1
            if message := self._encode_slot(codec, slot, time.monotonic()):
                # Heartbeats always use MAVLink 2, which makes an autopilot that supports it switch to it.
                packet = message.pack(codec, self.vehicle.is_mavlink_v1 and message.get_type() != "HEARTBEAT")
                codec.seq = (codec.seq + 1) % 256
                port.write(packet)
                self._log_packets([packet], time.monotonic())
            slot_end_s = max(slot_end_s + 1 / _SLOTS_PER_SECOND, time.monotonic() + 0.8 / _SLOTS_PER_SECOND)
            while time.monotonic() < slot_end_s:
                if data := port.read():
                    received_s = time.monotonic()
                    self.received_byte_count += len(data)
                    self._handle_messages(codec.parse_buffer(data) or (), received_s)
            if self._stop_event.is_set():
                if final_message := self._encode_count(codec, time.monotonic()):
                    port.write(final_message.pack(codec))
                return
            if port.can_fail_silently and time.monotonic() - received_s > _RECEIVE_TIMEOUT_S:
                return

    def _handle_messages(self, messages: Any, received_s: float) -> None:
        packets = []
        for message in messages:
            if message.get_type() == "BAD_DATA":
                self.corrupt_byte_count += len(message.data)
                continue
            self.vehicle.handle_message(message, received_s)
            self.requests.handle_message(message, received_s)
            packets.append(message.get_msgbuf())
        self._log_packets(packets, received_s)

    def _encode_timestamp(self, monotonic_s: float) -> bytes:
        unix_us = round(1e6 * (monotonic_s + (self.vehicle.utc_clock.offset_s or get_system_clock_offset_s())))
        return (max(unix_us, 0) & ~3).to_bytes(8, "big")  # the two low bits are the link index

    def _log_packets(self, packets: list[bytes], monotonic_s: float) -> None:
        timestamp = self._encode_timestamp(monotonic_s)
        self._log_buffer.extend(timestamp + packet for packet in packets)
        with self._log_lock, suppress(OSError):
            if self._log_file:
                data = b"".join(self._log_buffer)
                self._log_buffer.clear()
                self._log_file.write(data)

    def _encode_slot(self, codec: Any, slot: int, now_s: float) -> Any:
        """Return the message for `slot` of the two-second transmit schedule, or None."""
        second, phase = divmod(slot, _SLOTS_PER_SECOND)
        if phase == 0:
            identity = mavlink.MAV_TYPE_ONBOARD_CONTROLLER, mavlink.MAV_AUTOPILOT_INVALID
            return codec.heartbeat_encode(*identity, 0, 0, mavlink.MAV_STATE_ACTIVE)
        if phase == 1:
            return self.requests.encode_rate_request(codec, now_s)
        if phase == 2:
            return self._encode_count(codec, now_s)
        if phase == 3:
            return self.requests.encode_firmware_request(codec, now_s)
        if second == 0:
            return codec.timesync_encode(0, round(now_s * 1e9)) if self.vehicle.is_connected(now_s) else None
        if self.status_text and now_s - self._last_status_s > _STATUS_INTERVAL_S - 0.5:
            return self._encode_status(codec, self.status_text, now_s)
        return _encode_text(codec, mavlink.MAV_SEVERITY_WARNING, self._warnings.popleft()) if self._warnings else None

    def _encode_status(self, codec: Any, text: str, now_s: float) -> Any:
        """QGroundControl's Fly view has no named values, but it speaks a text that starts with `#`."""
        self._last_status_s = now_s
        if text != self._spoken_text and now_s - self._last_speech_s > _SPEECH_INTERVAL_S - 0.5:
            self._spoken_text, self._last_speech_s = text, now_s
            text = f"#{text}"
        return _encode_text(codec, mavlink.MAV_SEVERITY_INFO, text)

    def _encode_count(self, codec: Any, now_s: float) -> Any:
        uptime_ms = round(1e3 * (now_s - self._start_s)) % 2**32
        count = self.animal_count
        return None if count is None else codec.named_value_float_encode(uptime_ms, b"ANIMALS", count)


def _encode_text(codec: Any, severity: int, text: str) -> Any:
    return codec.statustext_encode(severity, text.encode("ascii", "replace")[:_MAX_TEXT_BYTES])
