import json
from math import hypot

import numpy as np
import pytest
import shapely
from pyogrio import raw
from pyproj import Transformer

import edgecount
from edgecount.cli import format_population
from edgecount.geometry import CameraConfig, Georeference, LocalProjection, complex_to_xy, euler_to_rotation
from edgecount.review import UNDECIDED, ReviewService
from edgecount.storage import FlightDatabase
from edgecount.survey.legs import GroundTrack
from edgecount.survey.lines import find_lines
from edgecount.survey.transects import clip_to_max_gsd
from surveys import CAMERA, SURVEY_PROJECTION, build_lawnmower_route, write_census_run, write_count_run

# One animal at the centre of each 10 m square: 10,000 per km², so that a count determines its area.
UNIFORM_POINTS = (np.arange(-295, 1300, 10)[:, None] + 1j * np.arange(-195, 1200, 10)).ravel()


def build_rectangle(name, west_m, south_m, east_m, north_m):
    corners = np.array([west_m, east_m, east_m, west_m]) + 1j * np.array([south_m, south_m, north_m, north_m])
    geometry = shapely.geometry.mapping(shapely.Polygon(SURVEY_PROJECTION.ground_to_lat_lon(corners)[:, ::-1]))
    return {"type": "Feature", "properties": {"name": name}, "geometry": geometry}


def write_boundaries(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def build_shifted_projection(east_m):
    return LocalProjection(*SURVEY_PROJECTION.ground_to_lat_lon(np.array([complex(east_m)]))[0])


@pytest.fixture(scope="module")
def uniform_run(tmp_path_factory):
    return write_census_run(tmp_path_factory.mktemp("uniform"), build_lawnmower_route(), UNIFORM_POINTS)


def test_lines_become_transects_and_connecting_legs_do_not(uniform_run, tmp_path):
    result = edgecount.estimate_population(uniform_run, area_km2=5, save=tmp_path)
    assert len(result.transects) == 4 and {transect.measures["bearing_deg"] for transect in result.transects} == {0}
    assert [transect.area_km2 for transect in result.transects] == pytest.approx([0.1] * 4, abs=0.008)
    assert result.estimates[0].total == pytest.approx(50_000)
    assert result.left_out["frames in turns and between lines"] >= 27
    assert "(unreviewed, unchecked)" in format_population(result)[0] and list(result.review.values()) == ["unreviewed"]
    table_result = edgecount.estimate_population(tmp_path / "transects.csv", area_km2=5)
    assert table_result.estimates == result.estimates


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"roll_deg": 30}, "steep banks"), ({"height_m": 300}, "too coarse"), ({"status": "dropped"}, "")],
)
def test_unusable_frames_are_excluded_from_both_area_and_count(uniform_run, tmp_path, overrides, cause):
    complete = edgecount.estimate_population(uniform_run, area_km2=5).transects[0]
    frame_overrides = dict.fromkeys(range(10, 20), overrides)
    write_census_run(tmp_path, build_lawnmower_route(), UNIFORM_POINTS, frame_overrides=frame_overrides)
    result = edgecount.estimate_population(tmp_path, area_km2=5)
    assert len(result.transects) == 4
    assert complete.area_km2 - result.transects[0].area_km2 == pytest.approx(0.27 * 0.1)  # between frames 9 and 20
    assert complete.counts["zebra"] - result.transects[0].counts["zebra"] == 270
    assert not cause or [count for key, count in result.left_out.items() if cause in key] == [10]


def test_an_oblique_footprint_is_clipped_at_the_max_gsd():
    ned_from_camera = euler_to_rotation(np.radians(40), 0, 1) @ CameraConfig().body_from_camera
    georeference = Georeference(CAMERA, ned_from_camera, SURVEY_PROJECTION, 5j, 100 + 0j, 1, 0)
    clipped = shapely.Polygon(complex_to_xy(clip_to_max_gsd(georeference.footprint, georeference, 0.16)))
    xy = np.random.default_rng(0).uniform(0, CAMERA.size_wh, (2000, 2))
    points, x_shifted, y_shifted = (georeference.image_to_ground(xy + step) for step in ([0, 0], [0.01, 0], [0, 0.01]))
    gsd_m = np.sqrt(np.abs(((x_shifted - points).conj() * (y_shifted - points)).imag)) * 100
    is_inside = shapely.contains_xy(clipped, points.real, points.imag)
    assert 0.3 < is_inside.mean() < 0.8 and (is_inside == (gsd_m < 0.16)).mean() > 0.998


def test_overlapping_ground_is_counted_once(uniform_run, tmp_path):
    overlapping = write_census_run(tmp_path / "a", build_lawnmower_route(spacing_m=60), UNIFORM_POINTS)
    [row] = edgecount.estimate_population(overlapping, area_km2=5).estimates
    assert row.transects == 4 and row.sampled_km2 < 0.28 * 1.06 and row.total == pytest.approx(50_000)

    # A second flight repeats the last line, in a different projection.
    second = write_census_run(
        tmp_path / "b", build_lawnmower_route(2), UNIFORM_POINTS, projection=build_shifted_projection(900)
    )
    [row] = edgecount.estimate_population([uniform_run, second], area_km2=5).estimates
    assert row.transects == 5 and row.total == pytest.approx(50_000, rel=1e-3)


def test_lines_with_95_percent_sidelap_give_several_transects(tmp_path):
    [row] = edgecount.estimate_population(
        write_census_run(tmp_path, build_lawnmower_route(13, 300, spacing_m=5), UNIFORM_POINTS), area_km2=5
    ).estimates
    assert row.transects > 3 and row.interval and row.total == pytest.approx(50_000, rel=0.02)


def test_the_order_and_the_names_of_the_flights_do_not_matter(tmp_path):
    """The later flight overlaps the earlier one, and detects twice as many animals."""
    route = build_lawnmower_route(2, 300)
    earlier = write_census_run(tmp_path / "z", route, UNIFORM_POINTS)
    time_overrides = {frame: {"time_s": 1.8e9 + frame} for frame in range(len(route))}
    later = write_census_run(
        tmp_path / "a",
        route,
        np.r_[UNIFORM_POINTS, UNIFORM_POINTS + 1],
        frame_overrides=time_overrides,
        projection=build_shifted_projection(60),
    )
    forward, reverse = (
        edgecount.estimate_population(order, area_km2=5) for order in ([earlier, later], [later, earlier])
    )
    assert forward == reverse
    assert [transect.flight for transect in forward.transects] == [str(earlier)] * 2 + [str(later)] * 2


@pytest.mark.parametrize("ferry_animals", [[], 1150 + 1j * np.arange(-500, 900)], ids=["empty", "crowded"])
def test_a_ferry_leg_is_excluded_regardless_of_its_animals(tmp_path, ferry_animals):
    route = [*build_lawnmower_route(3), *((1150 + 1j * north_m, 180) for north_m in range(990, -600, -30))]
    flight = write_census_run(tmp_path, route, np.r_[UNIFORM_POINTS[UNIFORM_POINTS.real < 750], ferry_animals])
    result = edgecount.estimate_population(flight, area_km2=5)
    assert len(result.transects) == 3 and result.estimates[0].total == pytest.approx(50_000)
    assert result.left_out["frames on ferry legs"] == 53


def test_animals_between_the_transects_of_a_boundary_raise_the_lower_bound(tmp_path):
    herd = 120 + 990j + np.arange(40)  # under the leg that joins the first two lines
    flight = write_census_run(tmp_path, build_lawnmower_route(), np.r_[500j, 300 + 400j, herd])
    path = write_boundaries(tmp_path / "s.geojson", build_rectangle("park", -150, -50, 1050, 1050))
    result = edgecount.estimate_population(flight, boundary=path)
    [row] = result.estimates
    assert (row.count, row.total, row.interval[0]) == (2, 42, 42) and row.interval[1] > 42
    assert any("42 were counted in stratum park" in note for note in result.notes)


def test_save_does_not_overwrite_a_foreign_table(uniform_run, tmp_path):
    (tmp_path / "transects.csv").write_text("field sheet")
    with pytest.raises(edgecount.InputError, match="would be overwritten"):
        edgecount.estimate_population(uniform_run, area_km2=5, save=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["field sheet"]


def test_polygons_define_the_strata_and_clip_the_transects(tmp_path):
    flight = write_census_run(
        tmp_path, build_lawnmower_route(), np.r_[UNIFORM_POINTS, UNIFORM_POINTS[UNIFORM_POINTS.real > 450] + 1]
    )
    path = write_boundaries(
        tmp_path / "s.geojson",
        build_rectangle("west", -150, 100, 450, 900),
        build_rectangle("east", 450, 100, 1050, 600),
    )
    rows = edgecount.estimate_population(flight, boundary=path).estimates
    assert [row.stratum for row in rows] == ["west", "east", "all"]
    assert [row.sampled_km2 for row in rows] == pytest.approx([0.16, 0.1, 0.26], rel=1e-4)
    assert [row.total for row in rows] == pytest.approx([4800, 6000, 10_800], rel=1e-4)


def test_a_projected_shapefile_gives_the_same_area(uniform_run, tmp_path):
    to_utm = Transformer.from_crs(4326, 32736, always_xy=True).transform
    shape = shapely.geometry.shape(build_rectangle("", -150, 100, 1050, 900)["geometry"])
    shape = shapely.transform(shape, lambda xy: np.column_stack(to_utm(*xy.T)))
    path = str(tmp_path / "park.shp")
    raw.write(path, shapely.to_wkb([shape]), [np.array(["Park"])], ["NAME"], geometry_type="Polygon", crs="EPSG:32736")
    [row] = edgecount.estimate_population(uniform_run, boundary=path).estimates
    assert (row.stratum, row.total) == ("Park", pytest.approx(9600, rel=1e-4))
    (tmp_path / "park.prj").unlink()
    with pytest.raises(edgecount.InputError, match="names no coordinate system"):
        edgecount.estimate_population(uniform_run, boundary=path)


def test_the_review_corrects_the_total_and_widens_its_interval(tmp_path):
    flight = write_census_run(tmp_path, build_lawnmower_route(), UNIFORM_POINTS)
    with FlightDatabase.open(flight / "flight.db") as database:
        service = ReviewService(flight, database)
        detection_ids = service.results.best_detection_ids[service.thumbnail_orders["sample"][:96]].tolist()
        verdicts = [(detection_id, "zebra" if index % 4 else None) for index, detection_id in enumerate(detection_ids)]
        service.set_verdicts(verdicts, is_sampled=True)
        partial_result = edgecount.estimate_population(flight, area_km2=5)
        assert "(partly reviewed, unchecked)" in format_population(partial_result)[0]
        assert 49_600 < partial_result.estimates[0].total < 50_000  # only the 24 rejected animals are removed
        while service.get_metrics().frames.remaining_count:
            frame_index, part = next(unit for unit in service.frame_orders["sample"] if not service.is_searched(*unit))
            frame = service.results.get_frame(frame_index)
            verdicts = service.state.verdicts[service.results.animal_indices[frame.detection_ids]]
            undecided_ids = frame.first_detection_id + np.flatnonzero(verdicts == UNDECIDED)
            service.set_verdicts([(detection_id, None) for detection_id in undecided_ids[::4].tolist()])
            service.mark_searched(frame_index, part, is_sampled=True)
        metrics = service.get_metrics().species["zebra"]
    result = edgecount.estimate_population(flight, area_km2=5)
    [row] = result.estimates
    assert "(corrected)" in format_population(result)[0] and row.interval[0] < 37_500 < row.interval[1] < 45_000
    correction_factor = metrics.corrected_count.value / metrics.checked_count
    assert row.total == pytest.approx(row.count * correction_factor * 5 / row.sampled_km2)
    relative = metrics.corrected_count * (1 / metrics.corrected_count.value)
    assert row.standard_error == pytest.approx(hypot(row.sampling_error, row.total * relative.standard_error))
    assert row.sampling_error < row.standard_error / 2
    assert row.interval[0] < row.total * relative.interval[0] and row.interval[1] > row.total * relative.interval[1]


def test_long_wandering_lines_are_not_split():
    rng, route = np.random.default_rng(0), build_lawnmower_route(5, 20_000, 2_500, 50)
    nadirs = np.array([nadir for nadir, _ in route])
    nadirs = (nadirs + 60 * np.sin(nadirs.imag / 700) + rng.normal(0, 2, len(nadirs))) * np.exp(-1j * np.radians(33))
    nadirs = np.delete(nadirs, slice(100, 160))  # a gap of 3 km
    [block] = find_lines(GroundTrack.from_nadirs(nadirs, 150))
    assert len(block.frames) == 5 and 90 - np.degrees(np.angle(block.axis)) == pytest.approx(33, abs=0.3)
    assert min(map(len, block.frames)) > 330


def test_inputs_that_are_not_a_survey_are_rejected(uniform_run, tmp_path):
    circle = [(40 * np.exp(0.2j * index), -np.degrees(0.2 * index)) for index in range(60)]
    overlap = write_boundaries(
        tmp_path / "o.geojson", build_rectangle("a", 0, 0, 600, 900), build_rectangle("b", 300, 0, 900, 900)
    )
    without_transects = write_boundaries(
        tmp_path / "u.geojson", build_rectangle("a", 0, 0, 600, 900), build_rectangle("far", 5000, 0, 6000, 900)
    )
    for flights, options, message in [
        (write_census_run(tmp_path / "a", circle, UNIFORM_POINTS), {"area_km2": 5}, "no straight line"),
        (write_count_run(tmp_path / "b", []), {"area_km2": 5}, "has no census"),
        ([uniform_run, uniform_run], {"area_km2": 5}, "once"),
        (
            [
                uniform_run,
                write_census_run(tmp_path / "c", build_lawnmower_route(1), UNIFORM_POINTS, species_names=("gnu",)),
            ],
            {"area_km2": 5},
            "does not detect gnu",
        ),
        (uniform_run, {"boundary": overlap}, "strata overlap"),
        (uniform_run, {"boundary": without_transects}, "stratum far has no transect"),
        (uniform_run, {}, "give the survey area"),
    ]:
        with pytest.raises(edgecount.InputError, match=message):
            edgecount.estimate_population(flights, **options)
