"""Scale estimation for a two-stage model, whose second stage is too slow to scan an image pyramid.

The proposal network scans the pyramid. The second stage scores the best proposals, and then scores those that it
confirms at the adjacent scales. Such a score profile is centred on the factor that gives an animal its trained size.

An "octave" here is the base-2 logarithm of a scale factor, relative to the image's `base_factor`.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from edgecount.detection.decoders import get_decoder_class
from edgecount.detection.detector import Detector
from edgecount.detection.scale import DEFAULT_ANIMAL_PX
from edgecount.detection.scale_response import ScaleProbe
from edgecount.structures import RgbImage

_SCAN_OCTAVES = (-2, -1, 0, 1, 2)
_PROFILE_OFFSETS = (0.5, 1.0, 1.5, 2.0)  # in octaves, to each side of the level at which an object was proposed
_PROFILE_FLOOR = 0.5  # of the peak score; a profile ends below it
_MIN_SCORE = 0.02
# A margin is 0 at the threshold, and 1 at a score of 1.
_MIN_PROFILED_MARGIN = 0.1
CONFIDENT_MARGIN = 0.3  # false positives seldom reach it, at any scale
# In animal lengths.
_SEARCH_RADIUS = 0.4
_CROP_RADIUS = 6  # covers the second stage's window at the lowest offset
_MIN_SEPARATION = 1.0


@dataclass(frozen=True)
class ScaleCandidate:
    """An object that may be an animal, with the pixels around it, so that its image need not stay in memory."""

    crop: RgbImage
    crop_xy: NDArray[np.float64]  # (2,), the object's position in `crop`
    origin_xy: NDArray[np.intp]  # (2,), of `crop` in the image
    image_index: int
    base_factor: float
    octave: float
    score: float


def select_best_candidates(candidates: Sequence[ScaleCandidate], count_per_level: int) -> list[ScaleCandidate]:
    """Return the highest-scoring candidates of each level of the pyramid."""
    ranked = sorted(candidates, key=attrgetter("score"), reverse=True)
    levels = ([candidate for candidate in ranked if candidate.octave == octave] for octave in _SCAN_OCTAVES)
    return [candidate for level in levels for candidate in level[:count_per_level]]


class ScaleProfiler:
    """Finds likely animals of any size, and measures the scale factor that suits each. Thread-safe."""

    def __init__(self, detector: Detector) -> None:
        assert detector.proposal_detector
        info = detector.info
        self._detector = detector
        self._probe = ScaleProbe(detector.proposal_detector)
        self._decoder = get_decoder_class(info.family)([_MIN_SCORE] * len(info.species), info.tiling.margin_px)
        self._animal_px = info.animal_px or DEFAULT_ANIMAL_PX
        self._threshold = min(detector.thresholds)

    def propose_candidates(
        self, pixels: RgbImage, image_index: int, base_factor: float, max_canvases: int, max_count: int
    ) -> tuple[list[ScaleCandidate], int]:
        """Scan each level with at most `max_canvases` inferences of the proposal network.

        Returns:
            The best `max_count` proposals of each level, and the total number of inferences.
        """
        candidates, canvas_count = [], 0
        for octave in _SCAN_OCTAVES:
            factor = base_factor * 2**octave
            proposals, level_canvas_count = self._probe.scan_level(pixels, factor, max_canvases)
            canvas_count += level_canvas_count
            proposals = proposals.select_within((0, 0, pixels.shape[1], pixels.shape[0]))
            best = proposals[np.argsort(-proposals.score, kind="stable")[:max_count]]
            radius_px = _CROP_RADIUS * self._animal_px / factor
            for xy, score in zip(best.xy, best.score.tolist(), strict=True):
                origin_xy, end_xy = np.array([xy - radius_px, xy + radius_px + 1]).clip(0).astype(np.intp)
                crop = pixels[origin_xy[1] : end_xy[1], origin_xy[0] : end_xy[0]].copy()
                candidates.append(
                    ScaleCandidate(crop, xy - origin_xy, origin_xy, image_index, base_factor, octave, score)
                )
        return candidates, canvas_count

    def measure_octaves(self, candidates: Sequence[ScaleCandidate], max_count: int) -> list[float]:
        """Profile the best `max_count` distinct candidates, and return the centre of each confident profile."""
        with ThreadPoolExecutor(self._detector.backend.worker_count, thread_name_prefix="scale") as pool:
            confirmed: list[ScaleCandidate] = []
            for candidate in sorted(pool.map(self._rescore, candidates), key=attrgetter("score"), reverse=True):
                is_distinct = not any(self._is_same_object(candidate, other) for other in confirmed)
                if is_distinct and self._compute_margin(candidate.score) >= _MIN_PROFILED_MARGIN:
                    confirmed.append(candidate)
            return [octave for octave in pool.map(self._find_centre, confirmed[:max_count]) if octave is not None]

    def _find_centre(self, candidate: ScaleCandidate) -> float | None:
        """Return the centroid of the profile's upper half, in octaves, or None if its peak is not confident."""
        scores_by_offset = {0.0: candidate.score}
        for direction in (-1, 1):
            for offset in _PROFILE_OFFSETS:
                score = scores_by_offset[direction * offset] = self._rescore(candidate, direction * offset).score
                if score < _PROFILE_FLOOR * max(scores_by_offset.values()):
                    break
        offsets, scores = np.array(list(scores_by_offset.items())).T
        if self._compute_margin(scores.max()) < CONFIDENT_MARGIN:
            return None
        return candidate.octave + float(np.average(offsets, weights=(scores - _PROFILE_FLOOR * scores.max()).clip(0)))

    def _rescore(self, candidate: ScaleCandidate, offset: float = 0) -> ScaleCandidate:
        """Return `candidate` with the position and the score of the second stage's best detection near it."""
        factor = candidate.base_factor * 2 ** (candidate.octave + offset)
        extract, proposals_xy = self._decoder.extract_candidates, candidate.crop_xy[None]
        outputs, factor_xy = self._detector.map_windows(candidate.crop, factor, extract, proposals_xy)
        detections = self._decoder.merge_candidates(outputs).scale_coordinates(factor_xy)
        radius_px = _SEARCH_RADIUS * self._animal_px / factor
        if not (nearby := detections[np.hypot(*(detections.xy - candidate.crop_xy).T) <= radius_px]):
            return replace(candidate, score=0)
        return replace(candidate, crop_xy=nearby.xy[nearby.score.argmax()], score=float(nearby.score.max()))

    def _compute_margin(self, score: float) -> float:
        return (score - self._threshold) / (1 - self._threshold)

    def _is_same_object(self, first: ScaleCandidate, second: ScaleCandidate) -> bool:
        distance_px = np.hypot(*(first.origin_xy + first.crop_xy - second.origin_xy - second.crop_xy))
        animal_px = self._animal_px / first.base_factor / 2 ** max(first.octave, second.octave)
        return first.image_index == second.image_index and bool(distance_px < _MIN_SEPARATION * animal_px)
