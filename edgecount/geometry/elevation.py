"""Height above the ground from a digital elevation model (DEM)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
import rasterio.transform
from numpy.typing import NDArray
from pyproj import CRS, Transformer
from scipy.ndimage import map_coordinates

from edgecount.geometry.projection import LocalProjection
from edgecount.structures import Pose
from edgecount.telemetry import Trajectory, interpolate_geoid_height_m
from edgecount.utils import InputError

_MAX_LANDED_HEIGHT_M = 0.5
_TAKEOFF_RADIUS_M = 3000.0
_ALTITUDE_TOLERANCE_M = 8.0  # the vertical error of an uncorrected receiver and of a DEM
_MAX_SAMPLE_SIDE_PX = 512


class ElevationModel:
    """A GeoTIFF DEM, which stays open until `close`.

    Raises:
        InputError: `path` is not a GeoTIFF with a coordinate reference system.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._raster = rasterio.open(path.absolute(), driver="GTiff")
        except rasterio.RasterioIOError:
            raise InputError(f"{path}: not a readable GeoTIFF") from None
        if not self._raster.crs:
            raise InputError(f"{path}: has no coordinate system")
        self._raster_from_lon_lat = Transformer.from_crs("EPSG:4326", self._raster.crs.to_wkt(), always_xy=True)

    def sample_elevation_m(self, lat_deg: float, lon_deg: float) -> float:
        """Interpolate the ground elevation bilinearly. NaN outside the raster and at no-data cells."""
        xy = self._raster_from_lon_lat.transform(lon_deg, lat_deg)
        column, row = np.reshape(~self._raster.transform, (3, 3))[:2] @ (*xy, 1) - 0.5
        if not (0 <= row <= self._raster.height - 1 and 0 <= column <= self._raster.width - 1):
            return np.nan
        window = (int(row), int(row) + 2), (int(column), int(column) + 2)
        cells = self._raster.read(1, window=window, masked=True).astype(float).filled(np.nan)
        return float(map_coordinates(cells, [[row % 1], [column % 1]], order=1, mode="nearest")[0])

    def correct_pose_height(
        self, pose: Pose, trajectory: Trajectory | None, time_s: float | None, datum_offset_m: float = 0
    ) -> Pose:
        """Replace the pose's height with its height above the DEM.

        Args:
            pose: Returned unchanged if its height is from a rangefinder, or the DEM gives no positive height.
            trajectory: If it includes a take-off, the altitude is measured from the DEM's elevation there, which
                makes the result independent of the vertical datum.
            time_s: The pose's Unix time, which selects the preceding take-off. None selects the last take-off.
            datum_offset_m: Added to the pose's altitude if there is no take-off; see `estimate_datum_offset_m`.
        """
        altitude_m = self._compute_takeoff_based_altitude_m(pose, trajectory, time_s)
        if np.isnan(altitude_m) and pose.altitude_m is not None:
            altitude_m = pose.altitude_m + datum_offset_m
        if pose.height_source == "rangefinder":
            return pose
        height_m = altitude_m - self.sample_elevation_m(pose.lat_deg, pose.lon_deg)
        return replace(pose, height_m=float(height_m), height_source="dem") if height_m > 0 else pose

    def estimate_datum_offset_m(self, pose: Pose, trajectory: Trajectory | None, notes: list[str]) -> float:
        """Return the offset from the pose's altitude to the DEM's vertical datum: 0, or plus or minus the geoid height.

        A DEM made from RTK photos is ellipsoidal, and so is the altitude in some logs, usually without a declaration.
        The offset must put the take-off point, which is the altitude minus the relative altitude, within the range of
        the elevations near the pose. 0 is preferred.
        """
        is_takeoff_based = np.isfinite(self._compute_takeoff_based_altitude_m(pose, trajectory, None))
        if pose.altitude_m is None or is_takeoff_based or pose.height_source == "rangefinder":
            return 0
        geoid_m = float(interpolate_geoid_height_m(pose.lat_deg, pose.lon_deg))
        if any(
            axis.name == "Ellipsoidal height"
            for axis in CRS.from_wkt(self._raster.crs.to_wkt(version="WKT2_2019")).axis_info
        ):
            return geoid_m
        if pose.relative_alt_m is None or not len(elevations_m := self._read_nearby_elevations_m(pose)):
            return 0
        takeoff_m = pose.altitude_m - pose.relative_alt_m
        low_m, high_m = elevations_m.min() - _ALTITUDE_TOLERANCE_M, elevations_m.max() + _ALTITUDE_TOLERANCE_M
        finding = (
            f"The altitude puts the take-off point at {takeoff_m:.0f} m, "
            f"but the DEM nearby is from {elevations_m.min():.0f} to {elevations_m.max():.0f} m"
        )
        for offset_m, ellipsoidal_source in ((0, ""), (geoid_m, "the DEM"), (-geoid_m, "the altitude")):
            if low_m <= takeoff_m + offset_m <= high_m:
                if offset_m:
                    notes.append(f"{finding}, so {ellipsoidal_source} is taken as ellipsoidal ({offset_m:+.1f} m)")
                return offset_m
        notes.append(
            f"{finding}; unless the take-off point is outside the DEM, the altitude's datum is wrong: omit --dem"
        )
        return 0

    def _compute_takeoff_based_altitude_m(
        self, pose: Pose, trajectory: Trajectory | None, time_s: float | None
    ) -> float:
        if trajectory and pose.relative_alt_m is not None:
            end_s = time_s if trajectory.is_utc and time_s else np.inf
            fixes = trajectory.fixes[: np.searchsorted(trajectory.fixes[:, 0], end_s)]
            if len(landed_indices := np.flatnonzero(np.abs(fixes[:, 3]) < _MAX_LANDED_HEIGHT_M)):
                return self.sample_elevation_m(*fixes[landed_indices[-1], 1:3]) + pose.relative_alt_m
        return np.nan

    def _read_nearby_elevations_m(self, pose: Pose) -> NDArray[np.float64]:
        corners = _TAKEOFF_RADIUS_M * np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])
        lats_deg, lons_deg = LocalProjection(pose.lat_deg, pose.lon_deg).ground_to_lat_lon(corners).T
        indices = np.array(
            rasterio.transform.rowcol(self._raster.transform, *self._raster_from_lon_lat.transform(lons_deg, lats_deg))
        )
        starts, ends = (
            np.clip(bounds, 0, self._raster.shape) for bounds in (indices.min(axis=1), indices.max(axis=1) + 1)
        )
        if not (shape := np.minimum(ends - starts, _MAX_SAMPLE_SIDE_PX)).all():
            return np.empty(0)
        window = tuple(zip(starts.tolist(), ends.tolist(), strict=True))
        elevations_m = self._raster.read(1, window=window, out_shape=tuple(shape), masked=True).compressed()
        return np.asarray(elevations_m[np.isfinite(elevations_m)], np.float64)

    def close(self) -> None:
        self._raster.close()
