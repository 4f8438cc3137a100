"""RF-DETR as the rfdetr package exports it."""

import json

from edgecount.inference.importers.graph import Graph
from edgecount.inference.importers.network import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    NO_NMS_IOU,
    BoxTensors,
    ForeignNetwork,
    resolve_input_shape,
)

_DEFAULT_THRESHOLD = 0.5
_DEFAULT_TILE_PX = 560


def read_rf_detr(graph: Graph, tile_px: int | None) -> ForeignNetwork | None:
    """Return None unless the graph has the outputs `dets`, normalized boxes, and `labels`, their class logits."""
    if [len(graph.output_shapes.get(name, ())) for name in ("dets", "labels")] != [3, 3]:
        return None
    input_shape = resolve_input_shape(graph, tile_px or _DEFAULT_TILE_PX)
    _, query_count, class_count = graph.output_shapes["labels"]
    if not (query_count and class_count):
        _, query_count, class_count = graph.evaluate(["labels"], input_shape)[0].shape
    assert query_count and class_count
    metadata = json.loads(graph.metadata.get("rfdetr_inference", "{}"))  # earlier releases write none
    names_by_index = metadata.get("class_id_to_name", {})
    # A model that was given no names exports those of COCO, whatever its number of classes.
    has_names = names_by_index and max(map(int, names_by_index)) < class_count
    size_wh = [float(size) for size in input_shape[:-3:-1]]
    return ForeignNetwork(
        "rf-detr",
        BoxTensors(graph.add_node("Mul", "dets", size_wh * 2), graph.add_node("Sigmoid", "labels")),
        class_count,
        [names_by_index.get(str(index)) for index in range(class_count)] if has_names else (),
        _DEFAULT_THRESHOLD,
        input_shape[-1],
        mean=metadata.get("means", IMAGENET_MEAN),
        std=metadata.get("stds", IMAGENET_STD),
        training_px=max(input_shape[-2:]),
        nms_iou=NO_NMS_IOU,
        max_detections=query_count,
    )
