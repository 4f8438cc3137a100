"""Jolly's method II, the ratio estimator for sample units of unequal size, and its 95% confidence interval.

Student's interval fails for animals in herds: a sample that misses the large herds underestimates both the total and
its variance. The interval here is the union of two. One uses Jolly's variance; the other uses the number of herds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import fdtri, gammaincinv, ndtri, stdtrit

_HERD_QUANTILES = np.array([0.025, 0.975])
_DESIGN_QUANTILES = np.array([0.03, 0.98])  # skewed counts exceed the upper end more often than the lower
_PRIOR_HERD_COUNT = 10  # weight of the geometric herd size distribution, against the dispersion in the sample
_MIN_SIZE_DISPERSION = 1e-6  # keeps the F distribution's degrees of freedom finite
_ROUNDING_FRACTION = 1e-7  # below this a complete count has only rounding error, whose quantiles SciPy gives as NaN


@dataclass(frozen=True)
class TotalEstimate:
    total: float
    variance: float | None  # None from a single transect
    degrees_of_freedom: float

    @property
    def standard_error(self) -> float | None:
        return None if self.variance is None else sqrt(self.variance)


def estimate_ratio_total(
    areas: NDArray[np.float64], counts: NDArray[np.float64], stratum_area: float, unit_count: float
) -> TotalEstimate:
    """Return Jolly's estimate from (N,) transect `areas` and `counts`, out of `unit_count` units in the stratum."""
    sample_size = len(areas)
    density = counts.sum() / areas.sum()
    if sample_size < 2:
        return TotalEstimate(float(density * stratum_area), None, 0)
    residual_variance = ((counts - density * areas) ** 2).sum() / (sample_size - 1)
    variance = unit_count * max(unit_count - sample_size, 0) * residual_variance / sample_size
    return TotalEstimate(float(density * stratum_area), float(variance), sample_size - 1)


def sum_strata(strata: Sequence[TotalEstimate]) -> TotalEstimate:
    """Strata are sampled independently, so their variances add. The degrees of freedom are Satterthwaite's."""
    total = sum(stratum.total for stratum in strata)
    if any(stratum.variance is None for stratum in strata):
        return TotalEstimate(total, None, 0)
    variance = sum(stratum.variance or 0 for stratum in strata)
    if not variance:
        return TotalEstimate(total, 0.0, sum(stratum.degrees_of_freedom for stratum in strata))
    denominator = sum((stratum.variance or 0) ** 2 / stratum.degrees_of_freedom for stratum in strata)
    return TotalEstimate(total, variance, variance**2 / denominator)


def estimate_herd_count(areas: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
    """Return the maximum likelihood number of herds on the transects, given which transects are empty.

    Herds are a Poisson process. The result is at most the number of animals, which it equals if no transect is empty.
    """
    fractions, is_occupied = areas / areas.sum(), counts > 0
    occupied_fractions, empty_fraction = fractions[is_occupied], fractions[~is_occupied].sum()

    def compute_score(herd_count: float) -> float:
        exponents = -herd_count * occupied_fractions
        return float((occupied_fractions * np.exp(exponents) / -np.expm1(exponents)).sum() - empty_fraction)

    animal_count = float(counts.sum())
    if compute_score(animal_count) >= 0:
        return animal_count
    return float(brentq(compute_score, 1e-3, animal_count))


def compute_herd_margins(
    areas: NDArray[np.float64], counts: NDArray[np.float64], total: TotalEstimate, unit_count: float
) -> tuple[float, float]:
    """Return the distances from one stratum's `total` to its lower and upper bound under a compound Poisson model.

    Args:
        areas: (N,) transect areas.
        counts: (N,) animals on each transect, before any review correction.
        total: Jolly's estimate for the stratum.
        unit_count: The number of such transects that the stratum holds.
    """
    unsampled_fraction = 1 - len(areas) / unit_count
    if total.variance is None or not total.total or unsampled_fraction < _ROUNDING_FRACTION:
        return 0.0, 0.0
    herd_count = estimate_herd_count(areas, counts)
    effective_count = herd_count / unsampled_fraction  # with the finite population correction
    # The squared coefficient of variation of the herd size: if sizes are geometric, and as the sample implies it.
    prior_dispersion = 1 - herd_count / counts.sum()
    sample_dispersion = max(effective_count * total.variance / total.total**2 - 1, 0)
    dispersion = np.average([prior_dispersion, sample_dispersion], weights=[_PRIOR_HERD_COUNT, herd_count - 1])
    # A Poisson herd count (Jeffreys prior) times an inverse gamma mean herd size has an F distribution.
    size_dof = 2 * effective_count / max(float(dispersion), _MIN_SIZE_DISPERSION)
    low, high = (1 + 0.5 / effective_count) * fdtri(2 * effective_count + 1, size_dof, _HERD_QUANTILES)
    return total.total * max(1 - low, 0), total.total * (high - 1)


def compute_margins(total: TotalEstimate, herd_margins: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return the distances from a positive `total` to the lower and the upper end of its 95% interval.

    Args:
        total: Jolly's estimate, summed over the strata.
        herd_margins: Each stratum's result of `compute_herd_margins`.
    """
    lower_margin, upper_margin = np.linalg.norm(herd_margins, axis=0)
    if total.standard_error and total.standard_error > _ROUNDING_FRACTION * total.total:
        # A gamma lower bound and a log-normal upper bound. Both tend to Student's as `relative_error` falls.
        relative_error, normal_quantiles = total.standard_error / total.total, ndtri(_DESIGN_QUANTILES)
        low_scale, high_scale = stdtrit(total.degrees_of_freedom, _DESIGN_QUANTILES) / normal_quantiles
        shape = (low_scale * relative_error) ** -2
        lower_margin = max(lower_margin, total.total * (1 - gammaincinv(shape, _DESIGN_QUANTILES[0]) / shape))
        upper_margin = max(upper_margin, total.total * high_scale * np.expm1(normal_quantiles[1] * relative_error))
    return float(lower_margin), float(upper_margin)
