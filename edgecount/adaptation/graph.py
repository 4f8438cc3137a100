"""Editing the parent's ONNX graph: exposing its features, and replacing its head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from edgecount.inference import Model, rebuild_model

FEATURE_NAMES = ("tokens", "hidden", "logits")
# Every species has the shared objectness map plus this multiple of its own logit. The peaks of all species therefore
# coincide, and the decoder gives each peak to exactly one species.
SPECIES_LOGIT_SCALE = 1e-3


@dataclass(frozen=True)
class LinearHead:
    """Linear in the parent's features. Output 0 is the objectness; with several species, the others are their logits.

    Attributes:
        token_weights: (token channels, outputs).
        hidden_weights: (hidden channels, outputs).
        logit_weights: (outputs,) on the parent's logit.
        bias: (outputs,).
    """

    token_weights: NDArray[np.float32]
    hidden_weights: NDArray[np.float32]
    logit_weights: NDArray[np.float32]
    bias: NDArray[np.float32]


def has_features(proto: onnx.ModelProto) -> bool:
    return {name for node in proto.graph.node for name in node.output}.issuperset(FEATURE_NAMES)


def expose_features(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose outputs are `FEATURE_NAMES`."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, FEATURE_NAMES))
    return exposed


def attach_head(parent: Model, head: LinearHead, upscale_factor: int) -> onnx.ModelProto:
    """Return the graph of `parent`, a model of one species, with `head` and a 3×3 mean filter after its features.

    Args:
        upscale_factor: The ratio of the heat map's size to that of the token grid.
    """
    trunk = parent.select_output("hidden").proto.graph
    nodes = list(trunk.node)[:-1]
    weights = list(trunk.initializer)
    parent_head = next(node for node in parent.proto.graph.node if "logits" in node.output)
    parent_weights = {tensor.name: tensor for tensor in parent.proto.graph.initializer}
    parent_kernel, parent_bias = (numpy_helper.to_array(parent_weights[name]).ravel() for name in parent_head.input[1:])
    hidden_weights = head.hidden_weights + np.outer(parent_kernel, head.logit_weights)
    bias = head.bias + parent_bias * head.logit_weights

    def add_constant(name: str, value: ArrayLike) -> str:
        weights.append(numpy_helper.from_array(np.asarray(value, np.float32), f"adapted.{name}"))
        return weights[-1].name

    def add_node(op_type: str, inputs: list[str], name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"adapted.{name}"], **attributes))
        return f"adapted.{name}"

    def add_linear_map(name: str, outputs: slice) -> str:
        token_kernel = add_constant(f"{name}.token_kernel", head.token_weights.T[outputs, :, None, None])
        hidden_kernel = add_constant(f"{name}.hidden_kernel", hidden_weights.T[outputs, :, None, None])
        coarse = add_node("Conv", ["tokens", token_kernel], f"{name}.coarse")
        upsampled = add_node("Resize", [coarse, "", scales], f"{name}.upsampled", mode="linear")
        fine = add_node("Conv", ["hidden", hidden_kernel, add_constant(f"{name}.bias", bias[outputs])], f"{name}.fine")
        return add_node("Add", [upsampled, fine], name)

    scales = add_constant("scales", [1, 1, upscale_factor, upscale_factor])
    logits = add_linear_map("objectness", slice(0, 1))
    if len(bias) > 1:  # separate convolutions, because the sum needs FP32 even in an FP16 graph
        factor = add_constant("species_scale", SPECIES_LOGIT_SCALE)
        scaled = add_node("Mul", [add_linear_map("species", slice(1, None)), factor], "scaled_species")
        logits = add_node("Add", [logits, scaled], "logits")
    nodes.append(helper.make_node("AveragePool", [logits], ["output"], kernel_shape=[3, 3], pads=[1, 1, 1, 1]))
    proto = rebuild_model(parent.proto, nodes, weights)
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = max(1, len(bias) - 1)
    return proto
