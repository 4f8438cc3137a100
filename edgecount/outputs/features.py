"""Geographic features as text. A table of points declares its columns once for every file format.

GeoJSON and KML are formatted here, because GDAL's drivers take 7 to 10 times as long.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.utils import CategoricalField, NumberField, RowField, format_csv_row, render_rows, replace_file

_COORDINATE_DECIMALS = 8
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class CategoricalColumn:
    categories: Sequence[str]
    indices: NDArray[np.int64]


@dataclass(frozen=True)
class PointTable:
    name: str  # of the layer, and the stem of its files
    lat_lon: NDArray[np.float64]  # (N, 2); NaN for a point with no position
    columns: Mapping[str, NumberField | CategoricalColumn]

    @property
    def is_located(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.lat_lon[:, 0]))

    def write_csv(self, directory: Path) -> None:
        fields = self._encode_columns(lambda text: format_csv_row([text, None])[:-2], b"")
        row = [part for field in fields.values() for part in (b",", field)][1:]
        with replace_file(directory / f"{self.name}.csv") as file:
            file.write(format_csv_row(self.columns))
            file.writelines(render_rows([*row, b"\n"], len(self.lat_lon)))

    def write_geojson(self, directory: Path) -> None:
        fields = self._encode_columns(lambda text: json.dumps(text).encode(), b"null")
        properties = [part for name, field in fields.items() for part in (b", ", f'"{name}": '.encode(), field)][1:]
        feature: list[RowField] = [
            CategoricalField([b"", b","], (np.arange(len(self.lat_lon)) > 0).astype(np.intp)),
            b'\n{"type": "Feature", "geometry": ',
            *self._build_geometry_fields(b'{"type": "Point", "coordinates": [', b"]}", missing_text=b"null"),
            *(b', "properties": {', *properties, b"}}"),
        ]
        with replace_file(directory / f"{self.name}.geojson") as file:
            file.write(b'{"type": "FeatureCollection", "features": [')
            file.writelines(render_rows(feature, len(self.lat_lon)))
            file.write(b"\n]}\n")

    def render_placemarks(self, column_names: Sequence[str]) -> Iterator[bytes]:
        """Yield the points as KML placemarks, with `column_names` as their extended data."""
        fields = self._encode_columns(lambda text: escape(_INVALID_XML_CHARACTERS.sub("", text)).encode(), b"")
        placemark: list[RowField] = [b"<Placemark><ExtendedData>"]
        for name in column_names:
            placemark += [f'<Data name="{name}"><value>'.encode(), fields[name], b"</value></Data>"]
        geometry = self._build_geometry_fields(b"<Point><coordinates>", b"</coordinates></Point>", missing_text=b"")
        return render_rows([*placemark, b"</ExtendedData>", *geometry, b"</Placemark>\n"], len(self.lat_lon))

    def to_shapes(self) -> Any:
        """Return Shapely points in longitude and latitude, and None for a point with no position."""
        return np.where(self.is_located, shapely.points(self.lat_lon[:, ::-1].round(_COORDINATE_DECIMALS)), None)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            name: np.array(column.categories, object)[column.indices]
            if isinstance(column, CategoricalColumn)
            else column.values.round(column.decimals)
            for name, column in self.columns.items()
        }

    def _build_geometry_fields(self, prefix: bytes, suffix: bytes, missing_text: bytes) -> list[RowField]:
        is_located = self.is_located.astype(np.intp)
        lat, lon = build_lat_lon_columns(self.lat_lon).values()
        start = CategoricalField([missing_text, prefix], is_located)
        return [start, lon, CategoricalField([b"", b","], is_located), lat, CategoricalField([b"", suffix], is_located)]

    def _encode_columns(self, encode_text: Callable[[str], bytes], nan_text: bytes) -> dict[str, RowField]:
        return {
            name: CategoricalField([encode_text(category) for category in column.categories], column.indices)
            if isinstance(column, CategoricalColumn)
            else NumberField(column.values, column.decimals, nan_text)
            for name, column in self.columns.items()
        }


def build_lat_lon_columns(lat_lon: NDArray[np.float64]) -> dict[str, NumberField]:
    lat, lon = lat_lon.T
    return {"lat": NumberField(lat, _COORDINATE_DECIMALS), "lon": NumberField(lon, _COORDINATE_DECIMALS)}


def write_geojson_features(path: Path, shapes: Any, properties: Sequence[Mapping[str, Any]]) -> None:
    """Write a feature collection of `shapes`, which are in longitude and latitude, each with its `properties`."""
    features = [
        f'\n{{"type": "Feature", "geometry": {geometry}, "properties": {json.dumps(values)}}}'
        for geometry, values in zip(shapely.to_geojson(shapes), properties, strict=True)
    ]
    with replace_file(path) as file:
        file.write(f'{{"type": "FeatureCollection", "features": [{",".join(features)}\n]}}\n'.encode())
