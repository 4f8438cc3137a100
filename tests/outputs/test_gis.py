import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import rasterio
import shapely
from pyproj import Transformer

import edgecount
import peers
from builders import read_csv_rows
from edgecount.geometry import LocalProjection
from surveys import SURVEY_PROJECTION, build_lawnmower_route, write_census_run

SPECIES_NAMES = ("<script>&", "=1+1")
ANIMAL_POINTS = np.array([10 + 20j, 11 + 21j, 290 + 110j])


def run_gdal(program, *arguments):
    command = [peers.require_dependency(shutil.which(program), "GDAL's programs (gdal-bin)"), *map(str, arguments)]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert not result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = write_census_run(
        tmp_path_factory.mktemp("flight"), build_lawnmower_route(2, 150), ANIMAL_POINTS, [0, 0, 1], SPECIES_NAMES
    )
    edgecount.report_flight(directory)
    return directory


@pytest.mark.parametrize("name_template", ["{}.geojson", "flight.gpkg", "flight.kml"])
def test_gdal_reads_each_layer_with_correct_coordinates(run_directory, name_template):
    features = {}
    for layer, count in (("animals", 3), ("footprints", 21), ("track", 1)):
        text = run_gdal("ogrinfo", "-ro", run_directory / name_template.format(layer), layer)
        assert 'ID["EPSG",4326]' in text and f"Feature Count: {count}\n" in text
        shapes = shapely.from_wkt(re.findall(r"^  ((?:POINT|POLYGON|LINESTRING).*)$", text, re.MULTILINE))
        features[layer] = shapely.transform(
            shapes, lambda xy: SURVEY_PROJECTION.lat_lon_to_ground(*xy.T[::-1]).view(float).reshape(-1, 2)
        )
        assert layer != "animals" or re.findall(r"species \(String\) = (.*)", text) == [
            SPECIES_NAMES[0],
            *SPECIES_NAMES,
        ]
    assert shapely.get_coordinates(features["animals"]) @ [1, 1j] == pytest.approx(ANIMAL_POINTS, abs=0.02)
    assert features["footprints"][0].bounds == pytest.approx((-50, -30, 50, 30), abs=0.01)
    assert features["track"][0].length == pytest.approx(600, abs=0.01)


@pytest.mark.parametrize(
    ("projection", "epsg"),
    [(SURVEY_PROJECTION, 32736), (LocalProjection(52, 179.999), 32660), (LocalProjection(-85, 10), 5042)],
)
def test_the_density_integrates_to_the_animal_counts(tmp_path, projection, epsg):
    report = edgecount.report_flight(
        write_census_run(
            tmp_path, build_lawnmower_route(2, 150), ANIMAL_POINTS, [0, 0, 1], SPECIES_NAMES, projection=projection
        )
    )
    assert (
        f'ID["EPSG",{epsg}]]'
        in json.loads(run_gdal("gdalinfo", "-json", tmp_path / "density.tif"))["coordinateSystem"]["wkt"]
    )
    with rasterio.open(tmp_path / "density.tif") as raster:
        *densities, covered_km2 = raster.read()
        lat, lon = projection.ground_to_lat_lon(np.array([ANIMAL_POINTS[2], 150 + 20j])).T
        occupied_cell, uncovered_cell = raster.sample(
            np.transpose(Transformer.from_crs(4326, epsg).transform(lat, lon))
        )
    assert np.nansum(densities * covered_km2, axis=(1, 2)) == pytest.approx([2, 1])
    assert np.nansum(covered_km2) * 1e6 == pytest.approx(report.summary.area_seen_m2, rel=0.015)
    assert occupied_cell[0] == 0 and occupied_cell[1] > 0 and np.isnan(uncovered_cell).all()
    assert np.ptp(shapely.total_bounds(shapely.from_geojson((tmp_path / "track.geojson").read_text()))[::2]) < 0.1


def test_a_flight_with_no_animals_has_empty_layers(tmp_path):
    edgecount.report_flight(write_census_run(tmp_path, build_lawnmower_route(1, 60), []))
    assert "Feature Count: 0" in run_gdal("ogrinfo", "-so", tmp_path / "flight.gpkg", "animals")
    assert (
        json.loads((tmp_path / "animals.geojson").read_text())["features"]
        == read_csv_rows(tmp_path / "animals.csv")
        == []
    )


def test_report_writes_gis_files_for_the_detections_of_an_orthomosaic(tmp_path, colony):
    pixels, expected_xy = colony
    grid = rasterio.Affine(0.05, 0, 500_000, 0, -0.05, 2_970_000)
    profile = {"width": 1000, "height": 700, "count": 3, "dtype": "uint8", "crs": "EPSG:32721", "transform": grid}
    with rasterio.open(tmp_path / "ortho.tif", "w", **profile) as raster:
        raster.write(pixels.transpose(2, 0, 1))
    edgecount.count(tmp_path / "ortho.tif", model="penguin", out=tmp_path / "out")
    edgecount.report_flight(tmp_path / "out")
    csv_options = "-f", "CSV", "-lco", "GEOMETRY=AS_XY", "-t_srs", "EPSG:32721", "/vsistdout/"
    rows = csv.DictReader(run_gdal("ogr2ogr", *csv_options, tmp_path / "out/flight.gpkg", "detections").splitlines())
    xy = (np.array([(row["X"], row["Y"]) for row in rows], float) - (grid.c, grid.f)) / (0.05, -0.05)
    assert len(xy) == pytest.approx(len(expected_xy), rel=0.05)
    assert np.median(np.abs(xy[:, None] - expected_xy).max(axis=2).min(axis=1)) < 1
