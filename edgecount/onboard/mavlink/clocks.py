"""Synchronization of the autopilot's boot time and of UTC with the host's monotonic clock."""

import time
from collections import defaultdict, deque

from edgecount.telemetry import MAX_UNIX_TIME_S, MIN_UNIX_TIME_S

_OFFSET_WINDOW_S = 10.0  # clock drift over this window is under 1 ms
_MAX_REORDERING_S = 1.5  # within one message type; a larger backward step is a reboot
_MAX_LINK_DELAY_S = 0.5
_MIN_SYSTEM_TIME_S = 1.75e9  # mid-2025; an earlier system time means that the clock was never set


class BootClock:
    """Estimates the offset from boot time to monotonic time as a sliding minimum of reception time minus boot time.

    Each message type has a separate estimate, since some senders timestamp different types with different clocks.
    """

    def __init__(self) -> None:
        # By message type, a monotonic queue of (offset, reception time): the first offset is the minimum.
        self._offsets: dict[str, deque[tuple[float, float]]] = defaultdict(deque)
        self._last_boot_s: dict[str, float] = {}
        self._timesyncs: deque[tuple[float, float]] = deque(maxlen=8)  # (round-trip time, offset)
        self.offset_s: float | None = None  # monotonic time minus boot time
        self.reboot_count = 0

    def convert_to_monotonic_s(self, message_type: str, boot_s: float, received_s: float) -> float:
        """Update the estimate with a message, and return the monotonic time of its `boot_s`."""
        if not boot_s > 0:
            return received_s
        if boot_s < self._last_boot_s.get(message_type, 0) - _MAX_REORDERING_S:
            self.reboot_count += 1
            for history in (self._offsets, self._last_boot_s, self._timesyncs):
                history.clear()
        if boot_s == self._last_boot_s.get(message_type):  # the sender's clock is not advancing
            return received_s
        self._last_boot_s[message_type] = boot_s
        offsets = self._offsets[message_type]
        while offsets and offsets[-1][0] >= received_s - boot_s:
            offsets.pop()
        offsets.append((received_s - boot_s, received_s))
        while offsets[0][1] < received_s - _OFFSET_WINDOW_S:
            offsets.popleft()
        offset_s = offsets[0][0]
        # TIMESYNC also removes the minimum link delay, provided that the autopilot answers with the same clock.
        if self._timesyncs and 0 <= offset_s - (timesync_offset_s := min(self._timesyncs)[1]) < _MAX_LINK_DELAY_S:
            offset_s = timesync_offset_s
        self.offset_s = offset_s
        return boot_s + offset_s

    def add_timesync(self, sent_s: float, boot_s: float, received_s: float) -> None:
        self._timesyncs.append((received_s - sent_s, (sent_s + received_s) / 2 - boot_s))


class UtcClock:
    """Estimates Unix time minus monotonic time."""

    def __init__(self) -> None:
        self.autopilot_offset_s: float | None = None
        self._recent_offsets_s: deque[float] = deque(maxlen=5)

    def add_sample(self, unix_s: float, monotonic_s: float) -> None:
        if MIN_UNIX_TIME_S < unix_s < MAX_UNIX_TIME_S:
            self._recent_offsets_s.append(unix_s - monotonic_s)
            self.autopilot_offset_s = sorted(self._recent_offsets_s)[len(self._recent_offsets_s) // 2]

    @property
    def offset_s(self) -> float | None:
        """The autopilot's offset if it has sent a valid time, else the system clock's if that is set, else None."""
        if self.autopilot_offset_s is not None:
            return self.autopilot_offset_s
        return get_system_clock_offset_s() if _MIN_SYSTEM_TIME_S < time.time() < MAX_UNIX_TIME_S else None


def get_system_clock_offset_s() -> float:
    """Return the system's Unix time minus its monotonic time."""
    return time.time() - time.monotonic()
