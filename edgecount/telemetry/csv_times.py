"""The time columns of CSV logs."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from edgecount.utils import InputError

_DATETIME_ADAPTER = TypeAdapter(datetime)
_LOCALE_DATE = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4})")
_LOCALE_TIME = re.compile(
    rf"(?:(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)|{_LOCALE_DATE.pattern}),?[ T]+"
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)[:.](?P<second>\d\d(?:[.,]\d+)?) ?(?:(?P<half>[ap])\.? ?m\.?)?",
    re.IGNORECASE,
)
_MAX_CLOCK_STEP_S = 1.5  # a larger change of the offset between two clocks is a restart of the finer one


def convert_unix_time_s(ticks: float) -> float:
    """Return seconds, given a Unix time in seconds, milliseconds or microseconds. Raise ValueError for any other."""
    for ticks_per_second in (1, 1e3, 1e6):
        if 1e9 < ticks / ticks_per_second < 4e9:
            return ticks / ticks_per_second
    raise ValueError(f"{ticks:g} is not a Unix time; seconds from the start of a video belong in a time_s column")


def parse_datetime_s(text: str, is_day_first: bool | None) -> float:
    """Return the Unix time of ISO 8601, or of a date and a 12-hour or 24-hour time. Without an offset, it is UTC.

    Args:
        is_day_first: The order of a date that ends with the year. If None, such a date raises ValueError.
    """
    match = _LOCALE_TIME.fullmatch(text := text.removesuffix(" UTC"))
    if match and (match["year"] or is_day_first is not None):
        year, month, day = (
            match.group(1, 2, 3) if match["year"] else match.group(7, *((6, 4) if is_day_first else (4, 6)))
        )
        hour = int(match["hour"]) % 12 + 12 * (match["half"].lower() == "p") if match["half"] else int(match["hour"])
        minute_start = datetime(int(year), int(month), int(day), hour, int(match["minute"]), tzinfo=timezone.utc)
        return minute_start.timestamp() + float(match["second"].replace(",", "."))
    try:
        timestamp = _DATETIME_ADAPTER.validate_python(text)
    except ValidationError:
        raise ValueError(f"time = {text!r} is not a date and time such as 2026-01-15T10:30:00Z") from None
    return timestamp.replace(tzinfo=timestamp.tzinfo or timezone.utc).timestamp()


def infer_day_first(texts: Iterable[str], path: Path, is_app_log: bool, notes: list[str]) -> bool | None:
    """Return whether dates such as 3/4/2026 have the day first, or None if there are none or the order is unknown.

    The evidence is a number over 12, the separator, a date in the file's name, or an app's US time format.

    Raises:
        InputError: The dates of an app's log are ambiguous.
    """
    if not (matches := list(filter(None, map(_LOCALE_DATE.match, texts)))):
        return None
    pairs = {(int(match[1]), int(match[3])) for match in matches}
    if matches[0][2] == "." or all(first == second for first, second in pairs):
        return True
    if unambiguous_pairs := [pair for pair in pairs if max(pair) > 12]:
        return unambiguous_pairs[0][0] > 12
    if name_date := re.search(r"20\d\d-(\d\d)-(\d\d)", path.name):
        month, day = map(int, name_date.groups())
        if pairs & {(month, day), (day, month)}:
            return (day, month) in pairs
    if not is_app_log:
        return None
    if not matches[0].string.endswith(("AM", "PM")):
        raise InputError(
            f"{path}: the date {matches[0][0]} may have the day or the month first; "
            "add the date to the file's name, as in flight_2026-01-15.csv"
        )
    notes.append(f"{path}: the date {matches[0][0]} is read with the month first, because the times have AM or PM")
    return False


def refine_times_s(times_s: NDArray[np.float64], elapsed_s: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `elapsed_s` on the clock of `times_s`, if those are truncated to whole seconds; otherwise `times_s`."""
    if (times_s % 1).any() or not np.isfinite(elapsed_s).all():
        return times_s
    offsets_s = times_s - elapsed_s
    runs = np.split(offsets_s, np.flatnonzero(np.abs(np.diff(offsets_s)) > _MAX_CLOCK_STEP_S) + 1)
    # Truncation only lowers an offset, so the highest ones are the true offset.
    return np.asarray(
        elapsed_s + np.concatenate([np.full(len(run), np.sort(run)[-1 - len(run) // 20]) for run in runs])
    )
