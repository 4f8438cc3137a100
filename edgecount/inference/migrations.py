"""Support for model files that earlier releases exported."""

from copy import deepcopy

import onnx


def route_input_through_cast(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which only the first Cast node reads `pixels`.

    TensorRT accepts uint8 only as the input of a cast, and earlier exports also apply Shape to `pixels`.
    """
    migrated = deepcopy(proto)
    cast_node, *other_consumers = (node for node in migrated.graph.node if "pixels" in node.input)
    for node in other_consumers:
        node.input[0] = cast_node.output[0]
    return migrated
