"""Calibration of an exported graph: its thresholds, its FP16 and INT8 variants, and its tested animal sizes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile

import numpy as np
import onnx
from numpy.typing import NDArray

from edgecount import evaluation
from edgecount.datasets import Dataset, LabelledImage
from edgecount.evaluation import ThresholdFitter, cross_validate, detect_images
from edgecount.inference import (
    Model,
    Precision,
    ProposalStage,
    create_onnxruntime_session,
    is_transformer,
    list_quantizable_tensors,
    open_backend,
)
from edgecount.utils import InputError, Progress, count_usable_cores
from edgecount_export.parity import ParityResult, check_count_parity, open_exact_backend, sample_tiles

# For a backend to select a precision automatically, each image's count must agree too: errors can cancel in the total.
_MAX_PER_IMAGE_DRIFT = 0.02
_SCALE_TOLERANCE = 0.1  # the maximum relative change of F1 and of the count
_SCALE_FACTORS = ((2**-0.5, 0.5), (2**0.5, 2.0))  # downward and upward, in the order in which they are tested
_INT8_CALIBRATION_TILES = 64


def calibrate_model(model: Model, dataset: Dataset, progress: Progress) -> Model:
    """Return `model` with the thresholds, precisions, metrics and tested sizes from the validation images."""
    images = dataset.val
    progress.note(f"Fitting thresholds on {len(images)} validation images")
    fitter = ThresholdFitter(model.info, open_exact_backend(model), images)
    thresholds = fitter.fit()
    validation = {"fp32": cross_validate(fitter, dataset.train)}
    model = model.replace_info(thresholds={"fp32": thresholds}, validation=validation, int8_ranges={})
    samples = [replace(image, labels=labels) for image, labels in zip(images, fitter.detect(thresholds), strict=True)]
    model = add_valid_precisions(model, samples, progress)
    if "int8" in model.info.thresholds:
        fitter = ThresholdFitter(model.info, open_exact_backend(model.convert_if_validated("int8")), images)
        model = model.replace_info(validation={**validation, "int8": cross_validate(fitter, dataset.train)})
    return model.replace_info(tested_px=measure_tested_sizes(model, images))


def add_valid_precisions(model: Model, samples: Sequence[LabelledImage], progress: Progress) -> Model:
    """Return `model` with the precisions that are accurate enough for a backend to select automatically."""
    for precision in ("fp16", "int8"):
        model, parity = add_precision(model, precision, samples)
        if parity.has_passed and parity.per_image_drift <= _MAX_PER_IMAGE_DRIFT:
            progress.note(parity.report)
        else:
            model = remove_precision(model, precision)
            progress.note(f"{parity.report}. FP32 will be used instead")
    return _add_proposal_precisions(model, samples, progress) if model.proposal else model


def _add_proposal_precisions(model: Model, samples: Sequence[LabelledImage], progress: Progress) -> Model:
    """Validate the first stage's precisions by the final detections, since its own weak proposals may differ freely."""
    assert model.proposal
    proposal = model.proposal
    with closing(open_exact_backend(replace(model, proposal=None))) as backend:
        for precision in ("fp16", "int8"):
            proposal = remove_precision(proposal, precision)
            try:
                candidate = _prepare_precision(proposal, precision, samples)
                proposal_backend = open_exact_backend(candidate.convert_if_validated(precision))
                backend.proposal = ProposalStage(candidate.info, proposal_backend)
                parity = check_count_parity(model.info, backend, samples, precision)
            except InputError as error:  # an overflow
                parity = ParityResult(False, f"{precision.upper()}: {error}")
            if parity.has_passed:
                proposal = candidate
            progress.note(
                f"Proposal stage: {parity.report}{'' if parity.has_passed else '. FP32 will be used instead'}"
            )
    return replace(model, proposal=proposal)


def _prepare_precision(model: Model, precision: Precision, samples: Sequence[LabelledImage]) -> Model:
    """Return `model` with its FP32 thresholds for `precision`, and for INT8 with ranges from `samples`."""
    model = replace_thresholds(model, precision, model.info.thresholds["fp32"])
    if precision != "int8":
        return model
    tiles = sample_tiles(model.info, samples, _INT8_CALIBRATION_TILES)
    return model.replace_info(int8_ranges=measure_activation_ranges(model.proto, tiles))


def add_precision(model: Model, precision: Precision, samples: Sequence[LabelledImage]) -> tuple[Model, ParityResult]:
    """Return the FP32 model with the metadata for `precision` if that passes parity, and otherwise without it.

    `samples` are labelled with the detections of the FP32 model.
    """
    model = remove_precision(model, precision)
    try:
        candidate = _prepare_precision(model, precision, samples)
        backend = open_exact_backend(candidate.convert_if_validated(precision))
        if precision == "int8":
            thresholds = ThresholdFitter(candidate.info, backend, samples).fit(should_match_count=True)
            candidate = replace_thresholds(candidate, "int8", thresholds)
        parity = check_count_parity(candidate.info, backend, samples)
    except InputError as error:  # an overflow
        parity = ParityResult(False, f"{precision.upper()}: {error}")
    return candidate if parity.has_passed else model, parity


def replace_thresholds(model: Model, precision: Precision, thresholds: tuple[float, ...]) -> Model:
    return model.replace_info(thresholds={**model.info.thresholds, precision: thresholds})


def remove_precision(model: Model, precision: Precision) -> Model:
    return model.replace_info(
        thresholds={key: value for key, value in model.info.thresholds.items() if key != precision},
        validation={key: value for key, value in model.info.validation.items() if key != precision},
        int8_ranges={} if precision == "int8" else model.info.int8_ranges,
    )


def measure_activation_ranges(proto: onnx.ModelProto, tiles: NDArray[np.uint8]) -> dict[str, tuple[float, float]]:
    """Return INT8 ranges from each tile's minimum and maximum, because animals are outliers among the activations."""
    names = list_quantizable_tensors(proto.graph)
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(proto)
    instrumented.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)
    session = create_onnxruntime_session(instrumented, count_usable_cores())

    def measure_extrema(tile: NDArray[np.uint8]) -> list[tuple[float, float]]:
        return [(tensor.min(), tensor.max()) for tensor in session.run(names, {"pixels": tile[None]})]

    extrema = np.array([measure_extrema(tile) for tile in tiles])
    ranges = np.column_stack([np.quantile(extrema[..., 0], 0.1, axis=0), np.quantile(extrema[..., 1], 0.9, axis=0)])
    if not is_transformer(proto.graph):  # the input keeps its full range, so brighter images do not clip
        black_and_white = np.zeros_like(tiles[0])
        black_and_white[::2] = 255
        ranges[0] = measure_extrema(black_and_white)[0]
    return {name: (float(low), float(high)) for name, (low, high) in zip(names, ranges, strict=True)}


def measure_tested_sizes(model: Model, images: Sequence[LabelledImage]) -> tuple[float, float] | None:
    """Return the range of animal sizes in which resampled images, rescaled by the detector, keep their F1 and count."""
    animal_px = model.info.animal_px
    if animal_px is None:
        return None
    labels = [image.labels for image in images]
    with closing(open_backend(model, "cpu")) as backend:

        def evaluate_resampled(factor: float) -> tuple[float, float]:
            detections = detect_images(model.info, backend, images, model.info.thresholds[backend.precision], factor)
            metrics = evaluation.compute_point_metrics(detections, labels, evaluation.get_match_radius_px(animal_px))
            return metrics["f1"] or 0, metrics["detected"] or 0

        reference_f1, reference_count = evaluate_resampled(1.0)

        def is_within_tolerance(factor: float) -> bool:
            f1, count = evaluate_resampled(factor)
            is_f1_preserved = f1 > (1 - _SCALE_TOLERANCE) * reference_f1
            return is_f1_preserved and abs(count - reference_count) <= _SCALE_TOLERANCE * reference_count

        min_factor, max_factor = ([1.0, *takewhile(is_within_tolerance, factors)][-1] for factors in _SCALE_FACTORS)
    return round(min_factor * animal_px, 2), round(max_factor * animal_px, 2)
