"""The writers of `estimate.json`, `transects.csv` and `transects.geojson`."""

from pathlib import Path
from typing import Any

from edgecount.outputs.features import write_geojson_features
from edgecount.outputs.run_outputs import write_json
from edgecount.survey import PopulationResult
from edgecount.utils import format_csv_row, replace_file

ESTIMATE_FILES = ("estimate.json", "transects.csv", "transects.geojson")


def write_estimate_files(directory: Path, result: PopulationResult, lon_lat_shapes: Any) -> None:
    """Write the estimate and, unless `lon_lat_shapes` is None, the transects that have those Shapely geometries."""
    json_path, csv_path, geojson_path = (directory / name for name in ESTIMATE_FILES)
    write_json(json_path, result.to_json())
    if lon_lat_shapes is None:
        return
    header = ["transect", "stratum", "species", "area_km2", "count", "flight", *result.transects[0].measures]
    with replace_file(csv_path) as file:
        file.write(format_csv_row(header))
        for transect in result.transects:
            for species, count in transect.counts.items():
                row = [transect.name, transect.stratum, species, transect.area_km2, count, transect.flight]
                file.write(format_csv_row([*row, *transect.measures.values()]))
    write_geojson_features(geojson_path, lon_lat_shapes, [transect.to_json() for transect in result.transects])
