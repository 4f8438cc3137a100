"""Conversions of GNSS quantities: ellipsoidal heights to sea level, and GPS time to Unix time."""

from bisect import bisect_right
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

METRES_PER_FOOT = 0.3048
RTK_ERROR_M = 0.3  # the fix has centimetre accuracy, so the error of the exposure time dominates

# NGA's EGM96 geoid (public domain), sampled from 90° N and 180° W. A pixel is the height in decimetres, plus an offset.
_GEOID_PATH = Path(__file__).with_name("egm96.png")
_GEOID_STEP_DEG = 0.5
_GEOID_OFFSET_M = 110
_GPS_EPOCH_S = 315_964_800
_WEEK_S = 604_800
# GPS time is ahead of UTC by 15 s from 2009, plus 1 s from each of these dates.
_LEAPS_S = [datetime(*month, 1, tzinfo=timezone.utc).timestamp() for month in ((2012, 7), (2015, 7), (2017, 1))]


def interpolate_geoid_height_m(lat_deg: ArrayLike, lon_deg: ArrayLike) -> NDArray[np.float64]:
    """Return the height of mean sea level above the WGS 84 ellipsoid, with the shape of the finite arguments."""
    grid = _load_geoid_grid()
    y = np.minimum(np.subtract(90, lat_deg) / _GEOID_STEP_DEG, len(grid) - 1.001)
    x = np.add(lon_deg, 180) % 360 / _GEOID_STEP_DEG
    row, column = y.astype(int), x.astype(int)
    upper, lower = (grid[index, column] * (1 - x % 1) + grid[index, column + 1] * (x % 1) for index in (row, row + 1))
    return np.asarray((upper * (1 - y % 1) + lower * (y % 1)) / 10 - _GEOID_OFFSET_M)


@cache
def _load_geoid_grid() -> NDArray[np.uint16]:
    return np.asarray(cv2.imdecode(np.fromfile(_GEOID_PATH, np.uint8), cv2.IMREAD_UNCHANGED), np.uint16)


def convert_gps_week_to_unix_s(week: float, second_of_week: float) -> float:
    """Return the Unix time of a GPS week number and time of week."""
    return remove_leap_seconds(_GPS_EPOCH_S + _WEEK_S * week + second_of_week)


def remove_leap_seconds(gps_calendar_s: float) -> float:
    """Return the Unix time, given a GPS calendar date and time that was parsed as if it were UTC."""
    return gps_calendar_s - 15 - bisect_right(_LEAPS_S, gps_calendar_s)
