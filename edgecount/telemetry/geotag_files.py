"""Readers of post-processed GNSS files: DJI's `.MRK`, RTKLIB's `.pos`, and geotag lists without a CSV header."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgecount.structures import GPS_ERROR_M
from edgecount.telemetry.csv_times import parse_datetime_s
from edgecount.telemetry.geodesy import RTK_ERROR_M, convert_gps_week_to_unix_s, remove_leap_seconds
from edgecount.telemetry.logs import ROW_CLOCK_NAME
from edgecount.telemetry.table_columns import Columns, build_trajectory
from edgecount.telemetry.trajectory import MAX_TELEMETRY_GAP_S, Trajectory
from edgecount.utils import InputError, is_number, read_text

_CLOCK_NAME = "the receiver's GPS clock"
_MRK_LINE = re.compile(
    r"\s*(\d+)\s+([-\d.]+)\s+\[\s*(-?\d+)\].*?\s([-\d.]+),\s*Lat\s+([-\d.]+),\s*Lon\s+([-\d.]+),\s*Ellh(?:.*\s(\d+),\s*Q)?"
)
_MRK_FIXED_FLAG = 50
_POS_FIXED_FLAG = 1
_MIN_FIXED_FRACTION = 0.9
_POS_HEADER = re.compile(r"^%\s*(GPST|UTC|JST)[\s,;]+(\S[^\s,;]*)", re.MULTILINE)
_POS_ZONE_OFFSETS_S = {"UTC": 0, "JST": 9 * 3600}
_GEOTAG_LINE = re.compile(r'\s*"?([^#].*?\.(?:jpe?g|tiff?|png|dng|arw|iiq))"?[\s,;]+(.*)', re.IGNORECASE)
_CRS_LINE = re.compile(r"EPSG:\d+|\+proj=.*|WGS84 UTM (\d+) ?([NS])", re.IGNORECASE)
_LOCATION_HEADER = "#name latitude/y longitude/x height/z yaw pitch roll"  # Mission Planner's location.txt
_ANGLE_FIELDS = ("yaw_deg", "pitch_deg", "roll_deg")


def read_mrk(path: Path) -> Trajectory:
    """Read the exposure times and camera positions of an RTK aircraft. A photo's key is `#` and its sequence number."""
    rows: list[list[float]] = []
    lines = [line for line in read_text(path).splitlines() if line.strip()]
    for line_number, line in enumerate(lines, 1):
        try:
            if not (match := _MRK_LINE.match(line)):
                if rows and line_number == len(lines):  # power was cut during the write
                    break
                raise ValueError("expected a photo number, a GPS time and week, and the fields Lat, Lon and Ellh")
            number, second, week, lat, lon, height, flag = (float(text or 0) for text in match.groups())
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
        if week > 0 and (lat or lon):  # an exposure with no fix has a placeholder
            rows.append([convert_gps_week_to_unix_s(week, second), lat, lon, height, flag == _MRK_FIXED_FLAG, number])
    return _build_gnss_trajectory(path, rows, "ellipsoidal_height_m", [f"#{row[5]:.0f}" for row in rows])


def read_pos(path: Path) -> Trajectory:
    """Read an RTKLIB solution. The rows of an events file are geotags, with the keys `event 1`, `event 2` and so on."""
    text = read_text(path)
    if not (header := _POS_HEADER.search(text)):
        raise InputError(f"{path}: has no RTKLIB header, which states the time system; export it with the header")
    time_system, coordinate_name = header.groups()
    if coordinate_name != "latitude(deg)":
        raise InputError(
            f"{path}: the column {coordinate_name} is not supported; export latitude(deg) and longitude(deg)"
        )
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if (cells := re.findall(r"[^\s,;]+", line)) and not cells[0].startswith("%"):
            try:
                if is_number(cells[0]):
                    time_s = convert_gps_week_to_unix_s(float(cells[0]), float(cells[1]))
                    time_s += 0 if time_system == "GPST" else time_s - remove_leap_seconds(time_s)
                else:
                    time_s = parse_datetime_s(f"{cells[0]} {cells[1]}", None)
                    time_s = remove_leap_seconds(time_s) if time_system == "GPST" else time_s
                lat, lon, height, flag = map(float, cells[2:6])
            except (ValueError, IndexError) as error:
                raise InputError(f"{path}, line {line_number}: expected a time, a position and Q: {error}") from None
            rows.append([time_s - _POS_ZONE_OFFSETS_S.get(time_system, 0), lat, lon, height, flag == _POS_FIXED_FLAG])
    intervals_s = np.diff([row[0] for row in rows])
    has_events = "event" in path.stem.lower() or (len(rows) > 1 and np.median(intervals_s) > MAX_TELEMETRY_GAP_S)
    names = [f"event {number}" for number in range(1, len(rows) + 1)] if has_events else []
    return _build_gnss_trajectory(path, rows, "altitude_m" if "/geodetic" in text else "ellipsoidal_height_m", names)


def _build_gnss_trajectory(path: Path, rows: list[list[float]], height_field: str, names: list[str]) -> Trajectory:
    columns = _build_columns(path, ("time_s", "lat", "lon", height_field, "is_fixed"), rows)
    error_m = RTK_ERROR_M if columns["is_fixed"].mean() >= _MIN_FIXED_FRACTION else GPS_ERROR_M
    return replace(build_trajectory(columns, _CLOCK_NAME, names), position_error_m=error_m)


def _build_columns(path: Path, fields: tuple[str, ...], rows: list[list[float]]) -> Columns:
    if not rows:
        raise InputError(f"{path}: contains no position")
    columns = dict(zip(fields, np.array(rows, float).T, strict=False))
    if not (is_valid := (np.abs(columns["lat"]) <= 90) & (np.abs(columns["lon"]) <= 360)).all():
        lat, lon = (columns[field][is_valid.argmin()] for field in ("lat", "lon"))
        raise InputError(
            f"{path}: lat = {lat:g}, lon = {lon:g} is out of range; expected degrees, with the latitude first"
        )
    return columns


def read_geotag_list(path: Path) -> Trajectory | None:
    """Read lines of an image name and numbers, as Pix4D, OpenDroneMap and Mission Planner write them.

    Returns:
        None if the file is not such a list.
    """
    first_line, *lines = read_text(path).strip().splitlines() or [""]
    crs_match = _CRS_LINE.fullmatch(first_line.strip())
    has_known_angles = bool(crs_match) or first_line.lower().startswith(_LOCATION_HEADER)
    if not (has_known_angles or _GEOTAG_LINE.match(first_line)):
        return None
    names = []
    rows: list[list[float]] = []
    for line_number, line in enumerate([first_line, *lines], 1):
        if line.strip(" \t,;") and not line.startswith("#") and not (crs_match and line_number == 1):
            match = _GEOTAG_LINE.match(line)
            allows_decimal_comma = re.search(r"[;\t]|\d,\d+ +-?\d+,\d", line)
            cells = re.findall(r'[^\s;"]+' if allows_decimal_comma else r'[^\s,"]+', match[2]) if match else []
            if not match or len(cells) < 2 or not all(is_number(cell) or cell.lower() == "nan" for cell in cells[:6]):
                raise InputError(f"{path}, line {line_number}: expected an image name, then its coordinates")
            names.append(match[1])
            rows.append([len(rows), *(float(cell.replace(",", ".")) for cell in [*cells, *["nan"] * 4][:6])])
    if crs_match and rows:
        for row, (lon, lat) in zip(
            rows, _transform_to_lon_lat(crs_match, [row[1:3] for row in rows], path), strict=True
        ):
            row[1:3] = lat, lon
    columns = _build_columns(path, ("time_s", "lat", "lon", "altitude_m", *_ANGLE_FIELDS * has_known_angles), rows)
    notes = [f"{path}: column 4 has no stated datum, and is read as the altitude above sea level"]
    if not has_known_angles:
        notes = [
            f"{path}: has no header, so it is read as image name, latitude, longitude and altitude above sea level"
        ]
        if np.isfinite(rows[0][4]):
            notes[0] += "; for the angles, add a header that names yaw, pitch and roll, or omega, phi and kappa"
    return replace(build_trajectory(columns, ROW_CLOCK_NAME, names), is_utc=False, notes=tuple(notes))


def _transform_to_lon_lat(crs_match: re.Match[str], xy: list[list[float]], path: Path) -> list[tuple[float, float]]:
    from pyproj import Transformer, exceptions  # not needed for other logs

    zone, hemisphere = crs_match.groups()
    crs = f"EPSG:{(32600 if hemisphere in 'Nn' else 32700) + int(zone)}" if zone else crs_match[0]
    try:
        return [(lon, lat) for lon, lat in Transformer.from_crs(crs, "EPSG:4326", always_xy=True).itransform(xy)]
    except exceptions.ProjError:
        raise InputError(f"{path}, line 1: {crs_match[0]} is not a known coordinate reference system") from None
