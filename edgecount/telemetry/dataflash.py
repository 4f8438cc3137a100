"""Reader of ArduPilot DataFlash (`.bin`) logs."""

import io
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from math import nan, radians
from pathlib import Path
from typing import Any

import numpy as np
from pymavlink import DFReader

from edgecount.telemetry.firmware import ARDUPILOT, FirmwareInfo
from edgecount.telemetry.geodesy import convert_gps_week_to_unix_s
from edgecount.telemetry.logs import GPS_CLOCK_NAME
from edgecount.telemetry.sensors import GimbalReport, merge_ranges, select_gimbal
from edgecount.telemetry.trajectory import Trajectory, build_series
from edgecount.utils import InputError

_ORIENTATION_DOWN = 25
_RANGEFINDER_GOOD = 4
_TERRAIN_GOOD = 2
_RECORD_TYPES = {"GPS", "GPS2", "POS", "ATT", "MNT", "RFND", "TERR", "CAM", "TRIG", "PARM", "MSG"}

_Record = dict[str, Any]


def read_dataflash(path: Path) -> Trajectory:
    records = _read_records(path)
    gps = _select_receiver(records)
    if not gps:
        raise InputError(f"{path}: contains no GPS fix; expected an ArduPilot flight log")
    # pymavlink's own timestamps always subtract 18 leap seconds.
    gps_times = [(row.get("GWk") or row["Week"], row["GMS" if "GMS" in row else "TimeMS"] / 1e3) for row in gps]
    unix_times_s = [convert_gps_week_to_unix_s(*gps_time) for gps_time in gps_times]
    offset_s = np.median(np.subtract(unix_times_s, [_get_boot_time_s(row) for row in gps]))

    def extract_series(rows: list[_Record], *names: str, scale: float = 1, required_count: int | None = None) -> Any:
        table = [[_get_boot_time_s(row) + offset_s, *(scale * row.get(name, nan) for name in names)] for row in rows]
        return build_series(table, 1 + len(names), required_count)

    positions = records["POS"] or gps
    relative_alt_name = "RelHomeAlt" if "RelHomeAlt" in positions[0] else "RelAlt"
    fixes = extract_series(positions, "Lat", "Lng", relative_alt_name, "Alt", required_count=3)
    attitudes = extract_series(records["ATT"], "Roll", "Pitch", "Yaw", scale=radians(1))
    reports = []
    for instance, rows in _group_by_instance(records["MNT"], "I").items():
        series = extract_series(rows, "Roll", "Pitch", "YawB", "YawE", scale=radians(1), required_count=3)
        has_body_yaw = np.isfinite(series[:, 3])
        table = np.column_stack([series[:, :3], np.where(has_body_yaw, series[:, 3], series[:, 4]), has_body_yaw])
        reports.append(GimbalReport(instance + 1, True, build_series(table, 5)))
    firmware = FirmwareInfo(ARDUPILOT, parameters={row["Name"]: row["Value"] for row in records["PARM"]})
    for row in records["MSG"]:
        firmware.parse_banner(str(row["Message"]))
    gimbals, notes = select_gimbal(reports, attitudes, firmware)
    readings = [row for row in records["RFND"] if row.get("Orient") == _ORIENTATION_DOWN]
    readings = [row if row.get("Stat") == _RANGEFINDER_GOOD else {**row, "Dist": nan} for row in readings]
    sensors = _group_by_instance(readings, "Instance").values()
    ranges = merge_ranges([extract_series(rows, "Dist", required_count=1) for rows in sensors])
    terrain = extract_series([row for row in records["TERR"] if row["Status"] == _TERRAIN_GOOD], "CHeight")
    triggers = extract_series(records["CAM"] or records["TRIG"])
    fixes = fixes[fixes[:, 1:3].any(axis=1)]
    return Trajectory(fixes, GPS_CLOCK_NAME, attitudes, gimbals, ranges, terrain, triggers, notes=notes)


def _select_receiver(records: dict[str, list[_Record]]) -> list[_Record]:
    """Return the records with a 3D fix of the GPS receiver that has the most. Before 4.1, the second logs `GPS2`."""
    rows = [*records["GPS"], *({**row, "I": 1} for row in records["GPS2"] if "TimeUS" in row)]
    rows = [row for row in rows if row["Status"] >= 3 and row.get("GWk", row.get("Week"))]
    return max(_group_by_instance(rows, "I").values(), key=len, default=[])


def _group_by_instance(rows: list[_Record], column_name: str) -> dict[int, list[_Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.get(column_name, 0)].append(row)
    return dict(sorted(groups.items()))


def _get_boot_time_s(row: _Record) -> float:
    """GPS records of old firmware have the boot time in `T`; their `TimeMS` is the time of week."""
    return float(row["TimeUS"] / 1e6 if "TimeUS" in row else (row["T"] if "T" in row else row.get("TimeMS", nan)) / 1e3)


def _read_records(path: Path) -> dict[str, list[_Record]]:
    records = defaultdict(list)
    try:
        # DFReader prints a line for each corrupt record and continues.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), DFReader.DFReader_binary(str(path)) as log:
            while record := log.recv_match(type=set(_RECORD_TYPES)):
                records[record.get_type()].append(record.to_dict())
    except Exception as error:  # DFReader defines no exception type
        raise InputError(f"{path}: not a readable ArduPilot log: {error}") from None
    return records
