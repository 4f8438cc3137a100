"""Validation on a mixture: shared thresholds, the metrics of each labelled set, and false positives on background."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf, prod
from pathlib import Path

import cv2
import numpy as np

from edgecount.datasets import Dataset, LabelledImage
from edgecount.evaluation import Metrics, compute_point_metrics, detect_images, get_match_radius_px
from edgecount.inference import Backend, ModelInfo
from edgecount.media import read_image
from edgecount.structures import Detections, resize_image
from edgecount_training.data.mixture import Mixture, TrainingSet

_MAX_RESIZED_PIXELS = 100_000_000  # of each set; bounds the temporary files
_FALSE_POSITIVES_KEY = "false_positives_per_20mp"


@dataclass(frozen=True)
class ValidationSample:
    """Validation images of each set, resized to the mixture's animal size so that one threshold fit covers them all."""

    dataset: Dataset  # of the labelled sets; `train` fits the thresholds if `val` has only one fold
    labelled: list[tuple[TrainingSet, list[LabelledImage]]]
    backgrounds: list[tuple[TrainingSet, list[LabelledImage]]]
    is_complete: bool  # False if the time budget excluded a labelled image


class Validator:
    """Resized images are written to `directory`, because threshold fitting and export read images from files."""

    def __init__(self, mixture: Mixture, directory: Path) -> None:
        self._mixture = mixture
        self._directory = directory
        self._resized_by_path: dict[Path, LabelledImage] = {}

    def sample_images(self, max_pixels: float) -> ValidationSample:
        """Give each labelled set an equal part of `max_pixels`, and each background set as much as one of those."""
        mixture = self._mixture
        set_pixels = max_pixels / sum(bool(member.dataset.val) for member in mixture.labelled_sets)
        labelled, backgrounds = [], []
        train: list[LabelledImage] = []
        is_complete = True
        for member in mixture.sets:
            if not member.dataset.val:
                continue
            is_resized = any(mixture.get_scale_factor(member, image) != 1 for image in member.dataset.val)
            limit = _MAX_RESIZED_PIXELS if is_resized else inf
            images = mixture.sample_images(member, member.dataset.val, min(set_pixels, limit))
            resized = [self._resize_image(member, image) for image in images]
            if member.is_background:
                backgrounds.append((member, resized))
            else:
                labelled.append((member, resized))
                is_complete &= len(images) == len(mixture.sample_images(member, member.dataset.val, limit))
        val = tuple(chain.from_iterable(images for _, images in labelled))
        for member in mixture.labelled_sets:
            images = list(member.dataset.train)
            if any(mixture.get_scale_factor(member, image) != 1 for image in images):
                images = mixture.sample_images(member, images, 4 * prod(val[0].size_wh))
            train += [self._resize_image(member, image) for image in images]
        return ValidationSample(Dataset(mixture.species, tuple(train), val), labelled, backgrounds, is_complete)

    def score_sets(
        self,
        sample: ValidationSample,
        detections: Sequence[Detections],
        info: ModelInfo,
        backend: Backend,
        thresholds: Sequence[float],
    ) -> dict[str, Metrics]:
        """Return the metrics by set name. `detections` are those of `sample.dataset.val` at `thresholds`."""
        by_set = {}
        start = 0
        for member, images in sample.labelled:
            # The radius of the set's own pixels allows for its label noise, which resizing enlarges.
            factor = self._mixture.get_scale_factor(member)
            own_detections = [
                points.scale_coordinates(1 / factor) for points in detections[start : start + len(images)]
            ]
            own_labels = [image.labels.scale_coordinates(1 / factor) for image in images]
            by_set[member.name] = compute_point_metrics(
                own_detections, own_labels, get_match_radius_px(member.animal_px)
            )
            start += len(images)
        for member, images in sample.backgrounds:
            detection_count = sum(map(len, detect_images(info, backend, images, thresholds)))
            pixel_count = sum(prod(image.size_wh) for image in images) / self._mixture.get_scale_factor(member) ** 2
            by_set[member.name] = {"images": len(images), _FALSE_POSITIVES_KEY: 20e6 * detection_count / pixel_count}
        return by_set

    def _resize_image(self, member: TrainingSet, image: LabelledImage) -> LabelledImage:
        if (factor := self._mixture.get_scale_factor(member, image)) == 1:
            return image
        if image.path not in self._resized_by_path:
            pixels = resize_image(read_image(image.path), factor)
            path = self._directory / str(len(self._resized_by_path)) / f"{image.path.stem}.bmp"  # folds use the stem
            path.parent.mkdir()
            path.write_bytes(cv2.imencode(".bmp", pixels[..., ::-1])[1].tobytes())
            size_wh = pixels.shape[1], pixels.shape[0]
            labels = image.labels.scale_coordinates(np.divide(size_wh, image.size_wh))
            self._resized_by_path[image.path] = replace(image, path=path, size_wh=size_wh, labels=labels)
        return self._resized_by_path[image.path]


def average_set_metrics(by_set: dict[str, Metrics]) -> Metrics:
    """Return the unweighted means over the labelled sets; nothing for one set, whose cross-validated metrics stand."""
    rows = [metrics for metrics in by_set.values() if metrics.get("labelled")]
    keys = ("precision", "recall", "f1", "mae") if len(rows) > 1 else ()
    return {key: float(np.mean([metrics[key] or 0 for metrics in rows])) for key in keys}


def format_set_metrics(by_set: dict[str, Metrics]) -> list[str]:
    lines = []
    for name, metrics in by_set.items():
        if _FALSE_POSITIVES_KEY in metrics:
            text = f"{metrics[_FALSE_POSITIVES_KEY]:.1f} false positives per 20 MP"
        else:
            text = f"F1 {metrics['f1'] or 0:.3f} within {metrics['radius_px']:g} px"
            text += f", total {metrics['total_error'] or 0:+.1%}"
        lines.append(f"  {name}: {text}, on {metrics['images']} images")
    return lines
