"""Boundary polygons: readers for GeoJSON, KML, shapefiles and GeoPackages, and reprojection of shapes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from lxml import etree
from numpy.typing import NDArray

from edgecount.geometry.projection import LocalProjection, complex_to_xy
from edgecount.utils import InputError, read_text

_MAX_SEGMENT_DEG = 0.01  # an edge that is straight in degrees is curved in the local projection
_JSON_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def read_boundaries(path: Path) -> list[dict[str, Any]]:
    """Read the polygons of a GeoJSON, KML, shapefile or GeoPackage file.

    Returns:
        For each polygon, its `name` and its GeoJSON `geometry` in WGS 84.

    Raises:
        InputError: The file is unreadable, contains no polygon, or cannot be converted to longitude and latitude.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    readers = {".kml": _read_kml, ".shp": _read_with_gdal, ".gpkg": _read_with_gdal}
    try:
        features = readers.get(path.suffix.lower(), _read_geojson)(path)
        shapes = [(name, shapely.force_2d(shapely.geometry.shape(geometry))) for name, geometry in features if geometry]
    except InputError:
        raise
    except (*_JSON_ERRORS, etree.XMLSyntaxError, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path}: not readable as GeoJSON or KML: {error}") from None
    polygons = [(name, shape) for name, shape in shapes if shape.area > 0]
    if not polygons:
        raise InputError(f"{path}: contains no polygon")
    if any((np.abs(shape.bounds) > (360, 90, 360, 90)).any() for _, shape in polygons):
        raise InputError(f"{path}: its coordinates are not longitude and latitude; save it in WGS 84 (EPSG:4326)")
    return [
        {"name": str(name or f"polygon {number}"), "geometry": shapely.geometry.mapping(shape)}
        for number, (name, shape) in enumerate(polygons, 1)
    ]


def geojson_to_ground(geometry: dict[str, Any], projection: LocalProjection) -> Any:
    """Project a GeoJSON geometry to a valid Shapely geometry in ground coordinates (metres east and north)."""
    shape = shapely.segmentize(shapely.geometry.shape(geometry), _MAX_SEGMENT_DEG)
    shape = shapely.transform(shape, lambda xy: complex_to_xy(projection.lat_lon_to_ground(xy[:, 1], xy[:, 0])))
    return shapely.make_valid(shape)


def ground_to_lon_lat_shapes(shapes: Any, projection: LocalProjection) -> Any:
    """Convert Shapely geometries to degrees. One that crosses the antimeridian is not split, and so exceeds 180°."""

    def ground_to_lon_lat(xy: NDArray[np.float64]) -> NDArray[np.float64]:
        lat, lon = projection.ground_to_lat_lon(np.asarray(xy @ [1, 1j])).T
        wrap_count = (np.abs(lon - projection.lon_deg) > 350) * np.sign(projection.lon_deg)
        return np.column_stack([lon + 360 * wrap_count, lat]).round(8)

    return shapely.transform(shapes, ground_to_lon_lat)


def _read_with_gdal(path: Path) -> list[tuple[Any, Any]]:
    import pyogrio  # slow to import
    from pyproj import Transformer

    try:
        layers = [name for name, kind in pyogrio.list_layers(path) if "Polygon" in (kind or "") or kind == "Unknown"]
        if len(layers) != 1:
            raise InputError(f"{path}: has {len(layers)} polygon layers, expected 1; export the boundary layer alone")
        metadata, _, wkb, columns = pyogrio.raw.read(path, layer=layers[0], force_2d=True)
    except RuntimeError as error:
        raise InputError(f"{path}: not readable: {error}") from None
    if not metadata["crs"]:
        raise InputError(f"{path}: names no coordinate system; is its .prj file missing?")
    to_lon_lat = Transformer.from_crs(metadata["crs"], 4326, always_xy=True).transform
    shapes = shapely.transform(shapely.from_wkb(wkb), lambda xy: np.column_stack(to_lon_lat(*xy.T)))
    rows = zip(shapes, *columns, strict=True)
    return [(_get_name(dict(zip(metadata["fields"], values, strict=True))), shape) for shape, *values in rows]


def _get_name(properties: dict[str, Any]) -> Any:
    lowercase = {key.lower(): value for key, value in properties.items()}
    return lowercase.get("name") or lowercase.get("stratum") or lowercase.get("id")


def _read_geojson(path: Path) -> list[tuple[Any, Any]]:
    content = json.loads(read_text(path))
    features = content.get("features") or [content if "geometry" in content else {"geometry": content}]
    return [(_get_name(feature.get("properties") or {}), feature["geometry"]) for feature in features]


def _read_kml(path: Path) -> list[tuple[Any, Any]]:
    features = []
    for placemark in etree.fromstring(path.read_bytes(), etree.XMLParser(resolve_entities=False)).iter("{*}Placemark"):
        coordinates = [_parse_kml_rings(polygon) for polygon in placemark.iter("{*}Polygon")]
        features.append((placemark.findtext("{*}name"), {"type": "MultiPolygon", "coordinates": coordinates}))
    return features


def _parse_kml_rings(polygon: Any) -> list[list[list[float]]]:
    paths = ("{*}outerBoundaryIs//{*}coordinates", "{*}innerBoundaryIs//{*}coordinates")
    rings = [ring for path in paths for ring in polygon.iterfind(path)]
    return [[[float(value) for value in point.split(",")[:2]] for point in ring.text.split()] for ring in rings]
