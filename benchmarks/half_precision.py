"""Compares the counts of a heatmap model's FP16 graph, evaluated in half precision on a CPU, with those of FP32.

    python benchmarks/half_precision.py MODEL IMAGES

The parity check of `export` rounds each layer's output. This one is stricter: each convolution's accumulator is also
FP16, and is rounded after every 16 products, as on a tensor core that accumulates in FP16.
"""

import sys
from math import ceil
from pathlib import Path

import numpy as np
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from edgecount.inference import Backend, load_model
from edgecount_export.parity import check_count_parity, find_sample_images, open_exact_backend, pseudo_label_images

PRODUCTS_PER_ROUNDING = 16


# ReferenceEvaluator selects these classes by the name of the ONNX operator.
class Conv(OpRun):
    def _run(self, inputs, kernel, bias, strides, pads, **_):
        assert inputs.dtype == kernel.dtype == np.float16
        padded = torch.tensor(np.pad(inputs[0], [(0, 0), pads[::2], pads[1::2]])).float()
        kernel = torch.tensor(kernel).float()
        height, width = (size - side + 1 for size, side in zip(padded.shape[1:], kernel.shape[2:], strict=True))
        accumulator = torch.tensor(bias)[:, None, None]
        for row, column, group_index in np.ndindex(*kernel.shape[2:], ceil(len(padded) / PRODUCTS_PER_ROUNDING)):
            channels = slice(PRODUCTS_PER_ROUNDING * group_index, PRODUCTS_PER_ROUNDING * (group_index + 1))
            shifted = padded[channels, row : row + height : strides[0], column : column + width : strides[1]]
            accumulator = (accumulator + torch.tensordot(kernel[:, channels, row, column], shifted, 1)).half()
        return (accumulator.numpy()[None],)


# The evaluator's built-in Resize and AveragePool loop over single elements, which is too slow.
class Resize(OpRun):
    def _run(self, inputs, *_, **__):
        return (inputs.repeat(2, axis=2).repeat(2, axis=3),)


class AveragePool(OpRun):
    def _run(self, inputs, kernel_shape, strides, pads, count_include_pad, **_):
        padding = (pads or [0, 0])[:2]
        outputs = torch.nn.functional.avg_pool2d(
            torch.tensor(inputs), kernel_shape, strides, padding, count_include_pad=bool(count_include_pad)
        )
        return (outputs.numpy(),)


class HalfPrecisionBackend(Backend):
    name = "numpy"
    precision = "fp16"
    worker_count = 1

    def __init__(self, model):
        assert model.info.precision == "fp16"
        self._evaluator = ReferenceEvaluator(model.proto, new_ops=[Conv, Resize, AveragePool])

    def infer(self, tiles):
        return self._evaluator.run(None, {"pixels": tiles})[0]


def main():
    model = load_model(sys.argv[1])
    samples = pseudo_label_images(open_exact_backend(model), model.info, find_sample_images(Path(sys.argv[2])))
    print(check_count_parity(model.info, HalfPrecisionBackend(model.convert_if_validated("fp16")), samples).report)


if __name__ == "__main__":
    main()
