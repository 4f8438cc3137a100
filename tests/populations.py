"""Simulated strip surveys of populations with a known total. benchmarks/intervals.py uses them too."""

from dataclasses import dataclass

import numpy as np

from edgecount.survey.population import Stratum, Transect, estimate_totals

STRIP_COUNT = 200
_LOG_SERIES_PARAMETER = {10: 0.97308}  # by mean herd size


@dataclass(frozen=True)
class SimulatedPopulation:
    """One stratum of STRIP_COUNT strips of unequal length."""

    mean_herd_size: int
    mean_herd_count: int
    flown_count: int = 20
    size_distribution: str = "geometric"
    habitat: str = "uniform"
    is_systematic: bool = False

    def sample_herd_sizes(self, rng, herd_count):
        mean = self.mean_herd_size
        return {
            "geometric": lambda: rng.geometric(1 / mean, herd_count),
            "constant": lambda: np.full(herd_count, mean),
            "uniform": lambda: rng.integers(1, 2 * mean, herd_count),
            "pareto": lambda: np.ceil(2 * mean * rng.pareto(3, herd_count)),
            "lognormal": lambda: np.ceil(rng.lognormal(np.log(mean) - 0.5, 1, herd_count)),
            "logseries": lambda: rng.logseries(_LOG_SERIES_PARAMETER[mean], herd_count),
        }[self.size_distribution]()

    def sample_relative_densities(self, rng):
        strips = np.arange(STRIP_COUNT)
        return {
            "uniform": lambda: 1,
            "gradient": lambda: np.exp(np.linspace(0, 3, STRIP_COUNT)),
            "patch": lambda: strips < STRIP_COUNT / 3,
            "hotspots": lambda: np.exp(-abs(strips - rng.choice(strips, (6, 1))) / 6).sum(axis=0),
            "waves": lambda: 1 + 0.9 * np.sin(strips / 7),
            "lognormal": lambda: rng.lognormal(0, 0.8, STRIP_COUNT),
        }[self.habitat]()

    def sample_flown_strips(self, rng):
        if self.is_systematic:
            stride = STRIP_COUNT // self.flown_count
            return np.arange(rng.integers(stride), STRIP_COUNT, stride)
        return rng.permutation(STRIP_COUNT)[: self.flown_count]


def simulate_survey(rng, populations):
    """Return the estimate for the whole area, and the true total. Each population is one stratum."""
    transects, strata, true_total = [], {}, 0
    for name, population in zip("ABC", populations, strict=False):
        areas = rng.uniform(1, 5, STRIP_COUNT)
        weights = areas * population.sample_relative_densities(rng)
        herd_strips = rng.choice(STRIP_COUNT, rng.poisson(population.mean_herd_count), p=weights / weights.sum())
        counts = np.bincount(herd_strips, population.sample_herd_sizes(rng, len(herd_strips)), STRIP_COUNT)
        flown_strips = population.sample_flown_strips(rng)
        transects += [Transect(str(index), name, areas[index], {"zebra": counts[index]}) for index in flown_strips]
        strata[name] = Stratum(areas.sum())
        true_total += counts.sum()
    return estimate_totals(transects, strata, {}, [])[-1], true_total


def measure_intervals(rng, populations, survey_count):
    """Return the coverage, and the median width relative to the truth. A survey with no interval is not covered."""
    surveys = [simulate_survey(rng, populations) for _ in range(survey_count)]
    low, high = np.array([np.divide(row.interval, true_total) for row, true_total in surveys if row.interval]).T
    return np.sum((low <= 1) & (high >= 1)) / survey_count, np.median(high - low)
