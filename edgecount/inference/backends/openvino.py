"""The OpenVINO CPU backend: INT8 if that precision passed the parity check, otherwise FP32."""

import sys
import threading
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from edgecount.inference.backends.base import TRANSFORMER_CPU_BATCH_PIXELS, Backend
from edgecount.inference.model import Model
from edgecount.inference.precision import is_transformer
from edgecount.utils import allocate_pooled_array, count_usable_cores

# Importing OpenVINO sends usage statistics unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

# A graph compiled for a static shape is about 10% faster, but each compilation costs time and memory.
_MAX_STATIC_SHAPES = 3

_InputShape = tuple[int, ...] | None  # None is the dynamic shape


class OpenVinoBackend(Backend):
    name = "openvino"

    def __init__(self, model: Model) -> None:
        self._max_static_shapes = _MAX_STATIC_SHAPES
        if is_transformer(model.proto.graph):  # its INT8 is slower than FP32 on AVX2, and each shape copies its weights
            self._max_static_shapes = 0
            self.batch_pixels = TRANSFORMER_CPU_BATCH_PIXELS
        else:
            model = model.convert_if_validated("int8")
        self.precision = model.info.precision
        self.worker_count = count_usable_cores()
        self._core = openvino.Core()
        self._graph = self._core.read_model(model.proto.SerializeToString())
        self._compiled_models: dict[_InputShape, openvino.CompiledModel] = {}
        self._idle_requests: dict[_InputShape, list[openvino.InferRequest]] = defaultdict(list)
        self._lock = threading.Lock()
        self._initialize_bindings()

    def infer(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        with self._lock:
            is_static = tiles.shape in self._compiled_models or len(self._compiled_models) < self._max_static_shapes
            shape = tiles.shape if is_static else None
            if shape not in self._compiled_models:
                self._compiled_models[shape] = self._compile_model(shape)
            idle_requests = self._idle_requests[shape]
            request = idle_requests.pop() if idle_requests else self._compiled_models[shape].create_infer_request()
        if is_static:  # the output shape is known, so OpenVINO can write directly into a pooled array
            output = allocate_pooled_array(tuple(request.get_output_tensor().shape), np.float32)
            request.set_output_tensor(openvino.Tensor(output, shared_memory=True))
            request.infer(tiles, share_inputs=True, share_outputs=True)
        else:
            output = np.asarray(request.infer(tiles, share_inputs=True)[0])
        idle_requests.append(request)
        return output

    def _initialize_bindings(self) -> None:
        """Run a trivial graph. The bindings initialize NumPy support on first use, which deadlocks with two threads."""
        pixels = openvino.opset13.parameter([1], np.uint8)
        graph = openvino.Model([openvino.opset13.convert(pixels, np.float32)], [pixels])
        self._core.compile_model(graph, "CPU").create_infer_request().infer(np.zeros(1, np.uint8), share_inputs=True)

    def _compile_model(self, shape: _InputShape) -> openvino.CompiledModel:
        graph = self._graph.clone()
        if shape:
            graph.reshape(list(shape))
        settings = {
            "NUM_STREAMS": self.worker_count,
            "INFERENCE_NUM_THREADS": self.worker_count,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # image decoding runs on the same cores
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 on some CPUs, which changes counts
        }
        return self._core.compile_model(graph, "CPU", settings)
