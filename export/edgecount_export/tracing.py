"""Tracing of a trained network to a re-parameterized ONNX graph."""

import copy
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from edgecount.datasets import LabelledImage
from edgecount.inference import Model, list_quantizable_tensors
from edgecount.utils import Progress
from edgecount_export.calibration import remove_precision
from edgecount_export.parity import check_tensor_parity, compute_output_error, open_exact_backend, sample_tiles
from edgecount_training.checkpoint import Checkpoint
from edgecount_training.models.base import InferenceNetwork, Network
from edgecount_training.models.vit import VitHeatmap

_OPSET = 17  # the first that has LayerNormalization
_IR_VERSION = 8  # the newest that every ONNX Runtime for Python 3.10 loads


def trace_network(network: Network) -> onnx.ModelProto:
    """Return the graph from `pixels` to `output`. Its axes are dynamic, except the sides of a fixed tile."""
    tiling = network.tiling
    side_px = tiling.tile_px if tiling.fixed else 4 * tiling.align_px
    input_axes = {0: "n"} if tiling.fixed else {0: "n", 1: "h", 2: "w"}
    dynamic_output_axes = {1: "boxes"} if network.family == "boxes" else {2: "rows", 3: "columns"}
    output_axes = {0: "n"} if tiling.fixed else {0: "n", **dynamic_output_axes}
    file = io.BytesIO()
    with warnings.catch_warnings():
        # The TorchScript exporter warns of its deprecation and of traced constants. The dynamo exporter takes 4 to 50
        # times as long, and renames the tensors that key the `int8_ranges` of stored checkpoints.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            InferenceNetwork(network),
            (torch.zeros(1, side_px, side_px, 3, dtype=torch.uint8),),
            file,  # type: ignore[arg-type]
            input_names=["pixels"],
            output_names=["output"],
            dynamic_axes={"pixels": input_axes, "output": output_axes},
            opset_version=_OPSET,
            dynamo=False,
        )
    proto = onnx.load_model_from_string(file.getvalue())
    proto.ir_version = _IR_VERSION
    _inline_shared_weights(proto.graph)
    if isinstance(network, VitHeatmap):
        _name_vit_tensors(proto.graph)
    onnx.checker.check_model(proto)
    return proto


def convert_checkpoint(checkpoint: Checkpoint, name: str, images: Sequence[LabelledImage], progress: Progress) -> Model:
    """Trace a checkpoint, and check the graph against the unfused network on tiles of `images`, or else on noise.

    Raises:
        InputError: The outputs differ.
    """
    network = checkpoint.network.eval()
    tiles = sample_tiles(checkpoint.info, images, max_count=2)
    model = Model(name, trace_network(network), checkpoint.info)
    expected = _run_network(network, tiles)
    backend = open_exact_backend(model)
    parity = check_tensor_parity(model.info, expected, backend, tiles)
    if not parity.has_passed:
        # A barely trained network can amplify the rounding error of its own weights beyond the limit.
        noise_floor = compute_output_error(model.info, expected, _run_network(_perturb_weights(network), tiles))
        parity = check_tensor_parity(model.info, expected, backend, tiles, 3 * noise_floor)
    replace(parity, report=f"Re-parameterized: {parity.report}").require_pass(progress)
    if model.info.int8_ranges and model.info.int8_ranges.keys() != set(list_quantizable_tensors(model.proto.graph)):
        progress.note("This PyTorch version names the graph's tensors differently; recalibrate INT8 with --data")
        return remove_precision(model, "int8")
    return model


@torch.inference_mode()
def _run_network(network: Network, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(network.decode(network(torch.from_numpy(tiles))).numpy())


@torch.no_grad()
def _perturb_weights(network: Network) -> Network:
    """Return a copy whose weights have a relative error of one FP32 epsilon."""
    network = copy.deepcopy(network)
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.mul_(1 + torch.finfo(torch.float32).eps * torch.randn(weight.shape, generator=generator))
    return network


def _name_vit_tensors(graph: onnx.GraphProto) -> None:
    """Name the decoder's input `tokens`, the head's input `hidden`, and the head's output `logits`."""
    _, first_conv, *_, head = (node for node in graph.node if node.op_type == "Conv")
    if head.output[0] == "output":  # there is no smoothing
        head.output[0] = "logits"
        graph.node.append(onnx.helper.make_node("Identity", ["logits"], ["output"]))
    new_names = {first_conv.input[0]: "tokens", head.input[0]: "hidden", head.output[0]: "logits"}
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]


def _inline_shared_weights(graph: onnx.GraphProto) -> None:
    """Remove the Identity nodes with which the exporter deduplicates weights. They hide weights from quantization."""
    weight_names = {tensor.name for tensor in graph.initializer}
    aliases = [node for node in graph.node if node.op_type == "Identity" and node.input[0] in weight_names]
    weight_by_alias = {node.output[0]: node.input[0] for node in aliases}
    for alias in aliases:
        graph.node.remove(alias)
    for node in graph.node:
        node.input[:] = [weight_by_alias.get(name, name) for name in node.input]
