"""Scale estimation from a model's response over an image pyramid.

Animals at the trained size get high scores, and stay at the same points when the scale changes by half an octave.
False positives, and the parts of animals that are too large, do neither.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice, pairwise, product, zip_longest
from math import ceil, gcd, log2, sqrt
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from edgecount.detection.decoders import get_decoder_class
from edgecount.detection.detector import Detector
from edgecount.detection.scale import DEFAULT_ANIMAL_PX
from edgecount.structures import Detections, RgbImage, crop_image, resize_image

ItemT = TypeVar("ItemT")

_SCAN_FACTORS = (1.0, 0.5, 0.25, 2.0)
_CANVAS_PX = 256  # every inference has this shape, since a backend compiles the graph for each shape
_MIN_CELL_PX = 64
_MIN_CELL_ANIMAL_LENGTHS = 4
_MAX_SEEDS = 256
_SEED_MARGIN_RATIO = 0.4  # of the third highest margin
_MIN_AGREEMENT = 0.6  # below this, false positives agree across scales as well as animals do
_DEFAULT_F1 = 0.85
# A model agrees with itself across scales nearly as well as with its validation labels. Box centres vary more.
_POINT_AGREEMENT_PER_F1 = 0.83
_BOX_AGREEMENT_PER_F1 = 0.72
_POINT_MATCH_LENGTHS = 0.4  # the matching radius, in animal lengths
_BOX_MATCH_LENGTHS = 0.7
_SUFFICIENT_PROPOSALS = 24
_CONFIDENT_MARGIN = 0.4

# The first and the last level only serve as neighbours, so the candidate factors are 1/4 to 4.
LEVEL_OCTAVES = np.arange(-5, 6) / 2
_PRIOR_DETECTIONS = 4  # a pseudocount in each denominator, so that one or two detections are weak evidence
_PRIOR_COMPARISONS = 3
_MIN_NEXT_OCTAVE_AGREEMENT = 0.35
_MIN_UPSCALED_QUALITY = 0.2
_MIN_UPSCALED_DETECTIONS = 6
_LOWER_SCALE_MARGIN_RATIO = 0.8
_TOLERANCE_OCTAVES = 0.28  # within this of the trained size, plus the sampling error, images are not resized


def iter_evenly_spread(items: Sequence[ItemT]) -> Iterator[ItemT]:
    """Yield all items, starting with the first, so that every prefix is spread evenly over the sequence."""
    # A golden-ratio stride that is coprime with the length visits each index once.
    stride = next(stride for stride in count(round(0.618 * len(items))) if gcd(stride, len(items)) == 1)
    return (items[index * stride % len(items)] for index in range(len(items)))


@dataclass(frozen=True)
class CropDetections:
    """The detections at one scale factor, in image pixels."""

    detections: Detections
    interiors_xyxy: NDArray[np.float64]  # (M, 4), the regions that were processed
    match_radius_px: float  # within which a detection at another scale is of the same animal


class ScaleProbe:
    """Runs a detector on a few crops of an image, at any scale factor and at a small fixed cost. Thread-safe."""

    def __init__(self, detector: Detector) -> None:
        info = detector.info
        has_boxes = get_decoder_class(info.family).has_boxes
        self.prefers_lower_scale = has_boxes  # an animal that is too large gets several confident boxes
        self._match_lengths = _BOX_MATCH_LENGTHS if has_boxes else _POINT_MATCH_LENGTHS
        f1 = info.validation.get(detector.backend.precision, {}).get("f1") or _DEFAULT_F1
        self.min_agreement = max(_MIN_AGREEMENT, f1 * (_BOX_AGREEMENT_PER_F1 if has_boxes else _POINT_AGREEMENT_PER_F1))
        self._detector = detector
        self._input_scale = info.input_scale
        # Sizes are in network pixels.
        self._animal_px = info.animal_px * info.input_scale if info.animal_px else DEFAULT_ANIMAL_PX
        min_cell_px = max(_MIN_CELL_PX, ceil(_MIN_CELL_ANIMAL_LENGTHS * self._animal_px))
        self._canvas_px = info.tiling.tile_px if info.tiling.fixed else max(_CANVAS_PX, 2 * min_cell_px)
        self._cells_per_side = max(self._canvas_px // min_cell_px, 1)
        self._cell_px = self._canvas_px // self._cells_per_side

    def compute_margins(self, detections: Detections) -> NDArray[np.float64]:
        """Map each score to its margin: 0 at the species' threshold, and 1 at a score of 1."""
        thresholds = np.asarray(self._detector.thresholds)[detections.species]
        return np.asarray(((detections.score - thresholds) / (1 - thresholds)).clip(0, 1))

    def scan_image(self, pixels: RgbImage, base_factor: float, max_canvases: int) -> tuple[Detections, int]:
        """Find candidate animals of any size, until there are enough or `max_canvases` inferences have run.

        Returns:
            The proposals in image pixels, and the number of inferences.
        """
        windows_by_scale = [self._plan_windows(pixels, base_factor * factor) for factor in _SCAN_FACTORS]
        proposals: list[Detections] = []
        confident_count = 0
        for windows in zip_longest(*windows_by_scale):
            for total_scale, origin_xy in filter(None, windows):
                if (detections := self._detect_window(pixels, total_scale, origin_xy)) is not None:
                    proposals.append(detections)
                    confident_count += int((self.compute_margins(detections) >= _CONFIDENT_MARGIN).sum())
            if confident_count >= _SUFFICIENT_PROPOSALS or len(proposals) >= max_canvases:
                break
        return Detections.concatenate(proposals), len(proposals)

    def scan_level(self, pixels: RgbImage, scale_factor: float, max_canvases: int) -> tuple[Detections, int]:
        """As `scan_image`, but at one factor, and however many candidates there are."""
        results = (self._detect_window(pixels, *window) for window in self._plan_windows(pixels, scale_factor))
        proposals = list(islice((detections for detections in results if detections is not None), max_canvases))
        return Detections.concatenate(proposals), len(proposals)

    def detect_crops(self, pixels: RgbImage, proposals: Detections, scale_factor: float) -> CropDetections:
        """Detect at `scale_factor` in crops around the confident proposals, which are packed into one canvas."""
        total_scale = scale_factor * self._input_scale
        side_px = self._cell_px / total_scale
        border_px = self._animal_px / 2 / total_scale
        grid_px = self._cells_per_side * self._cell_px
        max_origin_xy = np.maximum(np.array(pixels.shape[1::-1]) - side_px, 0)
        seeds_xy = self._select_seeds(proposals)
        canvas = np.zeros((self._canvas_px, self._canvas_px, 3), np.uint8)
        origins_xy = np.empty((0, 2))
        for top, left in product(range(0, grid_px, self._cell_px), repeat=2):
            if not len(seeds_xy):
                break
            origin_xy = np.floor((seeds_xy[0] - side_px / 2).clip(0, max_origin_xy))
            crop = _render_crop(pixels, origin_xy, total_scale, self._cell_px)
            canvas[top : top + self._cell_px, left : left + self._cell_px] = crop
            origins_xy = np.vstack([origins_xy, origin_xy])
            seeds_xy = seeds_xy[1:][np.abs(seeds_xy[1:] - origin_xy - side_px / 2).max(axis=1) > side_px / 2]

        detections = self._detect_canvas(canvas).select_within((0, 0, grid_px, grid_px))
        cell_xy, offset_xy = np.divmod(detections.xy, self._cell_px)
        cell_indices = (cell_xy @ (1, self._cells_per_side)).astype(int).clip(max=len(origins_xy) - 1)
        detections = replace(detections, xy=origins_xy[cell_indices] + offset_xy / total_scale)
        interiors_xyxy = np.hstack([origins_xy + border_px, origins_xy + side_px - border_px])
        # Crops may overlap, so a point belongs to the first interior that contains it.
        is_contained = _compute_containment(detections.xy, interiors_xyxy)
        detections = detections[is_contained.any(axis=0) & (is_contained.argmax(axis=0) == cell_indices)]
        return CropDetections(detections, interiors_xyxy, self._match_lengths * self._animal_px / total_scale)

    def _select_seeds(self, proposals: Detections) -> NDArray[np.float64]:
        """Return the confident proposals' positions, in an order that does not depend on their scores.

        Crops at a large factor cover only the first seeds, so ordering by score would raise that level's mean score.
        """
        margins = self.compute_margins(proposals)
        seeds_xy = proposals.xy[margins >= _SEED_MARGIN_RATIO * np.sort(margins)[-3:].min()]
        return seeds_xy[np.random.default_rng(0).permutation(len(seeds_xy))[:_MAX_SEEDS]]

    def _plan_windows(self, pixels: RgbImage, scale_factor: float) -> Iterator[tuple[float, NDArray[np.float64]]]:
        """Yield the factor from image to network pixels, and the origin, of each canvas-sized window."""
        total_scale = scale_factor * self._input_scale
        side_px = self._canvas_px / total_scale
        columns, rows = (
            np.floor(np.linspace(0, max(length_px - side_px, 0), max(1, round(length_px / side_px + 0.3))))
            for length_px in pixels.shape[1::-1]
        )
        return ((total_scale, np.array(origin_xy)) for origin_xy in iter_evenly_spread(list(product(columns, rows))))

    def _detect_window(self, pixels: RgbImage, total_scale: float, origin_xy: NDArray[np.float64]) -> Detections | None:
        """Return the detections of one window in image pixels, or None if it is nodata in an orthomosaic."""
        canvas = _render_crop(pixels, origin_xy, total_scale, self._canvas_px)
        if not canvas.any():
            return None
        detections = self._detect_canvas(canvas)
        image_xy = origin_xy + detections.xy / total_scale
        return Detections.from_arrays(image_xy, score=detections.score, species=detections.species)

    def _detect_canvas(self, canvas: RgbImage) -> Detections:
        return self._detector.detect(canvas, 1 / self._input_scale)  # the crops are already resized


def _render_crop(pixels: RgbImage, origin_xy: NDArray[np.float64], total_scale: float, side_px: int) -> RgbImage:
    """Resize the crop at `origin_xy` to `side_px` network pixels. It is black outside the image."""
    left, top = origin_xy.astype(int).tolist()
    source_px = ceil(side_px / total_scale)
    resized = resize_image(pixels[top : top + source_px, left : left + source_px], total_scale)
    return crop_image(resized, (0, 0, side_px, side_px))


def _count_matches(coarse: CropDetections, fine: CropDetections) -> tuple[int, int]:
    """Compare the detections at two scales, in the regions that both processed.

    Returns:
        The number of detections that have a mutual nearest neighbour at the other scale, and the number of all.
    """
    coarse_xy = coarse.detections.xy[_compute_containment(coarse.detections.xy, fine.interiors_xyxy).any(axis=0)]
    fine_xy = fine.detections.xy[_compute_containment(fine.detections.xy, coarse.interiors_xyxy).any(axis=0)]
    detection_count = len(coarse_xy) + len(fine_xy)
    if not (len(coarse_xy) and len(fine_xy)):
        return 0, detection_count
    coarse_points, fine_points = ((xy @ (1, 1j)).astype(np.complex64) for xy in (coarse_xy, fine_xy))
    distances_px = np.abs(coarse_points[:, None] - fine_points)
    is_mutual = distances_px.argmin(axis=0)[distances_px.argmin(axis=1)] == np.arange(len(coarse_xy))
    return 2 * int((is_mutual & (distances_px.min(axis=1) <= fine.match_radius_px)).sum()), detection_count


def _compute_containment(xy: NDArray[np.float64], rectangles_xyxy: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return (M, N): whether each of M rectangles contains each of N points."""
    x, y = xy.T
    left, top, right, bottom = rectangles_xyxy.T[..., None]
    return np.asarray((x >= left) & (y >= top) & (x < right) & (y < bottom))


@dataclass(frozen=True)
class ScaleResponse:
    """Sums by pyramid level, so that the responses of several images can be added."""

    detection_counts: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(LEVEL_OCTAVES)))
    margin_sums: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(LEVEL_OCTAVES)))
    # Between each level and the next.
    matched_counts: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(LEVEL_OCTAVES) - 1))
    compared_counts: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(LEVEL_OCTAVES) - 1))
    min_agreement: float = 0.0  # that the model's detections of real animals reach
    prefers_lower_scale: bool = False  # if half an octave less scores nearly as well

    def __add__(self, other: ScaleResponse) -> ScaleResponse:
        return ScaleResponse(
            self.detection_counts + other.detection_counts,
            self.margin_sums + other.margin_sums,
            self.matched_counts + other.matched_counts,
            self.compared_counts + other.compared_counts,
            max(self.min_agreement, other.min_agreement),
            self.prefers_lower_scale or other.prefers_lower_scale,
        )

    def count_detections(self, scale_factor: float) -> float:
        """Return the detection count, interpolated between the levels."""
        return float(np.interp(log2(scale_factor), LEVEL_OCTAVES, self.detection_counts))

    def compute_mean_margin(self, scale_factor: float) -> float:
        """Return the mean score margin, from 0 to 1, interpolated between the levels."""
        mean_margins = self.margin_sums / np.maximum(self.detection_counts, 1)
        return float(np.interp(log2(scale_factor), LEVEL_OCTAVES, mean_margins))

    def find_best_scale_factor(self) -> float | None:
        """Return the factor of the highest quality, or None if no level's detections behave like animals."""
        qualities = self._compute_qualities()
        best = 1 + int(qualities[1:-1].argmax())
        if self._compute_agreements()[best] <= self.min_agreement:
            return None
        # Large objects can resemble animals in outline. Unlike animals, they are not detected an octave higher.
        if best == 1 and self.matched_counts[2] < _MIN_NEXT_OCTAVE_AGREEMENT * self.compared_counts[2]:
            return None
        # Upscaled rock and foliage give many repeatable false positives, but with low scores.
        is_weak = qualities[best] < _MIN_UPSCALED_QUALITY or self.detection_counts[best] < _MIN_UPSCALED_DETECTIONS
        if LEVEL_OCTAVES[best] > 0 and is_weak:
            return None
        before, peak, after = qualities[best - 1 : best + 2]
        offset = np.clip((after - before) / 2 / max(2 * peak - before - after, 1e-9), -0.5, 0.5)
        return float(2 ** np.interp(best + offset, range(len(LEVEL_OCTAVES)), LEVEL_OCTAVES))

    def select_scale_factor(self) -> float | None:
        """As `find_best_scale_factor`, but 1 unless the best factor differs significantly from 1."""
        if (best_factor := self.find_best_scale_factor()) is None:
            return None
        tolerance_octaves = _TOLERANCE_OCTAVES + 1 / sqrt(self.count_detections(best_factor) + _PRIOR_DETECTIONS)
        min_margin = _LOWER_SCALE_MARGIN_RATIO * self.compute_mean_margin(best_factor)
        should_reduce = self.prefers_lower_scale and self.compute_mean_margin(best_factor / sqrt(2)) >= min_margin
        factor = best_factor / sqrt(2) if should_reduce else best_factor
        return 1.0 if min(abs(log2(best_factor)), abs(log2(factor))) <= tolerance_octaves else factor

    def compute_best_quality(self) -> float:
        """Return the highest quality of a candidate level. Quality is agreement times mean margin, from 0 to 1."""
        return float(self._compute_qualities()[1:-1].max())

    def compute_quality(self, scale_factor: float) -> float:
        """Return the quality, interpolated between the levels."""
        return float(np.interp(log2(scale_factor), LEVEL_OCTAVES, self._compute_qualities()))

    def _compute_agreements(self) -> NDArray[np.float64]:
        """Return the fraction of each level's detections that its adjacent levels repeat."""
        matched_counts = np.convolve(self.matched_counts, (1, 1))
        return np.asarray(matched_counts / (np.convolve(self.compared_counts, (1, 1)) + _PRIOR_COMPARISONS))

    def _compute_qualities(self) -> NDArray[np.float64]:
        return self._compute_agreements() * self.margin_sums / (self.detection_counts + _PRIOR_DETECTIONS)


def measure_scale_response(probe: ScaleProbe, pixels: RgbImage, proposals: Detections, factor: float) -> ScaleResponse:
    """Detect around `proposals` at `factor` times each level's scale factor, with one inference per level."""
    levels = [probe.detect_crops(pixels, proposals, factor * 2**octaves) for octaves in LEVEL_OCTAVES]
    counts = np.array([len(level.detections) for level in levels], float)
    margin_sums = np.array([probe.compute_margins(level.detections).sum() for level in levels])
    matched, compared = np.array([_count_matches(*pair) for pair in pairwise(levels)], float).T
    return ScaleResponse(counts, margin_sums, matched, compared, probe.min_agreement, probe.prefers_lower_scale)
