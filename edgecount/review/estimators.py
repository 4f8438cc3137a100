"""Estimators for two random samples of a flight: one of its animals, and one of its frames.

A proportion gets a Jeffreys interval, and the misses get a gamma interval. Both have a nonzero width when the sample
contains no error. Their margins are added in quadrature (MOVER, the method of variance estimates recovery).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv

_TAILS = np.array([0.025, 0.975])
_JEFFREYS_PRIOR_COUNT = 0.5  # added to a Poisson count by the Jeffreys upper bound
_EXACT_PRIOR_COUNT = 1.0  # and by the exact upper bound
_MAX_OBSERVED_MULTIPLIER = 1.5  # an unsampled cluster of misses can exceed the largest sampled one


@dataclass(frozen=True)
class IntervalEstimate:
    """A point estimate. `lower_margin` and `upper_margin` are the distances to the ends of its 95% interval."""

    value: float
    standard_error: float = 0.0
    lower_margin: float = 0.0
    upper_margin: float = 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.lower_margin, self.value + self.upper_margin

    def __mul__(self, factor: float) -> IntervalEstimate:
        return IntervalEstimate(*(factor * field for field in vars(self).values()))

    def clip(self, minimum: float, maximum: float = np.inf) -> IntervalEstimate:
        """Applies exact bounds. A value that is moved to a bound keeps its inward margin."""
        value = float(min(max(self.value, minimum), maximum))
        lower_margin = float(min(self.lower_margin, value - minimum))
        upper_margin = float(min(self.upper_margin, maximum - value))
        return IntervalEstimate(value, self.standard_error, lower_margin, upper_margin)

    @classmethod
    def sum(cls, terms: Sequence[IntervalEstimate]) -> IntervalEstimate:
        """Returns the sum of independent estimates."""
        return cls(
            float(sum(term.value for term in terms)),
            hypot(*(term.standard_error for term in terms)),
            hypot(*(term.lower_margin for term in terms)),
            hypot(*(term.upper_margin for term in terms)),
        )


@dataclass(frozen=True)
class MissSample:
    """A simple random sample of the frames in one stratum."""

    population_size: int
    miss_counts: NDArray[np.float64]  # of each sampled frame, weighted
    animal_weight: float  # of one missed animal: below 1 where other frames show the same ground
    cluster_size: float  # the prior number of animals missed in a frame on which the model failed


def compute_sampling_error_weight(population_size: int, sample_size: int) -> float:
    """The factor from a sum's error in a simple random sample to the error of the population total."""
    return sqrt(population_size * (population_size - sample_size)) / max(sample_size, 1)


def estimate_success_count(population_size: int, sample_size: int, success_count: int) -> IntervalEstimate:
    """The successes in a population, from a simple random sample. An empty sample gives the whole range."""
    if sample_size == population_size:
        return IntervalEstimate(success_count)
    if not sample_size:
        return IntervalEstimate(0.5, 0.5, 0.5, 0.5) * population_size
    rate = success_count / sample_size
    lower, upper = betaincinv(success_count + 0.5, sample_size - success_count + 0.5, _TAILS).tolist()
    errors = sqrt(rate * (1 - rate) / max(sample_size - 1, 1)), max(rate - lower, 0), max(upper - rate, 0)
    scale = sample_size * compute_sampling_error_weight(population_size, sample_size)
    return IntervalEstimate(rate * population_size, *(scale * error for error in errors))


def estimate_miss_count(samples: Sequence[MissSample], sample_size_ratio: float) -> IntervalEstimate:
    """The animals missed in all strata.

    The misses in the unsampled frames get a gamma distribution with the estimated mean and variance. Misses are
    clustered, and a sample that contains no cluster underestimates both. The upper bound therefore adds a fractional
    cluster, in the stratum where one would change the total most.

    Args:
        samples: One for each stratum.
        sample_size_ratio: The number of sampled frames over the minimum. The added fraction grows with it from a half
            to one: the rest of the interval narrows, and no longer absorbs a cluster that is larger than the prior.
    """
    observed = unobserved = variance = poisson_floored_variance = max_cluster = 0.0
    for sample in samples:
        counts = sample.miss_counts
        sample_size = len(sample.miss_counts)
        observed += float(counts.sum())
        if sample_size == sample.population_size:
            continue
        weight = compute_sampling_error_weight(sample.population_size, sample_size)
        mean = float(counts.mean())
        frame_variance = float(counts.var(ddof=1))
        unobserved += mean * (sample.population_size - sample_size)
        variance += weight**2 * sample_size * frame_variance
        poisson_floored_variance += weight**2 * sample_size * max(frame_variance, sample.animal_weight * mean)
        cluster = max(sample.animal_weight * sample.cluster_size, _MAX_OBSERVED_MULTIPLIER * float(counts.max()))
        max_cluster = max(max_cluster, weight * cluster)
    lower = _get_gamma_quantile(unobserved, poisson_floored_variance, _TAILS[0])
    prior_count = min(_JEFFREYS_PRIOR_COUNT * sample_size_ratio, _EXACT_PRIOR_COUNT)
    upper_variance = poisson_floored_variance + prior_count * max_cluster**2
    upper = _get_gamma_quantile(unobserved + prior_count * max_cluster, upper_variance, _TAILS[1])
    return IntervalEstimate(observed + unobserved, sqrt(variance), unobserved - lower, upper - unobserved)


def _get_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    return float(variance / mean * gammaincinv(mean**2 / variance, probability)) if mean else 0.0


def estimate_recall(hits: IntervalEstimate, misses: IntervalEstimate) -> IntervalEstimate:
    """Recall from independent estimates of the true positives (`hits`) and the false negatives (`misses`)."""

    def compute_recall(hit_count: float = hits.value, miss_count: float = misses.value) -> float:
        return hit_count / (hit_count + miss_count) if hit_count > 0 else 0.0

    value = compute_recall()
    lower = hypot(value - compute_recall(hits.interval[0]), value - compute_recall(miss_count=misses.interval[1]))
    upper = hypot(compute_recall(hits.interval[1]) - value, compute_recall(miss_count=misses.interval[0]) - value)
    slope = 1 / (hits.value + misses.value) ** 2
    standard_error = slope * hypot(misses.value * hits.standard_error, hits.value * misses.standard_error)
    return IntervalEstimate(value, standard_error, lower, upper).clip(0, 1)
