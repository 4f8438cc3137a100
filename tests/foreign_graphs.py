"""Tiny ONNX graphs with the inputs, outputs and structure of third-party detectors.

Each finds saturated squares: a cell of the grid that is red is of class 0, and one that is green is of class 1.
"""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CELL_PX = 8
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class GraphBuilder:
    def __init__(self, dtype=np.float32):
        self.nodes = []
        self.dtype = dtype

    def add(self, op_type, *inputs, output=None, output_count=1, **attributes):
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        outputs = [output or f"{op_type}_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype if array.dtype.kind == "f" else np.int64)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def add_logits(self, image, cell_px=CELL_PX, mean=(0, 0, 0), std=(1, 1, 1)):
        """Return (N, 2, rows, columns): 12 × the cell's mean red or green from 0 to 1, minus 9."""
        kernel = np.zeros((2, 3, cell_px, cell_px))
        for channel in (0, 1):
            kernel[channel, channel] = 12 * std[channel] / cell_px**2
        return self.add("Conv", image, kernel, 12.0 * np.array(mean[:2]) - 9, strides=[cell_px] * 2)

    def save(self, path, input_shape, output_shapes, metadata=(), opset=17):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("images", element_type, input_shape)]
        outputs = [helper.make_tensor_value_info(name, element_type, shape) for name, shape in output_shapes.items()]
        graph = helper.make_graph(self.nodes, "foreign", inputs, outputs)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
        helper.set_model_props(proto, {key: str(value) for key, value in dict(metadata).items()})
        onnx.save(proto, path)
        return path


def draw_cells(size_wh, cells_xy, species=0, value=255, cell_px=CELL_PX):
    """Return an image with these cells coloured, and their centres in pixels."""
    pixels = np.zeros((size_wh[1], size_wh[0], 3), np.uint8)
    for (column, row), channel, level in zip(
        cells_xy, *np.broadcast_arrays(species, value, np.zeros(len(cells_xy)))[:2], strict=True
    ):
        pixels[row * cell_px : (row + 1) * cell_px, column * cell_px : (column + 1) * cell_px, channel] = level
    return pixels, (np.array(cells_xy) + 0.5) * cell_px


def get_cell_centres(size_wh, cell_px=CELL_PX):
    """Return (2, cells) in row-major order."""
    return (np.mgrid[: size_wh[1] // cell_px, : size_wh[0] // cell_px][::-1].reshape(2, -1) + 0.5) * cell_px


def write_yolo(
    path,
    task="detect",
    selection=None,
    size_wh=(128, 128),
    batch=1,
    box_wh=(6, 6),
    angle=0.0,
    dtype=np.float32,
    **options,
):
    """`selection` is None for raw output, or keeps 48 rows: "end2end", "nms", or "opaque" with no known head."""
    builder = GraphBuilder(dtype)
    add = builder.add
    is_dynamic = size_wh is None
    logits = builder.add_logits("images")
    flat_logits = add("Reshape", logits, [0 if is_dynamic else batch, 2, -1])
    zeros = add("Mul", flat_logits, 0.0)
    if is_dynamic:
        ones = add("Add", add("Mul", add("Slice", logits, [0], [1], [1]), 0.0), 1.0)
        grids = add("Concat", *(add("CumSum", ones, axis) for axis in (3, 2)), axis=1)
        anchors = add("Sub", add("Reshape", grids, [0, 2, -1]), 0.5)
    else:
        anchors = get_cell_centres(size_wh)[None] / CELL_PX
    half_sizes = add("Add", zeros, np.reshape(box_wh, (1, 2, 1)) / CELL_PX / 2)
    corners = add("Sub", anchors, half_sizes), add("Add", anchors, half_sizes)
    if selection is None or task == "obb":
        corners = add("Div", add("Add", *corners), 2.0), add("Sub", *corners[::-1])
    scores = add("Sigmoid", flat_logits)
    boxes = add("Mul", add("Concat", *corners, axis=1), float(CELL_PX))
    extra_count = {"obb": 1, "segment": 2}.get(task, 0)
    head = add("Concat", boxes, add("Relu", scores) if selection == "opaque" else scores, axis=1)
    if extra_count:
        head = add("Concat", head, add("Add", add("Slice", zeros, [0], [extra_count], [1]), angle), axis=1)
    output_shape = [batch, 6 + extra_count, "anchors"]
    if selection:
        rows = add("Transpose", head, perm=[0, 2, 1])
        class_scores = add("Slice", rows, [4], [6], [2])
        top_scores = add("ReduceMax", class_scores, axes=[2])
        classes = add("Cast", add("ArgMax", class_scores, axis=2), to=TensorProto.FLOAT)
        rows = add(
            "Concat", add("Slice", rows, [0], [4], [2]), top_scores, classes, add("Slice", rows, [6], [9], [2]), axis=2
        )
        indices = add("TopK", top_scores, [48], axis=1, output_count=2)[1]
        head = add("GatherElements", rows, add("Tile", indices, [1, 1, 6 + extra_count]), axis=1)
        output_shape = [batch, 48, 6 + extra_count]
    add("Identity", head, output="output0")
    metadata = {
        "author": "Ultralytics",
        "stride": 32,
        "task": task,
        "imgsz": list(size_wh or (128, 128))[::-1],
        "names": {0: "ewe", 1: "lamb"},
        "args": {"nms": selection == "nms"},
        "end2end": selection in ("end2end", "opaque"),
        **options.pop("metadata", {}),
    }
    input_shape = ["batch", 3, "height", "width"] if is_dynamic else [batch, 3, *size_wh[::-1]]
    return builder.save(path, input_shape, {"output0": output_shape}, metadata, **options)


def write_rf_detr(path, class_names=None, query_count=48, side_px=128):
    builder = GraphBuilder()
    add = builder.add
    logits = add("Reshape", builder.add_logits("images", mean=IMAGENET_MEAN, std=IMAGENET_STD), [1, 2, -1])
    logits = add("Pad", add("Transpose", logits, perm=[0, 2, 1]), [0, 0, 0, 0, 0, 1], -20.0)  # the background class
    indices = add("TopK", add("ReduceMax", logits, axes=[0, 2], keepdims=0), [query_count], output_count=2)[1]
    centres = get_cell_centres((side_px, side_px)).T
    add("Gather", np.c_[centres, np.full(centres.shape, 6)][None] / side_px, indices, axis=1, output="dets")
    add("Gather", logits, indices, axis=1, output="labels")
    metadata = (
        {"rfdetr_inference": json.dumps({"class_id_to_name": dict(enumerate(class_names))})} if class_names else {}
    )
    shapes = {"dets": [1, query_count, 4], "labels": [1, query_count, 3]}
    return builder.save(path, [1, 3, side_px, side_px], shapes, metadata)


def write_herdnet(path, has_class_map=True, metadata=()):
    """The heat map has a stride of 2 px, and the class map one of 32 px."""
    builder = GraphBuilder()
    add = builder.add
    logits = builder.add_logits("images", 2, IMAGENET_MEAN, IMAGENET_STD)
    add("Sigmoid", add("ReduceMax", logits, axes=[1]), output="heatmap")
    shapes = {"heatmap": [1, 1, 64, 64]}
    if has_class_map:
        class_logits = add("MaxPool", logits, kernel_shape=[16, 16], strides=[16, 16])
        add("Pad", class_logits, [0, 1, 0, 0, 0, 0, 0, 0], 5.0, output="output")  # the background class is the highest
        shapes["output"] = [1, 3, 4, 4]
    return builder.save(path, [1, 3, 128, 128], shapes, metadata)


def write_retinanet(path, side_px=128):
    """It enlarges its input twice, has two pyramid levels, and shifts each 12 px anchor by half of its width."""
    builder = GraphBuilder()
    add = builder.add
    image = add("Resize", add("Unsqueeze", "images", [0]), "", "", [1, 3, 2 * side_px, 2 * side_px], mode="nearest")
    cell_sizes_px = (2 * CELL_PX, 2 * side_px)

    def add_head(add_level, channel_count):
        levels = []
        for cell_px in cell_sizes_px:
            level = add_level(cell_px)
            shape = add("Concat", [1, 1], add("Slice", add("Shape", level), [1], [4]), axis=0)
            levels.append(
                add(
                    "Reshape",
                    add("Transpose", add("Reshape", level, shape), perm=[0, 3, 4, 1, 2]),
                    [1, -1, channel_count],
                )
            )
        return add("Concat", *levels, axis=1)

    def add_deltas(cell_px):
        return add("Conv", image, np.zeros((4, 3, cell_px, cell_px)), [0.5, 0, 0, np.log(0.5)], strides=[cell_px] * 2)

    logits = add_head(lambda cell_px: builder.add_logits(image, cell_px), 2)
    deltas = add_head(add_deltas, 4)
    centres = [get_cell_centres((2 * side_px,) * 2, cell_px).T - (6, 0) for cell_px in cell_sizes_px]
    anchors = add("Concat", *(add("Reshape", np.c_[xy - 6, xy + 6], [-1, 4]) for xy in centres), axis=0)
    scores = add("Transpose", add("Sigmoid", logits), perm=[0, 2, 1])
    scores = add("Where", add("Greater", scores, 0.3), scores, 0.0, output="scores")
    add("Add", anchors, deltas, output="boxes")
    add("Cast", add("NonMaxSuppression", "boxes", scores, [5], [0.05]), to=TensorProto.FLOAT, output="labels")
    return builder.save(path, [3, side_px, side_px], {"boxes": ["n", 4], "scores": ["n"], "labels": ["n"]})
