"""A mock of TensorRT. Put this folder first on sys.path to use it, and its mock CUDA.

TensorRT-RTX parses and checks each network. The "plan" is the ONNX graph with its profiles, and
ONNX Runtime runs it on the CPU, under the rules that TensorRT's headers give for a context. It
shows that a caller keeps those rules, and nothing about a GPU's answers or speed.
"""

import json
import os
import threading
from types import SimpleNamespace

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as rtx
from cuda.bindings import driver

__version__ = "11.0.0+mock"
_MAGIC = b"mock"
# The profile of each run, for tests to read.
profiles_run = []


def __getattr__(name):
    return getattr(rtx, name)


class _Wrapper:
    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)


class OnnxParser(_Wrapper):
    def __init__(self, network, logger):
        super().__init__(rtx.OnnxParser(network.real, logger))
        self._network = network

    def parse_from_file(self, path):
        self._network.path = path
        model = onnx.load(path, load_external_data=False)
        if [node.op_type for node in model.graph.node] != ["NonZero"]:
            return self.real.parse_from_file(path)
        # TensorRT-RTX lacks this operator, so it checks a graph with the same interface.
        text = "(float[N] x) => (int64[1,?] at) { i = Cast<to=7>(x) at = Unsqueeze<axes=[0]>(i) }"
        twin = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": 11]> g{text}')
        return self.real.parse(twin.SerializeToString())


class _Timings(bytearray):
    """The magic word, then a byte for each build that it has seen."""

    def serialize(self):
        return bytes(self)


class _Config(_Wrapper):
    def __init__(self, real):
        super().__init__(real)
        self.profiles, self.timings = [], _Timings()

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return self.real.add_optimization_profile(profile)

    def create_timing_cache(self, saved):
        return _Timings(saved or _MAGIC)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return cache.startswith(_MAGIC)


class Builder(_Wrapper):
    def __init__(self, logger):
        driver.check_current()
        super().__init__(rtx.Builder(logger))

    def create_network(self, flags):
        return _Wrapper(self.real.create_network(flags))

    def create_builder_config(self):
        config = _Config(self.real.create_builder_config())
        config.set_flag(rtx.BuilderFlag.TF32)  # TensorRT's default
        return config

    def build_serialized_network(self, network, config):
        assert not config.get_flag(rtx.BuilderFlag.TF32), "fp32 would not be exact"
        if self.real.build_serialized_network(network.real, config.real) is None:
            return None
        config.timings += b"."
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        header = {
            "inputs": {t.name: (t.dtype.name, list(t.shape)) for t in inputs},
            "outputs": {t.name: (t.dtype.name, list(t.shape)) for t in outputs},
            "profiles": [
                {t.name: list(map(list, p.get_shape(t.name) or [t.shape] * 3)) for t in inputs}
                for p in config.profiles
            ],
        }
        graph = onnx.load(network.path).SerializeToString()
        return b"\n".join([_MAGIC, json.dumps(header).encode(), graph])


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        driver.check_current()
        if bytes(plan).startswith(_MAGIC):
            return ICudaEngine(self._logger, *bytes(plan).split(b"\n", 2)[1:])
        self._logger.log(rtx.ILogger.Severity.ERROR, "Not a mock plan.")
        return None


class ICudaEngine:
    device_memory_size_v2 = 1024

    def __init__(self, logger, header, graph):
        self._logger, self._plan = logger, SimpleNamespace(**json.loads(header))
        self._tensors = self._plan.inputs | self._plan.outputs
        self.num_io_tensors = len(self._tensors)
        self.num_optimization_profiles = len(self._plan.profiles)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(graph, options)
        nodes = onnx.load_from_string(graph).graph.node
        self._is_data_dependent = any(node.op_type == "NonZero" for node in nodes)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return rtx.TensorIOMode.INPUT if name in self._plan.inputs else rtx.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(rtx.DataType, self._tensors[name][0])

    def get_tensor_shape(self, name):
        return rtx.Dims(self._tensors[name][1])

    def get_tensor_profile_shape(self, name, profile):
        return [rtx.Dims(shape) for shape in self._plan.profiles[profile][name]]

    def create_execution_context(self, strategy):
        driver.check_current()
        assert strategy == rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)

    def _compute(self, inputs):
        names = list(self._plan.outputs)
        return dict(zip(names, self._session.run(names, inputs), strict=True))

    def _dtype(self, name):
        return np.dtype(rtx.nptype(self.get_tensor_dtype(name)))


class IExecutionContext:
    # Activation blocks with a run under way.
    _busy, _lock = set(), threading.Lock()

    def __init__(self, engine):
        self._engine, self._profile, self._activations = engine, 0, None
        self._shapes, self._addresses, self._allocators = {}, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        assert stream in driver.streams
        self._profile, self._shapes = profile, {}
        return True

    def set_device_memory(self, address, size):
        assert size >= self._engine.device_memory_size_v2
        self._activations = address

    def set_input_shape(self, name, shape):
        low, _, high = self._engine._plan.profiles[self._profile][name]
        self._shapes[name] = tuple(shape)
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def infer_shapes(self):
        engine = self._engine
        if missing := [name for name in engine._plan.inputs if name not in self._shapes]:
            return missing
        zeros = {n: np.zeros(self._shapes[n], engine._dtype(n)) for n in engine._plan.inputs}
        try:
            self._shapes |= {name: array.shape for name, array in engine._compute(zeros).items()}
        except Exception as error:
            engine._logger.log(rtx.ILogger.Severity.ERROR, str(error))
            raise RuntimeError("infer_shapes error code: -1") from error
        return []

    def get_tensor_shape(self, name):
        if self._engine._is_data_dependent and name in self._engine._plan.outputs:
            return self._engine.get_tensor_shape(name)
        return rtx.Dims(self._shapes[name])

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in self._engine._tensors

    def set_output_allocator(self, name, allocator):
        assert isinstance(allocator, rtx.IOutputAllocator)
        self._allocators[name] = allocator
        return name in self._engine._plan.outputs

    def execute_async_v3(self, stream):
        driver.check_current()
        driver.block(driver.device_blocks, self._activations, self._engine.device_memory_size_v2)
        with self._lock:
            assert self._activations not in self._busy, "two runs share their activations"
            self._busy.add(self._activations)
        profiles_run.append(self._profile)
        driver.streams[stream].append(lambda: self._run(stream))
        if self._allocators:  # it must compute to learn their sizes
            driver.cuStreamSynchronize(stream)
        return True

    def _run(self, stream):
        inputs = {n: self._view(n, self._shapes[n]) for n in self._engine._plan.inputs}
        for name, array in self._engine._compute(inputs).items():
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output_async(
                    name, self._addresses.get(name, 0), max(array.nbytes, 1), 256, stream
                )
                allocator.notify_shape(name, rtx.Dims(array.shape))
            else:
                assert array.shape == tuple(self.get_tensor_shape(name)), "it needs an allocator"
            self._view(name, array.shape)[...] = array
        self._busy.remove(self._activations)

    def _view(self, name, shape):
        dtype = self._engine._dtype(name)
        size = int(np.prod(shape)) * dtype.itemsize
        return np.ndarray(
            shape, dtype, driver.block(driver.device_blocks, self._addresses[name], size)
        )
