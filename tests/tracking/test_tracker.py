"""Tracking across frames of different resolutions, repeated passes, and moving water."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from edgecount.registration import Resolution
from synthetic_flights import HEIGHT_M, count_animals, count_visible, plan_lawnmower, scatter_points, take_photos

ANIMAL_COUNT = 200


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "flight.db"


@cache
def take_mixed_height_photos(order, animal_count=ANIMAL_COUNT):
    low = plan_lawnmower()
    high = [(1j * north_m, 0, 90) for north_m in range(-12, 13, 3)]
    descent = [(0j, 0, height_m) for height_m in (90, 90, 90, 78, 67, 58, 50, 43, 37)]
    routes = {
        "low first": low + high,
        "high first": high + low,
        "high between": low[:7] + high + low[7:],
        "descent": descent + low,
        "climb": low + descent[::-1],
    }
    return take_photos(routes[order], scatter_points(animal_count, 25))


def filter_detections(photos, select_detections, is_calibrated):
    """Keep the detections that `select_detections(animal_ids, height_m)` selects, and set each resolution."""
    filtered = []
    for photo in photos:
        height_m = photo.frame.pose.height_m
        xy = photo.xy[select_detections(photo.animal_ids, height_m)]
        filtered.append(replace(photo, xy=xy, resolution=Resolution(-np.log(height_m), is_calibrated)))
    return filtered


@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize("order", ["low first", "high first", "high between", "descent", "climb"])
def test_coarse_frames_do_not_outvote_fine_frames(database_path, order, is_calibrated):
    photos = take_mixed_height_photos(order)
    photos = filter_detections(photos, lambda ids, height_m: (ids % 5 == 0) | (height_m <= 45), is_calibrated)
    assert count_animals(database_path, photos, is_ground_truth=False) == pytest.approx(ANIMAL_COUNT, abs=2)


@pytest.mark.parametrize("order", ["low first", "high first"])
def test_fine_frames_at_wrong_scale_factor_do_not_outvote_coarse_frames(database_path, order):
    photos = take_mixed_height_photos(order, 150)
    photos = filter_detections(photos, lambda ids, height_m: (ids % 5 == 0) | (height_m >= 45), False)
    assert count_animals(database_path, photos, is_ground_truth=False) == pytest.approx(150, abs=3)


@pytest.mark.parametrize("order", ["low first", "high first"])
def test_fine_frames_remove_false_positives_of_coarse_frames(database_path, order):
    photos = take_mixed_height_photos(order)
    photos = filter_detections(photos, lambda ids, height_m: (ids < 150) | (height_m > HEIGHT_M), True)
    assert count_animals(database_path, photos, is_ground_truth=False) == pytest.approx(150, abs=2)


def test_orbit_counts_each_animal_once(database_path):
    route = [(14 * np.exp(0.83j * step), -np.degrees(0.83 * step), HEIGHT_M) for step in range(24)]
    photos = take_photos(route, scatter_points(900, 32), 3000, miss_rate=0.1)
    assert count_animals(database_path, photos) == pytest.approx(count_visible(photos), abs=1)


def test_stationary_animals_in_moving_water_are_associated_across_lines(database_path):
    photos = take_photos(plan_lawnmower(), scatter_points(ANIMAL_COUNT, 25), miss_rate=0.1, drift_m_s=0.8)
    assert count_animals(database_path, photos) == pytest.approx(count_visible(photos), abs=1)
