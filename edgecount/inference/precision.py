"""Conversion of an FP32 graph to FP16, and static INT8 quantization (QDQ format) with ranges calibrated at export.

TensorRT 11 has no FP16 builder flag, so the types must be in the graph.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from edgecount.utils import InputError

# In FP16, long sums overflow or lose their small terms.
_REDUCTION_OPS = frozenset({"GlobalAveragePool", "LayerNormalization", "ReduceMean", "ReduceSum", "Softmax"})

# Weights have 7 bits: without VNNI, x86 adds pairs of 8-bit products in 16 bits, which would saturate.
_MAX_WEIGHT = 63
# A transformer's first two blocks stay FP32. Their inputs have outliers, and with one, `animal` fails the parity check.
_UNQUANTIZED_LINEAR_INPUTS = 8


def is_transformer(graph: onnx.GraphProto) -> bool:
    """Return whether `graph` is a decoder on the `tokens` of a vision transformer."""
    return any("tokens" in node.output for node in graph.node)


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy that computes in FP16 up to its last convolutions. Reductions, decoding and the output stay FP32.

    Raises:
        InputError: A weight exceeds the FP16 range.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    dtypes.update({name: tensor.data_type for name, tensor in weights.items()})
    float_names = {name for name, dtype in dtypes.items() if dtype == TensorProto.FLOAT}
    network_names = _find_network_tensors(graph)
    nodes: list[onnx.NodeProto] = []

    def cast_tensor(name: str, dtype: int) -> str:
        if dtypes[name] == dtype:
            return name
        cast_name = f"{name}.{'fp16' if dtype == TensorProto.FLOAT16 else 'fp32'}"
        if cast_name not in dtypes and name in weights:
            values = numpy_helper.to_array(weights[name])
            if np.abs(values).max(initial=0) > np.finfo(np.float16).max:
                raise InputError(f"the weights in {name} are too large for FP16; use --precision fp32")
            weights[cast_name] = numpy_helper.from_array(values.astype(np.float16), cast_name)
        elif cast_name not in dtypes:
            nodes.append(helper.make_node("Cast", [name], [cast_name], to=dtype))
        dtypes[cast_name] = dtype
        return cast_name

    for node in graph.node:
        data_inputs = node.input[:1] if node.op_type == "Resize" else node.input  # scale factors are always FP32
        float_indices = [index for index, name in enumerate(data_inputs) if name in float_names]
        is_fp16 = node.op_type == "Conv" or (node.output[0] in network_names and node.op_type not in _REDUCTION_OPS)
        dtype = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
        for index in float_indices if node.op_type not in ("Cast", "Shape") else ():
            node.input[index] = cast_tensor(node.input[index], dtype)
        if node.op_type == "Cast" and node.output[0] in float_names:
            next(attribute for attribute in node.attribute if attribute.name == "to").i = dtype
        if float_indices or node.op_type == "Cast":
            dtypes.update({name: dtype for name in node.output if name in float_names})
        nodes.append(node)

    output_name = graph.output[0].name
    if dtypes[output_name] == TensorProto.FLOAT16:
        nodes[-1].output[0] = f"{output_name}.fp16"
        nodes.append(helper.make_node("Cast", [f"{output_name}.fp16"], [output_name], to=TensorProto.FLOAT))
    return rebuild_model(model, nodes, weights.values())


def list_quantizable_tensors(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the activations that feed a convolution, directly or through Resize and Add nodes.

    For a transformer, return those that feed its linear layers. Its decoder is cheap, and stays FP32.
    """
    constant_names = {tensor.name for tensor in graph.initializer}
    if is_transformer(graph):
        layers = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in constant_names]
        return list(dict.fromkeys(node.input[0] for node in layers))[_UNQUANTIZED_LINEAR_INPUTS:]
    names = {node.input[0]: None for node in graph.node if node.op_type == "Conv"}
    for node in reversed(graph.node):
        if node.output[0] in names and node.op_type in ("Add", "Resize"):
            names.update(dict.fromkeys(node.input[: 2 if node.op_type == "Add" else 1]))
    return [name for name in names if name not in constant_names]


def quantize_to_int8(model: onnx.ModelProto, ranges: Mapping[str, tuple[float, float]]) -> onnx.ModelProto:
    """Return a copy with QuantizeLinear/DequantizeLinear pairs, which a runtime fuses into integer kernels.

    Args:
        ranges: The minimum and maximum of each activation to quantize, by tensor name.
    """
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    weighted_ops = ("Conv", "MatMul") if is_transformer(model.graph) else ("Conv",)
    nodes = []

    def add_constant(name: str, value: ArrayLike, dtype: type) -> str:
        weights[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    for source_node in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(source_node)
        for index, name in enumerate(node.input):
            if name in ranges and node.op_type != "Shape":
                node.input[index] = f"{name}.dequantized"
        if node.op_type in weighted_ops and node.input[1] in weights and source_node.input[0] in ranges:
            kernel, kernel_scales, axis = _quantize_kernel(numpy_helper.to_array(weights[node.input[1]]))
            node.input[1] = name = f"{node.output[0]}.kernel"
            inputs = [
                add_constant(f"{name}.int8", kernel, np.int8),
                add_constant(f"{name}.step", kernel_scales, np.float32),
                add_constant(f"{name}.zero", np.zeros(len(kernel_scales)), np.int8),
            ]
            nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=axis))
        nodes.append(node)
        for name in filter(ranges.__contains__, node.output):
            minimum = min(ranges[name][0], 0)
            scale = (max(ranges[name][1], 1e-6) - minimum) / 255
            parameters = [add_constant(f"{name}.step", scale, np.float32)]
            parameters.append(add_constant(f"{name}.zero", round(-minimum / scale), np.uint8))
            nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}.uint8"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}.uint8", *parameters], [f"{name}.dequantized"]))
    return rebuild_model(model, nodes, weights.values())


def _quantize_kernel(kernel: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], int]:
    """Return the integers of a convolution's or a linear layer's weights, each output's scale, and the output axis."""
    if kernel.ndim == 2:
        scale = np.maximum(np.abs(kernel).max(axis=0), 1e-12) / _MAX_WEIGHT
        return np.rint(kernel / scale), scale, 1
    scale = np.maximum(np.abs(kernel).max(axis=(1, 2, 3)), 1e-12) / _MAX_WEIGHT
    return _round_preserving_sums(kernel / scale[:, None, None, None]), scale, 0


def _round_preserving_sums(kernel: NDArray[Any]) -> NDArray[Any]:
    """Round by the largest remainder method, preserving the sum of each 3×3 kernel, or else of each filter.

    Neighbouring activations are correlated and positive, so rounding errors that do not cancel bias all scores.
    """
    groups = kernel.reshape(-1, 9) if kernel.shape[2:] == (3, 3) else kernel.reshape(len(kernel), -1)
    rounded = np.floor(groups)
    remainder_ranks = np.argsort(np.argsort(rounded - groups, axis=1, kind="stable"), axis=1)
    rounded += remainder_ranks < np.rint((groups - rounded).sum(axis=1, keepdims=True))
    return np.asarray(rounded.clip(-_MAX_WEIGHT, _MAX_WEIGHT).reshape(kernel.shape))


def rebuild_model(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], weights: Iterable[onnx.TensorProto]
) -> onnx.ModelProto:
    """Return a model with the input and output of `model`, these `nodes`, and the `weights` that they use."""
    used_names = {name for node in nodes for name in node.input}
    used_weights = [tensor for tensor in weights if tensor.name in used_names]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, used_weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _find_network_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the tensors that a convolution depends on, which excludes the output decoding."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or names.intersection(node.output):
            names.update(node.input)
    return names
