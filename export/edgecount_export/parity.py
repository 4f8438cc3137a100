"""Parity checks between a converted model and its source, and the sample images and tiles that they run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from edgecount.datasets import LabelledImage, infer_split_name, sample_within_pixel_budget
from edgecount.detection import get_decoder_class
from edgecount.evaluation import compute_point_metrics, detect_images, get_match_radius_px
from edgecount.inference import Backend, Model, ModelInfo, Precision, ProposalStage, open_backend, rebuild_model
from edgecount.media import find_images, read_image, read_image_size
from edgecount.structures import Detections, crop_image, resize_image
from edgecount.utils import InputError, Progress

_MAX_TOTAL_IMAGE_PIXELS = 500_000_000
_MAX_TOTAL_TILE_PIXELS = 3_000_000
_MAX_COUNT_DRIFT: dict[Precision, float] = {"fp32": 0.005, "fp16": 0.005, "int8": 0.02}
_MAX_OUTPUT_ERROR: dict[Precision, float] = {"fp32": 1e-4, "fp16": 0.03}
# A refitted threshold can give the right total with the wrong detections, so the detections must match too.
_MIN_AGREEMENT_F1 = 0.9


def find_sample_images(directory: Path) -> list[LabelledImage]:
    """Return the images of the validation split if there is one, and otherwise all. Labels are not read."""
    paths = find_images([directory])
    depth = len(directory.absolute().parts)
    paths = [path for path in paths if infer_split_name(path.parent.parts[depth:]) == "val"] or paths
    images = [LabelledImage(path, read_image_size(path), Detections.from_arrays()) for path in paths]
    return sample_within_pixel_budget(images, _MAX_TOTAL_IMAGE_PIXELS)


def pseudo_label_images(source: Backend, info: ModelInfo, images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Return `images` labelled with the detections of `source`, which a converted model must reproduce."""
    detections = detect_images(info, source, images, info.thresholds[source.precision])
    return [replace(image, labels=labels) for image, labels in zip(images, detections, strict=True)]


def sample_tiles(info: ModelInfo, images: Sequence[LabelledImage], max_count: int) -> NDArray[np.uint8]:
    """Return (N, side, side, 3) tiles at the input scale, centred on labels where possible. Without images, noise."""
    rng = np.random.default_rng(0)
    tiling = info.tiling
    side_px = tiling.tile_px if tiling.fixed else min(tiling.tile_px, ceil(256 / tiling.align_px) * tiling.align_px)
    if not images:
        return rng.integers(0, 256, (max_count, side_px, side_px, 3), np.uint8)
    tile_count = min(max_count, max(2, _MAX_TOTAL_TILE_PIXELS // side_px**2))
    tiles = []
    for index in rng.permutation(len(images))[:tile_count]:
        image = images[index]
        pixels = resize_image(read_image(image.path), info.input_scale)
        max_origin_xy = np.subtract(pixels.shape[1::-1], side_px).clip(0)
        for _ in range(max(1, tile_count // len(images))):
            centre_xy = rng.choice(image.labels.xy) if len(image.labels) else rng.uniform(0, image.size_wh)
            x, y = (centre_xy * info.input_scale - side_px / 2).clip(0, max_origin_xy).astype(int)
            tiles.append(crop_image(pixels, (x, y, x + side_px, y + side_px)))
    return np.stack(tiles)


@dataclass(frozen=True)
class ParityResult:
    has_passed: bool
    report: str
    per_image_drift: float = 0.0  # the sum of the images' absolute count differences, as a fraction of the total

    def require_pass(self, progress: Progress) -> None:
        if not self.has_passed:
            raise InputError(f"{self.report}; nothing was written")
        progress.note(self.report)


def check_count_parity(
    info: ModelInfo, backend: Backend, samples: Sequence[LabelledImage], precision: Precision | None = None
) -> ParityResult:
    """Compare the detections of `backend` with those of the source, which are the labels of `samples`.

    `precision` selects the limit. By default it is that of `backend`.
    """
    precision = precision or backend.precision
    detections = detect_images(info, backend, samples, info.thresholds[backend.precision])
    expected = [image.labels for image in samples]
    expected_count = sum(map(len, expected))
    differences = np.array([len(actual) - len(labels) for actual, labels in zip(detections, expected, strict=True)])
    drift = int(differences.sum()) / max(expected_count, 1)
    per_image_drift = int(np.abs(differences).sum()) / max(expected_count, 1)
    agreement = compute_point_metrics(detections, expected, get_match_radius_px(info.animal_px))["f1"] or 0
    max_drift = _MAX_COUNT_DRIFT[precision]
    report = (
        f"{precision.upper()} counts {sum(map(len, detections)):,} in {len(samples)} images and its source "
        f"{expected_count:,}: drift {drift:+.2%} (limit {max_drift:.1%}), per-image drift {per_image_drift:.1%}, "
        f"agreement {agreement:.1%} (minimum {_MIN_AGREEMENT_F1:.0%})"
    )
    return ParityResult(abs(drift) <= max_drift and agreement >= _MIN_AGREEMENT_F1, report, per_image_drift)


def compute_output_error(info: ModelInfo, expected: NDArray[np.float32], actual: NDArray[np.float32]) -> float:
    """Return the maximum absolute difference, relative to the largest expected output of the same unit."""
    decoder_class = get_decoder_class(info.family)
    axes = (0, 1) if decoder_class.has_boxes else None  # box columns are in pixels, and score columns are not
    magnitude = np.maximum(np.abs(expected).max(axis=axes), 1 if decoder_class.has_scores else 1e-2)
    return float((np.abs(actual - expected).max(axis=axes) / magnitude).max())


def check_tensor_parity(
    info: ModelInfo, expected: NDArray[np.float32], backend: Backend, tiles: NDArray[np.uint8], noise_floor: float = 0
) -> ParityResult:
    """Compare the output of `backend` on `tiles` with `expected`. `noise_floor` is the source's own rounding error."""
    error = compute_output_error(info, expected, np.concatenate([backend.infer(tile[None]) for tile in tiles]))
    max_error = max(_MAX_OUTPUT_ERROR[backend.precision], noise_floor)
    report = f"{backend.precision.upper()} outputs differ from their source's by {error:.1e} (limit {max_error:.0e})"
    return ParityResult(error <= max_error, report)


def open_exact_backend(model: Model) -> Backend:
    """Open a backend that computes in the model's stored precision. By default a CPU backend selects its own."""
    if model.engine:
        return open_backend(model)
    if model.proposal:
        backend = open_exact_backend(replace(model, proposal=None))
        backend.proposal = ProposalStage(model.proposal.info, open_exact_backend(model.proposal))
        return backend
    if model.info.precision == "fp16":  # OpenVINO would remove the rounding
        return open_backend(replace(model, proto=emulate_fp16(model.proto)), "onnxruntime")
    return open_backend(model.replace_info(thresholds={}), "cpu")  # without thresholds it derives no other precision


def emulate_fp16(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return an FP32 graph that computes what the FP16 graph does on a GPU: FP32 accumulation, and rounded results.

    Given the FP16 graph itself, a CPU runtime computes in FP32 and never rounds.
    """
    graph = onnx.shape_inference.infer_shapes(proto).graph
    fp16_names = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in fp16_names:
            if node.op_type == "Cast":
                next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT
            node.output[0] = f"{name}.unrounded"
            nodes += [  # a graph optimizer may remove two consecutive casts
                helper.make_node("Cast", [f"{name}.unrounded"], [f"{name}.rounded"], to=TensorProto.FLOAT16),
                helper.make_node("Unsqueeze", [f"{name}.rounded", "first_axis"], [f"{name}.unsqueezed"]),
                helper.make_node("Squeeze", [f"{name}.unsqueezed", "first_axis"], [f"{name}.squeezed"]),
                helper.make_node("Cast", [f"{name}.squeezed"], [name], to=TensorProto.FLOAT),
            ]
    first_axis = numpy_helper.from_array(np.zeros(1, np.int64), "first_axis")
    return rebuild_model(proto, nodes, [*graph.initializer, first_axis])
