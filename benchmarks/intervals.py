"""Coverage and width of the population estimate's 95% confidence interval, over simulated surveys.

PYTHONPATH=tests python benchmarks/intervals.py [SURVEYS]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from simulated_census import sample_ground_points, write_imperfect_census

import edgecount
from edgecount.review import ReviewSample
from edgecount.storage import FlightDatabase
from populations import SimulatedPopulation, measure_intervals
from reviewers import make_sample_decisions

SEED = 2027
SURVEYS_PER_REVIEWED_SURVEY = 50
# The interval's form and constants were chosen on these patterns, with other seeds.
TUNING_ROWS = {
    "4,000 single animals, 20 of 200 strips": [SimulatedPopulation(1, 4000)],
    "The same, 6 strips": [SimulatedPopulation(1, 4000, flown_count=6)],
    "800 groups of 5": [SimulatedPopulation(5, 800)],
    "200 herds of 20": [SimulatedPopulation(20, 200)],
    "40 herds of 100": [SimulatedPopulation(100, 40)],
    "The same, 60 strips": [SimulatedPopulation(100, 40, flown_count=60)],
    "40 herds of exactly 100": [SimulatedPopulation(100, 40, size_distribution="constant")],
    "100 herds of 40, log-normal sizes": [SimulatedPopulation(40, 100, size_distribution="lognormal")],
    "400 groups of 10, log-series sizes": [SimulatedPopulation(10, 400, size_distribution="logseries")],
    "800 groups of 5, density rising across the area": [SimulatedPopulation(5, 800, habitat="gradient")],
    "800 groups of 5, in a third of the area": [SimulatedPopulation(5, 800, habitat="patch")],
    "800 groups of 5, log-normal density by strip": [SimulatedPopulation(5, 800, habitat="lognormal")],
    "100 herds of 40, every tenth strip": [SimulatedPopulation(40, 100, habitat="gradient", is_systematic=True)],
    "Strata: 60 herds of 50, and 300 groups of 3": [
        SimulatedPopulation(50, 60),
        SimulatedPopulation(3, 300, flown_count=8),
    ],
    "30 pairs, 40 strips": [SimulatedPopulation(2, 30, flown_count=40)],
    "15 herds of 300, 100 strips": [SimulatedPopulation(300, 15, flown_count=100)],
}
# These were not used for that choice.
HELD_OUT_ROWS = {
    "60 herds of 1 to 119, uniform sizes": [SimulatedPopulation(60, 60, size_distribution="uniform")],
    "300 groups of 12, Pareto sizes": [SimulatedPopulation(12, 300, size_distribution="pareto")],
    "500 groups of 8, around 6 water holes": [SimulatedPopulation(8, 500, habitat="hotspots")],
    "500 groups of 8, density in waves, 10 strips": [SimulatedPopulation(8, 500, flown_count=10, habitat="waves")],
    "120 herds of 30, 8 strips": [SimulatedPopulation(30, 120, flown_count=8)],
    "1,000 groups of 4, 3 strips": [SimulatedPopulation(4, 1000, flown_count=3)],
    "Three strata: herds of 80, 15 and 2": [
        SimulatedPopulation(80, 30, flown_count=40),
        SimulatedPopulation(15, 100, flown_count=15),
        SimulatedPopulation(2, 200, flown_count=5),
    ],
}


def simulate_reviewed_survey(directory, rng):
    """Fly 10 of 40 lines over 1,000 groups of 3 with recall 80%, review the minimum sample, and estimate.

    Returns:
        The estimate and the two bounds of its interval, relative to the true total.
    """
    group_points = sample_ground_points(rng, 1000, max_east_m=3950)
    points = np.repeat(group_points, rng.geometric(1 / 3, len(group_points)))
    points += rng.normal(0, 2, len(points)) + 2j * rng.normal(0, 1, len(points))
    points = points[(abs(points.real - 1950) < 2000) & (abs(points.imag - 200) < 230)]
    is_detected = rng.random(len(points)) < 0.8
    false_points = sample_ground_points(rng, 200, max_east_m=3950)
    line_east_m = 100 * np.sort(rng.permutation(40)[:10])
    truth = write_imperfect_census(directory, line_east_m, points, is_detected, false_points)
    with FlightDatabase.open(directory / "flight.db") as database:
        database.add_review_step(make_sample_decisions(truth, ReviewSample(truth.results)))
    [estimate] = edgecount.estimate_population(directory, area_km2=4 * 0.46).estimates
    return np.array([estimate.total, *estimate.interval]) / len(points)


def main():
    survey_count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    rng = np.random.default_rng(SEED)
    for name, strata in (TUNING_ROWS | HELD_OUT_ROWS).items():
        coverage, median_width = measure_intervals(rng, strata, survey_count)
        print(f"{name} | coverage {coverage:.1%} | median width {median_width:.0%} of the true total", flush=True)
    rng = np.random.default_rng(SEED)
    rows = []
    for _ in range(survey_count // SURVEYS_PER_REVIEWED_SURVEY):
        with TemporaryDirectory() as directory:
            rows.append(simulate_reviewed_survey(Path(directory), rng))
    totals, lower_bounds, upper_bounds = np.array(rows).T
    coverage = np.mean((lower_bounds <= 1) & (upper_bounds >= 1))
    median_width = np.median(upper_bounds - lower_bounds)
    print(
        f"Flown, reviewed and estimated | coverage {coverage:.1%} | "
        f"median width {median_width:.0%} of the true total | mean error {totals.mean() - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
