"""Windows for the second stage of a two-stage model: small tiles that are centred on the proposals."""

from collections.abc import Callable, Sequence
from functools import cache
from math import ceil, prod

import cv2
import numpy as np
from numpy.typing import NDArray

from edgecount.detection.cascade import count_tile_pixels, partition_points
from edgecount.detection.scale import DEFAULT_ANIMAL_PX
from edgecount.detection.tiling import Tile, plan_tiles
from edgecount.inference import ModelInfo, TilingConfig
from edgecount.structures import Detections, RgbImage, crop_image

# In animal lengths.
_SEARCH_RADIUS = 0.4  # around a proposal, within which the second stage must be able to find the animal
_DUPLICATE_RADIUS = 0.4  # two windows' peaks within this distance are one animal
_NEIGHBOUR_OFFSETS_XY = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # the points to cover around a seed

_SEED_THRESHOLD_RATIO = 0.7  # of the model's threshold; an animal scores lower at the border of a window
_MAX_WINDOW_FRACTION = 0.6  # of the full tiling's pixels; above it, region growing would make up the difference
_SIDE_RATIO = 1.3  # between consecutive window sides; windows of equal shape form a batch
_KERNEL_RADIUS_PX = 2  # of bicubic interpolation
_ORIGIN_CANDIDATES = 8


def compute_seed_thresholds(info: ModelInfo) -> NDArray[np.float64]:
    """Return the minimum score, by species, of a peak whose surroundings `detect_by_region_growing` processes."""
    return np.array([_SEED_THRESHOLD_RATIO * threshold for threshold in info.thresholds[info.precision]])


def detect_by_region_growing(
    proposals_xy: NDArray[np.float64],
    size_wh: tuple[int, int],
    info: ModelInfo,
    find_peaks: Callable[[list[Tile]], list[Detections]],
) -> Detections:
    """Detect in windows around the proposals, and then repeatedly around the peaks that those windows contain.

    The proposal stage often misses the neighbours of an animal in a group. The further windows cost time in proportion
    to the animals, whereas a lower proposal threshold costs time in proportion to the ground.

    Args:
        proposals_xy: (N, 2). All lengths are in pixels of the resized image.
        find_peaks: Returns each window's peaks, including those in its margin, down to `compute_seed_thresholds`.
    """
    full_tiling = plan_tiles(size_wh, info.tiling)
    interiors_xyxy: list[tuple[int, int, int, int]] = []
    detections_by_window = []
    while windows := plan_windows(proposals_xy, size_wh, info):
        peaks_by_window = find_peaks(windows)
        new_interiors_xyxy = [expand_interior(window, info).interior_xyxy for window in windows]
        new_detections = list(map(Detections.select_within, peaks_by_window, new_interiors_xyxy))
        if windows == full_tiling:
            return merge_window_detections(new_detections, info)
        interiors_xyxy += new_interiors_xyxy
        detections_by_window += new_detections
        peaks = Detections.concatenate(peaks_by_window)
        seeds_xy = peaks.xy[peaks.score >= compute_seed_thresholds(info)[peaks.species]]
        neighbours_xy = seeds_xy[:, None] + _get_animal_px(info) * _NEIGHBOUR_OFFSETS_XY
        proposals_xy = neighbours_xy.reshape(-1, 2).clip(0, np.subtract(size_wh, 1))
        for xyxy in interiors_xyxy:
            proposals_xy = proposals_xy[((proposals_xy < xyxy[:2]) | (proposals_xy >= xyxy[2:])).any(axis=1)]
    return merge_window_detections(detections_by_window, info)


def plan_windows(proposals_xy: NDArray[np.float64], size_wh: tuple[int, int], info: ModelInfo) -> list[Tile]:
    """Return windows whose interiors contain the (N, 2) proposals, or the full tiling if that is not much larger.

    All lengths are in pixels of the resized image. Interiors can overlap; see `merge_window_detections`.
    """
    if not len(proposals_xy):
        return []
    tiling = info.tiling
    search_radius_px = min(ceil(_SEARCH_RADIUS * _get_animal_px(info)), (tiling.tile_px - 2 * tiling.margin_px) // 2)
    context_px = tiling.margin_px + search_radius_px
    sides_px = _list_window_sides(2 * context_px, tiling)

    @cache
    def select_side(extent_px: int, length_px: int) -> tuple[int, int]:
        """Return the side and the number of the windows that cover `extent_px` and its context along one axis."""
        interior_px = min(extent_px + 2 * context_px, length_px) - 2 * tiling.margin_px
        covers = [(side_px, max(1, ceil(interior_px / (side_px - 2 * tiling.margin_px)))) for side_px in sides_px]
        return min(covers, key=prod)

    def count_pixels(extent_wh: Sequence[int]) -> int:
        return prod(prod(select_side(*axis)) for axis in zip(extent_wh, size_wh, strict=True))

    def plan_axis(min_px: int, max_px: int, length_px: int) -> list[tuple[int, int, int, int]]:
        side_px, window_count = select_side(max_px - min_px, length_px)
        span_px = min(window_count * (side_px - 2 * tiling.margin_px) + 2 * tiling.margin_px, max(length_px, side_px))
        first_px = max(0, min((min_px + max_px - span_px) // 2, length_px - span_px))
        spans = []
        for start in np.linspace(first_px, first_px + span_px - side_px, window_count).round().astype(int).tolist():
            end = start + side_px
            interior = (
                start + tiling.margin_px if start else 0,
                end - tiling.margin_px if end < length_px else length_px,
            )
            spans.append((start, end, *interior))
        return spans

    points_xy = np.unique(proposals_xy.round().astype(np.intp).clip(0, size_wh), axis=0)
    windows = [
        Tile((x0, y0, x1, y1), (left, top, right, bottom))
        for min_x, min_y, max_x, max_y in partition_points(points_xy, count_pixels, context_px)[1]
        for y0, y1, top, bottom in plan_axis(min_y, max_y, size_wh[1])
        for x0, x1, left, right in plan_axis(min_x, max_x, size_wh[0])
    ]
    full_tiling = plan_tiles(size_wh, tiling)
    if count_tile_pixels(windows) > _MAX_WINDOW_FRACTION * count_tile_pixels(full_tiling):
        return full_tiling
    return sorted(windows, key=lambda window: window.size_wh)


def crop_resized_window(pixels: RgbImage, scale_factor: float, window: Tile) -> RgbImage:
    """Return the pixels of `window` in the image resized by `scale_factor`, without resizing the rest of the image."""
    origins_px, offsets_px, ends_px = [], [], []
    for start_px, end_px in zip(window.xyxy[:2], window.xyxy[2:], strict=True):
        # Of the source pixels before the window, the one that maps nearest to a whole network pixel is the origin.
        candidates_px = (int(start_px / scale_factor) - _KERNEL_RADIUS_PX - np.arange(_ORIGIN_CANDIDATES)).clip(0)
        resized_px = candidates_px * scale_factor
        best = np.abs(resized_px - resized_px.round()).argmin()
        origins_px.append(int(candidates_px[best]))
        offsets_px.append(start_px - round(resized_px[best]))
        ends_px.append(ceil((end_px + 1) / scale_factor) + _KERNEL_RADIUS_PX)
    source = pixels[origins_px[1] : ends_px[1], origins_px[0] : ends_px[0]]
    if scale_factor != 1 and min(source.shape[:2]) * scale_factor >= 1:
        # The interpolation of `resize_image`, with an exact factor instead of a rounded size.
        interpolation = cv2.INTER_AREA if scale_factor < 1 else cv2.INTER_CUBIC
        source = np.asarray(cv2.resize(source, None, fx=scale_factor, fy=scale_factor, interpolation=interpolation))
    left, top = offsets_px
    return crop_image(source, (left, top, left + window.size_wh[0], top + window.size_wh[1]))


def expand_interior(window: Tile, info: ModelInfo) -> Tile:
    """Return `window` with a larger interior, since two windows may each put a peak on the other's side of a seam."""
    tolerance_px = min(ceil(_DUPLICATE_RADIUS * _get_animal_px(info) / 2), info.tiling.margin_px)
    left, top, right, bottom = window.interior_xyxy
    return Tile(window.xyxy, (left - tolerance_px, top - tolerance_px, right + tolerance_px, bottom + tolerance_px))


def merge_window_detections(detections_by_window: Sequence[Detections], info: ModelInfo) -> Detections:
    """Concatenate the windows' detections. Of those of one animal in several windows, keep the highest score."""
    detections = Detections.concatenate(detections_by_window)
    window_indices = np.repeat(np.arange(len(detections_by_window)), list(map(len, detections_by_window)))
    radius_px = _DUPLICATE_RADIUS * _get_animal_px(info)
    # A sweep along x finds the pairs, because importing SciPy's k-d tree takes longer than a sparse frame.
    order = np.argsort(detections.xy[:, 0], kind="stable")
    sorted_xy = detections.xy[order]
    pairs = []
    for offset in range(1, len(order)):
        delta_xy = sorted_xy[offset:] - sorted_xy[:-offset]
        if delta_xy[:, 0].min() > radius_px:
            break
        distances_px = np.hypot(*delta_xy.T)
        for index in np.flatnonzero(distances_px <= radius_px):
            winner, loser = sorted(order[[index, index + offset]], key=lambda member: -detections.score[member])
            if window_indices[winner] != window_indices[loser]:
                pairs.append((-detections.score[winner], distances_px[index], winner, loser))
    is_selected = np.ones(len(detections), bool)
    matches = set()  # a detection suppresses only its nearest in each other window, where a second is another animal
    for *_, winner, loser in sorted(pairs):
        if is_selected[winner] and is_selected[loser] and (winner, window_indices[loser]) not in matches:
            is_selected[loser] = False
            matches.add((winner, window_indices[loser]))
    return detections[is_selected]


def _get_animal_px(info: ModelInfo) -> float:
    return (info.animal_px or DEFAULT_ANIMAL_PX) * info.input_scale


def _list_window_sides(min_side_px: int, tiling: TilingConfig) -> list[int]:
    """Return a geometric series of multiples of `tiling.align_px`, from `min_side_px` to the full tile."""
    sides_px = []
    side_px: float = min_side_px
    while not tiling.fixed and side_px * _SIDE_RATIO <= tiling.tile_px:
        sides_px.append(ceil(side_px / tiling.align_px) * tiling.align_px)
        side_px = sides_px[-1] * _SIDE_RATIO
    return [*sides_px, tiling.tile_px]
