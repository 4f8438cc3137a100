"""Held-out detections, their weighted matches at each threshold, and the choice of the threshold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from edgecount.adaptation.features import FeatureMap
from edgecount.adaptation.folds import Folds
from edgecount.adaptation.graph import LinearHead
from edgecount.adaptation.head import predict_logits
from edgecount.adaptation.sampling import Scene
from edgecount.detection import expand_interior, get_decoder_class, merge_window_detections
from edgecount.evaluation import PointMatcher, get_match_radius_px
from edgecount.structures import Detections

THRESHOLD_LOGITS = np.arange(-50, 21) / 10
_SMOOTHING_STEPS = 2.5  # the counts of a few images are noisy functions of the threshold
_COUNT_ERROR_PENALTY = 0.25  # in F1, per unit of the total's relative error
# The head is calibrated by its loss, so the best threshold varies less between species than an estimate from 50 labels.
_PRIOR_LOGIT = -1.35
_PRIOR_WEIGHT = 4.0  # in F1 times labels, per squared logit


@dataclass(frozen=True)
class Matches:
    """Labels and detections as N items, whose weighted sums estimate the counts in the whole images.

    Attributes:
        labelled: (N,) the weight of a label; 0 for a detection.
        true_positives: (thresholds, N) the weight of a label that is detected.
        false_positives: (thresholds, N) the weight of a detection on known background.
    """

    scenes: NDArray[np.intp]
    folds: NDArray[np.intp]
    species: NDArray[np.int64]
    labelled: NDArray[np.float64]
    true_positives: NDArray[np.float32]
    false_positives: NDArray[np.float32]

    def __getitem__(self, mask: NDArray[np.bool_]) -> Matches:
        items = self.scenes[mask], self.folds[mask], self.species[mask], self.labelled[mask]
        return Matches(*items, self.true_positives[:, mask], self.false_positives[:, mask])

    def select_thresholds(self, indices: NDArray[np.intp] | int) -> Matches:
        """Return the matches at one threshold, given by its index in `THRESHOLD_LOGITS`, or at one for each item."""
        items = np.arange(len(self.labelled))
        rows = self.true_positives[indices, items][None], self.false_positives[indices, items][None]
        return Matches(self.scenes, self.folds, self.species, self.labelled, *rows)

    def sum_counts(self) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
        """Return the true positives and the detections at each threshold, and the labels."""
        true_positives = self.true_positives.sum(axis=1, dtype=np.float64)
        return true_positives, true_positives + self.false_positives.sum(axis=1), float(self.labelled.sum())


def detect_in_views(
    feature_maps: Sequence[FeatureMap], scenes: Sequence[Scene], heads: Sequence[LinearHead], folds: Folds | None = None
) -> list[Detections]:
    """Return each scene's peaks, in network pixels. With `folds`, a point is decoded by the head of its fold."""
    decoder = get_decoder_class("heatmap")([float(expit(THRESHOLD_LOGITS[0]))] * len(scenes[0].info.species))
    detections_by_scene = defaultdict(list)
    for feature_map in feature_maps:
        scene_index = feature_map.view.scene_index
        window = expand_interior(feature_map.view.window, scenes[scene_index].info)
        parts = []
        for fold in np.unique(folds.assign(scene_index, feature_map.get_cell_centres())) if folds else [0]:
            peaks = decoder.extract_candidates(predict_logits(heads[fold], feature_map), window)
            parts.append(peaks[folds.assign(scene_index, peaks.xy) == fold] if folds else peaks)
        detections_by_scene[scene_index].append(Detections.concatenate(parts))
    return [
        merge_window_detections(detections_by_scene[index], scene.info).select_within((0, 0, *scene.size_wh))
        if index in detections_by_scene
        else Detections.from_arrays()
        for index, scene in enumerate(scenes)
    ]


def match_detections(
    detections: Sequence[Detections], scenes: Sequence[Scene], folds: Folds, is_searched_only: bool
) -> Matches:
    """Match at every threshold. A detection that is neither near a label nor on known background is ignored.

    Args:
        is_searched_only: Also ignore the labels and the rejections outside the exhaustively labelled regions.
    """
    label_weights, detection_weights = [], []
    for scene, peaks in zip(scenes, detections, strict=True):
        is_scored = scene.is_searched(scene.labels.xy) | (not is_searched_only)
        label_weights.append(scene.get_point_weights(scene.labels.xy) * is_scored)
        is_known = scene.is_searched(peaks.xy) | (scene.is_rejected(peaks.xy) & (not is_searched_only))
        detection_weights.append(scene.get_point_weights(peaks.xy) * is_known)
    labelled = np.concatenate(label_weights)
    credits = labelled * np.concatenate([scene.is_proposed for scene in scenes])
    penalties = np.concatenate(detection_weights)
    labels = [scene.labels for scene in scenes]
    info = scenes[0].info
    matcher = PointMatcher(detections, labels, get_match_radius_px(info.animal_px) * info.input_scale)
    scores = Detections.concatenate(detections).score
    true_positives, false_positives = np.zeros((2, len(THRESHOLD_LOGITS), len(labelled) + len(scores)), np.float32)
    for row, threshold in enumerate(expit(THRESHOLD_LOGITS)):
        label_indices = matcher.match(scores >= threshold)
        matched = label_indices[label_indices >= 0]
        unmatched = np.flatnonzero(scores >= threshold)[label_indices < 0]
        true_positives[row, matched] = credits[matched]
        false_positives[row, len(labelled) + unmatched] = penalties[unmatched]
    items = [*enumerate(labels), *enumerate(detections)]
    matches = Matches(
        np.concatenate([np.full(len(points), index) for index, points in items]),
        np.concatenate([folds.assign(index, points.xy) for index, points in items]),
        np.concatenate([points.species for _, points in items]),
        np.r_[labelled, np.zeros(len(scores))],
        true_positives,
        false_positives,
    )
    return matches[np.r_[labelled, penalties] > 0]


def select_threshold(matches: Matches) -> int:
    """Return the index in `THRESHOLD_LOGITS` that best balances F1, the error of the total and a prior."""
    true_positives, detected, labelled = matches.sum_counts()
    true_positives, detected = gaussian_filter1d([true_positives, detected], _SMOOTHING_STEPS, mode="nearest")
    labelled = max(labelled, 1)
    utility = 2 * true_positives / (detected + labelled) - _COUNT_ERROR_PENALTY * np.abs(detected / labelled - 1)
    label_count = max(int(np.count_nonzero(matches.labelled)), 1)
    return int((utility - _PRIOR_WEIGHT / label_count * np.square(THRESHOLD_LOGITS - _PRIOR_LOGIT)).argmax())


def apply_held_out_thresholds(matches: Matches, fold_count: int) -> Matches:
    """Return each fold's matches at the threshold that the other folds select."""
    indices = np.array([select_threshold(matches[matches.folds != fold]) for fold in range(fold_count)])
    return matches.select_thresholds(indices[matches.folds])
