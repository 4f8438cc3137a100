"""A two-stage cascade: a small proposal model selects the regions that the large model processes."""

from collections.abc import Callable, Sequence
from math import lcm, prod

import numpy as np
from numpy.typing import NDArray

from edgecount.detection.decoders import get_decoder_class
from edgecount.detection.tiling import Tile, plan_tiles
from edgecount.inference import ModelInfo, Precision, TilingConfig
from edgecount.structures import Detections
from edgecount.utils import InputError

_CELL_PX = 64
_REGION_RADIUS_LENGTHS = 2  # animal lengths around each proposal
_PROPOSAL_THRESHOLD_RATIO = 0.7  # lowers the proposal model's thresholds, for recall
MIN_PROPOSAL_THRESHOLD = 0.02
_THRESHOLD_SAFETY_RATIO = 0.95  # the scores of another precision differ slightly
_MIN_DENSE_CELLS = 16
_MAX_UNBALANCED_POSITIONS = 64  # a larger cluster is not cut near its border, which bounds the recursion depth


def compute_proposal_thresholds(
    proposal_info: ModelInfo, precision: Precision, main_info: ModelInfo, flag: str = "--scout"
) -> list[float]:
    """Return the proposal model's lowered thresholds, one per species.

    Raises:
        InputError: The proposal model is a density model, or lacks a species of the main model.
    """
    if not get_decoder_class(proposal_info.family).has_scores:
        raise InputError(f"{flag}: a density model cannot locate isolated animals; use a heatmap or box model")
    missing = set(map(str.casefold, main_info.species)) - set(map(str.casefold, proposal_info.species))
    if missing and not proposal_info.is_general:
        raise InputError(f"{flag}: the model does not detect {', '.join(sorted(missing))}, which would be missed")
    return [_PROPOSAL_THRESHOLD_RATIO * threshold for threshold in proposal_info.thresholds[precision]]


def match_proposal_scale(proposal_info: ModelInfo, info: ModelInfo) -> ModelInfo:
    """Return `proposal_info` for images whose animals have the size `info.animal_px`."""
    if not (proposal_info.animal_px and info.animal_px):
        return proposal_info
    input_scale = proposal_info.input_scale * proposal_info.animal_px / info.animal_px
    return proposal_info.model_copy(update={"animal_px": info.animal_px, "input_scale": input_scale})


def plan_proposal_tiles(
    proposals_xy: NDArray[np.float64], animal_px: float, size_wh: tuple[int, int], tiling: TilingConfig
) -> list[Tile]:
    """Return tiles whose disjoint interiors cover the (N, 2) proposals, or the full tiling if that is no larger.

    All lengths are in pixels of the resized image.
    """
    cell_px = lcm(_CELL_PX, tiling.align_px)
    radius_px = _REGION_RADIUS_LENGTHS * animal_px
    is_occupied = np.zeros([-(-side_px // cell_px) for side_px in size_wh], bool)  # by grid column and row
    regions_xyxy = (np.hstack([proposals_xy - radius_px, proposals_xy + radius_px]) // cell_px).astype(int).clip(0)
    for left, top, right, bottom in np.unique(regions_xyxy, axis=0).tolist():
        is_occupied[left : right + 1, top : bottom + 1] = True
    cells = np.argwhere(is_occupied)

    def count_pixels(extent_wh: Sequence[int]) -> int:
        width_px, height_px = ((extent + 1) * cell_px + 2 * tiling.margin_px for extent in extent_wh)
        return count_tile_pixels(plan_tiles((width_px, height_px), tiling))

    tiles = []
    for region_xyxy in np.array(partition_points(cells, count_pixels)[1]) if len(cells) else ():
        min_xy = cell_px * region_xyxy[:2]
        max_xy = np.minimum(cell_px * (region_xyxy[2:] + 1), size_wh)
        origin_xy = np.maximum(min_xy - tiling.margin_px, 0)
        for tile in plan_tiles(tuple((np.minimum(max_xy + tiling.margin_px, size_wh) - origin_xy).tolist()), tiling):
            xyxy, interior_xyxy = np.tile(origin_xy, 2) + np.array([tile.xyxy, tile.interior_xyxy])
            interior_xyxy = interior_xyxy.clip(np.tile(min_xy, 2), np.tile(max_xy, 2))
            if (interior_xyxy[2:] > interior_xyxy[:2]).all():
                tiles.append(Tile(tuple(xyxy.tolist()), tuple(interior_xyxy.tolist())))
    return min(plan_tiles(size_wh, tiling), tiles, key=count_tile_pixels)


def count_tile_pixels(tiles: Sequence[Tile]) -> int:
    return sum(prod(tile.size_wh) for tile in tiles)


def partition_points(
    points_xy: NDArray[np.intp], compute_cost: Callable[[Sequence[int]], int], cell_size: int = 1
) -> tuple[int, list[list[int]]]:
    """Cluster distinct points by recursive XY-cut at the widest gap. A split is accepted if it reduces the total cost.

    Args:
        compute_cost: Maps the width and the height of a cluster's bounding box to its cost.
        cell_size: A large cluster that occupies most of its grid cells of this size is not split, which saves time.

    Returns:
        The total cost, and the clusters' disjoint bounding boxes, as inclusive xyxy.
    """
    min_xy = points_xy.min(axis=0)
    max_xy = points_xy.max(axis=0)
    unsplit = compute_cost((max_xy - min_xy).tolist()), [[*min_xy.tolist(), *max_xy.tolist()]]
    grid_wh = (max_xy - min_xy) // cell_size + 1
    if 2 * len(points_xy) > (cell_count := grid_wh.prod()) >= _MIN_DENSE_CELLS:
        occupied_count = len(np.unique((points_xy - min_xy) // cell_size @ (1, grid_wh[0])))
        if 2 * occupied_count > cell_count:
            return unsplit
    splits = []
    for axis in (0, 1):
        positions = np.unique(points_xy[:, axis])
        if len(positions) > _MAX_UNBALANCED_POSITIONS:
            positions = positions[len(positions) // 8 : -len(positions) // 8]
        if len(positions) > 1:
            # Ties go to the gap that is nearest to bisecting the longer side.
            distances = np.minimum(positions[1:] - min_xy[axis], max_xy[axis] + 1 - positions[1:])
            gap_scores = np.diff(positions) + distances / (max_xy - min_xy + 1).sum()
            splits.append((gap_scores.max(), axis, positions[gap_scores.argmax()]))
    if not splits:
        return unsplit
    _, axis, position = max(splits)
    is_first = points_xy[:, axis] <= position
    first_cost, first_boxes = partition_points(points_xy[is_first], compute_cost, cell_size)
    second_cost, second_boxes = partition_points(points_xy[~is_first], compute_cost, cell_size)
    return min(unsplit, (first_cost + second_cost, first_boxes + second_boxes), key=lambda partition: partition[0])


def fit_proposal_threshold(
    proposals_by_image: Sequence[Detections], targets_by_image: Sequence[Detections], radius_px: float, recall: float
) -> float:
    """Return the highest threshold at which the fraction `recall` of the targets has a proposal within `radius_px`.

    Targets without any proposal are ignored, since no threshold recovers them. If there are only such targets, the
    result is `MIN_PROPOSAL_THRESHOLD`, at which the proposals should have been detected.
    """
    best_scores = [
        proposals.score[np.hypot(*(proposals.xy - xy).T) <= radius_px].max(initial=0)
        for proposals, targets in zip(proposals_by_image, targets_by_image, strict=True)
        for xy in targets.xy
    ]
    scores = sorted(filter(None, best_scores))
    threshold = _THRESHOLD_SAFETY_RATIO * scores[int((1 - recall) * len(scores))] if scores else 0
    return max(float(threshold), MIN_PROPOSAL_THRESHOLD)
