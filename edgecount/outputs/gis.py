"""A run's geographic files: its points, footprints and trajectory in WGS 84, its density raster and its map image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import shapely
from pyogrio import raw

from edgecount.geometry import complex_to_xy, ground_to_lon_lat_shapes
from edgecount.outputs.density import write_density
from edgecount.outputs.features import CategoricalColumn, PointTable, build_lat_lon_columns, write_geojson_features
from edgecount.outputs.plots import plot_census
from edgecount.results import RunAggregates, build_polygon
from edgecount.utils import NumberField, replace_file

_KML_HEADER = b"""<?xml version="1.0" encoding="UTF-8"?>
<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>flight</name>
<Style id="footprints"><LineStyle><color>a0aa7744</color></LineStyle><PolyStyle><fill>0</fill></PolyStyle></Style>
<Style id="track"><LineStyle><color>ff00d7ff</color><width>2</width></LineStyle></Style>
"""
_KML_GEOMETRY_TEMPLATES = {
    "Polygon": "<Polygon><outerBoundaryIs><LinearRing>{}</LinearRing></outerBoundaryIs></Polygon>",
    "LineString": "<LineString><tessellate>1</tessellate>{}</LineString>",
}
_KML_POINT_COLUMN_COUNT = 2  # KML viewers slow down with the size of the file
_SIMPLIFICATION_TOLERANCE_M = 0.01
_GEOPACKAGE_OPTIONS = {"VERSION": "1.2"}  # older GDAL releases warn about a newer version


@dataclass(frozen=True)
class _ShapeLayer:
    name: str
    geometry_type: str
    shapes: Any  # Shapely geometries, in longitude and latitude
    id_column: str
    ids: Sequence[int]


def write_map_files(directory: Path, run: RunAggregates) -> None:
    """Write the animals of a census, or otherwise the detections, which list an animal once for each frame."""
    layers = run.layers
    if animals := run.animals:
        lat_lon = np.full((len(animals.species), 2), np.nan)
        if layers.projection:
            lat_lon = layers.projection.ground_to_lat_lon(animals.ground_points)
        species = CategoricalColumn(run.species_names, animals.species)
        columns: dict[str, NumberField | CategoricalColumn] = {
            "animal": NumberField(np.arange(len(lat_lon)) + 1),
            "species": species,
            **build_lat_lon_columns(lat_lon),
            "sightings": NumberField(animals.observation_counts),
            "error_m": NumberField(animals.errors_m, 1),
            "first_frame": NumberField(animals.first_frame_indices),
        }
        points = PointTable("animals", lat_lon, columns)
        points.write_csv(directory)
    elif layers.projection:
        detections = layers.concatenate_detections()
        species = CategoricalColumn(run.species_names, detections.species)
        scores = NumberField(detections.scores, 3)
        columns = {"frame": NumberField(detections.frame_indices), "species": species, "score": scores}
        points = PointTable("detections", layers.projection.ground_to_lat_lon(detections.points), columns)
    else:
        return
    points.write_geojson(directory)
    if not layers.projection:
        return
    _write_vector_layers(directory, points, run)
    if run.coverage:
        plot_census(directory / "map.png", run)
    if layers.outlines:
        # Overlapping frames repeat their detections, so without a census the overlap's area is repeated too.
        covered_shapes = [run.coverage.covered] if run.coverage else list(map(build_polygon, layers.outlines))
        write_density(directory / "density.tif", layers.projection, covered_shapes, points.lat_lon, species)


def _write_vector_layers(directory: Path, points: PointTable, run: RunAggregates) -> None:
    """Write the footprints and the trajectory as GeoJSON, and both with `points` as KML and as a GeoPackage."""

    def unproject_shapes(shapes: Sequence[Any]) -> Any:
        assert run.layers.projection
        simplified = shapely.simplify(np.array(shapes, object), _SIMPLIFICATION_TOLERANCE_M)
        return ground_to_lon_lat_shapes(simplified, run.layers.projection)

    footprints = [shapely.geometry.polygon.orient(build_polygon(outline)) for outline in run.layers.outlines]
    segments = [shapely.LineString(complex_to_xy(segment)) for segment in run.trajectory]
    layers = [
        _ShapeLayer("footprints", "Polygon", unproject_shapes(footprints), "frame", run.layers.outline_frame_indices),
        _ShapeLayer("track", "LineString", unproject_shapes(segments), "piece", range(1, len(segments) + 1)),
    ]
    for layer in layers:
        properties = [{layer.id_column: feature_id} for feature_id in layer.ids]
        write_geojson_features(directory / f"{layer.name}.geojson", layer.shapes, properties)
    _write_kml(directory / "flight.kml", points, layers)
    _write_geopackage(directory / "flight.gpkg", points, layers)


def _write_kml(path: Path, points: PointTable, layers: Sequence[_ShapeLayer]) -> None:
    with replace_file(path) as file:
        file.write(_KML_HEADER + f"<Folder><name>{points.name}</name>\n".encode())
        file.writelines(points.render_placemarks(list(points.columns)[:_KML_POINT_COLUMN_COUNT]))
        for layer in layers:
            file.write(f"</Folder><Folder><name>{layer.name}</name>\n".encode())
            for shape, feature_id in zip(layer.shapes, layer.ids, strict=True):
                vertices = " ".join(f"{lon},{lat}" for lon, lat in shapely.get_coordinates(shape).tolist())
                geometry = _KML_GEOMETRY_TEMPLATES[shape.geom_type].format(f"<coordinates>{vertices}</coordinates>")
                header = f"<name>{layer.id_column} {feature_id}</name><styleUrl>#{layer.name}</styleUrl>"
                file.write(f"<Placemark>{header}{geometry}</Placemark>\n".encode())
        file.write(b"</Folder></Document></kml>\n")


def _write_geopackage(path: Path, points: PointTable, layers: Sequence[_ShapeLayer]) -> None:
    with TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)

        def add_layer(name: str, geometry_type: str, shapes: Any, columns: Mapping[str, Any]) -> None:
            options = {"driver": "GPKG", "crs": "EPSG:4326", "dataset_options": _GEOPACKAGE_OPTIONS}
            table = shapely.to_wkb(shapes), list(columns.values()), list(columns)
            raw.write(str(temporary_path), *table, layer=name, geometry_type=geometry_type, **options)

        add_layer(points.name, "Point", points.to_shapes(), points.to_arrays())
        for layer in layers:
            add_layer(layer.name, layer.geometry_type, layer.shapes, {layer.id_column: np.array(layer.ids, np.int64)})
        temporary_path.replace(path)
