"""torchvision's RetinaNet, which DeepForest uses, as `torch.onnx.export` traces it.

That graph keeps 1,000 candidates per pyramid level and 300 detections, so the boxes are decoded from its heads instead.
"""

import json
from collections.abc import Sequence
from math import log

import numpy as np
import onnx
from onnx import numpy_helper

from edgecount.inference.importers.graph import Graph, get_axis, iter_nested_nodes
from edgecount.inference.importers.network import BoxTensors, ForeignNetwork, add_centre_boxes, resolve_input_shape
from edgecount.utils import InputError

_DEFAULT_TILE_PX = 400  # DeepForest's patch size
_MIN_THRESHOLD = 0.1  # DeepForest's; torchvision's 0.05 is meant for average precision, and not for counting
_MAX_LOG_SCALE = log(1000 / 16)
_UNSUPPORTED = "the graph has its own NMS, but is no torchvision RetinaNet from `torch.onnx.export(..., dynamo=False)`"


def read_retinanet(graph: Graph, tile_px: int | None) -> ForeignNetwork | None:
    """Return None unless the graph applies NMS and has three outputs. Its own normalization and resizing are kept."""
    if len(graph.output_shapes) != 3 or not graph.has_operator("NonMaxSuppression"):
        return None
    joins = [node for node in graph.nodes if node.op_type == "Concat" and _joins_reshaped_levels(graph, node)]
    heads = [node.output[0] for node in joins if get_axis(node) == 1 and _is_head_output(graph, node.input[0])]
    anchor_names = [node.output[0] for node in joins if get_axis(node) == 0]
    if len(heads) != 2 or not anchor_names or graph.has_operator("RoiAlign", "Softmax"):
        raise InputError(_UNSUPPORTED)
    logits, deltas = heads
    threshold = max(_find_scalar_input(graph, "Greater", 1) or 0, _MIN_THRESHOLD)
    nms_iou = _find_scalar_input(graph, "NonMaxSuppression", 3)

    input_shape = resolve_input_shape(graph, tile_px or _DEFAULT_TILE_PX)
    resized = next(node for node in graph.nodes if node.op_type in ("Resize", "Conv"))
    resized_name = resized.output[0] if resized.op_type == "Resize" else resized.input[0]
    shape_names = _list_shape_tensors(graph, heads)  # TensorRT does not build the traced shape arithmetic
    logit_values, delta_values, anchors_xyxy, resized_image, *shape_values = graph.evaluate(
        [*heads, anchor_names[0], resized_name, *shape_names], input_shape
    )
    if delta_values.shape[1:] != anchors_xyxy.shape:
        raise InputError(_UNSUPPORTED)
    graph.replace_with_constants(dict(zip(shape_names, shape_values, strict=True)))

    size_wh = np.array(input_shape[:-3:-1], float)
    anchors_xyxy = anchors_xyxy * np.tile(size_wh / resized_image.shape[:-3:-1], 2)
    anchors_wh = anchors_xyxy[None, :, 2:] - anchors_xyxy[None, :, :2]
    offsets = graph.add_node("Mul", graph.add_slice(deltas, 0, 2, axis=2), anchors_wh)
    centres = graph.add_node("Add", offsets, anchors_xyxy[None, :, :2] + anchors_wh / 2)
    log_scales = graph.add_node("Min", graph.add_slice(deltas, 2, 4, axis=2), _MAX_LOG_SCALE)
    half_sizes = graph.add_node("Mul", graph.add_node("Exp", log_scales), anchors_wh / 2)
    corners = graph.add_node("Concat", *(graph.add_node(op, centres, half_sizes) for op in ("Sub", "Add")), axis=2)
    clipped = graph.add_node("Min", graph.add_node("Relu", corners), np.tile(size_wh, 2))
    return ForeignNetwork(
        "retinanet",
        BoxTensors(add_centre_boxes(graph, clipped), graph.add_node("Sigmoid", logits)),
        logit_values.shape[2],
        json.loads(graph.metadata.get("classes", "[]")),
        threshold,
        input_shape[-1],
        training_px=max(input_shape[-2:]),
        nms_iou=nms_iou,
    )


def _joins_reshaped_levels(graph: Graph, node: onnx.NodeProto) -> bool:
    return len(node.input) > 1 and all(graph.get_producer(name).op_type == "Reshape" for name in node.input)


def _is_head_output(graph: Graph, name: str) -> bool:
    for op_type in ("Reshape", "Transpose", "Reshape", "Conv"):
        if (node := graph.get_producer(name)).op_type != op_type:
            return False
        name = node.input[0]
    return True


def _find_scalar_input(graph: Graph, op_type: str, index: int) -> float | None:
    """Return the constant input `index` of the first node of `op_type`, which may be in a branch."""
    nodes = list(iter_nested_nodes(graph.nodes))
    name = next((node.input[index] for node in nodes if node.op_type == op_type and node.input[index:]), "")
    value = graph.get_constant(name)
    for node in nodes:
        if node.op_type == "Constant" and node.output[0] == name:
            value = numpy_helper.to_array(node.attribute[0].t)
    return None if value is None else round(float(value.item()), 6)


def _list_shape_tensors(graph: Graph, output_names: Sequence[str]) -> list[str]:
    """Return the computed tensors that depend only on the input's shape, and feed a node that depends on its values."""
    data_names = {graph.input_name}
    constant_names: set[str] = set()
    frontier: dict[str, None] = {}
    for node in graph.select_nodes(output_names):
        if node.op_type != "Shape" and data_names.intersection(node.input):
            data_names.update(node.output)
            frontier |= dict.fromkeys(name for name in node.input if name in constant_names)
        else:
            constant_names.update(node.output)
    return list(frontier)
