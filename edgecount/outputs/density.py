"""The writer of `density.tif`: animals per square kilometre of covered ground."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import Transformer
from rasterio import Affine, MemoryFile
from rasterio.enums import MergeAlg
from rasterio.features import rasterize

from edgecount.geometry import LocalProjection, ground_to_lon_lat_shapes
from edgecount.outputs.features import CategoricalColumn
from edgecount.utils import replace_file

_CELL_SIZES_M = [mantissa * 10**exponent for exponent in range(7) for mantissa in (1, 2, 5)]
_MAX_CELLS_PER_RASTER_SIDE, _MAX_CELLS_PER_SHAPE_SIDE = 400, 40
_SUPERSAMPLING = 8  # samples along a cell's side, for its covered fraction
_MIN_OCCUPIED_COVERAGE = 0.25  # one animal on a sliver must be kept, but would give a meaningless density
_MAX_UTM_DISTANCE_M = 300_000


def write_density(
    path: Path,
    projection: LocalProjection,
    covered_shapes: Sequence[Any],
    lat_lon: NDArray[np.float64],
    species: CategoricalColumn,
) -> None:
    """Write a band for each species, and one for the covered area. The areas of overlapping shapes are added."""
    epsg = _select_epsg(projection, np.abs(shapely.total_bounds(covered_shapes)).max())
    project = Transformer.from_crs(4326, epsg, always_xy=True).transform
    lon_lat_shapes = ground_to_lon_lat_shapes(covered_shapes, projection)
    shapes = shapely.transform(lon_lat_shapes, lambda lon_lat: np.column_stack(project(*lon_lat.T)))
    west, south, east, north = shapely.total_bounds(shapes)
    min_cell_m = max(
        max(east - west, north - south) / _MAX_CELLS_PER_RASTER_SIDE,
        np.sqrt(shapely.area(shapes).mean()) / _MAX_CELLS_PER_SHAPE_SIDE,
    )
    cell_m = next(size_m for size_m in _CELL_SIZES_M if size_m >= min_cell_m)
    left, top = np.floor(west / cell_m) * cell_m, np.ceil(north / cell_m) * cell_m
    height, width = int((top - south) // cell_m) + 1, int((east - left) // cell_m) + 1

    is_located = np.isfinite(lat_lon[:, 0])
    x, y = np.asarray(project(lat_lon[is_located, 1], lat_lon[is_located, 0])).reshape(2, -1)
    rows = ((top - y) // cell_m).astype(int).clip(0, height - 1)
    columns = ((x - left) // cell_m).astype(int).clip(0, width - 1)
    counts = np.zeros((len(species.categories), height, width))
    np.add.at(counts, (species.indices[is_located], rows, columns), 1)

    sample_grid = Affine(cell_m / _SUPERSAMPLING, 0, left, 0, -cell_m / _SUPERSAMPLING, top)
    sample_shape = height * _SUPERSAMPLING, width * _SUPERSAMPLING
    samples = rasterize(shapes, sample_shape, transform=sample_grid, merge_alg=MergeAlg.add, dtype="float32")
    coverage = samples.reshape(height, _SUPERSAMPLING, width, _SUPERSAMPLING).mean(axis=(1, 3))
    coverage = np.where(counts.any(axis=0), np.maximum(coverage, _MIN_OCCUPIED_COVERAGE), coverage)
    covered_km2 = np.where(coverage > 0, coverage * cell_m**2 / 1e6, np.nan)

    bands = np.concatenate([counts / covered_km2, covered_km2[None]]).astype(np.float32)
    grid = Affine(cell_m, 0, left, 0, -cell_m, top)
    profile = {"dtype": "float32", "crs": f"EPSG:{epsg}", "transform": grid, "nodata": np.nan, "compress": "deflate"}
    with MemoryFile() as memory_file, replace_file(path) as file:
        with memory_file.open(driver="GTiff", width=width, height=height, count=len(bands), **profile) as raster:
            raster.write(bands)
            raster.descriptions = [*(f"{name} per km2" for name in species.categories), "km2 seen"]
        file.write(memory_file.read())


def _select_epsg(projection: LocalProjection, max_distance_m: float) -> int:
    """Return UTM; polar stereographic near a pole; or the global equal-area grid for widely scattered images."""
    is_northern = projection.lat_deg >= 0
    if max_distance_m > _MAX_UTM_DISTANCE_M:
        return 6933
    if not -80 <= projection.lat_deg <= 84:
        return 5041 if is_northern else 5042
    return (32601 if is_northern else 32701) + int((projection.lon_deg + 180) // 6) % 60
