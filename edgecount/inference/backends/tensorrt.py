"""The TensorRT backend: building, caching and running strongly typed engines, with buffers managed through pycuda."""

import atexit
import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from math import prod
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from platformdirs import user_cache_path

from edgecount.inference.backends.base import Backend, GpuUnavailableError, compute_gpu_batch_size
from edgecount.inference.metadata import TilingConfig
from edgecount.inference.migrations import route_input_through_cast
from edgecount.inference.model import Model, TensorRtEngine, load_model
from edgecount.utils import SILENT_PROGRESS, GpuError, InputError, Progress, replace_file

logger = logging.getLogger(__name__)

_MIN_TENSORRT_VERSION = (10, 3)
_SLOT_COUNT = 2  # double buffering: one batch executes while the host fills or reads the other slot


class CudaDevice:
    """CUDA device 0. TensorRT uses the primary context, so pycuda retains that one instead of creating another.

    Raises:
        GpuUnavailableError: TensorRT or pycuda is missing, TensorRT is too old, or there is no usable device.
    """

    def __init__(self) -> None:
        try:
            self.trt: Any = import_module("tensorrt")
            self.cuda: Any = import_module("pycuda.driver")
        except ImportError as error:
            message = f"TensorRT cannot run: {error}; it needs the tensorrt and pycuda packages"
            raise GpuUnavailableError(message) from None
        if tuple(map(int, self.trt.__version__.split(".")[:2])) < _MIN_TENSORRT_VERSION:
            raise GpuUnavailableError(f"TensorRT {self.trt.__version__} is too old; 10.3 or later is required")
        try:
            self.cuda.init()
            device = self.cuda.Device(0)
            self._context = device.retain_primary_context()
        except self.cuda.Error as error:
            raise GpuUnavailableError(f"TensorRT cannot run: {error}") from None
        self.is_integrated = bool(device.get_attribute(self.cuda.device_attribute.INTEGRATED))
        self.name = "{} (compute {}.{})".format(device.name(), *device.compute_capability())

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the context current on this thread. A context that is still pushed at exit aborts the process."""
        self._context.push()
        try:
            yield
        finally:
            self._context.pop()


class PinnedBuffer:
    """Page-locked host memory. An integrated GPU (Jetson) maps it; a discrete GPU has a copy in device memory."""

    def __init__(self, device: CudaDevice, element_count: int, dtype: DTypeLike) -> None:
        self._cuda = device.cuda
        flags = self._cuda.host_alloc_flags.DEVICEMAP if device.is_integrated else 0
        self._host_array: NDArray[Any] = self._cuda.pagelocked_empty(element_count, np.dtype(dtype), mem_flags=flags)
        self._host_memory: Any = self._host_array.base
        self._device_copy = None if device.is_integrated else self._cuda.mem_alloc(self._host_array.nbytes)
        self.address = int(self._host_memory.get_device_pointer() if self._device_copy is None else self._device_copy)

    def get_view(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return self._host_array[: prod(shape)].reshape(shape)

    def upload(self, shape: tuple[int, ...], stream: Any) -> None:
        if self._device_copy is not None:
            self._cuda.memcpy_htod_async(self.address, self.get_view(shape), stream)

    def download(self, shape: tuple[int, ...], stream: Any) -> None:
        if self._device_copy is not None:
            self._cuda.memcpy_dtoh_async(self.get_view(shape), self.address, stream)

    def free(self) -> None:
        if self._device_copy is not None:
            self._device_copy.free()
        self._host_memory.free()


@cache
def _get_tensorrt_logger(trt: Any) -> Any:
    """Return the one logger. TensorRT keeps a reference to its first logger for the lifetime of the process."""
    return trt.Logger(trt.Logger.WARNING)


def _compute_profile_shapes(tiling: TilingConfig) -> tuple[tuple[int, int, int, int], ...]:
    """Return the minimum, optimal and maximum NHWC shapes. They cover all tiles, so no engine is built in flight."""
    min_side_px = tiling.tile_px if tiling.fixed else tiling.align_px
    max_shape = compute_gpu_batch_size(tiling), tiling.tile_px, tiling.tile_px, 3
    window_px = min(tiling.tile_px, max(min_side_px, 4 * tiling.margin_px))
    optimal_shape = (max_shape[0], window_px, window_px, 3) if tiling.has_windows else max_shape
    return (1, min_side_px, min_side_px, 3), optimal_shape, max_shape


def build_engine(trt: Any, model: Model, timing_cache_path: Path) -> bytes:
    """Return a serialized engine in the model's precision.

    Args:
        trt: The `tensorrt` module.
        timing_cache_path: Read if it exists, and updated after the build.

    Raises:
        InputError: The model is INT8, or TensorRT cannot parse or build it.
    """
    if model.info.precision == "int8":
        raise InputError(f"{model.name}: INT8 models are for CPU backends; use the FP32 or FP16 model with TensorRT")
    builder = trt.Builder(_get_tensorrt_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _get_tensorrt_logger(trt))
    # The parser does not copy the weights, so these bytes must outlive the build.
    graph_bytes = route_input_through_cast(model.proto).SerializeToString()
    if not parser.parse(graph_bytes):
        reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise InputError(f"{model.name}: TensorRT {trt.__version__} cannot parse the graph: {reasons}")

    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    profile.set_shape("pixels", *_compute_profile_shapes(model.info.tiling))
    config.add_optimization_profile(profile)
    timing_cache = config.create_timing_cache(timing_cache_path.read_bytes() if timing_cache_path.exists() else b"")
    if timing_cache is None or not config.set_timing_cache(timing_cache, False):  # damaged, or from another device
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise InputError(f"{model.name}: TensorRT {trt.__version__} could not build an engine; see its log messages")
    with replace_file(timing_cache_path) as file:
        file.write(timing_cache.serialize())
    return bytes(plan)


def build_engine_model(device: CudaDevice, model: Model, progress: Progress) -> Model:
    """Return `model` with an engine for each stage, built for `device`, whose context must be current."""
    if model.proposal:
        model = replace(
            model, proposal=build_engine_model(device, model.proposal.convert_if_validated("fp16"), progress)
        )
    progress.note(f"Building a TensorRT engine for {device.name}, which can take minutes")
    plan = build_engine(device.trt, model, _get_cache_path(device, ".timings"))
    return replace(model, engine=TensorRtEngine(plan, device.name, device.trt.__version__))


def _load_engine(device: CudaDevice, runtime: Any, model: Model, progress: Progress) -> Any:
    """Return the model's `ICudaEngine`: the one that it has, a cached one, or a newly built one.

    The context must be current, and `runtime` must outlive the engine.
    """
    if model.engine:
        return _deserialize_engine(device, runtime, model)
    cache_path = _get_cache_path(device, ".engine", model.sha256, _compute_profile_shapes(model.info.tiling))
    logger.info("TensorRT engine cache %s: %s", "hit" if cache_path.exists() else "miss", cache_path)
    if cache_path.exists():
        try:
            return _deserialize_engine(device, runtime, load_model(cache_path))
        except InputError as error:
            progress.note(f"The cached engine is invalid ({error})")
    engine_model = build_engine_model(device, model, progress)
    engine = _deserialize_engine(device, runtime, engine_model)
    engine_model.save(cache_path)
    return engine


def _deserialize_engine(device: CudaDevice, runtime: Any, model: Model) -> Any:
    assert model.engine
    remedy = "build it on this machine with `edgecount export`, or use the .onnx file"
    if (model.engine.gpu_name, model.engine.tensorrt_version) != (device.name, device.trt.__version__):
        raise InputError(
            f"{model.name}: built for {model.engine.gpu_name} with TensorRT {model.engine.tensorrt_version}, "
            f"but this is {device.name} with {device.trt.__version__}; {remedy}"
        )
    if (engine := runtime.deserialize_cuda_engine(model.engine.plan)) is None:
        raise InputError(f"{model.name}: TensorRT cannot load this engine; {remedy}")
    return engine


def _get_cache_path(device: CudaDevice, suffix: str, *keys: object) -> Path:
    digest = hashlib.sha256(repr((device.name, device.trt.__version__, *keys)).encode()).hexdigest()
    return user_cache_path("edgecount") / f"{digest[:24]}{suffix}"


class TensorRtBackend(Backend):
    name = "tensorrt"
    worker_count = _SLOT_COUNT + 1  # the additional thread decodes outputs
    _runtime: Any = None
    _engine: Any = None
    _execution_context: Any = None
    _stream: Any = None

    def __init__(self, model: Model, progress: Progress = SILENT_PROGRESS) -> None:
        self._device = CudaDevice()
        model = model.convert_if_validated("fp16")
        self.precision = model.info.precision
        self._execution_lock = threading.Lock()
        self._buffers: list[PinnedBuffer] = []
        self._idle_slots: SimpleQueue[tuple[PinnedBuffer, PinnedBuffer] | None] = SimpleQueue()  # None once closed
        self._is_open = True
        atexit.register(self.close)  # freeing memory after the CUDA context is destroyed would crash
        try:
            with self._device.activate_context():
                self._allocate_resources(model, progress)
        except BaseException:
            self.close()
            raise

    def _allocate_resources(self, model: Model, progress: Progress) -> None:
        self._runtime = self._device.trt.Runtime(_get_tensorrt_logger(self._device.trt))
        self._engine = _load_engine(self._device, self._runtime, model, progress)
        self._execution_context = self._engine.create_execution_context()
        if self._execution_context is None:
            raise GpuError(f"{model.name}: the GPU has too little free memory for the engine")
        self._stream = self._device.cuda.Stream()
        max_shape = _compute_profile_shapes(model.info.tiling)[2]
        self.max_batch_size = max_shape[0]
        for _ in range(_SLOT_COUNT):
            for shape, dtype in ((max_shape, np.uint8), (self._set_input_shape(max_shape), np.float32)):
                self._buffers.append(PinnedBuffer(self._device, prod(shape), dtype))
            self._idle_slots.put((self._buffers[-2], self._buffers[-1]))

    def infer(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        slot = self._idle_slots.get()
        try:
            if slot is None:
                raise GpuError("the TensorRT backend is closed")
            input_buffer, output_buffer = slot
            np.copyto(input_buffer.get_view(tiles.shape), tiles)
            with self._execution_lock, self._device.activate_context():
                output_shape = self._execute_batch(tiles.shape, input_buffer, output_buffer)
            return np.array(output_buffer.get_view(output_shape))
        except self._device.cuda.Error as error:
            raise GpuError(f"the GPU failed: {error}") from None
        finally:
            self._idle_slots.put(slot)

    def _execute_batch(self, shape: tuple[int, ...], inputs: PinnedBuffer, outputs: PinnedBuffer) -> tuple[int, ...]:
        """Upload, execute and download one batch of `shape`, and return the output shape."""
        output_shape = self._set_input_shape(shape)
        inputs.upload(shape, self._stream)
        is_enqueued = (
            self._execution_context.set_tensor_address("pixels", inputs.address)
            and self._execution_context.set_tensor_address("output", outputs.address)
            and self._execution_context.execute_async_v3(self._stream.handle)
        )
        outputs.download(output_shape, self._stream)
        self._stream.synchronize()
        if not is_enqueued:  # the buffer still holds the output of an earlier batch
            raise GpuError("TensorRT could not run a batch; see its log messages")
        return output_shape

    def _set_input_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Set the shape of the next batch, and return the output shape."""
        if not self._execution_context.set_input_shape("pixels", input_shape):
            raise GpuError(f"input shape {input_shape} is outside the engine's optimization profile")
        return tuple(self._execution_context.get_tensor_shape("output"))

    def close(self) -> None:
        """Wait for the running batches, then free all resources with the CUDA context current."""
        super().close()
        if not self._is_open:
            return
        self._is_open = False
        atexit.unregister(self.close)
        for _ in range(len(self._buffers) // 2):
            self._idle_slots.get()
        self._idle_slots.put(None)
        with self._device.activate_context():
            while self._buffers:
                self._buffers.pop().free()
            self._stream = self._execution_context = self._engine = self._runtime = None
