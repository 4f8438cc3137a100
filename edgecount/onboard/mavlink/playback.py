"""Real-time playback of a telemetry log in place of an autopilot, for a rehearsal."""

import time
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgecount.onboard.mavlink.ports import MavlinkPort
from edgecount.telemetry import MAX_UNIX_TIME_S, MIN_UNIX_TIME_S, iter_tlog_messages
from edgecount.utils import InputError, format_iso_utc

_LEAD_S = 2.0  # of telemetry before the first frame, for the clock estimates to converge
_POLL_INTERVAL_S = 0.005
_MAX_REORDERING_S = 5.0  # a larger backward step is a reset of the recorder's clock
_CONFIGURATION_TYPES = ("HEARTBEAT", "PARAM_VALUE", "AUTOPILOT_VERSION", "STATUSTEXT")


class PlaybackPort(MavlinkPort):
    """Returns the packets of a `.tlog` at their recorded intervals, and discards all writes.

    Args:
        path: The log.
        start_s: Playback begins shortly before this Unix time on the autopilot's clock. None plays the whole log.
        is_ready: Playback begins when this first returns True.

    Raises:
        InputError: The log is missing or empty, or does not contain `start_s`.
    """

    can_fail_silently = False

    def __init__(self, path: Path, start_s: float | None, is_ready: Callable[[], bool]) -> None:
        if not path.is_file():
            raise InputError(f"--mavlink {path}: no such file")
        recorded_s, packets, configuration_indices = [], [], []
        clock_s: dict[int, float] = {}  # the autopilot's Unix time, by packet index
        for index, (time_s, message) in enumerate(iter_tlog_messages(path)):
            recorded_s.append(time_s)
            packets.append(bytes(message.get_msgbuf()))
            if (name := message.get_type()) in _CONFIGURATION_TYPES:
                configuration_indices.append(index)
            elif name == "SYSTEM_TIME" and MIN_UNIX_TIME_S < message.time_unix_usec / 1e6 < MAX_UNIX_TIME_S:
                clock_s[index] = message.time_unix_usec / 1e6
        if not packets:
            raise InputError(f"--mavlink {path}: contains no MAVLink telemetry")
        first_index = 0 if start_s is None else _find_first_index(path, clock_s, start_s)
        steps_s = np.diff(recorded_s[first_index:], prepend=recorded_s[first_index])
        self._due_s = np.maximum.accumulate(np.cumsum(np.where(steps_s < -_MAX_REORDERING_S, 0, steps_s))).tolist()
        self._packets = packets[first_index:]
        preamble = b"".join(packets[index] for index in configuration_indices if index < first_index)
        self._packets[0] = preamble + self._packets[0]
        self._is_ready = is_ready
        self._origin_s: float | None = None
        self._next_index = 0

    def read(self) -> bytes:
        time.sleep(_POLL_INTERVAL_S)
        if self._origin_s is None:
            if not self._is_ready():
                return b""
            self._origin_s = time.monotonic()
        first_index, self._next_index = self._next_index, bisect_right(self._due_s, time.monotonic() - self._origin_s)
        return b"".join(self._packets[first_index : self._next_index])

    def write(self, data: bytes) -> None:
        pass

    def close(self) -> None:
        pass


def _find_first_index(path: Path, clock_s: dict[int, float], start_s: float) -> int:
    if not clock_s:
        raise InputError(f"--mavlink {path}: contains no valid SYSTEM_TIME, so --start cannot be located")
    first_s, last_s = min(clock_s.values()), max(clock_s.values())
    if not first_s <= start_s <= last_s:
        span = f"{format_iso_utc(first_s)} to {format_iso_utc(last_s)}"
        raise InputError(f"--start {format_iso_utc(start_s)} is outside {path}, which spans {span}")
    return max((index for index, time_s in clock_s.items() if time_s <= start_s - _LEAD_S), default=0)
