"""Threshold fitting and cross-validation on labelled images, with the `Detector` that `count` uses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from edgecount.datasets import LabelledImage, infer_source_names, merge_overlapping_sources, sample_within_pixel_budget
from edgecount.detection import DensityDecoder, Detector, Tile, get_decoder_class
from edgecount.evaluation.metrics import (
    Metrics,
    compute_point_metrics,
    filter_by_score,
    filter_by_species,
    get_match_radius_px,
    is_far_from_labels,
    sweep_thresholds,
)
from edgecount.inference import Backend, ModelInfo
from edgecount.media import read_image
from edgecount.structures import Detections, resize_image

SWEEP_THRESHOLDS = tuple(np.arange(2, 99) / 100)
_MIN_THRESHOLD = 0.02
_MAX_COUNT_BIAS = 0.025  # as a fraction of the label count
_COUNT_BIAS_PENALTY = 0.15  # in F1, per unit of `total_error`
_DENSITY_LEVELS = np.geomspace(1e-6, 1, 601)  # animals per cell
_BIN_EDGES = np.r_[0, _DENSITY_LEVELS, np.inf]
_BACKGROUND_QUANTILE = 0.9
_MAX_IMAGE_THREADS = 4


def detect_images(
    info: ModelInfo, backend: Backend, images: Sequence[LabelledImage], thresholds: Sequence[float], scale: float = 1.0
) -> list[Detections]:
    """Run a model on images.

    Args:
        thresholds: One per species.
        scale: Resize each image by this factor first, which the detector reverts. This simulates another GSD.

    Returns:
        The detections of each image, in its original pixel coordinates.
    """

    def detect_image(image: LabelledImage) -> Detections:
        return detector.detect(resize_image(read_image(image.path), scale), 1 / scale).scale_coordinates(1 / scale)

    thread_count = min(backend.worker_count, _MAX_IMAGE_THREADS)
    with Detector(info, backend, thresholds) as detector, ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(detect_image, images))


class ThresholdFitter:
    """Runs a model once over labelled images, and then fits its thresholds on any subset of them."""

    def __init__(self, info: ModelInfo, backend: Backend, images: Sequence[LabelledImage]) -> None:
        self.info = info
        self.backend = backend
        self.images = images
        self._decoder_class = get_decoder_class(info.family)
        if self._decoder_class.has_scores:
            self._candidates = detect_images(info, backend, images, [_MIN_THRESHOLD] * len(info.species))
        else:
            self._histograms = _measure_density_histograms(info, backend, images)

    def fit(self, indices: Sequence[int] | None = None, should_match_count: bool = False) -> tuple[float, ...]:
        """Fit one threshold per species. A species without labels in the images keeps the model's threshold.

        Args:
            indices: The images to fit on; by default all.
            should_match_count: Make the detection count equal the label count, regardless of F1.
        """
        indices = range(len(self.images)) if indices is None else indices
        labels = [self.images[index].labels for index in indices]
        if not self._decoder_class.has_scores:
            return _fit_density_floors(self.info, self._histograms[list(indices)].sum(axis=0), labels)
        candidates = [self._candidates[index] for index in indices]
        radius_px = get_match_radius_px(self.info.animal_px)
        fit = partial(_fit_unbiased_count, max_bias=0 if should_match_count else _MAX_COUNT_BIAS)
        thresholds = list(self.info.thresholds["fp32"])
        for species in np.unique(Detections.concatenate(labels).species):
            species_labels = filter_by_species(labels, species)
            thresholds[species] = fit(filter_by_species(candidates, species), species_labels, radius_px)
        return tuple(thresholds)

    def detect(self, thresholds: Sequence[float], indices: Sequence[int] | None = None) -> list[Detections]:
        """Return the detections at `thresholds` in the images with these `indices`; by default in all."""
        indices = range(len(self.images)) if indices is None else indices
        if self._decoder_class.has_scores:
            return filter_by_score([self._candidates[index] for index in indices], thresholds)
        return detect_images(self.info, self.backend, [self.images[index] for index in indices], thresholds)


def _fit_unbiased_count(
    candidates: Sequence[Detections], labels: Sequence[Detections], radius_px: float, max_bias: float
) -> float:
    """Return the threshold at which false negatives and false positives cancel.

    The count may deviate by the fraction `max_bias` if F1 gains more than the penalty. That avoids adding false
    positives only to compensate for animals that are not visible.
    """
    label_count = sum(map(len, labels))
    scores = np.sort(Detections.concatenate(candidates).score)[::-1]
    scores = np.r_[scores, np.full(2 * label_count + 1, _MIN_THRESHOLD)]
    counts = label_count + np.trunc(label_count * np.linspace(-max_bias, max_bias, 21)).astype(int)
    thresholds = np.minimum(np.unique(scores[counts - 1] + scores[counts]) / 2, 0.999)
    rows = sweep_thresholds(candidates, labels, radius_px, thresholds.tolist())
    best_row = max(rows, key=lambda row: (row["f1"] or 0) - _COUNT_BIAS_PENALTY * abs(row["total_error"] or 0))
    return best_row["threshold"] or _MIN_THRESHOLD


def _measure_density_histograms(
    info: ModelInfo, backend: Backend, images: Sequence[LabelledImage]
) -> NDArray[np.float64]:
    """Return (image, species, 2, density level): the density mass, and the count of sampled background cells."""
    decoder = DensityDecoder([0.0] * len(info.species))

    def measure_tile(image: LabelledImage, density: NDArray[np.float32], tile: Tile) -> NDArray[np.float64]:
        stride = (tile.xyxy[2] - tile.xyxy[0]) // density.shape[2]
        rows, columns = np.mgrid[: density.shape[1] : 4, : density.shape[2] : 4].reshape(2, -1)
        samples = Detections.from_arrays((np.column_stack([columns, rows]) * stride + tile.xyxy[:2]) / info.input_scale)
        is_background = is_far_from_labels(samples, image.labels, 10 * get_match_radius_px(info.animal_px))
        is_background &= (samples.xy < image.size_wh).all(axis=1)
        histograms = []
        for cells, plane in zip(decoder.extract_candidates(density, tile), density, strict=True):
            mass = cells.mass.astype(float)
            background_counts = np.histogram(plane[rows, columns][is_background], _BIN_EDGES)[0]
            histograms.append([np.histogram(mass, _BIN_EDGES, weights=mass)[0], background_counts])
        return np.array(histograms)

    def measure_image(image: LabelledImage) -> NDArray[np.float64]:
        return np.asarray(sum(detector.map_tiles(read_image(image.path), 1, partial(measure_tile, image))[0]))

    thread_count = min(backend.worker_count, _MAX_IMAGE_THREADS)
    with Detector(info, backend, [1.0] * len(info.species)) as detector, ThreadPoolExecutor(thread_count) as pool:
        return np.array(list(pool.map(measure_image, images)))


def _fit_density_floors(
    info: ModelInfo, histograms: NDArray[np.float64], labels: Sequence[Detections]
) -> tuple[float, ...]:
    """Return the floors at which the integrals equal the label counts, but at least twice the background level."""
    label_counts = np.bincount(Detections.concatenate(labels).species, minlength=len(info.species))
    floors = []
    for (mass, background), label_count, default in zip(histograms, label_counts, info.thresholds["fp32"], strict=True):
        integral_by_floor = mass[::-1].cumsum()[::-1][1:]
        background_level = _BIN_EDGES[np.searchsorted(background.cumsum(), _BACKGROUND_QUANTILE * background.sum())]
        unbiased_floor = _DENSITY_LEVELS[np.abs(integral_by_floor - label_count).argmin()] if label_count else default
        floors.append(float(max(unbiased_floor, 2 * background_level)))
    return tuple(floors)


def split_folds(images: Sequence[LabelledImage]) -> list[list[int]]:
    """Return the image indices of two folds with similar label counts, or of one if only one image has labels.

    Tiles of one source image, and overlapping photos, are in the same fold unless the other would have no labels.
    """
    label_counts = np.array([len(image.labels) for image in images])
    sources = merge_overlapping_sources(images, infer_source_names([image.path for image in images]))
    groups = np.unique(sources, return_inverse=True)[1]
    if len(set(groups[label_counts > 0])) < 2:
        groups = np.arange(len(images))
    group_counts = np.bincount(groups, label_counts)
    if np.count_nonzero(group_counts) < 2:
        return [list(range(len(images)))]
    folds: list[list[int]] = [[], []]
    for group in np.argsort(-group_counts, kind="stable"):
        smaller_fold = min(folds, key=lambda fold: label_counts[fold].sum() if group_counts[group] else len(fold))
        smaller_fold.extend(np.flatnonzero(groups == group).tolist())
    return folds


def cross_validate(fitter: ThresholdFitter, training_images: Sequence[LabelledImage]) -> Metrics:
    """Evaluate each fold of the fitter's images at the thresholds of the other fold.

    Args:
        fitter: The model and the validation images.
        training_images: A sample of these fits the thresholds if the validation images form only one fold.

    Returns:
        The metrics of `compute_point_metrics`, and the number of `folds`. The count errors of two folds cancel by
        construction, so `total_error` is that of the worse fold.
    """
    folds = split_folds(fitter.images)
    if len(folds) == 2:
        thresholds = [fitter.fit(fold) for fold in reversed(folds)]
    else:
        sample = sample_within_pixel_budget(training_images, 4 * sum(prod(image.size_wh) for image in fitter.images))
        thresholds = [ThresholdFitter(fitter.info, fitter.backend, sample).fit()]
    detections = []
    labels = []
    total_errors = []
    for fold, fold_thresholds in zip(folds, thresholds, strict=True):
        fold_detections = fitter.detect(fold_thresholds, fold)
        fold_labels = [fitter.images[index].labels for index in fold]
        total_errors.append(sum(map(len, fold_detections)) / sum(map(len, fold_labels)) - 1)
        detections += fold_detections
        labels += fold_labels
    total_error = max(total_errors, key=abs)
    metrics = compute_point_metrics(detections, labels, get_match_radius_px(fitter.info.animal_px))
    return metrics | {"total_error": total_error, "counting_accuracy": 1 - abs(total_error), "folds": len(folds)}
