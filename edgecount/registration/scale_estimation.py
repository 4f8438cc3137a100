"""Checking the recorded field of view and height against the image motion along the GPS trajectory."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from edgecount.geometry import GroundPoints
from edgecount.registration.features import NamedArrays

_BIN_WIDTH = 0.04  # of the log scale ratio, and of the angle in radians
_HISTOGRAM_SHAPE = (81, 23)
_PEAK_BINS = 5
_BACKGROUND_BINS = 11
_MIN_PEAK_Z_SCORE = 5.5
_MAX_POINT_PAIRS = 250_000
_MIN_BASELINE_M = 2.0
_WINDOW_LENGTH = 9  # in measurements
_MIN_SIGMA = 0.04  # of one log ratio
_MAX_STANDARD_ERROR = 0.09  # of the median log ratio, for the scale to count as measured
_MIN_REGISTERED_LOG_ERROR = 0.2  # moving water and slopes cause smaller differences


class ScaleMeasurement(NamedTuple):
    """The log of the measured scale over the recorded one. The field order is part of the `flight.db` format."""

    keyframe_id: int
    log_ratio: float
    sigma: float = _MIN_SIGMA


class ScaleEstimator:
    """Estimates a frame's true GSD divided by the GSD from its field of view and height."""

    def __init__(self) -> None:
        self.measurements: list[ScaleMeasurement] = []
        self._histogram = np.zeros(_HISTOGRAM_SHAPE, np.float32)
        self._saved_count = 0

    @property
    def is_measured(self) -> bool:
        latest = self.measurements[-_WINDOW_LENGTH:]
        return bool(latest) and (_estimate_median(latest)[1] < _MAX_STANDARD_ERROR or _estimate_factor(latest) != 1)

    def add_animals(
        self, keyframe_id: int, previous_m: GroundPoints, current_m: GroundPoints, baseline_m: complex
    ) -> None:
        """Accumulate a Hough transform over frames whose animals are too few, or too mobile, to be matched.

        Args:
            keyframe_id: Of the current frame.
            previous_m: The previous frame's animals relative to its nadir, at the recorded scale.
            current_m: The same for the current frame.
            baseline_m: From the previous nadir to the current one, by GPS.
        """
        if abs(baseline_m) < _MIN_BASELINE_M or not 0 < len(previous_m) * len(current_m) <= _MAX_POINT_PAIRS:
            return
        displacements = (previous_m[:, None] - current_m).ravel()
        log_ratios = np.log(baseline_m / displacements[np.abs(displacements) > 0])
        ranges = np.outer(np.multiply(_HISTOGRAM_SHAPE, _BIN_WIDTH / 2), (-1, 1))
        self._histogram += np.histogram2d(log_ratios.real, log_ratios.imag, _HISTOGRAM_SHAPE, ranges)[0]

        peak = uniform_filter(self._histogram, _PEAK_BINS, mode="reflect") * _PEAK_BINS**2
        total = uniform_filter(self._histogram, _BACKGROUND_BINS, mode="reflect") * _BACKGROUND_BINS**2
        background = (total - peak).clip(0) * _PEAK_BINS**2 / (_BACKGROUND_BINS**2 - _PEAK_BINS**2)
        margin = _BACKGROUND_BINS // 2
        z_scores = ((peak - background) / np.sqrt(background + 1))[margin:-margin, margin:-margin]
        if z_scores.max() < _MIN_PEAK_Z_SCORE:
            return
        row, column = np.add(np.unravel_index(z_scores.argmax(), z_scores.shape), margin)
        steps = np.arange(_PEAK_BINS) - _PEAK_BINS // 2
        counts = self._histogram[row + steps][:, column + steps].sum(axis=1) - background[row, column] / _PEAK_BINS
        centre = np.average(row + steps, weights=counts.clip(0))
        self.measurements.append(ScaleMeasurement(keyframe_id, float((centre + 0.5) * _BIN_WIDTH + ranges[0, 0])))
        self._histogram[:] = 0

    def get_factor(self, is_registered: bool) -> float:
        """Return the correction for the next frame: 1 unless the latest measurements contradict the recorded scale."""
        return _estimate_factor(self.measurements[-_WINDOW_LENGTH:], is_registered)

    def get_initial_factor(self, is_registered: bool) -> float:
        """Return the correction for the frames before the first measurement."""
        return _estimate_factor(self.measurements[:_WINDOW_LENGTH], is_registered)

    def get_overall_factor(self) -> float:
        return _estimate_factor(self.measurements)

    def collect_changes(self) -> NamedArrays:
        measurements = self.measurements[self._saved_count :]
        self._saved_count = len(self.measurements)
        bins = np.flatnonzero(self._histogram)
        scale_bins = np.array([bins, self._histogram.flat[bins]], np.int32)
        return {"scale_measurements": measurements, "scale_bins": scale_bins}

    def apply_changes(self, changes: NamedArrays) -> None:
        if "scale_measurements" in changes:  # not stored by version 0.2.0
            for keyframe_id, log_ratio, sigma in changes["scale_measurements"].tolist():
                self.measurements.append(ScaleMeasurement(int(keyframe_id), log_ratio, sigma))
            self._saved_count = len(self.measurements)
            self._histogram[:] = 0
            self._histogram.flat[changes["scale_bins"][0]] = changes["scale_bins"][1]


def _estimate_median(measurements: list[ScaleMeasurement]) -> tuple[float, float]:
    """Return the median log ratio and its standard error."""
    _, log_ratios, sigmas = np.array(measurements).T
    median = np.median(log_ratios)
    sigma = max(_MIN_SIGMA, np.median(sigmas), 1.5 * np.median(np.abs(log_ratios - median)))
    return float(median), float(sigma / len(measurements) ** 0.5)


def _estimate_factor(measurements: list[ScaleMeasurement], is_registered: bool = False) -> float:
    """Return the median ratio if it differs significantly from 1, and otherwise 1."""
    if not measurements:
        return 1.0
    median, standard_error = _estimate_median(measurements)
    min_log_error = _MIN_REGISTERED_LOG_ERROR if is_registered else 0
    return float(np.exp(median)) if abs(median) > max(min_log_error, 3 * standard_error) else 1.0
