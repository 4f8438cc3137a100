"""Wrapping of a third-party graph in the native contract: uint8 NHWC `pixels` in, and one FP32 `output`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, gcd
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.external_data_helper import load_external_data_for_model

from edgecount.inference.importers.detr import read_rf_detr
from edgecount.inference.importers.graph import Graph
from edgecount.inference.importers.herdnet import read_herdnet
from edgecount.inference.importers.network import BoxTensors, ForeignNetwork, HeatmapTensors, resolve_input_shape
from edgecount.inference.importers.retinanet import read_retinanet
from edgecount.inference.importers.yolo import read_yolo
from edgecount.inference.metadata import ModelFamily, ModelInfo, TilingConfig
from edgecount.utils import InputError, normalize_name

IGNORED_CLASS = "-"
_READERS = (read_yolo, read_rf_detr, read_retinanet, read_herdnet)
_MIN_MARGIN_PX = 32
_MAX_ALIGN_PX = 32
_LUMA_WEIGHTS = ((0.299,), (0.587,), (0.114,))


@dataclass(frozen=True)
class ImportedGraph:
    proto: onnx.ModelProto
    info: ModelInfo  # with the framework's threshold, and without an animal size
    training_px: int | None  # the side to which the framework resizes whole images in training, if it does


def import_graph(
    proto: onnx.ModelProto, path: Path, species: Sequence[str] = (), tile_px: int | None = None
) -> ImportedGraph:
    """Convert the third-party model that was read from `path`. `proto` is modified.

    Args:
        species: One name for each class, where `-` ignores a class and equal names join classes. Or some of the names
            in the file, to count only those. Or one name for all classes of a file that has no names.
        tile_px: The tile side, for a graph whose input size is dynamic.

    Raises:
        InputError: The graph is of no supported kind, or `species` or `tile_px` does not suit it.
    """
    try:
        load_external_data_for_model(proto, str(path.parent))
        graph = Graph(proto)
        if graph.has_operator("QuantizeLinear", "DynamicQuantizeLinear"):
            raise InputError("it is quantized; export it in FP32 or FP16. `edgecount import --data` calibrates INT8")
        if tile_px and any(graph.input_shape[-2:]):
            raise InputError(f"--tile-px needs a dynamic input size, but the input has shape {graph.input_shape}")
        network = next(filter(None, (read_network(graph, tile_px) for read_network in _READERS)), None)
        if network is None:
            raise InputError(
                "not a model that edgecount exported, nor an ONNX export of Ultralytics YOLO, RF-DETR, HerdNet, OWL or "
                f"RetinaNet (output shapes: {', '.join(map(str, graph.output_shapes.values()))}); see docs/import.md"
            )
        return _wrap_network(graph, network, _assign_species(network, species, path))
    except (InputError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, SyntaxError, TypeError, LookupError, AttributeError, StopIteration) as error:
        raise InputError(f"{path}: damaged graph or metadata: {error!r:.200}") from None


def fit_margin(tiling: TilingConfig, animal_px: float) -> TilingConfig:
    """Return `tiling` with a margin of about `animal_px` network pixels, but at most a quarter of the tile."""
    stride_count = ceil(max(animal_px, _MIN_MARGIN_PX) / tiling.align_px)
    margin_px = min(stride_count, tiling.tile_px // 4 // tiling.align_px) * tiling.align_px
    return tiling.model_copy(update={"margin_px": margin_px})


def _assign_species(network: ForeignNetwork, species: Sequence[str], path: Path) -> list[str | None]:
    """Return the species of each class, or None for a class that is not counted."""
    file_names = [name and normalize_name(name) for name in network.class_names]
    names = [normalize_name(name) for name in species]
    class_count = network.class_count
    if file_names and len(file_names) != class_count:
        raise InputError(f"the metadata names {len(file_names)} classes, but the output has {class_count}")
    names_by_key = {name.casefold(): name for name in names}
    if not names and any(file_names):
        return file_names
    if names and names_by_key.keys() <= {name.casefold() for name in file_names if name}:
        return [name and names_by_key.get(name.casefold()) for name in file_names]
    named_indices = [index for index, name in enumerate(file_names) if name]
    if named_indices and len(names) == len(named_indices):
        names_by_index = dict(zip(named_indices, names, strict=True))
        names = [names_by_index.get(index, IGNORED_CLASS) for index in range(class_count)]
    elif len(names) == 1 and not file_names:
        names *= class_count
    if len(names) == class_count and all(names) and set(names) != {IGNORED_CLASS}:
        return [None if name == IGNORED_CLASS else names_by_key[name.casefold()] for name in names]
    known = f"are {', '.join(filter(None, file_names)):.300}" if named_indices else "have no names"
    raise InputError(
        f"its {len(named_indices) or class_count} classes {known}. Run `edgecount import {path} --out model.onnx` with "
        f"one --species for each, in order; `--species {IGNORED_CLASS}` ignores a class, such as the background"
    )


def _wrap_network(graph: Graph, network: ForeignNetwork, class_species: list[str | None]) -> ImportedGraph:
    species = tuple(dict.fromkeys(filter(None, class_species)))
    class_groups = [[index for index, name in enumerate(class_species) if name == key] for key in species]
    ignored_classes = [index for index, name in enumerate(class_species) if not name]
    if isinstance(network.tensors, BoxTensors):
        family, output = _add_box_output(graph, network.tensors, class_groups, ignored_classes)
    else:
        family, output = _add_heatmap_output(graph, network.tensors, class_groups, ignored_classes)
    graph.nodes.append(helper.make_node("Identity", [output], ["output"]))
    tiling = _plan_tiling(graph, network)
    _prepend_preprocessing(graph, network, tiling)

    batch_size: str | int = "n" if tiling.is_batched else 1
    sides: tuple[str | int, ...] = (tiling.tile_px,) * 2 if tiling.fixed else ("h", "w")
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, [batch_size, *sides, 3])
    output_shape = [batch_size, *[None] * (2 if isinstance(network.tensors, BoxTensors) else 3)]
    proto = graph.build_model(pixels, [helper.make_tensor_value_info("output", TensorProto.FLOAT, output_shape)])
    info = ModelInfo(
        recipe=network.name,
        family=family,
        species=species,
        tiling=tiling,
        animal_px=None,
        thresholds={"fp32": (network.threshold,) * len(species)},
        nms_iou=network.nms_iou,
        max_detections=network.max_detections,
    )
    return ImportedGraph(proto, info, network.training_px)


def _add_box_output(
    graph: Graph, tensors: BoxTensors, class_groups: list[list[int]], ignored_classes: list[int]
) -> tuple[ModelFamily, str]:
    if all(len(group) == 1 for group in class_groups):
        scores = graph.add_node("Gather", tensors.scores, np.ravel(class_groups), axis=2)
    else:
        scores = graph.add_node(
            "Concat", *(graph.add_maximum(tensors.scores, group, 2) for group in class_groups), axis=2
        )
    if ignored_classes:  # a row of such a class gets its negated score, since it still counts toward `max_detections`
        ignored_score = graph.add_maximum(tensors.scores, ignored_classes, axis=2)
        is_ignored = graph.add_node("Greater", ignored_score, graph.add_maximum(scores, range(len(class_groups)), 2))
        scores = graph.add_node("Where", is_ignored, graph.add_node("Neg", ignored_score), scores)
    output = graph.add_node("Concat", *filter(None, [tensors.boxes, scores, tensors.angles]), axis=2)
    return "oriented_boxes" if tensors.angles else "boxes", output


def _add_heatmap_output(
    graph: Graph, tensors: HeatmapTensors, class_groups: list[list[int]], ignored_classes: list[int]
) -> tuple[ModelFamily, str]:
    groups = [*class_groups, ignored_classes] if ignored_classes else class_groups
    if not tensors.class_logits or len(groups) == 1:
        return "heatmap", tensors.logits
    class_logits = [graph.add_maximum(tensors.class_logits, group, axis=1) for group in groups]
    return "classified_heatmap", graph.add_node("Concat", tensors.logits, *class_logits, axis=1)


def _plan_tiling(graph: Graph, network: ForeignNetwork) -> TilingConfig:
    input_shape = resolve_input_shape(graph, network.tile_px)
    if input_shape[:-3] not in ((), (1,)):
        raise InputError(f"its batch size is fixed at {input_shape[0]}; export it with a batch size of 1")
    is_batched = graph.input_shape[:-3] == (None,) and network.name != "retinanet"
    if network.stride_px and not any(graph.input_shape[-2:]):
        tile_px = ceil(network.tile_px / network.stride_px) * network.stride_px
        tiling = TilingConfig(tile_px=tile_px, margin_px=0, align_px=network.stride_px, is_batched=is_batched)
    else:
        tile_px = min(input_shape[-2:])
        align_px = gcd(tile_px, _MAX_ALIGN_PX)
        tiling = TilingConfig(tile_px=tile_px, margin_px=0, align_px=align_px, fixed=True, is_batched=is_batched)
    return fit_margin(tiling, 0)


def _prepend_preprocessing(graph: Graph, network: ForeignNetwork, tiling: TilingConfig) -> None:
    """Compute the third-party graph's input from `pixels`. A rectangular input is a zero-padded square tile."""
    network_nodes, graph.nodes = graph.nodes, []
    *_, channel_count, height, width = resolve_input_shape(graph, tiling.tile_px)
    image = graph.add_node("Cast", "pixels", to=TensorProto.FLOAT)
    if channel_count == 1:
        image = graph.add_node("MatMul", image, _LUMA_WEIGHTS)
    image = graph.add_node("Transpose", image, perm=[0, 3, 1, 2])
    if height != width:
        if isinstance(network.tensors, HeatmapTensors):
            raise InputError(f"the input is {width}×{height} px; export a heat map model with a square input")
        image = graph.add_node("Pad", image, [0, 0, 0, 0, 0, 0, height - tiling.tile_px, width - tiling.tile_px])
    mean, std = (
        np.array(values, float).reshape(1, -1, 1, 1)[:, :channel_count] for values in (network.mean, network.std)
    )
    if mean.any():
        image = graph.add_node("Sub", image, 255 * mean)
    image = graph.add_node("Mul", image, 1 / (255 * std))
    if len(graph.input_shape) == 3:
        graph.add_node("Squeeze", image, [0])
    graph.nodes[-1].output[0] = graph.input_name
    graph.nodes += network_nodes
