"""Detection of duplicate labels: two boxes or points of one species on the same animal."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.structures import Detections, box_iou

# In real labels, a loose box that also covers a neighbour reaches an IoU of 0.7 with that neighbour's box.
_MIN_IOU = 0.75
# Equal boxes around animals that lie side by side reach 0.5.
_MIN_SHIFTED_IOU = 0.55
_MIN_AREA_RATIO = 0.8
_MIN_CONCENTRIC_IOU = 0.4
_MAX_CONCENTRIC_OFFSET = 0.1  # as a fraction of the larger box
_MIN_OFFSET_IOU = 0.05  # of two boxes whose centres are within the duplicate radius
_MIN_RADIUS_PX = 0.5
_MAX_RADIUS_PX = 4.0
_MAX_RADIUS_FRACTION = 0.25  # of the animal size, where that gives more than _MAX_RADIUS_PX
_MIN_SIGNIFICANT_PAIR_COUNT = 20
_GROUP_SPACING_PX = 1e9  # on a third axis, which separates images and species in one k-d tree


def find_duplicates(
    labels_by_image: Mapping[Path, Detections], notes: list[str], animal_px: float | None = None
) -> dict[Path, NDArray[np.bool_]]:
    """Find each label that repeats an earlier label of its image, and add a note if there is one.

    Args:
        labels_by_image: All labels of a data set or a flight, in pixels, by image.
        animal_px: The animal size, if known. Boxes supply it otherwise.

    Returns:
        For each image, a mask that is True at the duplicates.
    """
    labels = Detections.concatenate(list(labels_by_image.values()))
    label_counts = [len(image_labels) for image_labels in labels_by_image.values()]
    image_indices = np.repeat(np.arange(len(labels_by_image)), label_counts)
    is_duplicate = np.zeros(len(labels), bool)
    if len(labels) > 1:
        groups = image_indices * (labels.species.max() + 1) + labels.species
        for first, second in sorted(_find_duplicate_pairs(labels, groups, animal_px).tolist()):
            is_duplicate[second] |= not is_duplicate[first]
    if is_duplicate.any():
        affected = np.unique(image_indices[is_duplicate])
        notes.append(
            f"{is_duplicate.sum():,} duplicate labels in {len(affected):,} images are left out, "
            f"such as in {list(labels_by_image)[affected[0]].name}"
        )
    return dict(zip(labels_by_image, np.split(is_duplicate, np.cumsum(label_counts, dtype=int)[:-1]), strict=False))


def _find_duplicate_pairs(labels: Detections, groups: NDArray[np.int64], animal_px: float | None) -> NDArray[np.intp]:
    """Return (N, 2) label indices, the lower first."""
    box_sizes_px = labels.wh.max(axis=1)
    box_sizes_px = box_sizes_px[np.isfinite(box_sizes_px)]
    animal_px = float(np.median(box_sizes_px)) if len(box_sizes_px) else animal_px
    max_radius_px = max(_MAX_RADIUS_PX, _MAX_RADIUS_FRACTION * (animal_px or 0))

    points = np.column_stack([labels.xy, groups * _GROUP_SPACING_PX])
    large_size_px = np.percentile(box_sizes_px, 99) if len(box_sizes_px) else 0
    search_radius_px = max(3 * max_radius_px, (1 - _MIN_SHIFTED_IOU) * large_size_px)
    first, second = cKDTree(points).query_pairs(search_radius_px, output_type="ndarray").T
    distances_px = np.hypot(*(labels.xy[first] - labels.xy[second]).T)

    overlaps = box_iou(labels.xyxy[first], labels.xyxy[second])  # NaN if either label is a point
    is_duplicate = (distances_px <= _estimate_radius_px(distances_px, max_radius_px)) & ~(overlaps < _MIN_OFFSET_IOU)
    if _has_fitted_boxes(labels):
        first_wh, second_wh = labels.wh[first], labels.wh[second]
        offsets = np.hypot(*((labels.xy[first] - labels.xy[second]) / np.fmax(first_wh, second_wh)).T)
        area_ratios = first_wh.prod(axis=1) / second_wh.prod(axis=1)
        is_duplicate |= overlaps >= _MIN_IOU
        is_duplicate |= (overlaps >= _MIN_SHIFTED_IOU) & (np.fmin(area_ratios, 1 / area_ratios) >= _MIN_AREA_RATIO)
        is_duplicate |= (offsets <= _MAX_CONCENTRIC_OFFSET) & ~(overlaps < _MIN_CONCENTRIC_IOU)
    return np.column_stack([first[is_duplicate], second[is_duplicate]])


def _has_fitted_boxes(labels: Detections) -> bool:
    """Return False for points, and for boxes of one fixed size drawn around points, which may cover neighbours."""
    sizes_wh = labels.wh[np.isfinite(labels.wh[:, 0])]
    return bool(len(sizes_wh) and np.isclose(sizes_wh, np.median(sizes_wh, axis=0), rtol=0.01).all(axis=1).mean() < 0.5)


def _estimate_radius_px(pair_distances_px: NDArray[np.float64], max_radius_px: float) -> float:
    """Return the distance up to which pairs of labels are duplicates.

    Real neighbours become more frequent with distance: at least three times as many pairs lie between r and 2r as
    within r. Duplicates form a separate mode near zero. The radius is the upper end of that mode, if there is one.
    """
    radii_px = np.arange(_MIN_RADIUS_PX, max_radius_px + 1e-6, 0.125)
    within_r, within_2r, within_3r = np.searchsorted(np.sort(pair_distances_px), np.outer([1, 2, 3], radii_px), "right")
    excess = within_r - (within_2r - within_r)
    # A few pairs can be close by chance, so they need a wider gap.
    is_mode = (excess >= _MIN_SIGNIFICANT_PAIR_COUNT) | (within_r > within_3r - within_r)
    return float(radii_px[np.where(is_mode, excess, 0).argmax()])
