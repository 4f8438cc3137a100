"""Test doubles of tensorrt and pycuda.driver, which run the graph on the CPU and enforce CUDA's rules.

Work on a stream executes only when it is synchronized, a call without a current context fails, and freed memory is
inaccessible. test_tensorrt.py checks every public name here against NVIDIA's bindings.
"""

import itertools
import json
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import onnx

from edgecount.inference import create_onnxruntime_session
from edgecount_export.parity import emulate_fp16


class FakeMachine:
    """The state of the simulated GPU, for a test to set and to inspect."""

    def __init__(self, version="10.3.0", is_integrated=False):
        self.version = version
        self.is_integrated = is_integrated
        self.name = "Double"
        self.fault = None
        self.memory = {}
        self.streams = {}
        self.builds = []
        self.batch_sizes = []
        self.allocation_count = self.copy_count = self.context_depth = 0
        self._addresses = itertools.count(0x1000)
        self._thread = threading.local()

    def change_context_depth(self, change):
        self._thread.depth = getattr(self._thread, "depth", 0) + change
        self.context_depth += change

    def require_context(self):
        assert getattr(self._thread, "depth", 0) > 0, "no context is current on this thread"

    def allocate(self, array):
        self.require_context()
        self.allocation_count += 1
        self.memory[address := next(self._addresses)] = array.view(np.uint8)
        return address

    def free(self, address):
        self.require_context()
        del self.memory[address]


def _build_module(name, scope):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update({key: value for key, value in scope.items() if key != "machine"})
    return module


def build_pycuda_module(machine):
    class Error(Exception):
        pass

    class device_attribute:
        INTEGRATED = 18

    class host_alloc_flags:
        DEVICEMAP = 2

    def init():
        if machine.fault == "no device":
            raise Error("cuInit failed: no CUDA-capable device is detected")

    class Context:
        def push(self):
            machine.change_context_depth(1)

        def pop(self):
            machine.change_context_depth(-1)

    class Device:
        def __init__(self, number):
            pass

        def retain_primary_context(self):
            return Context()

        def get_attribute(self, attribute):
            return {device_attribute.INTEGRATED: int(machine.is_integrated)}[attribute]

        def name(self):
            return machine.name

        def compute_capability(self):
            return 8, 7

    class Stream:
        handle = None

        def __init__(self):
            machine.require_context()
            self.handle = id(self)
            machine.streams[self.handle] = []

        def synchronize(self):
            machine.require_context()
            queued, machine.streams[self.handle] = machine.streams[self.handle], []
            if machine.fault == "crash":
                raise Error("an illegal memory access was encountered")
            for operation in queued:
                operation()

    class PagelockedHostAllocation:
        def get_device_pointer(self):
            assert self._flags & host_alloc_flags.DEVICEMAP
            return self._address

        def free(self):
            machine.free(self._address)

    def pagelocked_empty(shape, dtype, mem_flags=0):
        allocation = PagelockedHostAllocation()
        allocation._array = np.full(shape, 77, dtype)
        allocation._flags = mem_flags
        allocation._address = machine.allocate(allocation._array)
        allocation.__array_interface__ = allocation._array.__array_interface__
        return np.asarray(allocation)

    class DeviceAllocation:
        def __int__(self):
            return self._address

        def free(self):
            machine.free(self._address)

    def mem_alloc(size):
        allocation = DeviceAllocation()
        allocation._address = machine.allocate(np.zeros(size, np.uint8))
        return allocation

    def memcpy_htod_async(address, source, stream):
        machine.copy_count += 1
        machine.streams[stream.handle].append(lambda: np.copyto(_view_memory(machine, address, source), source))

    def memcpy_dtoh_async(target, address, stream):
        machine.copy_count += 1
        machine.streams[stream.handle].append(lambda: np.copyto(target, _view_memory(machine, address, target)))

    return _build_module("pycuda.driver", locals())


def _view_memory(machine, address, template):
    return machine.memory[address][: template.nbytes].view(template.dtype).reshape(template.shape)


def build_tensorrt_module(machine):
    __version__ = machine.version

    class Logger:
        WARNING = 2

        def __init__(self, severity):
            pass

    class NetworkDefinitionCreationFlag:
        STRONGLY_TYPED = 1

    class INetworkDefinition:
        pass

    class ParserError:
        def desc(self):
            return "No importer for Magic"

    class OnnxParser:
        num_errors = 1

        def __init__(self, network, logger):
            self._network = network

        def parse(self, model):
            self._network._graph = model
            consumer_types = {
                node.op_type for node in onnx.load_from_string(model).graph.node if "pixels" in node.input
            }
            return machine.fault != "parse" and consumer_types == {"Cast"}  # TensorRT lets uint8 feed only a cast

        def get_error(self, index):
            return ParserError()

    class IOptimizationProfile:
        def set_shape(self, input, min, opt, max):
            self._range = input, min, max

    class ITimingCache:
        def serialize(self):
            return memoryview(self._content + b"timing ")

    class IBuilderConfig:
        def add_optimization_profile(self, profile):
            self._range = profile._range

        def create_timing_cache(self, serialized_timing_cache):
            cache = ITimingCache()
            cache._content = serialized_timing_cache
            return None if serialized_timing_cache.replace(b"timing ", b"") else cache

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = cache._content
            return True

    class Builder:
        def __init__(self, logger):
            machine.require_context()

        def create_network(self, flags):
            network = INetworkDefinition()
            network._flags = flags
            return network

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            machine.builds.append((network, config))
            plan = b"ftrt" + json.dumps(config._range).encode() + b"\n" + network._graph
            return None if machine.fault == "build" else memoryview(plan)

    class IExecutionContext:
        def set_input_shape(self, name, shape):
            input, min_shape, max_shape = self._range
            self._shape = shape
            return name == input and all(
                low <= size <= high for low, size, high in zip(min_shape, shape, max_shape, strict=True)
            )

        def get_tensor_shape(self, name):
            graph = onnx.ModelProto()
            graph.CopyFrom(self._graph)
            for dimension, size in zip(graph.graph.input[0].type.tensor_type.shape.dim, self._shape, strict=True):
                dimension.dim_value = size
            (output,) = onnx.shape_inference.infer_shapes(graph, data_prop=True).graph.output
            assert name == output.name
            return [dimension.dim_value for dimension in output.type.tensor_type.shape.dim]

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return True

        def execute_async_v3(self, stream_handle):
            machine.require_context()
            machine.batch_sizes.append(self._shape[0])
            template = np.empty(self._shape, np.uint8)
            addresses = dict(self._addresses)

            def execute_graph():
                (output,) = self._session.run(None, {"pixels": _view_memory(machine, addresses["pixels"], template)})
                np.copyto(
                    _view_memory(machine, addresses["output"], output),
                    output + {"overflow": np.nan, "drift": -3}.get(machine.fault, 0),
                )

            if machine.fault != "enqueue":
                machine.streams[stream_handle].append(execute_graph)
            return machine.fault != "enqueue"

    class ICudaEngine:
        def create_execution_context(self):
            context = IExecutionContext()
            context._graph = emulate_fp16(onnx.load_model_from_string(self._graph))
            context._range = self._range
            context._session = create_onnxruntime_session(context._graph, 1)
            context._addresses = {}
            return None if machine.fault == "memory" else context

    class Runtime:
        def __init__(self, logger):
            machine.require_context()

        def deserialize_cuda_engine(self, serialized_engine):
            engine = ICudaEngine()
            header, engine._graph = serialized_engine.removeprefix(b"ftrt").split(b"\n", 1)
            engine._range = json.loads(header)
            return None if machine.fault == "deserialize" else engine

    return _build_module("tensorrt", locals())


def iter_public_names(module):
    """Yield each dotted name, with the object that has the attribute, and the attribute name."""
    for name, member in vars(module).items():
        if not name.startswith("_"):
            yield name, module, name
            for attribute in vars(member) if isinstance(member, type) else ():
                if not attribute.startswith("_") or attribute == "__int__":
                    yield f"{name}.{attribute}", member, attribute
