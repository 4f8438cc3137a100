"""A roofline projection, not a measurement, of 4K frames per second on Jetson Orin modules.

    python benchmarks/projection.py [MODEL]

Each layer takes the longer of its compute time and its memory transfer time, at an assumed fraction of the module's
published peak. ReLUs are assumed to be fused into their convolutions; no other operator is.
"""

import sys
from dataclasses import dataclass
from math import prod

import onnx

from edgecount.detection import plan_tiles
from edgecount.inference import load_model

FRAME_SIZE_WH = (3840, 2160)
# Dense FP16 TFLOPS and GB/s, from NVIDIA's JetPack 6.2 specifications.
MODULE_PEAKS = {
    "Orin Nano 4GB": (5, 34),
    "Orin Nano 8GB": (10, 68),
    "Orin Nano 8GB Super": (17, 102),
    "Orin NX 16GB": (15, 102),
}
# Fractions of the peak compute and of the peak bandwidth. YOLO26n's 7,400 multiply-adds per pixel, in the published
# 4.57 ms at 640 px on an Orin Nano Super, use 8% of its peak compute. That is the low case; plain 3×3 convolutions on
# large tiles should reach more.
UTILIZATIONS = {"low": (0.08, 0.4), "likely": (0.3, 0.6)}
ZERO_COST_OPERATORS = {"Constant", "Gather", "Relu", "Reshape", "Shape", "Unsqueeze"}


@dataclass(frozen=True)
class LayerCost:
    flop_count: int
    byte_count: int


def infer_frame_graph(model):
    """Return the model's graph with the tensor shapes of one frame's batch of tiles."""
    tiles = plan_tiles([round(side * model.info.input_scale) for side in FRAME_SIZE_WH], model.info.tiling)
    width, height = tiles[0].size_wh
    input_dimensions = model.proto.graph.input[0].type.tensor_type.shape.dim
    for dimension, size in zip(input_dimensions, (len(tiles), height, width, 3), strict=True):
        dimension.dim_value = size
    return onnx.shape_inference.infer_shapes(model.proto, data_prop=True).graph


def compute_layer_costs(graph):
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    element_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        element_types[value.name] = value.type.tensor_type.elem_type

    def count_bytes(name):
        return prod(shapes[name]) * onnx.helper.tensor_dtype_to_np_dtype(element_types[name]).itemsize

    costs = []
    for node in graph.node:
        if node.op_type not in ZERO_COST_OPERATORS:
            is_convolution = node.op_type == "Conv"
            flop_count = 2 * prod(shapes[node.output[0]]) * prod(shapes[node.input[1]][1:]) if is_convolution else 0
            costs.append(LayerCost(flop_count, sum(count_bytes(name) for name in (*node.input, *node.output) if name)))
    return costs


def estimate_frame_rate(costs, flops, bytes_per_s):
    return 1 / sum(max(cost.flop_count / flops, cost.byte_count / bytes_per_s) for cost in costs)


def main():
    model = load_model(sys.argv[1] if sys.argv[1:] else "penguin").convert_if_validated("fp16")
    costs = compute_layer_costs(infer_frame_graph(model))
    total_gflop = sum(cost.flop_count for cost in costs) / 1e9
    total_gb = sum(cost.byte_count for cost in costs) / 1e9
    print(f"A 4K frame: {total_gflop:.1f} GFLOP and {total_gb:.2f} GB")
    for name, (peak_tflops, peak_gb_per_s) in MODULE_PEAKS.items():
        rates = []
        for case, (compute_fraction, bandwidth_fraction) in UTILIZATIONS.items():
            flops = peak_tflops * 1e12 * compute_fraction
            bytes_per_s = peak_gb_per_s * 1e9 * bandwidth_fraction
            rates.append(f"{case} {estimate_frame_rate(costs, flops, bytes_per_s):.0f} frames/s")
        print(f"{name}, projected for the GPU alone:", ", ".join(rates))


if __name__ == "__main__":
    main()
