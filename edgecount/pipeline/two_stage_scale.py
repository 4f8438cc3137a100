"""The scale estimators of a two-stage model, which take the median of a few animals' individual factors."""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import islice
from math import log2
from statistics import median

from edgecount import detection
from edgecount.pipeline.scale_estimation import (
    DetectAtScale,
    LiveScaleEstimator,
    ScaleEstimate,
    ScaleEstimator,
    ScaleSampler,
    compute_base_factor,
    is_large_frame,
)
from edgecount.structures import Detections, Frame, RgbImage

# The budget of one group's sample. "Per level" refers to the image pyramid.
_MAX_SAMPLES = 16
_MAX_CANVASES = 400
_SMALL_CANVASES_PER_LEVEL, _LARGE_CANVASES_PER_LEVEL = 6, 32
_CANDIDATES_PER_LEVEL = 8
_MAX_ANIMALS = 12
# The budget of one frame's search.
_FRAME_CANDIDATES_PER_LEVEL = 3
_MAX_FRAME_ANIMALS = 5

_MIN_ANIMALS = 2
_TOLERANCE_OCTAVES = 0.5  # within this of a species' trained size, images are not resized

_LIVE_WINDOW = 12  # animals that are pooled
_LIVE_SEARCH_INTERVAL, _LIVE_UPDATE_INTERVAL = 4, 16  # in frames, before and after the window is full
_LIVE_HYSTERESIS_OCTAVES = 0.3


def create_scale_estimator(
    detector: detection.Detector, sampler: ScaleSampler | None, stated_gsd_m: float | None, is_live: bool = False
) -> ScaleEstimator:
    """Return the estimator that suits `detector`. It uses the frames of `sampler`, or earlier ones if `is_live`."""
    if detector.proposal_detector:
        return _LiveTwoStageEstimator(detector) if is_live else _TwoStageEstimator(detector, sampler, stated_gsd_m)
    return LiveScaleEstimator(detector) if is_live else ScaleEstimator(detector, sampler, stated_gsd_m)


class _TwoStageEstimator(ScaleEstimator):
    def __init__(self, detector: detection.Detector, sampler: ScaleSampler | None, stated_gsd_m: float | None) -> None:
        super().__init__(detector, sampler, stated_gsd_m)
        self._profiler = detection.ScaleProfiler(detector)

    def _get_group_key(self, frame: Frame, gsd_m: float | None) -> Hashable:
        """Small images with no camera tags are crops of any size, and one has too few animals for an estimate."""
        is_crop = not (frame.hfov_deg or is_large_frame(frame.size_wh))
        return super()._get_group_key(replace(frame, size_wh=(0, 0)) if is_crop else frame, gsd_m)

    def _estimate_group(self, key: Hashable, frame: Frame, frame_pixels: RgbImage) -> ScaleEstimate:
        candidates: list[detection.ScaleCandidate] = []
        reference_gsd_m = None
        canvas_count = sample_count = 0
        for pixels, gsd_m in islice(self._load_samples(key, frame, frame_pixels), _MAX_SAMPLES):
            reference_gsd_m = reference_gsd_m or gsd_m
            proposals, scan_count = self._propose_candidates(
                pixels, sample_count, compute_base_factor(gsd_m, reference_gsd_m)
            )
            candidates = detection.select_best_candidates(candidates + proposals, _CANDIDATES_PER_LEVEL)
            sample_count += 1
            canvas_count += scan_count
            if canvas_count >= _MAX_CANVASES:
                break
        factor = self._select_factor(self._profiler.measure_octaves(candidates, _MAX_ANIMALS))
        is_exhaustive = 0 < sample_count < _MAX_SAMPLES and canvas_count < _MAX_CANVASES
        return ScaleEstimate(factor, reference_gsd_m, is_final=is_exhaustive)

    def _revise_factor(
        self,
        pixels: RgbImage,
        detections: Detections,
        factor: float | None,
        applied_factor: float,
        estimate: ScaleEstimate,
    ) -> float | None:
        """Search a frame only if it has confident detections, and the sample had no animals."""
        confident_count = (self._probe.compute_margins(detections) >= detection.CONFIDENT_MARGIN).sum()
        if factor or estimate.is_final or confident_count < _MIN_ANIMALS:
            return factor
        return self._select_factor(self._measure_frame(pixels, 1.0))

    def _measure_frame(self, pixels: RgbImage, base_factor: float) -> list[float]:
        return self._profiler.measure_octaves(self._propose_candidates(pixels, 0, base_factor)[0], _MAX_FRAME_ANIMALS)

    def _propose_candidates(
        self, pixels: RgbImage, image_index: int, base_factor: float
    ) -> tuple[list[detection.ScaleCandidate], int]:
        max_canvases = _LARGE_CANVASES_PER_LEVEL if is_large_frame(pixels.shape) else _SMALL_CANVASES_PER_LEVEL
        return self._profiler.propose_candidates(
            pixels, image_index, base_factor, max_canvases, _FRAME_CANDIDATES_PER_LEVEL
        )

    def _select_factor(self, octaves: Sequence[float]) -> float | None:
        if len(octaves) < _MIN_ANIMALS:
            return None
        is_trained_size = abs(median(octaves)) <= _TOLERANCE_OCTAVES and not self._info.is_general
        return 1.0 if is_trained_size else 2 ** median(octaves)


class _LiveTwoStageEstimator(_TwoStageEstimator):
    """Pools the animals of recent frames, and so follows a change of height."""

    def __init__(self, detector: detection.Detector) -> None:
        super().__init__(detector, None, None)
        self._lock = threading.Lock()
        self._estimate = ScaleEstimate()
        self._octaves: deque[float] = deque(maxlen=_LIVE_WINDOW)  # at the estimate's `reference_gsd_m`
        self._frame_shape: tuple[int, ...] = ()
        self._frame_count = 0

    def detect_frame(
        self, frame: Frame, pixels: RgbImage, gsd_m: float | None, detect: DetectAtScale
    ) -> tuple[Detections, detection.ImageScale]:
        with self._lock:
            if pixels.shape != self._frame_shape and not (gsd_m and self._estimate.reference_gsd_m):
                self._estimate, self._frame_shape, self._frame_count = ScaleEstimate(), pixels.shape, 0
                self._octaves.clear()
            interval = _LIVE_UPDATE_INTERVAL if len(self._octaves) == _LIVE_WINDOW else _LIVE_SEARCH_INTERVAL
            is_first_photo_search = frame.video_index is None and self._estimate.factor is None
            if is_first_photo_search or self._frame_count % interval == 0:
                self._update_estimate(pixels, gsd_m)
            self._frame_count += 1
            scale = self._create_scale(self._estimate.get_factor(gsd_m), pixels)
        return detect(pixels, scale), scale

    def _update_estimate(self, pixels: RgbImage, gsd_m: float | None) -> None:
        reference_gsd_m = self._estimate.reference_gsd_m if self._octaves and self._estimate.reference_gsd_m else gsd_m
        self._octaves.extend(self._measure_frame(pixels, compute_base_factor(gsd_m, reference_gsd_m)))
        factor, previous_factor = self._select_factor(self._octaves), self._estimate.factor
        if factor and previous_factor and abs(log2(factor / previous_factor)) < _LIVE_HYSTERESIS_OCTAVES:
            factor = previous_factor
        self._estimate = ScaleEstimate(factor, reference_gsd_m)
