"""The census where the telemetry is wrong or missing, and its resumption from the store."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgecount.census import Census
from edgecount.geometry import CameraConfig
from edgecount.pipeline import finalize_census, format_census_notes
from edgecount.registration import Features
from edgecount.storage import FlightDatabase, RunMetadata
from edgecount.utils import InputError
from synthetic_flights import (
    HEIGHT_M,
    HFOV_DEG,
    count_animals,
    count_visible,
    plan_lawnmower,
    process_photo,
    remove_poses,
    run_census,
    scatter_points,
    take_photos,
)

ANIMALS = scatter_points(200, 25)
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "flight.db"


def join_notes(result):
    return "\n".join(format_census_notes(result.diagnostics))


def plan_line(north_positions_m, east_m=0):
    return [(complex(east_m, north_m), 0, HEIGHT_M) for north_m in north_positions_m]


@pytest.mark.parametrize("feature_count", [0, 1500])
@pytest.mark.parametrize("hfov_deg", [30, 52, 84, 110])
def test_images_correct_wrong_field_of_view(database_path, hfov_deg, feature_count):
    result = run_census(database_path, take_photos(plan_lawnmower(), ANIMALS, feature_count, miss_rate=0.05), hfov_deg)
    assert result.animal_ids.max() == pytest.approx(len(ANIMALS), abs=3)
    assert "--hfov should be about 60" in join_notes(result)
    assert "unbiased" not in join_notes(result)


def test_correct_field_of_view_gives_no_warning(database_path):
    result = run_census(database_path, take_photos(plan_lawnmower(), ANIMALS, 0))
    assert result.animal_ids.max() == len(ANIMALS)
    assert "--hfov" not in join_notes(result)


@pytest.mark.parametrize("height_source", ["home", "rangefinder"])
def test_animals_correct_wrong_height(database_path, height_source):
    photos = []
    for photo in take_photos(plan_lawnmower(), ANIMALS, 0):
        pose = replace(photo.frame.pose, height_m=50, height_source=height_source)
        photos.append(replace(photo, frame=replace(photo.frame, pose=pose)))
    assert count_animals(database_path, photos) == pytest.approx(len(ANIMALS), abs=2)


@pytest.mark.parametrize("hfov_deg", [40, 84])
def test_walking_animals_correct_wrong_field_of_view(database_path, hfov_deg):
    photos = take_photos(plan_line(range(-60, 61, 8)), scatter_points(500, 60), 0, speed_m_s=0.4)
    assert count_animals(database_path, photos, hfov_deg=hfov_deg) == pytest.approx(count_visible(photos), rel=0.05)


def test_late_scale_measurement_gives_no_total(database_path):
    photos = take_photos(plan_line(range(0, 400, 16)), np.arange(12) * 29j + np.linspace(-9, 9, 12), 0)
    result = run_census(database_path, photos, hfov_deg=35)
    assert result.animal_ids is None
    assert round(result.diagnostics.initial_hfov_deg) == 60
    with FlightDatabase.open(database_path) as database, pytest.raises(InputError, match="--hfov should be about 60"):
        finalize_census(database, Census(CameraConfig(35), 1, True, False, database))


def test_one_noisy_position_gives_no_warning(database_path):
    photos = take_photos(plan_line(np.arange(-20, 20, 4.5)), ANIMALS)
    noisy_frame = take_photos(plan_line([-21.3]), ANIMALS)[0].frame
    result = run_census(database_path, [replace(photos[0], frame=noisy_frame), *photos[1:]])
    assert result.animal_ids.max() == count_visible(photos)
    assert not join_notes(result)


def test_lawnmower_without_positions_counts_each_animal_once(database_path):
    route = plan_lawnmower()
    turn = [(24j + 10 * np.exp(1j * np.radians(180 - angle_deg)), angle_deg, HEIGHT_M) for angle_deg in (45, 90, 135)]
    photos = remove_poses(take_photos(route[:7] + turn + route[7:], ANIMALS, miss_rate=0.1))
    assert count_animals(database_path, photos) == count_visible(photos)


@pytest.mark.parametrize("feature_count", [0, 2500])
@pytest.mark.parametrize("positioned_pass", ["neither", "first", "second"])
def test_loop_closure_joins_passes_without_positions(database_path, positioned_pass, feature_count):
    animals = scatter_points(500, 45)
    first = take_photos(plan_line(range(-32, 33, 8)), animals, feature_count)
    route = [(complex(east_m, -20), 90, 36) for east_m in range(-40, 17, 8)]
    second = take_photos(route, animals, feature_count, start_s=1000)
    photos = first if positioned_pass == "first" else remove_poses(first)
    photos += second if positioned_pass == "second" else remove_poses(second)
    result = run_census(database_path, photos)
    assert result.animal_ids.max() == pytest.approx(count_visible(photos), rel=0.02)
    assert "groups" not in join_notes(result)


def test_disjoint_ground_without_positions_is_added(database_path):
    animals = scatter_points(500, 50)
    west, east = (take_photos(plan_line(range(-24, 25, 8), east_m), animals, 2500) for east_m in (-30, 30))
    assert count_animals(database_path, west + remove_poses(east)) == count_visible(west + east)


def test_text_overlay_does_not_close_a_loop(database_path):
    rng = np.random.default_rng(0)
    overlay_xy = rng.uniform(0, (200, 50), (20, 2))
    overlay_descriptors = rng.integers(0, 256, (20, 128), np.uint8)
    animals = scatter_points(500, 50)
    west, east = (take_photos(plan_line(range(-40, -9, 6), east_m), animals, 3000) for east_m in (-30, 30))
    photos = remove_poses(west + east)
    for index in {*range(len(photos))} - {len(west) - 1}:  # the two lines are not consecutive frames of one video
        xy = np.vstack([photos[index].features.xy, overlay_xy])
        descriptors = np.vstack([photos[index].features.descriptors, overlay_descriptors])
        photos[index] = replace(photos[index], features=Features(xy, descriptors, 1))
    result = run_census(database_path, photos)
    assert result.animal_ids.max() == count_visible(photos)
    assert "2 groups" in join_notes(result)


@pytest.mark.parametrize("has_positions", [True, False])
def test_resumed_census_of_featureless_ground_is_identical(tmp_path, has_positions):
    photos = take_photos(plan_lawnmower(), scatter_points(90, 25), 0, miss_rate=0.1)
    photos = photos if has_positions else remove_poses(photos)
    expected = run_census(tmp_path / "uninterrupted.db", photos, 84)
    for frame_count in (1, 5, 9, len(photos)):
        resumed = run_census(tmp_path / "resumed.db", photos[:frame_count], 84)
    assert np.array_equal(resumed.animal_ids, expected.animal_ids)
    assert resumed.diagnostics == expected.diagnostics


def test_result_is_independent_of_when_deltas_are_stored(database_path):
    """The second line overlaps keyframes that are old enough to be evicted from memory, had they been stored."""
    north_positions_m = range(-56, 57, 4)
    route = plan_line(north_positions_m) + plan_line(reversed(north_positions_m), 16)
    photos = take_photos(route, scatter_points(150, 50), 900)
    with FlightDatabase.create(database_path, ("sheep",), RunMetadata(command="replay")) as database:
        census = Census(CameraConfig(HFOV_DEG), 1, True, False, database)
        for index, photo in enumerate(photos):
            process_photo(census, index, photo)
        assert database.count_keyframes() == 0
        assert census.finalize().animal_ids.max() == count_visible(photos)


def test_journal_of_version_0_2_0_is_finalized_and_resumed(database_path):
    """The sample contains the first four of these photos."""
    photos = take_photos(plan_lawnmower(), ANIMALS, 900)
    shutil.copy(STORED_DIRECTORY / "unfinished-census-2.db", database_path)
    assert count_animals(database_path, photos[:4], is_ground_truth=False) == count_visible(photos[:4])
    assert count_animals(database_path, photos, is_ground_truth=False) == len(ANIMALS)


def test_journal_with_scale_and_resolution_state_is_resumed(tmp_path, database_path):
    """The sample, written by 858f6bc, contains the first four of these photos at a wrong field of view."""
    photos = take_photos(plan_lawnmower(), scatter_points(90, 25), 0, miss_rate=0.1)
    shutil.copy(STORED_DIRECTORY / "unfinished-census-858f6bc.db", database_path)
    with FlightDatabase.open(database_path) as database:
        assert database.count_keyframes() == 4
    resumed = run_census(database_path, photos, 84)
    expected = run_census(tmp_path / "uninterrupted.db", photos, 84)
    assert np.array_equal(resumed.animal_ids, expected.animal_ids)
    assert join_notes(resumed) == join_notes(expected)
    assert "--hfov should be about 60" in join_notes(resumed)
