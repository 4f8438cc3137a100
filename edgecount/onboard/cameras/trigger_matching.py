"""Association of tethered photos with camera triggers, despite download delays and an offset camera clock."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_DOWNLOAD_S = 120.0  # from the first photo's exposure to its arrival
_TIME_ZONE_STEP_S = 900
_CLOCK_TOLERANCE_S = 1.0
_FIRST_PHOTO_COUNT = 10  # with evenly spaced triggers, only the first photos disambiguate the pairing
_LAST_PHOTO_COUNT = 50
_ACCURATE_CLOCK_S = 0.15
_TIMING_NOISE_S = 0.01
_OUTLIER_FACTOR = 5  # times the median error
_DECISIVE_EVIDENCE = 16.0  # twice the log-likelihood ratio
_BACKLOG_RATIO = 1.5  # of triggers to photos
_DOWNLOAD_JITTER_S = 1.0
# Costs, in units of missed triggers:
_ACCURATE_CLOCK_BONUS = 1.5
_DELAY_COST = 0.001  # per second of download, so it only breaks ties

TimeArray = NDArray[np.float64]


def estimate_time_zone_offset_s(capture_s: TimeArray, arrived_s: TimeArray, has_time_zone: bool) -> float | None:
    """Return the offset from the camera's times to UTC, or None if the Unix times `arrived_s` contradict them."""
    min_delay_s = float((arrived_s - capture_s).min())
    offset_s = 0.0 if has_time_zone else round(min_delay_s / _TIME_ZONE_STEP_S) * _TIME_ZONE_STEP_S
    is_plausible = abs(offset_s) <= 14 * 3600 and -_CLOCK_TOLERANCE_S <= min_delay_s - offset_s <= MAX_DOWNLOAD_S
    return offset_s if is_plausible else None


@dataclass(frozen=True)
class TriggerMatch:
    """One pairing of the photos with the triggers."""

    offset_s: float  # from the camera's clock to the triggers' clock
    exposures_s: TimeArray  # each photo's trigger time or, if it is unpaired, its camera time plus `offset_s`
    paired_count: int


def match_triggers(
    capture_s: TimeArray,
    arrived_s: TimeArray,
    triggers_s: TimeArray,
    clock_offset_s: float | None,
    idle_s: float = 0.0,
    known_offset_s: float | None = None,
) -> list[TriggerMatch]:
    """Return every pairing that is consistent with the times, the most likely first.

    Pairing is by time and never by order. Evenly spaced triggers allow several pairings, since a missed first
    photo is indistinguishable from a slower download, and an extra photo from a faster download.

    Args:
        capture_s: (N,) each photo's time on the camera's clock.
        arrived_s: (N,) the time at which each photo's file was written, on the triggers' clock.
        triggers_s: (M,) trigger times, in increasing order.
        clock_offset_s: The offset if the camera's clock is accurate.
        idle_s: The time since the last photo arrived.
        known_offset_s: An offset that earlier evidence established. It is the only result for as long as it fits.
    """
    has_whole_seconds = bool((capture_s == capture_s.round()).all())
    tolerance_s = min(1.0, 0.45 * float(np.median(np.diff(triggers_s)))) if len(triggers_s) > 1 else 1.0
    tolerance_s = max(tolerance_s, 0.495) if has_whole_seconds else tolerance_s
    precision_s = tolerance_s if has_whole_seconds else min(_ACCURATE_CLOCK_S, tolerance_s)
    sample_s = np.r_[capture_s[:_FIRST_PHOTO_COUNT], capture_s[_FIRST_PHOTO_COUNT:][-_LAST_PHOTO_COUNT:]]
    max_offset_s = float((arrived_s - capture_s).min())
    offsets_s = (triggers_s[:, None] - sample_s[[0, len(sample_s) // 2, -1]]).ravel()
    offsets_s = offsets_s[(offsets_s <= max_offset_s + precision_s) & (offsets_s > max_offset_s - MAX_DOWNLOAD_S)]
    if not len(offsets_s):
        return []

    def compute_residuals_s(times_s: TimeArray) -> TimeArray:
        return np.asarray(triggers_s[np.searchsorted((triggers_s[1:] + triggers_s[:-1]) / 2, times_s)] - times_s)

    residuals_s = np.ma.masked_outside(compute_residuals_s(offsets_s[:, None] + sample_s), -tolerance_s, tolerance_s)
    biases_s = np.ma.median(residuals_s, axis=1).filled(0)
    errors_s = np.ma.abs(residuals_s - biases_s[:, None])
    # Outlier rejection: a photo whose error is much larger than the median is unpaired.
    max_errors_s = (_OUTLIER_FACTOR * np.ma.median(errors_s, axis=1).filled(0)).clip(precision_s, tolerance_s)
    errors_s = np.ma.masked_where(errors_s.filled(np.inf) > max_errors_s[:, None], errors_s)
    paired_counts = errors_s.count(axis=1)
    if paired_counts.max() < len(sample_s) / 2:
        return []
    # With a backlog, a download has stalled and more photos may arrive, so idle time is no evidence.
    overdue_s = 0 if len(triggers_s) > _BACKLOG_RATIO * len(capture_s) else max(0, idle_s - _DOWNLOAD_JITTER_S)
    # A trigger is missed if its photo is overdue. Photos outside `sample_s` are assumed to be paired.
    due_counts = np.searchsorted(triggers_s, offsets_s + sample_s[-1] + tolerance_s + overdue_s)
    missed_counts = np.abs(due_counts - (len(capture_s) - len(sample_s)) - paired_counts)
    offsets_s = offsets_s + biases_s
    is_accurate = np.abs(offsets_s - (np.inf if clock_offset_s is None else clock_offset_s)) <= _ACCURATE_CLOCK_S

    is_candidate = paired_counts >= max(int(paired_counts.max()) - 1, len(sample_s) / 2)  # allows one extra photo
    is_known = np.abs(offsets_s - (np.inf if known_offset_s is None else known_offset_s)) <= tolerance_s
    if (is_known & is_candidate).any():
        is_candidate &= is_known
    # Irregular intervals fit only one pairing. This is a likelihood-ratio test on the residuals.
    variances = (errors_s**2).mean(axis=1).filled(0) + _TIMING_NOISE_S**2
    is_candidate &= (paired_counts - 2) * np.log(variances / variances[is_candidate].min()) < _DECISIVE_EVIDENCE
    costs = missed_counts - _ACCURATE_CLOCK_BONUS * is_accurate + _DELAY_COST * (max_offset_s - offsets_s)

    matches: list[TriggerMatch] = []
    for index in np.flatnonzero(is_candidate)[np.lexsort((costs[is_candidate], -paired_counts[is_candidate]))]:
        if all(abs(offsets_s[index] - match.offset_s) > tolerance_s for match in matches):
            exposures_s = capture_s + offsets_s[index]
            corrections_s = compute_residuals_s(exposures_s)
            exposures_s += np.where(np.abs(corrections_s) <= max_errors_s[index], corrections_s, 0)
            matches.append(TriggerMatch(float(offsets_s[index]), exposures_s, int(paired_counts[index])))
            if is_known[index] or (len(matches) == 1 and is_accurate[index] and not missed_counts[index]):
                break
    return matches
