"""The packed form of a graph: FP16 weights, with references and LoRA factors instead of an encoder's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from pydantic import BaseModel

from edgecount.inference.encoder import load_encoder_weights

_MIN_FP16_ELEMENTS = 1024  # biases and constants stay FP32


class EncoderReference(BaseModel, frozen=True):
    """The initializers that are omitted from a packed graph."""

    name: str  # a hub name or a directory
    sha256: str  # of its weights file
    keys: dict[str, str]  # the encoder's tensor name, by initializer name


def pack_graph(
    proto: onnx.ModelProto, encoder: EncoderReference | None, lora_factors: Mapping[str, NDArray[Any]]
) -> onnx.ModelProto:
    """Return a packed copy of an FP32 graph. It cannot run until `unpack_graph` is applied.

    Args:
        lora_factors: `{name}.up`, (out, rank), and `{name}.down`, (rank, in), for each initializer that is the
            (in, out) matrix of one of the encoder's linear layers.
    """
    packed = onnx.ModelProto()
    packed.CopyFrom(proto)
    omitted_names = encoder.keys if encoder else {}
    weights = {
        tensor.name: numpy_helper.to_array(tensor)
        for tensor in proto.graph.initializer
        if tensor.name not in omitted_names
    }
    del packed.graph.initializer[:]
    for name, values in {**weights, **lora_factors}.items():
        is_large = values.dtype == np.float32 and values.size >= _MIN_FP16_ELEMENTS
        packed.graph.initializer.append(
            numpy_helper.from_array(values.astype(np.float16) if is_large else values, name)
        )
    for node in packed.graph.node:
        node.ClearField("name")
    return packed


def unpack_graph(proto: onnx.ModelProto, encoder: EncoderReference | None) -> None:
    """Restore a packed graph to FP32 in place: load the encoder's tensors, and merge the LoRA factors into them.

    Raises:
        InputError: The encoder is not available, or its hash differs.
    """
    weights = {}
    for tensor in proto.graph.initializer:
        values = numpy_helper.to_array(tensor)
        weights[tensor.name] = values.astype(np.float32) if tensor.data_type == TensorProto.FLOAT16 else values
    del proto.graph.initializer[:]
    if encoder:
        encoder_weights = load_encoder_weights(encoder.name, encoder.sha256)
        for name, key in encoder.keys.items():
            values = encoder_weights.pop(key).astype(np.float32, copy=False)
            if f"{name}.up" in weights:
                values += weights.pop(f"{name}.up") @ weights.pop(f"{name}.down")
                values = values.T
            proto.graph.initializer.add(
                name=name, data_type=TensorProto.FLOAT, dims=values.shape, raw_data=values.tobytes()
            )
    proto.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())
