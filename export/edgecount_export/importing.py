"""`import_model`: from a third-party ONNX detector to a model file, optionally calibrated on labelled images."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from math import log2
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from edgecount import evaluation
from edgecount.datasets import (
    Dataset,
    LabelledImage,
    load_validation_dataset,
    measure_animal_sizes_px,
    sample_within_pixel_budget,
)
from edgecount.detection import get_decoder_class
from edgecount.evaluation import ThresholdFitter
from edgecount.inference import Model, ModelInfo, fit_margin, import_graph, load_model, resolve_model_path
from edgecount.options import ImportOptions, accept_options
from edgecount.utils import SILENT_PROGRESS, InputError, Progress, check_outputs, record_outputs
from edgecount_export.calibration import add_valid_precisions, calibrate_model, measure_tested_sizes
from edgecount_export.parity import open_exact_backend, pseudo_label_images

_MAX_CALIBRATION_PIXELS = 200_000_000
_MAX_SEARCH_PIXELS = 6_000_000
_MIN_F1_GAIN = 0.01  # for a setting other than the framework's
_MIN_USABLE_F1 = 0.1
_SCALE_STEP = 2**0.5
_INPUT_SCALE_RANGE = (1 / 32, 4)
_NMS_IOU_CANDIDATES = (0.45, 0.3, 0.15)


@accept_options(ImportOptions)
def import_model(options: ImportOptions, *, progress: Progress = SILENT_PROGRESS) -> ModelInfo:
    """Convert an ONNX export of Ultralytics YOLO, RF-DETR, HerdNet, OWL or RetinaNet to a model file. Needs no torch.

    With `data`, the input scale, the NMS threshold and the score thresholds are fitted on its validation images, the
    animal sizes are tested, and FP16 and INT8 are added if they pass the parity check.

    Args:
        progress: Receives each fitted value, and the result of each parity check.

    Returns:
        The metadata of the written model.

    Raises:
        InputError: An option, the file or a label is invalid, or the model finds almost none of the labelled animals.
            For a PyTorch checkpoint, the message has the command that exports it. Nothing is written.
    """
    path = resolve_model_path(options.file)
    if options.out.suffix != ".onnx":
        raise InputError(f"{options.out}: the name of a model file must end in .onnx")
    check_outputs(options.out.parent, [options.out.name], "import", inputs=[path])
    imported = import_graph(_read_foreign_file(path), path, options.species, options.tile_px)
    stated = {name: getattr(options, name) for name in ("animal_px", "animal_m", "input_scale", "nms_iou", "credit")}
    model = Model(str(options.file), imported.proto, imported.info.override_threshold(options.threshold))
    model = model.replace_info(**{name: value for name, value in stated.items() if value is not None})
    if options.nms_iou is not None and not get_decoder_class(model.info.family).has_boxes:
        raise InputError(f"{path}: --nms-iou applies to boxes, and this model gives points")
    progress.note(f"Read {path} as {model.info.recipe}, with the species {', '.join(model.info.species):.300}")

    if options.data:
        model = _fit_model(
            model, _load_labels(options.data, model.info, progress), options, imported.training_px, progress
        )
    else:
        model = _apply_scale(model, model.info.input_scale)
        _check_graph_runs(model)
        if options.threshold is None:
            progress.note(f"The threshold is the framework's, {model.info.thresholds['fp32'][0]:g}; --data fits it")
        if model.info.animal_px is None:
            progress.note("The model has no animal size, so it cannot follow a stated one; give --animal-px or --data")
    with record_outputs(options.out.parent, [options.out.name], "import"):
        model.save(options.out)
    return model.info


def _read_foreign_file(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.node:
        load_model(path)  # raises the error for a checkpoint or a damaged file
    if not proto.graph.node or any(entry.key == "edgecount" for entry in proto.metadata_props):
        raise InputError(f"{path}: is already an edgecount model; import takes another framework's ONNX file")
    return proto


def _check_graph_runs(model: Model) -> None:
    side_px = model.info.tiling.tile_px
    try:
        with closing(open_exact_backend(model)) as backend:
            backend.infer(np.zeros((1, side_px, side_px, 3), np.uint8))
    except Exception as error:  # the runtimes' exceptions have no narrower base class
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{model.name}: the graph does not run on a tile of {side_px} px: {reason}") from None


def _load_labels(directory: Path, info: ModelInfo, progress: Progress) -> Dataset:
    """Return a sample of the validation images, with the labels of the model's species, and the training images."""
    dataset = load_validation_dataset(directory).align_species(info.species)
    for line in dataset.describe():
        progress.note(line)

    def select_species(images: Sequence[LabelledImage]) -> list[LabelledImage]:
        return [replace(image, labels=image.labels[image.labels.species < len(info.species)]) for image in images]

    val = sample_within_pixel_budget(select_species(dataset.val), _MAX_CALIBRATION_PIXELS)
    other_species = ", ".join(dataset.species[len(info.species) :])
    if not any(len(image.labels) for image in val):
        message = f"{directory}: no validation label is of the model's species, {', '.join(info.species):.300}"
        raise InputError(f"{message}; the labels have {other_species or 'none'}. Rename the classes with --species")
    if other_species:
        progress.note(f"The model has no class for {other_species}, so those labels are not used")
    return Dataset(info.species, tuple(select_species(dataset.train)), tuple(val))


def _fit_model(
    model: Model, dataset: Dataset, options: ImportOptions, training_px: int | None, progress: Progress
) -> Model:
    sizes_px = measure_animal_sizes_px(dataset.val)
    if not (animal_px := options.animal_px or (len(sizes_px) and round(float(np.median(sizes_px)), 2))):
        raise InputError(f"{options.data}: the labels are points; give the animals' length in them with --animal-px")
    model = _apply_scale(model.replace_info(animal_px=animal_px), model.info.input_scale)
    _check_graph_runs(model)
    sample = sample_within_pixel_budget(dataset.val, _MAX_SEARCH_PIXELS)
    if options.input_scale is None:
        model, f1 = _search_input_scale(model, sample, training_px, progress)
    else:
        f1 = _measure_f1(model, sample)
    if options.nms_iou is None and get_decoder_class(model.info.family).has_boxes:
        model, f1 = _search_nms_iou(model, f1, sample, progress)
    if f1 < _MIN_USABLE_F1:
        raise InputError(f"{model.name}: its F1 on {options.data} is only {f1:.2f}; check --species and --animal-px")

    if options.threshold:
        model = _validate_stated_threshold(model, dataset.val, progress)
    else:
        if model.info.max_detections:  # the threshold decides which tiles are split, so a first fit precedes the final
            model = model.replace_info(thresholds={"fp32": _create_fitter(model, sample).fit()})
        # With one labelled image there are no folds, and cross-validation fits on the training images.
        has_training_labels = any(len(image.labels) for image in dataset.train)
        if sum(bool(len(image.labels)) for image in dataset.val) < 2 and not has_training_labels:
            raise InputError(f"{options.data}: fitting needs two images with labels; add one, or give --threshold")
        model = calibrate_model(model, dataset, progress)
        thresholds = zip(model.info.species, model.info.thresholds["fp32"], strict=True)
        progress.note(f"Thresholds: {', '.join(f'{name} {threshold:.2f}' for name, threshold in thresholds):.300}")
    return model.replace_info(imagery=evaluation.summarize_imagery([*dataset.train, *dataset.val], model.info))


def _apply_scale(model: Model, input_scale: float) -> Model:
    tiling = fit_margin(model.info.tiling, (model.info.animal_px or 0) * input_scale)
    return model.replace_info(input_scale=input_scale, tiling=tiling)


def _create_fitter(model: Model, images: Sequence[LabelledImage]) -> ThresholdFitter:
    return ThresholdFitter(model.info, open_exact_backend(model), images)


def _measure_f1(model: Model, images: Sequence[LabelledImage]) -> float:
    """Return the F1 at the thresholds that are fitted on `images`."""
    fitter = _create_fitter(model, images)
    radius_px = evaluation.get_match_radius_px(model.info.animal_px)
    labels = [image.labels for image in images]
    return evaluation.compute_point_metrics(fitter.detect(fitter.fit()), labels, radius_px)["f1"] or 0


def _search_input_scale(
    model: Model, images: Sequence[LabelledImage], training_px: int | None, progress: Progress
) -> tuple[Model, float]:
    """Climb from the better of two scales: 1, for training on crops, and that of training on whole resized images."""
    f1_by_scale: dict[float, float] = {}

    def is_better(scale: float, reference: float) -> bool:
        if not _INPUT_SCALE_RANGE[0] <= scale <= _INPUT_SCALE_RANGE[1]:
            return False
        for candidate in sorted({scale, reference} - f1_by_scale.keys()):
            f1_by_scale[candidate] = _measure_f1(_apply_scale(model, candidate), images)
            progress.note(f"Input scale {candidate:.3g}: F1 {f1_by_scale[candidate]:.3f} on {len(images)} images")
        return f1_by_scale[scale] > f1_by_scale[reference] + _MIN_F1_GAIN

    best_scale = 1.0
    if training_px:
        resized_scale = training_px / float(np.median([max(image.size_wh) for image in images]))
        if abs(log2(resized_scale)) > 0.01 and is_better(resized_scale, best_scale):
            best_scale = resized_scale
    for step in (1 / _SCALE_STEP, _SCALE_STEP):
        start_scale = best_scale
        while is_better(scale := round(best_scale * step, 3), best_scale):
            best_scale = scale
        if best_scale != start_scale:
            break
    return _apply_scale(model, best_scale), f1_by_scale[best_scale]


def _search_nms_iou(
    model: Model, f1: float, images: Sequence[LabelledImage], progress: Progress
) -> tuple[Model, float]:
    """Return the model with the best NMS threshold, and its F1. `f1` is that of `model`."""
    for nms_iou in _NMS_IOU_CANDIDATES:
        candidate = model.replace_info(nms_iou=nms_iou)
        if (candidate_f1 := _measure_f1(candidate, images)) > f1 + _MIN_F1_GAIN:
            progress.note(f"NMS at an IoU of {nms_iou:g} raises F1 from {f1:.3f} to {candidate_f1:.3f}")
            model, f1 = candidate, candidate_f1
    return model, f1


def _validate_stated_threshold(model: Model, images: Sequence[LabelledImage], progress: Progress) -> Model:
    """As `calibrate_model`, but keep the FP32 threshold."""
    samples = pseudo_label_images(open_exact_backend(model), model.info, images)
    metrics = evaluation.compute_point_metrics(
        [image.labels for image in samples],
        [image.labels for image in images],
        evaluation.get_match_radius_px(model.info.animal_px),
    )
    model = add_valid_precisions(model.replace_info(validation={"fp32": metrics}), samples, progress)
    return model.replace_info(tested_px=measure_tested_sizes(model, images))
