"""HerdNet, which gives a heat map and a coarser class map, and OWL, which gives only the heat map."""

import json

from edgecount.inference.importers.graph import Graph
from edgecount.inference.importers.network import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ForeignNetwork,
    HeatmapTensors,
    resolve_input_shape,
)
from edgecount.utils import InputError

_DEFAULT_THRESHOLD = 0.2
_DEFAULT_TILE_PX = 512
_STRIDE_PX = 32
_PROBABILITY_EPSILON = 1e-6


def read_herdnet(graph: Graph, tile_px: int | None) -> ForeignNetwork | None:
    """Return None unless the outputs are an (N, 1, H, W) heat map and, optionally, (N, 1 + classes, h, w) logits.

    The command in `checkpoints` stores the metadata `classes`, `mean` and `std` as JSON.
    """
    if [len(shape) for shape in graph.output_shapes.values()] not in ([4], [4, 4]):
        return None
    input_shape = resolve_input_shape(graph, tile_px or _DEFAULT_TILE_PX)
    values = dict(zip(graph.output_shapes, graph.evaluate(list(graph.output_shapes), input_shape), strict=True))
    heatmap, *class_maps = sorted(values, key=lambda name: values[name].shape[1])
    if values[heatmap].shape[1] != 1 or any(values[name].shape[1] == 1 for name in class_maps):
        return None
    if values[heatmap].min() < 0 or values[heatmap].max() > 1:
        raise InputError("the heat map has values outside 0 to 1; export the network with its final sigmoid")
    class_logits = None
    class_count = 1
    for name in class_maps:
        class_count = values[name].shape[1] - 1  # the first class is the background
        scales = [1.0, 1.0, *(values[heatmap].shape[axis] / values[name].shape[axis] for axis in (2, 3))]
        resize_mode = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        foreground = graph.add_slice(name, 1, 1 + class_count, axis=1)
        class_logits = graph.add_node("Resize", foreground, "", scales, **resize_mode)
    metadata = {key: json.loads(graph.metadata[key]) for key in graph.metadata.keys() & {"classes", "mean", "std"}}
    return ForeignNetwork(
        "herdnet" if class_maps else "owl",
        HeatmapTensors(_add_logits(graph, heatmap), class_logits),
        class_count,
        metadata.get("classes", ()),
        _DEFAULT_THRESHOLD,
        tile_px or _DEFAULT_TILE_PX,
        _STRIDE_PX,
        metadata.get("mean", IMAGENET_MEAN),
        metadata.get("std", IMAGENET_STD),
    )


def _add_logits(graph: Graph, probabilities: str) -> str:
    if (producer := graph.get_producer(probabilities)).op_type == "Sigmoid":
        return str(producer.input[0])
    clipped = graph.add_node("Clip", probabilities, _PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON)
    return graph.add_node("Log", graph.add_node("Div", clipped, graph.add_node("Sub", 1.0, clipped)))
