"""The local map projection. Ground coordinates are complex numbers in metres: east + i·north."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

GroundPoints = NDArray[np.complex128]


@dataclass(frozen=True)
class LocalProjection:
    """An azimuthal equidistant projection about an origin, which is valid at the poles and across the antimeridian."""

    lat_deg: float
    lon_deg: float

    def lat_lon_to_ground(self, lat_deg: ArrayLike, lon_deg: ArrayLike) -> GroundPoints:
        """Project WGS 84 coordinates. The result has the shape of the arguments."""
        return self.project_with_convergence(lat_deg, lon_deg)[0]

    def project_with_convergence(self, lat_deg: ArrayLike, lon_deg: ArrayLike) -> tuple[GroundPoints, GroundPoints]:
        """Return the ground points, and the meridian convergence: unit factors that rotate true to grid bearings."""
        lat, lon = np.asarray(lat_deg, np.float64), np.asarray(lon_deg, np.float64)
        origin = np.full_like(lon, self.lon_deg), np.full_like(lat, self.lat_deg)
        azimuth_deg, back_azimuth_deg, distance_m = _load_wgs84().inv(*origin, lon, lat)
        convergence = np.exp(1j * np.radians(np.asarray(back_azimuth_deg) + 180 - azimuth_deg))
        return np.asarray(1j * distance_m * np.exp(-1j * np.radians(azimuth_deg))), np.asarray(convergence)

    def ground_to_lat_lon(self, ground_points: GroundPoints) -> NDArray[np.float64]:
        """Return (N, 2) latitudes and longitudes in degrees for (N,) ground points. NaN propagates."""
        origin = np.full(len(ground_points), self.lon_deg), np.full(len(ground_points), self.lat_deg)
        lon, lat, _ = _load_wgs84().fwd(*origin, 90 - np.degrees(np.angle(ground_points)), np.abs(ground_points))
        return np.column_stack([lat, lon])


def complex_to_xy(points: GroundPoints) -> NDArray[np.float64]:
    """Convert (N,) complex points to (N, 2) real coordinates."""
    return np.column_stack([points.real, points.imag])


@cache
def _load_wgs84() -> Any:
    from pyproj import Geod  # not needed for images without positions

    return Geod(ellps="WGS84")
