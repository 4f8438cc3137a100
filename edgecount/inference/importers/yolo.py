"""YOLO models as Ultralytics exports them."""

import ast
from typing import Any

import onnx

from edgecount.inference.importers.graph import Graph, get_axis
from edgecount.inference.importers.network import NO_NMS_IOU, BoxTensors, ForeignNetwork, add_centre_boxes
from edgecount.utils import InputError

_BOX_TASKS = ("detect", "obb", "segment", "pose")  # masks and keypoints are not computed
_DEFAULT_THRESHOLD = 0.25
_DEFAULT_NMS_IOU = 0.7
_MIN_DYNAMIC_TILE_PX = 640


def read_yolo(graph: Graph, tile_px: int | None) -> ForeignNetwork | None:
    """Return None if the graph has no Ultralytics metadata."""
    if not graph.metadata.keys() >= {"names", "stride"}:
        return None
    task = graph.metadata.get("task", "detect")
    if task not in _BOX_TASKS:
        raise InputError(f"an Ultralytics {task} model does not locate animals; the tasks are {', '.join(_BOX_TASKS)}")
    if graph.has_operator("GridSample"):
        raise InputError("Ultralytics' RT-DETR is not supported; see docs/import.md for the supported models")
    names = _parse_literal(graph, "names", None)
    class_names = [str(names[index]) for index in range(len(names))]
    arguments = _parse_literal(graph, "args", {})
    has_nms = bool(arguments.get("nms")) or graph.has_operator("NonMaxSuppression")
    is_oriented = task == "obb"

    output_name, output_shape = next(iter(graph.output_shapes.items()))
    channel_count = 4 + len(class_names) + is_oriented
    is_selected = has_nms or _parse_literal(graph, "end2end", False) or graph.has_operator("TopK")
    if len(output_shape) != 3:
        raise InputError(f"the output has shape {output_shape}; expected three dimensions")
    max_detections = None
    if not is_selected:
        declared_count = output_shape[1] or channel_count
        if declared_count < channel_count or (declared_count > channel_count and task in ("detect", "obb")):
            raise InputError(
                f"the output has shape {output_shape}; expected (batch, {channel_count}, anchors) for "
                f"{len(class_names)} classes. Export it with the current ultralytics package"
            )
        tensors = _split_anchor_rows(graph, output_name, len(class_names), is_oriented, has_corners=False)
    elif head := _find_head(graph):
        tensors = _split_anchor_rows(
            graph, head.output[0], len(class_names), is_oriented, _has_corner_boxes(graph, head)
        )
    elif max_detections := output_shape[1]:
        tensors = _split_selected_rows(graph, output_name, len(class_names), is_oriented)
    else:
        raise InputError("the graph's limit on detections is unknown; export it without nms=True or nms=False")
    if not max_detections and _find_head(graph):
        _free_batch_dimension(graph, tensors)

    image_size = _parse_literal(graph, "imgsz", None) or [size for size in graph.input_shape[2:] if size]
    training_px = max(image_size if isinstance(image_size, list | tuple) else [image_size], default=None)
    return ForeignNetwork(
        "ultralytics",
        tensors,
        len(class_names),
        class_names,
        float(arguments.get("conf") or _DEFAULT_THRESHOLD),
        tile_px or max(training_px or 0, _MIN_DYNAMIC_TILE_PX),
        stride_px=int(_parse_literal(graph, "stride", None)),
        training_px=training_px,
        nms_iou=NO_NMS_IOU if is_selected and not has_nms else float(arguments.get("iou") or _DEFAULT_NMS_IOU),
        max_detections=max_detections,
    )


def _parse_literal(graph: Graph, key: str, default: Any) -> Any:
    return ast.literal_eval(graph.metadata[key]) if key in graph.metadata else default


def _find_head(graph: Graph) -> onnx.NodeProto | None:
    """Return the node that joins the boxes and the scores of all anchors, before any top-k selection or NMS."""
    for node in reversed(graph.nodes):
        if node.op_type == "Concat" and get_axis(node) == 1 and len(node.input) > 1:
            boxes, scores = map(graph.get_producer, node.input[:2])
            if (boxes.op_type, scores.op_type) == ("Mul", "Sigmoid"):
                # An oriented head may append its angles in a second node.
                extensions = (
                    other
                    for other in graph.nodes
                    if other.op_type == "Concat" and get_axis(other) == 1 and other.input[0] == node.output[0]
                )
                return next(extensions, node)
    return None


def _has_corner_boxes(graph: Graph, head: onnx.NodeProto) -> bool:
    """The first half of a box is `anchor - distance` for corners, and a sum or a mean for a centre."""
    node = head
    while node.op_type in ("Concat", "Mul"):
        is_box_join = node.op_type == "Concat" and graph.get_producer(node.input[0]).op_type == "Sub"
        if is_box_join:
            return True
        node = graph.get_producer(node.input[0])
    return False


def _split_anchor_rows(graph: Graph, name: str, class_count: int, is_oriented: bool, has_corners: bool) -> BoxTensors:
    """Split (N, 4 + classes + others, anchors)."""
    rows = graph.add_node("Transpose", name, perm=[0, 2, 1])
    boxes = graph.add_slice(rows, 0, 4, axis=2)
    return BoxTensors(
        add_centre_boxes(graph, boxes) if has_corners else boxes,
        graph.add_slice(rows, 4, 4 + class_count, axis=2),
        graph.add_slice(rows, 4 + class_count, 5 + class_count, axis=2) if is_oriented else None,
    )


def _split_selected_rows(graph: Graph, rows: str, class_count: int, is_oriented: bool) -> BoxTensors:
    """Split (N, max_det, 6 + others): box, score and class index. Only an oriented box has a centre."""
    boxes = graph.add_slice(rows, 0, 4, axis=2)
    class_indices = graph.add_node("Cast", graph.add_slice(rows, 5, 6, axis=2), to=onnx.TensorProto.INT64)
    is_class = graph.add_node("Equal", class_indices, range(class_count))
    scores = graph.add_node("Where", is_class, graph.add_slice(rows, 4, 5, axis=2), 0.0)
    if is_oriented:
        return BoxTensors(boxes, scores, graph.add_slice(rows, 6, 7, axis=2))
    return BoxTensors(add_centre_boxes(graph, boxes), scores)


def _free_batch_dimension(graph: Graph, tensors: BoxTensors) -> None:
    """Make a fixed batch size dynamic, if it occurs only as the first element of the shapes of Reshape nodes."""
    batch_size = graph.input_shape[0]
    nodes = graph.select_nodes([tensors.boxes, tensors.scores])
    if batch_size is None or any(node.op_type == "Resize" and any(node.input[3:]) for node in nodes):
        return
    reshapes = [(node, graph.get_constant(node.input[1])) for node in nodes if node.op_type == "Reshape"]
    shapes = [(node, shape) for node, shape in reshapes if shape is not None and shape[0] in (batch_size, 0, -1)]
    if len(shapes) < len(reshapes):
        return
    for node, shape in shapes:
        node.input[1] = graph.add_constant([0, *shape[1:]])  # 0 copies the input's dimension
        del node.attribute[:]  # allowzero
    graph.input_shape = (None, *graph.input_shape[1:])
