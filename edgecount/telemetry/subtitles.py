"""Reader of the telemetry in the subtitles of DJI and Autel videos. Times are relative to the start of the video."""

import re
from collections.abc import Sequence
from math import nan
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecount.structures import GPS_ERROR_M
from edgecount.telemetry.geodesy import METRES_PER_FOOT
from edgecount.telemetry.logs import VIDEO_CLOCK_NAME
from edgecount.telemetry.trajectory import Trajectory, build_series
from edgecount.utils import InputError

_NUMBER = r"[-+]?\d+(?:\.\d+)?"
_VALUE = rf"\s*[:=( ]\s*(?P<value>{_NUMBER}) ?(?P<unit>ft)?"
_TIME = r"(\d+):(\d\d):(\d\d)[,.](\d+)"
_SRT_CUE = re.compile(rf"{_TIME}\s*-->")
_ASS_CUE = re.compile(rf"Dialogue:[^,\n]*,\s*{_TIME}")
_METRES_PER_DEGREE = 111_000
_MAX_LANDED_HEIGHT_M = 2.0
_MAX_RELATIVE_ALT_M = 500.0  # DJI's ceiling above the take-off point
_FIXED_POINT_ZOOM_SCALE = 10_000


def _match_tuple_item(name: str, index: int) -> str:
    return rf"{name}\s*\((?:[^,()]*,){{{index}}}\s*(?P<value>{_NUMBER}) ?(?P<unit>ft)?"


# The patterns of each value, in order of preference. The first that occurs in a file is used for all its cues.
_FIELD_PATTERNS = {
    "lat": [rf"latitude{_VALUE}"],
    "lon": [rf"longt?itude{_VALUE}"],
    "relative_alt_m": [name + _VALUE for name in ("rel_alt", "ReH", "BAROMETER", "Hb", r"H(?<![.\w]H)")],
    "altitude_m": [rf"abs_alt{_VALUE}"],
    "unknown_datum_m": [
        rf"(?P<name>altitude){_VALUE}",
        _match_tuple_item(r"(?P<name>GPS)(?=\s*\([EW]:)", 2),  # Autel's; DJI's third number is the satellite count
    ],
    **{
        f"{field}{axis}": [rf"{prefix}_{axis}{_VALUE}", _match_tuple_item(rf"{letter}\.PRY", index)]
        for field, prefix, letter in (("", "drone", "F"), ("gimbal_", "gb", "G"))
        for index, axis in enumerate(("pitch", "roll", "yaw"))
    },
    "focal_length_mm": [r"focal_len\s*:\s*(?P<value>\d+\.\d+)"],
    "focal_length_tenths_mm": [rf"focal_len{_VALUE}"],
    "digital_zoom": [rf"dzoom_ratio{_VALUE}", rf"DZOOM{_VALUE}"],
}
_COORDINATE = rf"\s*(?:([NSEW])\s*:\s*)?({_NUMBER})\s*"
_POSITION_TUPLE = re.compile(rf"(?:GPS|RTK)\s*\({_COORDINATE},{_COORDINATE}(?:,\s*[-+]?\d+(\.\d|\s*M))?")

_Column = NDArray[np.float64]


def read_subtitles(path: Path) -> Trajectory:
    """Read an SRT or ASS file. The telemetry is ASCII, but cameras differ in how they encode a degree sign."""
    text = path.read_text(encoding="ascii", errors="ignore").replace("\0", "")
    _, *parts = (_ASS_CUE if "Dialogue:" in text else _SRT_CUE).split(text)
    cues = [
        (3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}"), cue_text)
        for hours, minutes, seconds, fraction, cue_text in zip(*[iter(parts)] * 5, strict=True)
    ]
    return parse_subtitle_cues(cues, path)


def parse_subtitle_cues(cues: Sequence[tuple[float, str]], path: Path) -> Trajectory:
    """Parse the start times in seconds and the texts of the cues of `path`. Raise InputError if none has a position."""
    times_s = np.array([time_s for time_s, _ in cues])
    texts = [text.replace(r"\N", "\n").replace(".-", ".") for _, text in cues]  # Autel writes -117.96 as -117.-96
    all_text = "\n".join(texts)
    first_matches = {
        field: next(filter(None, (re.search(pattern, all_text) for pattern in patterns)), None)
        for field, patterns in _FIELD_PATTERNS.items()
    }
    columns = {field: _extract_column(texts, match and match.re) for field, match in first_matches.items()}
    lat, lon = _parse_position_tuples(texts) if _POSITION_TUPLE.search(all_text) else (columns["lat"], columns["lon"])
    if not (has_fix := (np.abs(lat) <= 90) & (np.abs(lon) <= 180) & ((lat != 0) | (lon != 0))).any():
        raise InputError(f"{path}: the subtitles contain no position")

    notes = []
    if (match := first_matches["unknown_datum_m"]) and not first_matches["relative_alt_m"]:
        heights_m = columns["unknown_datum_m"][has_fix]
        if (np.abs(heights_m) < _MAX_LANDED_HEIGHT_M).any() and (heights_m > _MAX_LANDED_HEIGHT_M).any():
            columns["relative_alt_m"] = columns["unknown_datum_m"]
            outcome = "is read as the height above the take-off point, because it reaches 0"
        elif (heights_m > _MAX_RELATIVE_ALT_M).any():
            columns["altitude_m"] = columns["unknown_datum_m"]
            outcome = f"is read as the altitude above sea level, because it exceeds {_MAX_RELATIVE_ALT_M:g} m"
        else:
            outcome = "is not used; for heights, give the flight record's CSV as --telemetry"
        notes.append(f"{path}: the height in the subtitle field '{match['name']}' has no stated datum, and {outcome}")
    elif not first_matches["relative_alt_m"]:
        pattern = rf"\b\w*(?:alt|height|baro)\w*(?=\s*[:=(]\s*{_NUMBER})"
        if names := sorted({*re.findall(pattern, texts[int(has_fix.argmax())], re.IGNORECASE)} - {"abs_alt"}):
            notes.append(f"{path}: the subtitle fields {', '.join(names)} are not used, because their datum is unknown")

    fixes = np.column_stack([times_s, lat, lon, columns["relative_alt_m"], columns["altitude_m"]])[has_fix]
    attitudes, gimbals = (
        build_series(
            np.column_stack([times_s, *(np.radians(columns[prefix + axis]) for axis in ("roll", "pitch", "yaw"))]), 4
        )
        for prefix in ("", "gimbal_")
    )
    # Some aircraft write only four decimals, which is a step of 11 m.
    decimal_count = max(len(repr(value).partition(".")[2]) for value in fixes[:, 1:3].ravel().tolist())
    error_m = float(np.hypot(GPS_ERROR_M, 0.4 * _METRES_PER_DEGREE / 10 ** max(decimal_count, 4)))
    zooms = _build_zoom_series(times_s, columns)
    series = build_series(fixes, 5, 3), VIDEO_CLOCK_NAME, attitudes, gimbals
    return Trajectory(*series, zooms=zooms, is_utc=False, position_error_m=error_m, notes=tuple(notes))


def _extract_column(texts: Sequence[str], pattern: re.Pattern[str] | None) -> _Column:
    if not pattern:
        return np.full(len(texts), nan)
    has_unit = "unit" in pattern.groupindex
    return np.array(
        [
            float(match["value"]) * (METRES_PER_FOOT if has_unit and match["unit"] else 1) if match else nan
            for match in map(pattern.search, texts)
        ]
    )


def _parse_position_tuples(texts: Sequence[str]) -> tuple[_Column, _Column]:
    """Return the latitudes and longitudes in `GPS(a, b, c)`, whose order depends on the aircraft."""
    matches = list(map(_POSITION_TUPLE.search, texts))

    def parse_coordinate_deg(hemisphere: str | None, number: str) -> float:
        return -abs(float(number)) if hemisphere in ("S", "W") else float(number)

    first, second = (
        np.array([parse_coordinate_deg(*match.group(group, group + 1)) if match else nan for match in matches])
        for group in (1, 3)
    )
    if not (match := next(filter(None, matches), None)):
        return first, second
    if match[1]:
        is_lat_first = match[1] in "NS"
    elif (np.abs(first) > 90).any() != (np.abs(second) > 90).any():
        is_lat_first = bool((np.abs(second) > 90).any())
    else:  # the longitude is first if the third number is a satellite count, and not an altitude
        is_lat_first = bool(match[5])
    return (first, second) if is_lat_first else (second, first)


def _build_zoom_series(times_s: _Column, columns: dict[str, _Column]) -> NDArray[np.float64]:
    focal_mm = np.where(
        np.isnan(columns["focal_length_mm"]), columns["focal_length_tenths_mm"] / 10, columns["focal_length_mm"]
    )
    focal_mm[focal_mm <= 0] = nan
    has_zoom = np.isfinite(focal_mm) | np.isfinite(columns["digital_zoom"])  # MP4 fills gaps with empty cues
    digital_zoom = np.nan_to_num(columns["digital_zoom"], nan=1)
    digital_zoom = np.maximum(
        digital_zoom / np.where(digital_zoom >= _FIXED_POINT_ZOOM_SCALE, _FIXED_POINT_ZOOM_SCALE, 1), 1
    )
    optical_mm = (focal_mm / digital_zoom)[np.isfinite(focal_mm)]
    if len(optical_mm) and np.ptp(optical_mm) < 0.02 * optical_mm.min() and np.ptp(digital_zoom) > 0.05:
        focal_mm /= digital_zoom  # this camera's focal length includes the digital zoom
    return build_series(np.column_stack([times_s, focal_mm, digital_zoom])[has_zoom], 3, 1)
