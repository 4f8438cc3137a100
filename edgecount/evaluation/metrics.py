"""Matching of detections to labels, and point, count and box metrics.

Arguments named `detections` and `labels` hold one element per image. Average precision is COCO's, without a limit on
the detections per image.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import cKDTree

from edgecount.structures import Detections, box_iou

Metrics = dict[str, float | None]  # None for an undefined metric, such as recall without labels

_MIN_MATCH_RADIUS_PX = 5.0  # the position error of a click
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_WIDTH_PX_BY_BIN = {"1-5": 5.5, "6-10": 10.5, "11-20": 20.5, "21-50": 50.5, "over 50": np.inf}


class PointMatcher:
    """Maximum bipartite matching. The candidate pairs are precomputed, so that matching at many thresholds is fast.

    Detection and label indices refer to the concatenation of all images.

    Args:
        detections: The detections of each image.
        labels: The labels of each image.
        radius_px: The maximum distance between a detection and a label of the same species.
    """

    def __init__(self, detections: Sequence[Detections], labels: Sequence[Detections], radius_px: float) -> None:
        detection_tree = _build_tree(detections, radius_px)
        label_tree = _build_tree(labels, radius_px)
        pairs = detection_tree.sparse_distance_matrix(label_tree, radius_px, output_type="ndarray")
        shape = (detection_tree.n, label_tree.n)
        self._adjacency = csr_matrix((np.ones(len(pairs)), (pairs["i"], pairs["j"])), shape=shape)

    def match(self, mask: NDArray[np.bool_] | None = None) -> NDArray[np.intp]:
        """Return the label index, or -1, of each detection that `mask` selects; by default of all."""
        adjacency = self._adjacency if mask is None else self._adjacency[mask]
        return np.asarray(maximum_bipartite_matching(adjacency, perm_type="column"), np.intp)


def _build_tree(points_by_image: Sequence[Detections], radius_px: float) -> cKDTree:
    """Build a 4-D tree in which points of different images or species are more than `radius_px` apart."""
    image_indices = np.repeat(np.arange(len(points_by_image)), [len(points) for points in points_by_image])
    points = Detections.concatenate(points_by_image)
    separation = 2 * radius_px + 1
    return cKDTree(np.column_stack([points.xy, image_indices * separation, points.species * separation]))


def is_far_from_labels(points: Detections, labels: Detections, distance_px: float) -> NDArray[np.bool_]:
    """Return an (N,) mask of the `points` that have no label of any species within `distance_px`."""
    return np.asarray(np.isinf(cKDTree(labels.xy).query(points.xy, distance_upper_bound=distance_px)[0]))


def get_match_radius_px(animal_px: float | None) -> float:
    """Return the default matching radius: a third of `animal_px`, and at least 5 px."""
    return max(_MIN_MATCH_RADIUS_PX, float(round((animal_px or 0) / 3)))


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _compute_precision_recall(match_count: int, detection_count: int, label_count: int) -> Metrics:
    return {
        "precision": _divide_or_none(match_count, detection_count),
        "recall": _divide_or_none(match_count, label_count),
        "f1": _divide_or_none(2 * match_count, detection_count + label_count),
    }


def compute_point_metrics(detections: Sequence[Detections], labels: Sequence[Detections], radius_px: float) -> Metrics:
    """Match detections to labels one to one, and compare their counts.

    Args:
        detections: The detections of each image.
        labels: The labels of each image, in the same pixel coordinates.
        radius_px: The maximum distance of a match.

    Returns:
        The metrics by name. `mae` and `rmse` are in animals per image. `total_error` is the signed error of the
        total count, as a fraction of the label count.
    """
    detection_counts = np.array([len(image_detections) for image_detections in detections])
    label_counts = np.array([len(image_labels) for image_labels in labels])
    count_errors = detection_counts - label_counts
    match_count = int((PointMatcher(detections, labels, radius_px).match() >= 0).sum())
    total_error = _divide_or_none(count_errors.sum(), label_counts.sum())
    return {
        "images": len(labels),
        "labelled": int(label_counts.sum()),
        "detected": int(detection_counts.sum()),
        "radius_px": radius_px,
        **_compute_precision_recall(match_count, detection_counts.sum(), label_counts.sum()),
        "mae": float(np.abs(count_errors).mean()),
        "rmse": float(np.sqrt(np.square(count_errors).mean())),
        "total_error": total_error,
        "counting_accuracy": None if total_error is None else 1 - abs(total_error),
    }


def sweep_thresholds(
    detections: Sequence[Detections], labels: Sequence[Detections], radius_px: float, thresholds: Sequence[float]
) -> list[Metrics]:
    """Compute the point metrics at each score threshold.

    Returns:
        One row per threshold, with the keys `threshold`, `precision`, `recall`, `f1` and `total_error`.
    """
    matcher = PointMatcher(detections, labels, radius_px)
    scores = Detections.concatenate(detections).score
    label_count = sum(map(len, labels))
    rows = []
    for threshold in thresholds:
        mask = scores >= threshold
        detection_count = int(mask.sum())
        metrics = _compute_precision_recall(int((matcher.match(mask) >= 0).sum()), detection_count, label_count)
        total_error = _divide_or_none(detection_count - label_count, label_count)
        rows.append({"threshold": threshold, **metrics, "total_error": total_error})
    return rows


def filter_by_species(detections: Sequence[Detections], species_index: int) -> list[Detections]:
    """Return each image's detections or labels of one species."""
    return [points[points.species == species_index] for points in detections]


def filter_by_score(detections: Sequence[Detections], thresholds: Sequence[float]) -> list[Detections]:
    """Return each image's detections whose score is at least the threshold of their species."""
    return [points[points.score >= np.asarray(thresholds)[points.species]] for points in detections]


def compute_average_precision(detections: Sequence[Detections], labels: Sequence[Detections]) -> Metrics:
    """Compute the mean average precision over the labelled species.

    Args:
        detections: The boxes of each image, down to a low score threshold.
        labels: The labelled boxes of each image.

    Returns:
        `map50` at IoU 0.5, and `map` over IoU 0.5 to 0.95. Both are None if there are no labels.
    """
    is_matched = np.concatenate([_match_boxes(*pair) >= 0 for pair in zip(detections, labels, strict=True)])
    boxes = Detections.concatenate(detections)
    order = np.argsort(-boxes.score, kind="stable")
    average_precisions = []  # (species, IoU threshold)
    for species, label_count in enumerate(np.bincount(Detections.concatenate(labels).species)):
        if label_count:
            true_positives = is_matched[order][boxes.species[order] == species].cumsum(axis=0)
            precision = true_positives / np.arange(1, len(true_positives) + 1)[:, None]
            envelope = np.vstack([np.maximum.accumulate(precision[::-1])[::-1], np.zeros(len(_IOU_THRESHOLDS))])
            ranks = [np.searchsorted(column / label_count, _RECALL_THRESHOLDS) for column in true_positives.T]
            average_precisions.append([envelope[rows, column].mean() for column, rows in enumerate(ranks)])
    if not average_precisions:
        return {"map50": None, "map": None}
    return {"map50": float(np.mean(average_precisions, axis=0)[0]), "map": float(np.mean(average_precisions))}


def compute_recall_by_width(detections: Sequence[Detections], labels: Sequence[Detections]) -> dict[str, Metrics]:
    """Return `labelled` and `recall` at IoU 0.5 for each box width bin of the YoloPd paper."""
    matches = [_match_boxes(*pair)[:, 0] for pair in zip(detections, labels, strict=True)]
    is_recalled = np.concatenate([np.isin(np.arange(len(labels[index])), row) for index, row in enumerate(matches)])
    bin_indices = np.searchsorted(list(_MAX_WIDTH_PX_BY_BIN.values()), Detections.concatenate(labels).wh[:, 0])
    masks = {name: bin_indices == index for index, name in enumerate(_MAX_WIDTH_PX_BY_BIN)}
    return {
        name: {"labelled": int(mask.sum()), "recall": _divide_or_none(is_recalled[mask].sum(), mask.sum())}
        for name, mask in masks.items()
    }


def _match_boxes(boxes: Detections, labels: Detections) -> NDArray[np.intp]:
    """Match greedily by descending score. Returns (box, IoU threshold) label indices, -1 where unmatched."""
    is_label_matched = np.zeros((len(labels), len(_IOU_THRESHOLDS)), bool)
    matches = np.full((len(boxes), len(_IOU_THRESHOLDS)), -1, np.intp)
    if not len(boxes) or not len(labels):
        return matches
    neighbours = cKDTree(labels.xy).query_ball_point(boxes.xy, boxes.wh.max(axis=1), p=np.inf, return_sorted=True)
    box_xyxy = boxes.xyxy
    label_xyxy = labels.xyxy
    for index in np.argsort(-boxes.score, kind="stable"):
        candidates = np.array(neighbours[index], np.intp)
        candidates = candidates[labels.species[candidates] == boxes.species[index]]
        if len(candidates):
            iou = np.where(is_label_matched[candidates], 0, box_iou(box_xyxy[index], label_xyxy[candidates])[:, None])
            columns = np.flatnonzero(iou.max(axis=0) >= _IOU_THRESHOLDS)
            matches[index, columns] = candidates[iou.argmax(axis=0)[columns]]
            is_label_matched[matches[index, columns], columns] = True
    return matches
