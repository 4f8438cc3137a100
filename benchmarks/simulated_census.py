"""A census with known false positives and false negatives, for the interval benchmarks. Needs PYTHONPATH=tests."""

import numpy as np

from edgecount.review.sampling import is_inside_box
from reviewers import ReviewGroundTruth, load_results
from surveys import write_census_run

FRAME_NORTH_M = np.arange(0, 401, 20)
POSITION_TOLERANCE_M = 0.002


def sample_ground_points(rng, count, max_east_m):
    """Return `count` uniform points (east + 1j * north, in metres) under lines that cover up to `max_east_m`."""
    return rng.uniform(-50, max_east_m, count) + 1j * rng.uniform(-30, 430, count)


def write_imperfect_census(directory, line_east_m, animal_points, is_detected, false_points):
    """Write the census of north-south lines at `line_east_m`, and return its `ReviewGroundTruth`.

    The census holds `animal_points[is_detected]` and `false_points`.
    """
    route = [
        (east_m + 1j * north_m, 180 * (line_index % 2))
        for line_index, east_m in enumerate(line_east_m)
        for north_m in FRAME_NORTH_M[:: (-1) ** line_index]
    ]
    results = load_results(write_census_run(directory, route, np.r_[animal_points[is_detected], false_points]))
    misses_by_frame = {}
    for frame in results.frames:
        missed_xy = frame.georeference.ground_to_image(animal_points[~is_detected])
        visible_ids = np.flatnonzero(is_inside_box(missed_xy, (0, 0, *frame.size_wh)))
        misses_by_frame[frame.row.frame_index] = visible_ids, missed_xy[visible_ids]
    is_real = np.abs(false_points - results.animal_points[:, None]).min(axis=1) > POSITION_TOLERANCE_M
    return ReviewGroundTruth(results, is_real, misses_by_frame)
