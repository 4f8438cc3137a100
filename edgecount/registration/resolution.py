"""Ranking frames by resolution, so that a frame too coarse for the model does not outvote a finer one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MAX_EQUAL_LOG_RATIO = float(np.log(1.4))  # frames whose resolutions differ by less have equal rank
_DECISIVE_COUNT_RATIO = 2


@dataclass(frozen=True)
class Resolution:
    """The resolution at which a frame's animals were detected.

    Attributes:
        log_px_per_m: NaN for labels, which are equally valid at any resolution.
        is_calibrated: The model ran at the correct scale factor, and `log_px_per_m` is capped at its training
            resolution. Otherwise a finer frame can also be worse, since its animals can be too large.
    """

    log_px_per_m: float = np.nan
    is_calibrated: bool = False

    def rank_against(self, other_resolutions: ArrayLike, count: int, other_count: int) -> NDArray[np.int_]:
        """Return 1 where this frame outranks another resolution, -1 where it is outranked, and otherwise 0.

        Args:
            other_resolutions: As `log_px_per_m`.
            count: The number of animals that this frame detects in the overlap.
            other_count: The number detected there at the other resolutions.
        """
        ranks = compare_resolutions(self.log_px_per_m, other_resolutions)
        if self.is_calibrated or max(count, other_count) <= _DECISIVE_COUNT_RATIO * min(count, other_count):
            return ranks
        return np.asarray(np.abs(ranks) * (1 if count > other_count else -1))


def compare_resolutions(resolutions: ArrayLike, other_resolutions: ArrayLike) -> NDArray[np.int_]:
    """Compare log resolutions: 1 where the first is finer, -1 where it is coarser, 0 where similar or either is NaN."""
    log_ratios = np.subtract(resolutions, other_resolutions)
    return np.asarray((log_ratios > _MAX_EQUAL_LOG_RATIO).astype(int) - (log_ratios < -_MAX_EQUAL_LOG_RATIO))
