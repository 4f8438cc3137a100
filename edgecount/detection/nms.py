"""Vectorized non-maximum suppression (NMS) and seam merging, for any number of boxes.

Importing SciPy takes longer than detecting in a 4K frame, so it is imported on first use.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgecount.structures import Detections, box_iou

# Two boxes on one animal exceed this. Adjacent animals in a nadir view do not.
SEAM_IOU_THRESHOLD = 0.45
_TRUNCATION_TOLERANCE = 0.1  # a box that ends within this fraction of its size from a tile edge may be truncated
_FIRST_BLOCK_SIZE = 2048
_ORIENTED_BLOCK_SIZE = 1024

_Indices = NDArray[np.intp]


def apply_nms(boxes: Detections, tile_indices: _Indices, iou_threshold: float) -> _Indices:
    """Apply greedy class-agnostic NMS, and return the remaining indices by descending score.

    Args:
        tile_indices: (N,) the tile that predicted each box.
        iou_threshold: For two boxes of one tile. Boxes of two tiles have at most `SEAM_IOU_THRESHOLD`.
    """
    seam_threshold = min(iou_threshold, SEAM_IOU_THRESHOLD)
    xyxy = boxes.xyxy

    def find_overlaps(first: _Indices, second: _Indices) -> tuple[_Indices, _Indices]:
        rows, columns = _find_nearby_pairs(boxes[first], boxes[second], seam_threshold)
        thresholds = np.where(tile_indices[first[rows]] == tile_indices[second[columns]], iou_threshold, seam_threshold)
        is_overlap = box_iou(xyxy[first[rows]], xyxy[second[columns]]) > thresholds
        return rows[is_overlap], columns[is_overlap]

    # Most low-score boxes are suppressed by an earlier block, so the pairs within each block stay few.
    selected = np.empty(0, np.intp)
    for block in _iter_doubling_blocks(np.argsort(-boxes.score, kind="stable")):
        block = np.delete(block, find_overlaps(selected, block)[1])
        rows, columns = find_overlaps(block, block)
        selected = np.r_[
            selected, block[_resolve_suppression(len(block), rows[rows < columns], columns[rows < columns])]
        ]
    return selected


def _iter_doubling_blocks(indices: _Indices) -> Iterator[_Indices]:
    start = 0
    while start < len(indices):
        end = max(2 * start, _FIRST_BLOCK_SIZE)
        yield indices[start:end]
        start = end


def _resolve_suppression(box_count: int, higher: _Indices, lower: _Indices) -> NDArray[np.bool_]:
    """Return the mask of the boxes that greedy NMS keeps, where box `higher[i]`, if kept, suppresses `lower[i]`."""
    is_kept = np.ones(box_count, bool)
    while len(higher):
        is_undecided = np.zeros(box_count, bool)
        is_undecided[lower] = True
        is_kept[lower[~is_undecided[higher]]] = False
        is_pending = is_kept[higher] & is_kept[lower]
        higher, lower = higher[is_pending], lower[is_pending]
    return is_kept


def _find_nearby_pairs(first: Detections, second: Detections, min_iou: float) -> tuple[_Indices, _Indices]:
    """Return the indices in `first` and in `second` of a superset of the pairs whose IoU exceeds `min_iou`.

    Boxes are grouped by size, so that one large box does not widen the search around all others.
    """
    from scipy.spatial import cKDTree

    def group_by_size(boxes: Detections) -> list[tuple[_Indices, float, cKDTree]]:
        sizes_px = np.maximum(boxes.wh.max(axis=1), 1)
        octaves = np.log2(sizes_px).astype(int)
        groups = [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]
        return [(group, sizes_px[group].max(), cKDTree(boxes.xy[group], balanced_tree=False)) for group in groups]

    rows, columns = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
    second_groups = group_by_size(second)
    for first_indices, first_px, first_tree in group_by_size(first):
        for second_indices, second_px, second_tree in second_groups:
            if min(first_px, second_px) >= min_iou * max(first_px, second_px) / 2:
                radius_px = (first_px + second_px) / 2 * (1 - min_iou) / (1 + min_iou)
                pairs = first_tree.sparse_distance_matrix(second_tree, radius_px, p=np.inf, output_type="ndarray")
                rows.append(first_indices[pairs["i"]])
                columns.append(second_indices[pairs["j"]])
    return np.concatenate(rows), np.concatenate(columns)


def merge_truncated_boxes(boxes: Detections, tiles_xyxy: NDArray[np.int64]) -> Detections:
    """Merge the boxes of an animal that is larger than the tile overlap, and so is truncated in every tile.

    Two boxes from different tiles belong to one animal if they match after clipping to the tiles' intersection.
    """
    xyxy = boxes.xyxy
    truncated = np.flatnonzero((np.abs(xyxy - tiles_xyxy) < _TRUNCATION_TOLERANCE * np.tile(boxes.wh, 2)).any(axis=1))
    if not len(truncated):
        return boxes
    rows, second = _find_nearby_pairs(boxes[truncated], boxes, 0)
    first = truncated[rows]
    overlap_min_xy = np.maximum(tiles_xyxy[first, :2], tiles_xyxy[second, :2])
    overlap_max_xy = np.minimum(tiles_xyxy[first, 2:], tiles_xyxy[second, 2:])
    bounds = np.tile(overlap_min_xy, 2), np.tile(np.maximum(overlap_min_xy, overlap_max_xy), 2)
    is_match = box_iou(xyxy[first].clip(*bounds), xyxy[second].clip(*bounds)) > SEAM_IOU_THRESHOLD
    is_match &= (tiles_xyxy[first] != tiles_xyxy[second]).any(axis=1)
    first, second = first[is_match], second[is_match]

    groups = np.arange(len(boxes))  # the lowest index in each connected component
    while (groups[first] != groups[second]).any():
        np.minimum.at(groups, np.r_[first, second], groups[np.r_[second, first]])
    np.minimum.at(xyxy[:, :2], groups, boxes.xyxy[:, :2])
    np.maximum.at(xyxy[:, 2:], groups, boxes.xyxy[:, 2:])
    is_merged = np.bincount(groups, minlength=len(boxes))[:, None] > 1
    xy = np.where(is_merged, (xyxy[:, :2] + xyxy[:, 2:]) / 2, boxes.xy)
    wh = np.where(is_merged, xyxy[:, 2:] - xyxy[:, :2], boxes.wh)
    return replace(boxes, xy=xy, wh=wh)[np.unique(groups)]


def apply_oriented_nms(boxes: Detections, angles_rad: NDArray[np.float64], iou_threshold: float) -> _Indices:
    """Return the indices of the oriented boxes whose ProbIoU with every higher-score box is below `iou_threshold`.

    Unlike in greedy NMS, a suppressed box suppresses others ("Fast NMS"), as in the tools that train these models.

    Args:
        boxes: Their `wh` are along and across the axis at `angles_rad`.
    """
    order = np.argsort(-boxes.score, kind="stable")
    if iou_threshold >= 1:
        return order
    boxes = boxes[order]
    axes = np.column_stack([np.cos(angles_rad), np.sin(angles_rad)])[order]
    variances = np.maximum(boxes.wh, 1e-2) ** 2 / 12  # of a uniform distribution over the box
    covariances = (variances[:, 0] - variances[:, 1])[:, None, None] * axes[:, :, None] * axes[:, None, :]
    covariances += variances[:, 1, None, None] * np.eye(2)
    is_kept = np.ones(len(boxes), bool)
    for start in range(0, len(boxes), _ORIENTED_BLOCK_SIZE):  # which bounds the number of pairs in memory
        end = start + _ORIENTED_BLOCK_SIZE
        higher, lower = _find_nearby_pairs(boxes[:end], boxes[start:end], 0)
        higher, lower = higher[higher < lower + start], lower[higher < lower + start] + start
        overlaps = _compute_probiou(boxes.xy[higher] - boxes.xy[lower], covariances[higher], covariances[lower])
        is_kept[lower[overlaps >= iou_threshold]] = False
    return order[is_kept]


def _compute_probiou(
    offsets_xy: NDArray[np.float64], first: NDArray[np.float64], second: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return 1 minus the Hellinger distance of pairs of Gaussians with (N, 2, 2) covariances `first` and `second`."""

    def compute_determinants(matrices: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.maximum(matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] ** 2, 1e-12)

    mean = (first + second) / 2
    determinants = compute_determinants(mean)
    dx, dy = offsets_xy.T
    squared_mahalanobis = (mean[:, 1, 1] * dx**2 - 2 * mean[:, 0, 1] * dx * dy + mean[:, 0, 0] * dy**2) / determinants
    area_ratios = (compute_determinants(first) * compute_determinants(second)) ** 0.25 / np.sqrt(determinants)
    return np.asarray(1 - np.sqrt((1 - area_ratios * np.exp(-squared_mahalanobis / 8)).clip(0)))
