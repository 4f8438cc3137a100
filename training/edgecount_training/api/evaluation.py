"""`evaluate`: a model's metrics on labelled images, with the scale selection and the detector that `count` uses."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache
from operator import le
from typing import Any

import cv2
import numpy as np

from edgecount import evaluation
from edgecount.datasets import Dataset, load_validation_dataset
from edgecount.detection import Detector, ImageScale, check_scale_options, get_decoder_class, select_scale
from edgecount.evaluation import SWEEP_THRESHOLDS, Metrics, compute_point_metrics, filter_by_score, filter_by_species
from edgecount.inference import ModelInfo, load_model, open_backend
from edgecount.options import EvaluateOptions, accept_options
from edgecount.pipeline import create_scale_estimator
from edgecount.sources import ImageRegion, ImageSource, get_recorded_gsd_m
from edgecount.structures import Detections, Frame
from edgecount.utils import SILENT_PROGRESS, Progress, check_outputs, map_ordered, record_outputs
from edgecount_training.data.mixture import reindex_species

_BLUR_KERNELS_PX = (3, 5, 7)
_ERRORS_PLOT_NAME = "worst.png"
_SWEEP_PLOT_NAME = "sweep.png"
_MIN_BOX_SCORE = 0.005  # of the candidates for average precision


@dataclass(frozen=True)
class EvaluationResult:
    """A model's metrics on labelled images. A metric that is undefined is None.

    Attributes:
        metrics: `images`, `labelled`, `detected`, `radius_px`, `precision`, `recall`, `f1`, `mae` and `rmse` (animals
            per image), `total_error` (a signed fraction) and `counting_accuracy`. Also `map50` and `map` for a box
            model on box labels.
        by_species: The point metrics of each species.
        by_width: For a box model on box labels, `labelled` and `recall` by box width in pixels.
        by_blur: With `blur`, the point metrics by Gaussian kernel size in pixels.
        frames_by_scale: The number of images by scale status.
        backend: The backend's name and precision.
        is_fitted: The model's thresholds were fitted on these images, so `total_error` is biased toward zero.
        held_out: In that case, the cross-validated metrics that the model file stores.
        no_entry_image_count: The images that no label file mentions, which count as empty.
    """

    metrics: Metrics
    by_species: dict[str, Metrics]
    by_width: dict[str, Metrics]
    by_blur: dict[int, Metrics]
    frames_by_scale: dict[str, int]
    backend: str
    is_fitted: bool
    held_out: Metrics | None
    no_entry_image_count: int

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `edgecount eval --json` prints. The field names are its keys."""
        values = asdict(self)
        return {**values.pop("metrics"), **values}


@accept_options(EvaluateOptions)
def evaluate(options: EvaluateOptions, *, progress: Progress = SILENT_PROGRESS) -> EvaluationResult:
    """Compare a model's detections with labels. This needs no torch.

    Args:
        progress: Receives the number of processed images and messages.

    Returns:
        The point, count and box metrics.

    Raises:
        InputError: An option, the model or a label is invalid, or a plot would overwrite another file.
    """
    if options.out:
        check_outputs(options.out, [_ERRORS_PLOT_NAME, _SWEEP_PLOT_NAME], "eval")
    model = load_model(options.model)
    info = model.info.override_threshold(options.threshold)
    check_scale_options(info, options.animal_px, options.gsd_cm, options.animal_m)
    dataset = replace(load_validation_dataset(options.data), train=())
    if info.is_general and len(info.species) == 1:
        dataset = reindex_species(dataset, info.species, info.species * len(dataset.species))
    dataset = dataset.align_species(info.species)
    for line in dataset.describe():
        progress.note(line)
    labels = [image.labels for image in dataset.val]
    decoder_class = get_decoder_class(info.family)

    with closing(open_backend(model, options.backend, progress)) as backend:
        thresholds = info.thresholds[backend.precision]
        candidate_thresholds = thresholds
        if decoder_class.has_scores:
            min_score = _MIN_BOX_SCORE if decoder_class.has_boxes else SWEEP_THRESHOLDS[0]
            candidate_thresholds = tuple(min(threshold, min_score) for threshold in thresholds)
        with Detector(info, backend, candidate_thresholds) as detector:
            candidates, scales = _detect_dataset(detector, model.info, dataset, options, 0, progress)
        radius_px = options.radius or evaluation.get_match_radius_px(_select_animal_px(info, options, scales))
        by_blur = {}
        with Detector(info, backend) as detector:
            for kernel_px in _BLUR_KERNELS_PX if options.blur else ():
                detections, _ = _detect_dataset(detector, model.info, dataset, options, kernel_px, progress)
                by_blur[kernel_px] = compute_point_metrics(detections, labels, radius_px)

    detections = filter_by_score(candidates, thresholds) if decoder_class.has_scores else candidates
    metrics = compute_point_metrics(detections, labels, radius_px)
    by_width = {}
    if decoder_class.has_boxes and all(np.isfinite(image_labels.wh).all() for image_labels in labels):
        metrics |= evaluation.compute_average_precision(candidates, labels)
        by_width = evaluation.compute_recall_by_width(detections, labels)
    by_species = {
        name: compute_point_metrics(filter_by_species(detections, index), filter_by_species(labels, index), radius_px)
        for index, name in enumerate(dataset.species)
    }
    if options.out:
        from edgecount_training.plots import plot_sweep, plot_worst_errors  # matplotlib is slow to import

        with record_outputs(options.out, [_ERRORS_PLOT_NAME, _SWEEP_PLOT_NAME], "eval"):
            plot_worst_errors(dataset.val, detections, radius_px, options.out / _ERRORS_PLOT_NAME)
            if decoder_class.has_scores:
                rows = evaluation.sweep_thresholds(candidates, labels, radius_px, SWEEP_THRESHOLDS)
                plot_sweep(rows, thresholds, options.out / _SWEEP_PLOT_NAME)
    # The model file identifies its validation images only by their number and their label count.
    fp32_metrics = info.validation.get("fp32", {})
    is_fitted = options.threshold is None and all(
        fp32_metrics.get(key) == metrics[key] for key in ("images", "labelled")
    )
    stored_metrics = info.validation.get(backend.precision) or fp32_metrics
    held_out = stored_metrics if is_fitted and "folds" in stored_metrics else None
    backend_name = f"{backend.name} {backend.precision.upper()}"
    frames_by_scale: dict[str, int] = dict(Counter(scale.status for scale in scales))
    return EvaluationResult(
        metrics,
        by_species,
        by_width,
        by_blur,
        frames_by_scale,
        backend_name,
        is_fitted,
        held_out,
        dataset.no_entry_image_count,
    )


def _select_animal_px(info: ModelInfo, options: EvaluateOptions, scales: Sequence[ImageScale]) -> float | None:
    """Return the size that sets the match radius. A general model's own size says nothing about these images."""
    sizes_px = [scale.animal_px for scale in scales if scale.animal_px]
    if sizes_px and (info.is_general or options.animal_m):
        return float(np.median(sizes_px))
    return options.animal_px or info.animal_px


def _detect_dataset(
    detector: Detector,
    model_info: ModelInfo,
    dataset: Dataset,
    options: EvaluateOptions,
    blur_px: int,
    progress: Progress,
) -> tuple[list[Detections], list[ImageScale]]:
    """Return the detections and the scale of each validation image."""
    source = ImageSource([ImageRegion(image.path) for image in dataset.val])

    def detect_frame(frame: Frame) -> tuple[Detections, ImageScale]:
        pixels = frame.load()
        if blur_px:
            pixels = np.asarray(cv2.GaussianBlur(pixels, (blur_px, blur_px), 0))
            frame = replace(frame, load=pixels.copy)  # keeps the blurred pixels out of the scale estimator's sample
        gsd_m = options.gsd_m or get_recorded_gsd_m(frame)
        scale = select_scale(detector.info, options.animal_px, gsd_m, options.animal_m)
        detect_candidates = cache(lambda scale_factor: detector.detect(pixels, scale_factor))

        def detect_at_scale(_: object, scale: ImageScale) -> Detections:
            candidates = detect_candidates(scale.scale_factor)
            if detector.thresholds == default_detector.thresholds:
                return candidates
            if all(map(le, detector.thresholds, default_detector.thresholds)):
                return filter_by_score([candidates], default_detector.thresholds)[0]
            return default_detector.detect(pixels, scale.scale_factor)

        if scale.status == "unknown":
            _, scale = estimator.detect_frame(frame, pixels, gsd_m, detect_at_scale)
        return detect_candidates(scale.scale_factor), scale

    detections = []
    scales = []
    # The scale is estimated at the model's thresholds, as in `count`. Those of `detector` may differ.
    with Detector(model_info, detector.backend) as default_detector:
        estimator = create_scale_estimator(default_detector, source.iter_scale_samples, options.gsd_m)
        for frame_detections, scale in map_ordered((region.frame for region in source.regions), detect_frame):
            detections.append(frame_detections)
            scales.append(scale)
            progress.advance(len(detections), len(dataset.val), f"blur kernel {blur_px} px" if blur_px else "")
    return detections, scales
