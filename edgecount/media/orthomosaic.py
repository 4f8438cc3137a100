"""Windowed reading of georeferenced orthomosaics of any size."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.transform
import rasterio.warp
from numpy.typing import NDArray

from edgecount.geometry import Camera, Georeference, LocalProjection
from edgecount.media.images import get_exif_orientation, open_image, read_image
from edgecount.media.rasters import Rectangle, open_raster, read_raster, read_raster_size
from edgecount.media.world_files import find_georeference_sidecar, find_projection_file
from edgecount.structures import RgbImage
from edgecount.utils import InputError

_MAX_SINGLE_WINDOW_PIXELS = 64_000_000
_MAX_PIXEL_DEG = 1e-4  # 11 m; in metres, it would be a GSD that no aerial image has
_VIRTUAL_CAMERA_HEIGHT_M = 1e6


@dataclass(frozen=True)
class OrthomosaicWindow:
    """A region that is processed as one frame."""

    path: Path
    xyxy: Rectangle  # in orthomosaic pixels, with the margin
    interior_xyxy: Rectangle  # in window pixels: the region whose detections are taken from this window
    georeference: Georeference
    gsd_m: float | None  # equal for all windows of an orthomosaic

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.georeference.camera.size_wh


@dataclass(frozen=True)
class Orthomosaic:
    """The header of a georeferenced image, with rasterio's affine transform and CRS."""

    path: Path
    size_wh: tuple[int, int]
    transform: Any
    crs: Any

    @property
    def gsd_m(self) -> float | None:
        """The GSD at the centre, on the ellipsoid, since CRS units may be feet, degrees or distorted metres."""
        return self._compute_georeference((0, 0, *self.size_wh)).gsd_m

    def plan_windows(self, side_px: int, margin_px: int) -> list[OrthomosaicWindow]:
        """Return windows whose interiors, of `side_px`, cover each pixel once. Up to 64 megapixels are one window."""
        width, height = self.size_wh
        side_px = side_px if width * height > _MAX_SINGLE_WINDOW_PIXELS else max(width, height)
        gsd_m = self.gsd_m
        windows = []
        for y, x in product(range(0, height, side_px), range(0, width, side_px)):
            left, top = max(0, x - margin_px), max(0, y - margin_px)
            xyxy = left, top, min(width, x + side_px + margin_px), min(height, y + side_px + margin_px)
            interior_xyxy = x - left, y - top, min(width, x + side_px) - left, min(height, y + side_px) - top
            windows.append(OrthomosaicWindow(self.path, xyxy, interior_xyxy, self._compute_georeference(xyxy), gsd_m))
        return windows

    def _compute_georeference(self, xyxy: Rectangle) -> Georeference:
        """Model a window as a distant nadir camera's image. Over one window, any CRS is affine to within a pixel."""
        size_wh = xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]
        # The centre, and central differences over 100 px.
        samples_xy = np.array([[0, 0], [50, 0], [-50, 0], [0, 50], [0, -50]]) + np.add(xyxy[:2], np.divide(size_wh, 2))
        crs_x, crs_y = rasterio.transform.xy(self.transform, samples_xy[:, 1], samples_xy[:, 0], offset="ul")
        lon, lat = rasterio.warp.transform(self.crs, "EPSG:4326", crs_x, crs_y)
        projection = LocalProjection(lat[0], lon[0])
        points = projection.lat_lon_to_ground(lat, lon) / _VIRTUAL_CAMERA_HEIGHT_M / 100
        x_axis = points[1] - points[2]
        y_axis = points[3] - points[4]
        ned_from_camera = np.array([[x_axis.imag, y_axis.imag, 0], [x_axis.real, y_axis.real, 0], [0, 0, 1]])
        camera = Camera(size_wh, (1, 1), (size_wh[0] / 2, size_wh[1] / 2))
        return Georeference(camera, ned_from_camera, projection, 0j, _VIRTUAL_CAMERA_HEIGHT_M, nan, nan)


def open_orthomosaic(path: Path, notes: list[str] | None = None) -> Orthomosaic | None:
    """Read the georeference in a GeoTIFF's header, or in a world file with an `.aux.xml` or `.prj` file.

    Returns:
        None if the file cannot be opened or is not georeferenced. `notes` gets the reason if only the CRS is missing.
    """
    try:
        with open_raster(path) as raster:
            if raster.transform.is_identity:
                return None
            size_wh, transform, crs = (raster.width, raster.height), raster.transform, raster.crs
            if not crs and (projection_path := find_projection_file(path)):
                with suppress(rasterio.errors.CRSError):
                    crs = rasterio.CRS.from_wkt(projection_path.read_text(encoding="utf-8-sig", errors="replace"), True)
            elif not crs and _is_in_degrees(transform):
                crs = rasterio.CRS.from_epsg(4326)
            if crs and (crs.is_projected or crs.is_geographic):
                orthomosaic = Orthomosaic(path, size_wh, transform, crs)
                return orthomosaic if orthomosaic.gsd_m else None
    except InputError:
        return None
    if notes is not None:
        notes.append(
            f"{(find_georeference_sidecar(path) or path).name}: the georeference is not used, because its unit and "
            f"coordinate reference system are unknown; put the system's WKT in {path.with_suffix('.prj').name}"
        )
    return None


def _is_in_degrees(transform: Any) -> bool:
    return bool(abs(transform.c) <= 180 and abs(transform.f) <= 90 and abs(transform.determinant) < _MAX_PIXEL_DEG**2)


def read_window(path: Path, xyxy: Rectangle) -> RgbImage:
    """As `read_masked_window`, without the mask."""
    return read_masked_window(path, xyxy)[0]


def read_masked_window(path: Path, xyxy: Rectangle) -> tuple[RgbImage, NDArray[np.bool_]]:
    """Return the (H, W, 3) pixels of a rectangle, and an (H, W) mask that is True at nodata, as `read_raster` does."""
    if path.suffix.lower() in (".jpg", ".jpeg") and xyxy == (0, 0, *read_raster_size(path)):
        with open_image(path) as image:
            is_upright = get_exif_orientation(image) == 1  # a world file refers to the image as stored
        if is_upright:  # this decoder accepts harmless irregularities
            return read_image(path), np.zeros((xyxy[3], xyxy[2]), bool)
    return read_raster(path, xyxy)
