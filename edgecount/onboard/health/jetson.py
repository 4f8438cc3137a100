"""Identification of a Jetson's module and power mode, from files that need no privileges."""

import re
from contextlib import suppress
from pathlib import Path

_MODEL_PATH = Path("/proc/device-tree/model")
_POWER_STATUS_PATH = Path("/var/lib/nvpmodel/status")
_POWER_CONFIG_PATH = Path("/etc/nvpmodel.conf")


def read_module_name() -> str | None:
    """Return the device tree's name for the board. CUDA calls every module of the family `Orin`."""
    with suppress(OSError):
        return _MODEL_PATH.read_text(errors="replace").strip("\0\n")
    return None


def read_power_modes() -> tuple[int | None, dict[int, str]]:
    """Return the ID of the active nvpmodel mode, or None if it is unknown, and the name of each mode by ID."""
    with suppress(OSError):
        if active := re.search(r"pmode:(\d+)", _POWER_STATUS_PATH.read_text(errors="replace")):
            config = _POWER_CONFIG_PATH.read_text(errors="replace")
            modes = re.findall(r"^< *POWER_MODEL +ID=(\d+) +NAME=([^\s>]+)", config, re.MULTILINE)
            return int(active[1]), {int(mode_id): name for mode_id, name in modes}
    return None, {}
