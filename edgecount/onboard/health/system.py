"""Access to the host's boot ID, thermal sensors, allocator, service manager and JetPack release."""

import ctypes
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_TEGRA_RELEASE_PATH = Path("/etc/nv_tegra_release")


def read_boot_id() -> str | None:
    """Return an ID that changes at each boot, when the monotonic clock is reset."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def read_temperature_c() -> float | None:
    """Return the maximum over the thermal zones, or None if none is readable."""
    temperatures_c = []
    for path in Path("/sys/class/thermal").glob("thermal_zone*/temp"):
        with suppress(OSError, TypeError, ValueError):  # a Jetson's sensor fails while its unit is powered down
            temperatures_c.append(int(path.read_bytes()) / 1000)
    return max(temperatures_c, default=None)


def trim_heap() -> None:
    """Release the free memory of glibc's per-thread arenas, which in a flight exceeds the memory in use."""
    with suppress(AttributeError, TypeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


def notify_systemd(state: str) -> None:
    """Send an `sd_notify` message, if systemd started this process."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            client.sendto(state.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if address[0] == "@" else address)


def read_l4t_version() -> tuple[int, int] | None:
    """Return a Jetson's (major, minor) Linux for Tegra version, or None on any other host."""
    with suppress(OSError):
        if match := re.search(r"R(\d+).*?REVISION: (\d+)", _TEGRA_RELEASE_PATH.read_text()):
            return int(match[1]), int(match[2])
    return None
