"""Coverage and width of the review's 95% confidence interval, with the product's sampling design and estimator.

    PYTHONPATH=tests python benchmarks/review_intervals.py [--data DATA] [--seal-model MODEL] [--sample legacy]

Each draw is a new random order, reviewed without error. On real images, the decisions come from the data set's
labels. A simulated row generates a new flight every 20 draws. `--seal-model` is trained by

    edgecount train unet-fast --data DATA/seals --init sheep --minutes 6 --out seal-model
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ground_truth import match_to_labels, read_labelled_images
from simulated_census import sample_ground_points, write_imperfect_census

import edgecount
from edgecount.review import ReviewSample
from reviewers import (
    ReviewGroundTruth,
    compute_species_metrics,
    load_results,
    make_legacy_decisions,
    make_sample_decisions,
    simulate_count,
)

DRAWS_PER_SIMULATED_FLIGHT = 20
SIMULATED_COUNTS = {
    "Groups of 3, one a frame; recall 85%": {},
    "A good model: recall 98%, 2% false": {"recall": 0.98, "false_rate": 0.02},
    "Sparse: a group of 3 in one frame of 5": {"groups_per_frame": 0.2},
    "A colony, 120 a frame; recall 90%": {
        "frame_count": 40,
        "group_size": 20,
        "groups_per_frame": 6,
        "recall": 0.9,
        "false_rate": 0.1,
    },
    "Herds of 20 in one frame of 5, 15% missed whole": {
        "group_size": 20,
        "groups_per_frame": 0.2,
        "whole_groups": True,
    },
    "Herds of 20 in one frame of 5, 30% missed whole": {
        "group_size": 20,
        "groups_per_frame": 0.2,
        "whole_groups": True,
        "recall": 0.7,
    },
}
REVIEWERS = {
    "minimum": make_sample_decisions,
    "double": lambda truth, sample: make_sample_decisions(truth, sample, 192, 2 * sum(sample.min_sizes)),
    "legacy": make_legacy_decisions,
}


def count_labelled_images(data_directory, model, animal_px, radius_px, output_directory, _rng):
    """Run `model`, and match its detections to the labels within `radius_px`."""
    edgecount.count(data_directory, model=model, animal_px=animal_px, out=output_directory)
    results = load_results(output_directory)
    label_xy_by_path = {image.path: image.labels.xy for image in read_labelled_images(data_directory)}
    is_real = []
    missed_xy_by_frame = []
    for frame in results.frames:
        label_xy = label_xy_by_path[Path(frame.row.image)]
        is_true_positive, missed_xy = match_to_labels(results.detection_xy[frame.detection_ids], label_xy, radius_px)
        is_real += is_true_positive.tolist()
        missed_xy_by_frame.append(missed_xy)
    return ReviewGroundTruth.from_count(results, is_real, missed_xy_by_frame)


def simulate_census(output_directory, rng):
    """Fly 10 lines over groups of 3, with recall 80%. Each ground point is in three frames."""
    group_points = sample_ground_points(rng, 250, max_east_m=950)
    points = np.repeat(group_points, rng.geometric(1 / 3, len(group_points)))
    points += rng.normal(0, 2, len(points)) + 1j * rng.normal(0, 2, len(points))
    is_detected = rng.random(len(points)) < 0.8
    false_points = sample_ground_points(rng, 50, max_east_m=950)
    return write_imperfect_census(output_directory, range(0, 1000, 100), points, is_detected, false_points)


def measure_row(name, create_ground_truth, draws_per_flight, options):
    """Print one table row. `create_ground_truth(output_directory, rng)` returns a `ReviewGroundTruth`."""
    rng = np.random.default_rng(options.seed)
    rows = []
    while len(rows) < options.draws:
        with TemporaryDirectory() as directory:
            truth = create_ground_truth(Path(directory), rng)
        true_total = truth.total
        for _ in range(draws_per_flight):
            sample = ReviewSample(truth.results, seed=int(rng.integers(2**32)))
            decisions = REVIEWERS[options.sample](truth, sample)
            estimate = compute_species_metrics(truth, sample, decisions).corrected_count
            relative_errors = np.round(np.array([estimate.value, *estimate.interval]) - true_total, 6) / true_total
            searched_count = sum(decision.kind == "search" for decision in decisions)
            rows.append([*relative_errors, searched_count, len(sample.frame_parts)])
    errors, lower_bounds, upper_bounds, sample_sizes, population_sizes = np.array(rows).T
    print(
        f"| {name} | {np.median(sample_sizes):.0f} of {np.median(population_sizes):.0f} "
        f"| {np.mean((lower_bounds <= 0) & (upper_bounds >= 0)):.1%} | {np.median(upper_bounds - lower_bounds):.0%} "
        f"({np.median(lower_bounds - errors):+.0%} to {np.median(upper_bounds - errors):+.0%}) "
        f"| {errors.mean():+.1%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the directory of the sheep, penguins and seals data sets")
    parser.add_argument("--seal-model", type=Path)
    parser.add_argument("--sample", choices=REVIEWERS, default="minimum", help="legacy is design 1's minimum")
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--rows", default="", help="only the rows whose name contains this text")
    options = parser.parse_args()
    real_rows = [
        ("Real sheep", "sheep/valid", "sheep", 30, 10),
        ("Real penguins", "penguins/val", "penguin", 6, 5),
        ("Real seals, tuned model", "seals/val", options.seal_model, 72, 25),
        ("Real seals, sheep model", "seals/val", "sheep", 75, 25),
    ]
    print("| Flight | Frames searched | Coverage | Median width | Mean error |\n|---|---|---|---|---|")
    for name, subdirectory, model, animal_px, radius_px in real_rows:
        if options.data and model and options.rows in name:
            data_directory = options.data.absolute() / subdirectory
            create_ground_truth = partial(count_labelled_images, data_directory, model, animal_px, radius_px)
            measure_row(name, create_ground_truth, options.draws, options)
    simulated_rows = {name: partial(simulate_count, **settings) for name, settings in SIMULATED_COUNTS.items()}
    simulated_rows["A census, three frames to each position; recall 80%"] = simulate_census
    for name, create_ground_truth in simulated_rows.items():
        if options.rows in name:
            measure_row(name, create_ground_truth, DRAWS_PER_SIMULATED_FLIGHT, options)


if __name__ == "__main__":
    main()
