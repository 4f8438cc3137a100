"""Selection of the log reader by file suffix."""

import logging
from pathlib import Path

from edgecount import telemetry
from edgecount.telemetry.trajectory import Trajectory
from edgecount.utils import InputError, UnknownTableError

logger = logging.getLogger(__name__)

GPS_CLOCK_NAME = "the autopilot's GPS clock"
VIDEO_CLOCK_NAME = "the video's own"
ROW_CLOCK_NAME = "not recorded, so each photo counts as 1 s"


def read_log(path: Path, system_id: int | None = None) -> Trajectory:
    """Read a telemetry log. Only the reader for its format is imported, since the readers' libraries load slowly.

    Args:
        path: A MAVLink `.tlog`, ArduPilot `.bin`, PX4 `.ulg`, `.srt` or `.ass` subtitles, DJI `.mrk`, RTKLIB
            `.pos`, or a `.csv`, `.tsv` or `.txt` table.
        system_id: The MAVLink system to read from a `.tlog` that contains several aircraft.

    Returns:
        A trajectory with at least one fix.

    Raises:
        InputError: The file is missing, has an unsupported format, or contains no timed position.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    match path.suffix.lower():
        case ".tlog":
            trajectory = telemetry.read_tlog(path, system_id)
        case ".bin":
            trajectory = telemetry.read_dataflash(path)
        case ".ulg":
            trajectory = telemetry.read_ulog(path)
        case ".srt" | ".ass":
            trajectory = telemetry.read_subtitles(path)
        case ".mrk":
            trajectory = telemetry.read_mrk(path)
        case ".pos":
            trajectory = telemetry.read_pos(path)
        case ".csv" | ".tsv" | ".txt":
            trajectory = _read_table(path)
        case _:
            raise InputError(
                f"{path}: unsupported log format; expected .tlog, .bin, .ulg, .srt, .ass, .mrk, .pos or .csv"
            )
    if not len(trajectory.fixes):
        raise InputError(f"{path}: no position has a valid timestamp")
    logger.info("%s: %d fixes, timed by %s", path, len(trajectory.fixes), trajectory.clock_name)
    return trajectory


def _read_table(path: Path) -> Trajectory:
    with path.open("rb") as file:
        if "flightrecord" in path.name.lower() and path.suffix.lower() == ".txt" and b"\0" in file.read(100):
            raise InputError(
                f"{path}: a DJI flight record is encrypted; convert it to CSV, as docs/telemetry.md describes"
            )
    try:
        return telemetry.read_trajectory_csv(path)
    except UnknownTableError:
        if trajectory := telemetry.read_geotag_list(path):
            return trajectory
        raise
