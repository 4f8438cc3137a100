"""Detection in frames whose scale is unknown, with the animals' size estimated from the images.

A "factor" here is a scale factor: the resizing that brings the animals to the size at which the model was trained.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from math import log2, prod
from pathlib import Path
from statistics import median_low

from edgecount import detection
from edgecount.inference.importers import IMPORTED_RECIPES
from edgecount.sources import ScaleSample, get_group_path
from edgecount.structures import Detections, Frame, RgbImage
from edgecount.utils import InputError

logger = logging.getLogger(__name__)

# The budget of one group's sample.
_MAX_CANDIDATES = 256  # headers that are read
_MAX_SAMPLES = 24
_MAX_SAMPLE_PIXELS = 100_000_000
_MAX_CANVASES = 400
_QUICK_SCAN_CANVASES = 8
_SUFFICIENT_DETECTIONS = 100
_MIN_SMALL_SAMPLES, _MAX_SMALL_SAMPLES = 3, 8  # with animals; the minimum suffices only close to the trained size
_MAX_LARGE_SAMPLES = 3
_CLOSE_OCTAVES = 0.22

_LARGE_FRAME_PIXELS = 2_000_000  # from this size, measuring a frame's response costs less than counting it
_MIN_PROPOSALS = 3
_LOW_MARGIN_RATIO = 0.8  # of the group's mean margin: a frame below it may be at another scale
_MIN_QUALITY_RATIO = 0.4  # of the best sample's quality: below it, an image may show only false positives
_MIN_SUBSET_FRACTION = 0.5
_CONFLICT_OCTAVES = 0.8
_CONFLICT_QUALITY = 0.65

_LIVE_SCAN_INTERVAL = 4  # in video frames
_LIVE_WINDOW = 8  # responses that are pooled

ScaleSampler = Callable[[Path], Iterable[ScaleSample]]  # as `FrameSource.iter_scale_samples`
DetectAtScale = Callable[[RgbImage, detection.ImageScale], Detections]


@dataclass(frozen=True)
class ScaleEstimate:
    factor: float | None = None  # at `reference_gsd_m`; None if the sample shows no animals
    reference_gsd_m: float | None = None
    mean_margin: float = 1.0
    min_quality: float = 0.0  # that a frame needs to get an individual factor
    sample_factors: tuple[float, ...] = ()
    is_mixed: bool = False  # the frames differ in scale, so each is searched
    is_final: bool = False  # searching single frames would add nothing

    def get_factor(self, gsd_m: float | None) -> float | None:
        return self.factor and self.factor * compute_base_factor(gsd_m, self.reference_gsd_m)


class ScaleEstimator:
    """Estimates one factor for each group of frames from a fixed sample, so no result depends on their order.

    A group is the frames of one video or directory that have a GSD, or else that have the same size and field of view.
    """

    def __init__(self, detector: detection.Detector, sampler: ScaleSampler | None, stated_gsd_m: float | None) -> None:
        self._info = detector.info
        self._probe = detection.ScaleProbe(detector)
        # Without a known animal size, a third-party model runs on the pixels as they are, as in its own framework.
        self._is_disabled = self._info.recipe in IMPORTED_RECIPES and self._info.animal_px is None
        self._sampler = sampler
        self._stated_gsd_m = stated_gsd_m
        self._estimates: dict[Hashable, ScaleEstimate] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def detect_frame(
        self, frame: Frame, pixels: RgbImage, gsd_m: float | None, detect: DetectAtScale
    ) -> tuple[Detections, detection.ImageScale]:
        """Return the result of `detect` at the estimated scale, and that scale. Threads may call this at once."""
        if self._is_disabled:
            return detect(pixels, scale := detection.select_scale(self._info)), scale
        if self._stated_gsd_m:  # it is the same for all frames, so it does not relate them
            gsd_m = None
        key = self._get_group_key(frame, gsd_m)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._estimates:
                self._estimates[key] = self._estimate_group(key, frame, pixels)
                logger.info("Scale of %s: %s", get_group_path(frame.path), self._estimates[key])
        estimate = self._estimates[key]
        factor = estimate.get_factor(gsd_m)
        if estimate.is_mixed:
            factor = self._search_frame(pixels, gsd_m, estimate)

        scale = self._create_scale(factor, pixels)
        detections = detect(pixels, scale)
        revised_scale = self._create_scale(
            self._revise_factor(pixels, detections, factor, scale.scale_factor, estimate), pixels
        )
        if revised_scale.scale_factor != scale.scale_factor:
            detections = detect(pixels, revised_scale)
        return detections, revised_scale

    def _revise_factor(
        self,
        pixels: RgbImage,
        detections: Detections,
        factor: float | None,
        applied_factor: float,
        estimate: ScaleEstimate,
    ) -> float | None:
        """Return `factor`, or the frame's individual factor if its `detections` contradict that."""
        can_search = not estimate.is_final and (factor is None or is_large_frame(pixels.shape))
        if can_search and self._is_scale_suspect(pixels, detections, applied_factor, estimate):
            response = self._measure_response(pixels, detections, 1.0)
            is_credible = response.compute_best_quality() >= estimate.min_quality
            if is_credible and (factor is None or _has_conflict(response, factor)):
                return response.select_scale_factor() or factor
        return factor

    def _estimate_group(self, key: Hashable, frame: Frame, frame_pixels: RgbImage) -> ScaleEstimate:
        pooled = detection.ScaleResponse()
        reference_gsd_m = None
        informative: list[tuple[detection.ScaleResponse, float]] = []
        sample_count = pixel_count = canvas_count = 0
        is_exhaustive = False
        for pixels, gsd_m in self._load_samples(key, frame, frame_pixels):
            reference_gsd_m = reference_gsd_m or gsd_m
            base_factor = compute_base_factor(gsd_m, reference_gsd_m)
            is_quick = bool(informative) and not is_large_frame(pixels.shape)
            max_canvases = _QUICK_SCAN_CANVASES if is_quick else (_MAX_CANVASES - canvas_count) // 2
            proposals, scan_count = self._probe.scan_image(pixels, base_factor, max_canvases)
            response = self._measure_response(pixels, proposals, base_factor)
            if sample_factor := response.select_scale_factor():
                informative.append((response, sample_factor))
            pooled += response
            sample_count += 1
            pixel_count += prod(pixels.shape[:2])
            canvas_count += scan_count + (len(detection.LEVEL_OCTAVES) if response.detection_counts.any() else 0)

            if _is_sufficient(pooled, len(informative), is_large_frame(pixels.shape)):
                break
            if sample_count >= _MAX_SAMPLES or pixel_count >= _MAX_SAMPLE_PIXELS or canvas_count >= _MAX_CANVASES:
                break
        else:
            is_exhaustive = True

        if not sample_count:
            return ScaleEstimate(is_mixed=True, is_final=True)
        best_quality = max((response.compute_best_quality() for response, _ in informative), default=0)
        min_quality = _MIN_QUALITY_RATIO * best_quality
        informative = [entry for entry in informative if entry[0].compute_best_quality() >= min_quality]
        factor = pooled.select_scale_factor()
        sample_factors = [sample_factor for _, sample_factor in informative]
        # If the trained size suits the sample as a whole, its images need only be compatible with that.
        compared_factors = [1.0] if factor == 1 else sample_factors
        if any(_has_conflict(response, other) for (response, _), other in product(informative, compared_factors)):
            return ScaleEstimate(
                median_low(sample_factors),
                reference_gsd_m,
                min_quality=min_quality,
                sample_factors=tuple(sample_factors),
                is_mixed=True,
                is_final=True,
            )
        if factor is None and informative:  # false positives in the other samples can outweigh sparse animals
            subset = sum((response for response, _ in informative), detection.ScaleResponse())
            factor = subset.select_scale_factor()
            if factor and subset.count_detections(factor) >= _MIN_SUBSET_FRACTION * pooled.count_detections(factor):
                pooled = subset
            else:  # that factor would add more false positives than animals
                factor = None
        if factor is None:
            return ScaleEstimate(is_final=is_exhaustive or pooled.count_detections(1.0) >= _SUFFICIENT_DETECTIONS)
        mean_margin = pooled.compute_mean_margin(factor)
        return ScaleEstimate(factor, reference_gsd_m, mean_margin, min_quality, is_final=is_exhaustive)

    def _search_frame(self, pixels: RgbImage, gsd_m: float | None, estimate: ScaleEstimate) -> float | None:
        """Return a frame's individual factor or, if its evidence is too weak, the sample's factor that fits best."""
        proposals, _ = self._probe.scan_image(pixels, 1.0, _MAX_CANVASES // 4)
        response = self._measure_response(pixels, proposals, 1.0)
        if response.compute_best_quality() >= estimate.min_quality and (factor := response.select_scale_factor()):
            return factor
        if not estimate.factor:
            return None
        base_factor = compute_base_factor(gsd_m, estimate.reference_gsd_m)
        candidates = (base_factor * factor for factor in (estimate.factor, *estimate.sample_factors))
        return max(candidates, key=response.compute_quality)

    def _get_group_key(self, frame: Frame, gsd_m: float | None) -> Hashable:
        optics = tuple(sorted(frame.size_wh)), frame.hfov_deg, round(frame.zoom_ratio, 1)
        return get_group_path(frame.path), None if gsd_m else optics

    def _load_samples(
        self, key: Hashable, frame: Frame, frame_pixels: RgbImage
    ) -> Iterator[tuple[RgbImage, float | None]]:
        """Yield the pixels and the GSD of each readable sample of the group `key`, to which `frame` belongs."""
        candidates = self._sampler(get_group_path(frame.path)) if self._sampler else ()
        for sample in islice(candidates, _MAX_CANDIDATES):
            gsd_m = None if self._stated_gsd_m else sample.gsd_m
            if self._get_group_key(sample.frame, gsd_m) == key:
                with suppress(InputError):  # the error is reported when the frame is counted
                    yield frame_pixels if sample.frame.load is frame.load else sample.frame.load(), gsd_m

    def _measure_response(self, pixels: RgbImage, proposals: Detections, base_factor: float) -> detection.ScaleResponse:
        if len(proposals) < _MIN_PROPOSALS:
            return detection.ScaleResponse()
        return detection.measure_scale_response(self._probe, pixels, proposals, base_factor)

    def _is_scale_suspect(
        self, pixels: RgbImage, detections: Detections, factor: float, estimate: ScaleEstimate
    ) -> bool:
        """Whether a frame's `detections` at `factor` suggest that it needs another factor than `estimate` gives."""
        if len(detections) < _MIN_PROPOSALS:
            return False
        if estimate.factor is None:
            return True
        if self._probe.compute_margins(detections).mean() >= _LOW_MARGIN_RATIO * estimate.mean_margin:
            return False
        levels = (self._probe.detect_crops(pixels, detections, factor * ratio).detections for ratio in (1, 0.5, 2))
        mean_margins = [self._probe.compute_margins(level).sum() / (len(level) + _MIN_PROPOSALS) for level in levels]
        return bool(max(mean_margins[1:]) > mean_margins[0])

    def _create_scale(self, factor: float | None, pixels: RgbImage) -> detection.ImageScale:
        if factor is None:
            return detection.select_scale(self._info)
        return detection.quantize_estimated_scale(self._info, factor, prod(pixels.shape[:2]))


class LiveScaleEstimator(ScaleEstimator):
    """Estimates the factor from the frames so far, and follows it as it changes. A live stream has no sample."""

    def __init__(self, detector: detection.Detector) -> None:
        super().__init__(detector, None, None)
        self._lock = threading.Lock()
        self._estimate = ScaleEstimate()
        self._responses: deque[detection.ScaleResponse] = deque(maxlen=_LIVE_WINDOW)
        self._frame_shape: tuple[int, ...] = ()
        self._suspect_count = self._rejected_count = 0

    def detect_frame(
        self, frame: Frame, pixels: RgbImage, gsd_m: float | None, detect: DetectAtScale
    ) -> tuple[Detections, detection.ImageScale]:
        if self._is_disabled:
            return super().detect_frame(frame, pixels, gsd_m, detect)
        with self._lock:
            if pixels.shape != self._frame_shape and not (gsd_m and self._estimate.reference_gsd_m):
                self._estimate = ScaleEstimate()
                self._frame_shape = pixels.shape
                self._suspect_count = 0
                self._responses.clear()
            scale = self._create_scale(self._estimate.get_factor(gsd_m), pixels)
        detections = detect(pixels, scale)
        with self._lock:
            self._update_estimate(pixels, gsd_m, detections, scale.scale_factor, is_video=frame.video_index is not None)
            revised_scale = self._create_scale(self._estimate.get_factor(gsd_m), pixels)
        if revised_scale.scale_factor != scale.scale_factor:
            detections = detect(pixels, revised_scale)
        return detections, revised_scale

    def _update_estimate(
        self, pixels: RgbImage, gsd_m: float | None, detections: Detections, applied_factor: float, is_video: bool
    ) -> None:
        is_empty = len(detections) < _MIN_PROPOSALS
        if not (is_empty or self._is_scale_suspect(pixels, detections, applied_factor, self._estimate)):
            self._suspect_count = self._rejected_count = 0
            return
        # Over empty ground, and after searches that changed nothing, only some video frames are searched.
        is_throttled = is_video and (is_empty or self._rejected_count >= _LIVE_WINDOW)
        self._suspect_count += 1
        if is_throttled and self._suspect_count % _LIVE_SCAN_INTERVAL != 1:
            return
        if is_empty:
            detections, _ = self._probe.scan_image(pixels, 1.0, _QUICK_SCAN_CANVASES * (1 if is_video else 4))
        response = self._measure_response(pixels, detections, 1.0)
        if not response.detection_counts.any():
            return
        self._responses.append(response)
        factor = self._estimate.get_factor(gsd_m)
        if factor is None and not response.find_best_scale_factor():
            response = sum(self._responses, detection.ScaleResponse())
        if (factor is None or _has_conflict(response, factor)) and (revised_factor := response.select_scale_factor()):
            self._estimate = ScaleEstimate(revised_factor, gsd_m, response.compute_mean_margin(revised_factor))
            self._rejected_count = 0
        else:
            self._rejected_count += 1


def compute_base_factor(gsd_m: float | None, reference_gsd_m: float | None) -> float:
    return gsd_m / reference_gsd_m if gsd_m and reference_gsd_m else 1.0


def is_large_frame(shape: Sequence[int]) -> bool:
    return prod(shape[:2]) >= _LARGE_FRAME_PIXELS


def _is_sufficient(response: detection.ScaleResponse, informative_count: int, is_large: bool) -> bool:
    """Whether to stop sampling. Animals differ in size between small images, so those take several."""
    best_factor = response.find_best_scale_factor()
    if best_factor is None or response.count_detections(best_factor) < _SUFFICIENT_DETECTIONS:
        return False
    if abs(log2(best_factor)) <= _CLOSE_OCTAVES:
        return is_large or informative_count >= _MIN_SMALL_SAMPLES
    return informative_count >= (_MAX_LARGE_SAMPLES if is_large else _MAX_SMALL_SAMPLES)


def _has_conflict(response: detection.ScaleResponse, factor: float) -> bool:
    """Whether `response` shows animals at a clearly different factor."""
    best_factor = response.find_best_scale_factor()
    if best_factor is None or abs(log2(best_factor / factor)) < _CONFLICT_OCTAVES:
        return False
    return response.compute_quality(factor) < _CONFLICT_QUALITY * response.compute_best_quality()
