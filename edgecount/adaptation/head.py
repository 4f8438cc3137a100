"""The adapted head: a convex, L2-regularized correction of the parent's logits, and a linear species classifier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.spatial import cKDTree
from scipy.special import expit, log_softmax

from edgecount.adaptation.features import FeatureMap
from edgecount.adaptation.folds import Folds
from edgecount.adaptation.graph import SPECIES_LOGIT_SCALE, LinearHead
from edgecount.adaptation.sampling import Scene, View, get_network_animal_px, has_decisions

Matrix = NDArray[np.float32]

# In animal lengths.
_TARGET_SIGMA = 0.22
_CENTRE_RADIUS = 0.3  # the cells that train the species classifier
_SURROUND_RADIUS = 0.9  # the cells that teach the head to separate neighbours
_KNOWN_RADIUS = 0.4  # around a label outside the searched regions

_SAMPLE_COUNT = 16_000
_L2_WEIGHT = 0.5  # divided by the number of labels, as for a Gaussian prior
_L2_LABEL_COUNTS = (12, 120)  # the limits of that number
_SPECIES_L2_WEIGHT = 0.002
_MAX_ITERATIONS = 60
# Standardized features are multiplied by these factors, which set the prior's width for each group.
_TOKEN_FACTOR = 0.1
_HIDDEN_FACTOR = 0.5
_MAX_BACKGROUND_WEIGHT = 8.0
_UNKNOWN_WEIGHT = 0.2  # of a cell without ground truth, whose target is the parent's score


@dataclass(frozen=True)
class CellSamples:
    """N heat map cells. `features` are the tokens, the hidden channels and the parent's logit, in that order."""

    features: Matrix
    targets: Matrix
    weights: Matrix
    species: NDArray[np.int64]  # -1 unless the cell is at the centre of an animal
    folds: NDArray[np.intp]
    token_count: int
    label_count: int  # of the distinct labels in the sampled windows


def sample_cells(
    feature_maps: Sequence[FeatureMap], scenes: Sequence[Scene], folds: Folds, rng: np.random.Generator
) -> CellSamples:
    """Draw cells by importance sampling: most are near an animal, or have a high score in the parent's heat map."""

    def measure_cells(feature_map: FeatureMap) -> tuple[NDArray[np.float64], NDArray[np.intp], NDArray[np.float64]]:
        """Return each cell's distance to the nearest label in animal lengths, that label, and the cell's priority."""
        view = feature_map.view
        scene = scenes[view.scene_index]
        xy = feature_map.get_cell_centres()
        animal_px = get_network_animal_px(scene.info)
        distances_px, nearest = cKDTree(scene.labels.xy * view.zoom).query(xy, distance_upper_bound=animal_px)
        distances = distances_px / animal_px
        priorities = _compute_targets(distances) + 0.25 * (distances < _SURROUND_RADIUS) + 0.04
        priorities += 0.5 * expit(feature_map.logits.ravel() + 1)
        is_interior = ((xy >= view.window.interior_xyxy[:2]) & (xy < view.window.interior_xyxy[2:])).all(axis=1)
        return distances, nearest, priorities * is_interior

    measurements = list(map(measure_cells, feature_maps))
    view_weights = _compute_view_weights([feature_map.view for feature_map in feature_maps], scenes)
    factor = _SAMPLE_COUNT / sum(priorities.sum() for *_, priorities in measurements)
    parts = []
    for feature_map, (distances, nearest, priorities) in zip(feature_maps, measurements, strict=True):
        view = feature_map.view
        scene = scenes[view.scene_index]
        cells = np.flatnonzero(rng.random(len(priorities)) < factor * priorities)
        xy = feature_map.get_cell_centres()[cells] / view.zoom
        distances = distances[cells]
        is_known = scene.is_searched(xy) | scene.is_rejected(xy) | (distances < _KNOWN_RADIUS)
        targets = _compute_targets(distances)
        targets = np.where(is_known, targets, np.maximum(targets, expit(feature_map.logits.ravel()[cells])))
        weights = (
            view_weights[view] * np.where(is_known, 1, _UNKNOWN_WEIGHT) / np.minimum(factor * priorities[cells], 1)
        )
        species = np.where(distances < _CENTRE_RADIUS, np.r_[scene.labels.species, -1][nearest[cells]], -1)
        parts.append(
            (_gather_features(feature_map, cells), targets, weights, species, folds.assign(view.scene_index, xy))
        )
    features, targets, weights, species, fold_indices = map(np.concatenate, zip(*parts, strict=True))
    token_count = feature_maps[0].tokens.shape[2]
    label_count = sum(np.count_nonzero(scene.get_point_weights(scene.labels.xy)) for scene in scenes)
    return CellSamples(
        features, targets.astype("f"), weights.astype("f"), species, fold_indices, token_count, int(label_count)
    )


def _compute_view_weights(views: Sequence[View], scenes: Sequence[Scene]) -> dict[View, float]:
    """Restore the ratio of background to animals, which sampling and augmentation reduce, up to a limit."""
    view_counts = Counter((view.scene_index, view.window_index) for view in views)
    weights = {
        view: scenes[view.scene_index].weights[view.window_index] / view_counts[view.scene_index, view.window_index]
        for view in views
    }
    labelled_weight = np.mean([weights[view] for view in views if has_decisions(view, scenes)])
    return {
        view: 1.0 if has_decisions(view, scenes) else min(float(weight / labelled_weight), _MAX_BACKGROUND_WEIGHT)
        for view, weight in weights.items()
    }


def _compute_targets(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.exp(-0.5 * np.square(distances / _TARGET_SIGMA)))


def _gather_features(feature_map: FeatureMap, cells: NDArray[np.intp]) -> Matrix:
    """Interpolate the tokens bilinearly at the `cells`, as the graph's Resize does."""
    tokens = feature_map.tokens
    rows, columns = np.divmod(cells, feature_map.logits.shape[1])
    ratio = tokens.shape[0] / feature_map.logits.shape[0]
    y = ((rows + 0.5) * ratio - 0.5).clip(0, tokens.shape[0] - 1)
    x = ((columns + 0.5) * ratio - 0.5).clip(0, tokens.shape[1] - 1)
    interpolated = sum(
        tokens[token_rows.astype(int), token_columns.astype(int)] * (row_weights * column_weights).astype("f")[:, None]
        for token_rows, row_weights in ((np.floor(y), 1 - y % 1), (np.ceil(y), y % 1))
        for token_columns, column_weights in ((np.floor(x), 1 - x % 1), (np.ceil(x), x % 1))
    )
    return np.column_stack([interpolated, feature_map.hidden[rows, columns], feature_map.logits[rows, columns]])


def fit_heads(samples: CellSamples, species_count: int, fold_count: int) -> list[LinearHead]:
    """Return one head for each held-out fold, followed by the head that is trained on all folds."""
    mean = samples.features.mean(axis=0)
    factors = np.where(np.arange(len(mean)) < samples.token_count, _TOKEN_FACTOR, _HIDDEN_FACTOR).astype("f")
    factors /= samples.features.std(axis=0) + 0.01
    design = np.column_stack([(samples.features - mean) * factors, np.ones(len(samples.targets), "f")])
    is_training = samples.folds[:, None] != np.arange(fold_count + 1)

    solutions = _fit_objectness(design, samples, is_training)[:, :, None]
    if species_count > 1:
        species_solutions = _fit_species(design, samples, is_training, species_count)
        solutions = np.concatenate([solutions, species_solutions], axis=2)
    heads = []
    for solution in solutions.transpose(1, 0, 2):
        weights = solution[:-1] * factors[:, None]
        bias = solution[-1] - mean @ weights
        weights[-1, 0] += 1  # the solution is a correction of the parent's logit
        heads.append(LinearHead(weights[: samples.token_count], weights[samples.token_count : -1], weights[-1], bias))
    return heads


def _fit_objectness(design: Matrix, samples: CellSamples, is_training: NDArray[np.bool_]) -> Matrix:
    """Minimize the binary cross-entropy with Gaussian targets, per unit of target mass."""
    targets = samples.targets[:, None]
    weights = samples.weights[:, None] * is_training
    weights /= np.maximum((weights * targets).sum(axis=0), 1)

    def compute_loss(corrections: Matrix) -> tuple[float, Matrix]:
        logits = corrections + samples.features[:, -1:]
        loss = (weights * (np.logaddexp(0, logits) - targets * logits)).sum(dtype=np.float64)
        return float(loss), weights * (expit(logits) - targets)

    l2_weight = _L2_WEIGHT / float(np.clip(samples.label_count, *_L2_LABEL_COUNTS))
    return _minimize_regularized(design, is_training.shape[1], compute_loss, l2_weight)


def _fit_species(design: Matrix, samples: CellSamples, is_training: NDArray[np.bool_], species_count: int) -> Matrix:
    """Fit a softmax classifier to the animals' centres. Returns (features, heads, species)."""
    is_centre = samples.species >= 0
    one_hot = np.eye(species_count, dtype="f")[samples.species[is_centre]][:, None, :]
    weights = is_training[is_centre].astype("f")[:, :, None]
    weights /= np.maximum(weights.sum(axis=0), 1)
    shape = (is_training.shape[1], species_count)

    def compute_loss(logits: Matrix) -> tuple[float, Matrix]:
        log_scores = log_softmax(logits.reshape(-1, *shape), axis=2)
        loss = -(weights * one_hot * log_scores).sum(dtype=np.float64)
        return float(loss), (weights * (np.exp(log_scores) - one_hot)).reshape(logits.shape)

    solution = _minimize_regularized(design[is_centre], shape[0] * shape[1], compute_loss, _SPECIES_L2_WEIGHT)
    return solution.reshape(-1, *shape)


def _minimize_regularized(
    design: Matrix, output_count: int, compute_loss: Callable[[Matrix], tuple[float, Matrix]], l2_weight: float
) -> Matrix:
    """Minimize `compute_loss(design @ solution)`, which also returns its gradient. The last row is a free intercept.

    All heads are solved at once, because reading `design` from memory takes most of the time.
    """
    penalties = np.r_[np.full(design.shape[1] - 1, l2_weight), 1e-6][:, None]

    def evaluate(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        solution = parameters.reshape(-1, output_count)
        loss, output_gradient = compute_loss(design @ solution.astype("f"))
        gradient = (output_gradient.T @ design).T + 2 * penalties * solution
        return loss + float((penalties * solution**2).sum()), gradient.ravel()

    initial = np.zeros(design.shape[1] * output_count)
    result = minimize(evaluate, initial, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS})
    return np.asarray(result.x.reshape(-1, output_count), np.float32)


def shift_head(head: LinearHead, offset: float) -> LinearHead:
    """Return `head` with `offset` added to the logits of every species."""
    bias = head.bias.copy()
    bias[0] += offset
    return replace(head, bias=bias)


def predict_logits(head: LinearHead, feature_map: FeatureMap) -> Matrix:
    """Return the (species, height, width) output of the graph that `attach_head` builds."""
    height, width = feature_map.logits.shape
    coarse = feature_map.tokens.astype("f") @ head.token_weights
    maps = feature_map.hidden.astype("f") @ head.hidden_weights + feature_map.logits[..., None] * head.logit_weights
    ones = np.ones((height, width), "f")
    cell_counts = cv2.boxFilter(ones, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)
    planes = []
    for index, bias in enumerate(head.bias):
        plane = cv2.resize(np.ascontiguousarray(coarse[..., index]), (width, height)) + maps[..., index] + bias
        planes.append(cv2.boxFilter(plane, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT) / cell_counts)
    objectness, *species = planes
    return np.asarray(objectness + SPECIES_LOGIT_SCALE * np.array(species) if species else objectness[None], np.float32)
