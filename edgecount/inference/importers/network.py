"""What an importer finds in a third-party graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgecount.inference.importers.graph import Graph
from edgecount.utils import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
NO_NMS_IOU = 1.0


@dataclass(frozen=True)
class BoxTensors:
    boxes: str  # (N, rows, 4): centre x, centre y, width and height, in pixels of the input
    scores: str  # (N, rows, classes), from 0 to 1
    angles: str | None = None  # (N, rows, 1), in radians


@dataclass(frozen=True)
class HeatmapTensors:
    logits: str  # (N, 1, H, W)
    class_logits: str | None = None  # (N, classes, H, W)


@dataclass(frozen=True)
class ForeignNetwork:
    """A third-party detector's output tensors, and the conventions of its framework.

    Attributes:
        name: The framework, which becomes `ModelInfo.recipe`.
        class_names: The name of each class, or None for an unused one. Empty if the file has no names.
        threshold: The framework's default minimum score.
        tile_px: The tile side, if the input's size is dynamic.
        stride_px: A dynamic input's sides must be multiples of this. None if they must equal `tile_px`.
        mean: With `std`, the normalization of RGB values from 0 to 1.
        training_px: The side to which the framework resizes whole images in training, if it does.
        nms_iou: See `ModelInfo`, also for `max_detections`.
    """

    name: str
    tensors: BoxTensors | HeatmapTensors
    class_count: int
    class_names: Sequence[str | None]
    threshold: float
    tile_px: int
    stride_px: int | None = None
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    training_px: int | None = None
    nms_iou: float | None = None
    max_detections: int | None = None


def add_centre_boxes(graph: Graph, corner_boxes: str) -> str:
    """Convert (N, rows, 4) boxes from left, top, right and bottom to centre and size."""
    top_left, bottom_right = (graph.add_slice(corner_boxes, start, start + 2, axis=2) for start in (0, 2))
    centre = graph.add_node("Mul", graph.add_node("Add", top_left, bottom_right), 0.5)
    return graph.add_node("Concat", centre, graph.add_node("Sub", bottom_right, top_left), axis=2)


def resolve_input_shape(graph: Graph, tile_px: int) -> tuple[int, ...]:
    """Return the shape of the input for one image, with `tile_px` for a dynamic side."""
    if len(graph.input_shape) not in (3, 4) or graph.input_shape[-3] not in (None, 1, 3):
        raise InputError(f"the input has shape {graph.input_shape}; expected (batch, 3 or 1 channels, height, width)")
    defaults = (1, 3, tile_px, tile_px)[-len(graph.input_shape) :]
    return tuple(size or default for size, default in zip(graph.input_shape, defaults, strict=True))
