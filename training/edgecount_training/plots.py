"""Plots of a training run and of an evaluation."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scipy.spatial import cKDTree

from edgecount.datasets import LabelledImage
from edgecount.evaluation import Metrics, PointMatcher, detect_images
from edgecount.inference import Model, open_backend
from edgecount.media import read_image
from edgecount.structures import Detections, crop_image

_LABEL_COLOUR = "#00e5ff"
_DETECTION_COLOUR = "#ff2d95"
_LEGEND = "Blue rings are labels; pink dots and boxes are detections"
_ERROR_COLUMNS = 8
_MAX_ERRORS_PER_IMAGE = 2  # of each type, so that one bad image does not fill the plot


def plot_training_curves(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure((12, 3.5), layout="constrained")
    titles = {"loss": "Training loss", "f1": "Validation F1", "mae": "Validation MAE, animals per image"}
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.plot([row["minutes"] for row in history], [row[key] for row in history], marker="o")
        axes.set(title=title, xlabel="minutes")
        axes.grid(alpha=0.3)
    figure.savefig(path)


def plot_samples(model: Model, images: Sequence[LabelledImage], path: Path) -> None:
    """Plot the detections in six images with labels, from the lowest label count to the highest."""
    images = sorted((image for image in images if len(image.labels)), key=lambda image: len(image.labels))
    images = [images[index] for index in np.unique(np.linspace(0, len(images) - 1, 6).astype(int))]
    with closing(open_backend(model, "cpu")) as backend:
        detections_by_image = detect_images(model.info, backend, images, model.info.thresholds[backend.precision])
    figure = Figure((13.5, 9.6), layout="constrained")
    figure.suptitle(_LEGEND)
    for index, (image, detections) in enumerate(zip(images, detections_by_image, strict=True)):
        side_px = min(max(image.size_wh), 40 * (model.info.animal_px or 8))
        centre_xy = image.labels.xy[np.abs(image.labels.xy - np.median(image.labels.xy, axis=0)).sum(1).argmin()]
        centre_xy = centre_xy.clip(side_px / 2, np.subtract(image.size_wh, side_px / 2))
        axes = figure.add_subplot(2, 3, index + 1)
        _plot_crop(axes, image, detections, centre_xy, side_px)
        axes.set_title(f"Whole image: {len(image.labels)} labelled, {len(detections)} detected", fontsize=10)
    figure.savefig(path)


def plot_sweep(rows: Sequence[Metrics], thresholds: Sequence[float], path: Path) -> None:
    figure = Figure((11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    columns = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
    for key in ("precision", "recall", "f1"):
        left.plot(columns["threshold"], columns[key], label=key.capitalize())
    right.plot(columns["threshold"], 100 * columns["total_error"])
    right.set(ylabel="Error of the total, %", ylim=(-50, 50))
    for axes in (left, right):
        axes.set_xlabel("Threshold")
        axes.grid(alpha=0.3)
        axes.vlines(thresholds, 0, 1, "grey", "dashed", label="Model threshold", transform=axes.get_xaxis_transform())
    left.legend()
    figure.savefig(path)


def plot_worst_errors(
    images: Sequence[LabelledImage], detections_by_image: Sequence[Detections], radius_px: float, path: Path
) -> None:
    """Plot the false negatives that are farthest from any detection, and the false positives of highest score."""
    errors_by_type: dict[str, list[Detections]] = {"False negatives": [], "False positives": []}
    for image, detections in zip(images, detections_by_image, strict=True):
        matches = PointMatcher([detections], [image.labels], radius_px).match()
        missed = image.labels[~np.isin(np.arange(len(image.labels)), matches)]
        errors_by_type["False negatives"].append(replace(missed, score=cKDTree(detections.xy).query(missed.xy)[0]))
        errors_by_type["False positives"].append(detections[matches < 0])

    figure = Figure((2 * _ERROR_COLUMNS, 9.4), layout="constrained")
    figure.suptitle(f"{_LEGEND}. The error is at the centre of each crop")
    for subfigure, (title, by_image) in zip(np.asarray(figure.subfigures(2)), errors_by_type.items(), strict=True):
        worst_by_image = [errors[np.argsort(-errors.score)[:_MAX_ERRORS_PER_IMAGE]] for errors in by_image]
        image_indices = np.repeat(np.arange(len(images)), [len(errors) for errors in worst_by_image])
        errors = Detections.concatenate(worst_by_image)
        subfigure.suptitle(title if len(errors) else f"{title}: none", fontweight="bold")
        for index, row in enumerate(np.argsort(-errors.score, kind="stable")[: 2 * _ERROR_COLUMNS]):
            image = images[image_indices[row]]
            x, y = errors.xy[row]
            axes = subfigure.add_subplot(2, _ERROR_COLUMNS, index + 1)
            _plot_crop(axes, image, detections_by_image[image_indices[row]], (x, y), 12 * radius_px)
            axes.set_title(f"{image.path.name[-28:]}\n{x:.0f}, {y:.0f}", fontsize=7, parse_math=False)
    figure.savefig(path)


def _plot_crop(axes: Axes, image: LabelledImage, detections: Detections, centre_xy: Any, side_px: float) -> None:
    x0, y0, x1, y1 = (round(centre_xy[axis] + sign * side_px / 2) for sign in (-1, 1) for axis in (0, 1))
    labels = image.labels.select_within((x0, y0, x1, y1))
    detections = detections.select_within((x0, y0, x1, y1))
    axes.imshow(crop_image(read_image(image.path), (x0, y0, x1, y1)), extent=(x0, x1, y1, y0))
    axes.scatter(labels.xy[:, 0], labels.xy[:, 1], s=70, facecolors="none", edgecolors=_LABEL_COLOUR, linewidths=0.8)
    axes.scatter(detections.xy[:, 0], detections.xy[:, 1], s=7, color=_DETECTION_COLOUR)
    for corner_xy, (width, height) in zip(detections.xyxy[:, :2], detections.wh, strict=True):
        if np.isfinite(width):
            axes.add_patch(Rectangle(corner_xy, width, height, fill=False, color=_DETECTION_COLOUR, linewidth=0.6))
    axes.set(xlim=(x0, x1), ylim=(y1, y0), xticks=[], yticks=[])
