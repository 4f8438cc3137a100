"""ONNX Runtime backends: FP32 on any CPU (INT8 for a transformer), and FP16 on an NVIDIA GPU without TensorRT."""

import os
import warnings

import numpy as np
import onnx
from numpy.typing import NDArray

from edgecount.inference.backends.base import (
    TRANSFORMER_CPU_BATCH_PIXELS,
    Backend,
    GpuUnavailableError,
    compute_gpu_batch_size,
)
from edgecount.inference.model import Model
from edgecount.inference.precision import is_transformer
from edgecount.utils import count_usable_cores

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
import onnxruntime

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}  # the default benchmarks all algorithms for each tile shape


def create_onnxruntime_session(
    proto: onnx.ModelProto, thread_count: int, provider: object = "CPUExecutionProvider"
) -> onnxruntime.InferenceSession:
    """Create a session with `thread_count` intra-op threads. `provider` is a name, or a name and its options."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it caches a memory plan per input shape, and image sizes vary
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, [provider], enable_fallback=False)


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(self, model: Model) -> None:
        if is_transformer(model.proto.graph):
            model = model.convert_if_validated("int8")
            self.batch_pixels = TRANSFORMER_CPU_BATCH_PIXELS
        self.precision = model.info.precision
        self.worker_count = count_usable_cores()
        # One tile per core has a higher throughput than all cores on one tile.
        self._session = create_onnxruntime_session(model.proto, thread_count=1)

    def infer(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, {"pixels": tiles})[0])


class CudaBackend(OnnxRuntimeBackend):
    name = "cuda"
    worker_count = 2

    def __init__(self, model: Model) -> None:
        model = model.convert_if_validated("fp16")
        self.precision = model.info.precision
        self.max_batch_size = compute_gpu_batch_size(model.info.tiling)
        prefix = "ONNX Runtime cannot use the GPU"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the errors below report the same cause
                self._session = create_onnxruntime_session(model.proto, 1, (_CUDA_PROVIDER, _CUDA_OPTIONS))
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise GpuUnavailableError(f"{prefix}: {' '.join(str(error).split())[:300]}") from None
        if _CUDA_PROVIDER not in self._session.get_providers():  # ONNX Runtime fell back to the CPU
            raise GpuUnavailableError(f"{prefix}: it finds no CUDA and cuDNN libraries that fit it")
