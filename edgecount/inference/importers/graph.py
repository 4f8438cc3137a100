"""An editable FP32 copy of a third-party ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from edgecount.utils import InputError

_MIN_OPSET = 13  # per-channel quantization needs it
_IR_VERSION = 8
_RESERVED_NAMES = {"pixels": "source/pixels", "output": "source/output"}

Shape = tuple[int | None, ...]  # None is a dynamic dimension


class Graph:
    """Nodes in topological order, with every constant as an initializer. Unused nodes are dropped when it is built.

    Attributes:
        input_name: The graph's only input.
        input_shape: Its declared shape.
        output_shapes: The declared shape of each output, by name.
        metadata: The file's `metadata_props`.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        if max((entry.version for entry in proto.opset_import if not entry.domain), default=_MIN_OPSET) < _MIN_OPSET:
            try:
                proto = onnx.version_converter.convert_version(proto, _MIN_OPSET)
            except (RuntimeError, onnx.version_converter.ConvertError):
                raise InputError(f"its opset cannot be upgraded; export it with opset {_MIN_OPSET} or later") from None
        self._opsets = proto.opset_import
        self._name_numbers = count()
        self._constants = {tensor.name: _convert_to_fp32(tensor) for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in self._constants]
        if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
            raise InputError("not a model that edgecount exported, nor a detector with one floating-point input")
        self.nodes: list[onnx.NodeProto] = []
        aliases = dict(_RESERVED_NAMES)
        for node in _sort_topologically(proto.graph.node):
            self._adopt_node(node, aliases)
        self.input_name = aliases.get(inputs[0].name, inputs[0].name)
        self.input_shape = _get_declared_shape(inputs[0])
        self.output_shapes = {
            aliases.get(value.name, value.name): _get_declared_shape(value) for value in proto.graph.output
        }

    def _adopt_node(self, node: onnx.NodeProto, aliases: dict[str, str]) -> None:
        node.input[:] = [aliases.get(name, name) for name in node.input]
        node.output[:] = [aliases.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                attribute.t.CopyFrom(_convert_to_fp32(attribute.t))
            elif attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._constants[node.output[0]] = node.attribute[0].t
            node.attribute[0].t.name = node.output[0]
        elif node.op_type == "Identity" and node.input[0] in self._constants:  # it would hide a weight from INT8
            aliases[node.output[0]] = node.input[0]
        else:
            self.nodes.append(node)

    def get_producer(self, name: str) -> onnx.NodeProto:
        """Return the node that computes `name`, skipping casts, or an empty node for an input or a constant."""
        node = next((node for node in reversed(self.nodes) if name in node.output), onnx.NodeProto())
        return self.get_producer(node.input[0]) if node.op_type in ("Cast", "Identity") else node

    def get_constant(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def has_operator(self, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in iter_nested_nodes(self.nodes))

    def add_node(self, op_type: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Append a node, and return its output's name. An input that is no name becomes an int64 or FP32 constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_name = f"edgecount/{op_type}_{next(self._name_numbers)}"
        self.nodes.append(helper.make_node(op_type, names, [output_name], **attributes))
        return output_name

    def add_constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        name = f"edgecount/constant_{next(self._name_numbers)}"
        dtype = np.float32 if array.dtype.kind == "f" else np.int64
        self._constants[name] = numpy_helper.from_array(array.astype(dtype), name)
        return name

    def add_slice(self, name: str, start: int, end: int, axis: int) -> str:
        return self.add_node("Slice", name, [start], [end], [axis])

    def add_maximum(self, name: str, indices: Sequence[int], axis: int) -> str:
        """Return the maximum of the elements with these `indices` along `axis`, which keeps a length of 1."""
        selected = self.add_node("Gather", name, indices, axis=axis)
        if len(indices) == 1:
            return selected
        if any(not entry.domain and entry.version >= 18 for entry in self._opsets):
            return self.add_node("ReduceMax", selected, [axis])
        return self.add_node("ReduceMax", selected, axes=[axis])

    def select_nodes(self, output_names: Iterable[str]) -> list[onnx.NodeProto]:
        """Return the nodes that these tensors depend on."""
        required_names = set(output_names)
        nodes = []
        for node in reversed(self.nodes):
            if required_names.intersection(node.output):
                required_names.update(name for nested in iter_nested_nodes([node]) for name in nested.input if name)
                nodes.append(node)
        return nodes[::-1]

    def replace_with_constants(self, values: dict[str, NDArray[Any]]) -> None:
        self._constants |= {name: numpy_helper.from_array(value, name) for name, value in values.items()}
        self.nodes = [node for node in self.nodes if not values.keys() >= set(node.output)]

    def evaluate(self, names: Sequence[str], input_shape: Sequence[int]) -> list[NDArray[Any]]:
        """Return the values of these tensors for an input of zeros. Raise InputError if the graph does not run."""
        from edgecount.inference.backends.onnxruntime import create_onnxruntime_session

        graph_input = helper.make_tensor_value_info(self.input_name, TensorProto.FLOAT, input_shape)
        proto = self.build_model(graph_input, [helper.make_empty_tensor_value_info(name) for name in names])
        try:
            session = create_onnxruntime_session(proto, thread_count=0)
            return list(session.run(names, {self.input_name: np.zeros(input_shape, np.float32)}))
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"the graph does not run on an input of shape {tuple(input_shape)}: {reason}") from None

    def build_model(self, graph_input: onnx.ValueInfoProto, outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        nodes = self.select_nodes(value.name for value in outputs)
        used_names = {name for node in iter_nested_nodes(nodes) for name in node.input}
        constants = [tensor for name, tensor in self._constants.items() if name in used_names]
        graph = helper.make_graph(nodes, "imported", [graph_input], outputs, constants)
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=_IR_VERSION)


def iter_nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield `nodes`, and the nodes of their branches and loop bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from iter_nested_nodes(attribute.g.node)


def get_axis(node: onnx.NodeProto) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)


def _sort_topologically(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Keep the order where it is valid. ONNX Runtime's FP16 converter appends its casts to the end of the graph."""
    indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    ordered: dict[int, None] = {}
    visited = set()
    stack = list(reversed(range(len(nodes))))
    while stack:
        if (index := stack[-1]) in visited:
            ordered[stack.pop()] = None
        else:
            visited.add(index)
            stack += [indices[name] for name in nodes[index].input if indices.get(name, index) not in visited]
    return [nodes[index] for index in ordered]


def _get_declared_shape(value: onnx.ValueInfoProto) -> Shape:
    return tuple(
        dimension.dim_value if dimension.dim_value > 0 else None for dimension in value.type.tensor_type.shape.dim
    )


def _convert_to_fp32(tensor: onnx.TensorProto) -> onnx.TensorProto:
    if tensor.data_type != TensorProto.FLOAT16:
        return tensor
    return numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
