"""TensorRT on an NVIDIA GPU. Its graph is a plan, which only the GPU that built it can run."""

import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import tensorrt as trt

from slipway.errors import InvalidRequest, SlipwayError
from slipway.shapes import Profile, Shape, ShapeRange
from slipway.wire import Tensors
from slipway_backend import cuda, tensorrt_log
from slipway_backend import gpu as gpus
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision
from slipway_backend.plan_origin import Origin

# The compute capability that each precision needs. TensorRT itself starts at Turing.
_NEEDS: dict[Precision, tuple[int, int]] = {
    "f32": (7, 5),
    "f16": (7, 5),
    "bf16": (8, 0),
    "int8": (7, 5),
}

Types = Mapping[str, np.dtype[Any]]


def precisions(gpu: int | None) -> list[Precision]:
    device = gpus.find(gpu)
    return [name for name, needed in _NEEDS.items() if device and device.capability >= needed]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> "PlanRunner":
    device = gpus.require(gpu)
    Origin.of(trt.__version__, device).check(graph)
    return PlanRunner(graph, threads.streams, device.index)


class PlanRunner:
    """Frees its share of the device when the last reference to it goes."""

    def __init__(self, plan: Path, streams: int, gpu: int) -> None:
        self._gpu = gpu
        self._idle: SimpleQueue[_Lane] = SimpleQueue()
        with cuda.using(gpu), ExitStack() as owned:
            # Each context keeps the engine alive, and the engine its runtime.
            engine = trt.Runtime(tensorrt_log.logger(trt)).deserialize_cuda_engine(
                plan.read_bytes()
            )
            _check(engine is not None, f"load {plan}")
            self._inputs = _types(engine, trt.TensorIOMode.INPUT)
            self._profiles: list[Profile] = [
                {name: _range(engine, name, index) for name in self._inputs}
                for index in range(engine.num_optimization_profiles)
            ]
            for _ in range(streams):
                self._idle.put(_Lane(engine, owned))
            # At exit a thread may still be running, and the driver frees everything anyway.
            weakref.finalize(self, _release, owned.pop_all(), gpu).atexit = False

    def run(self, inputs: Tensors) -> Tensors:
        for name, dtype in self._inputs.items():
            if name not in inputs:
                raise InvalidRequest(f"Input {name!r} is missing.")
            if inputs[name].dtype != dtype:
                raise InvalidRequest(f"Input {name!r} is {inputs[name].dtype}; it must be {dtype}.")
        arrays = {name: inputs[name] for name in self._inputs}
        profile = _best_fit(self._profiles, {name: array.shape for name, array in arrays.items()})
        lane = self._idle.get()
        try:
            with cuda.using(self._gpu):
                return lane.run(profile, arrays)
        finally:
            self._idle.put(lane)


def _best_fit(profiles: list[Profile], shapes: Mapping[str, Shape]) -> int:
    """Of the profiles that hold the shapes, the one that was tuned nearest to them."""
    distances = {
        index: sum(
            abs(usual - size)
            for name, shape in shapes.items()
            for usual, size in zip(profile[name].opt, shape, strict=True)
        )
        for index, profile in enumerate(profiles)
        if all(profile[name].holds(shape) for name, shape in shapes.items())
    }
    if distances:
        return min(distances, key=distances.__getitem__)
    outside = [n for n in shapes if not any(profile[n].holds(shapes[n]) for profile in profiles)]
    raise InvalidRequest(
        " ".join(
            f"Input {name!r} has the shape {list(shapes[name])}; the plan's ranges for it are "
            f"{', '.join(str(profile[name]) for profile in profiles)} (min:opt:max)."
            for name in outside or shapes
        )
    )


class _Lane:
    """What one caller needs to run: a stream, buffers, and a context for each profile.

    A context is not safe across threads, and is slow on its first run after a change of profile.
    Since a lane's contexts never run at once, they share one block for their activations.
    """

    def __init__(self, engine: Any, owned: ExitStack) -> None:
        def own(resource: Any) -> Any:
            owned.callback(resource.close)
            return resource

        self._outputs = _types(engine, trt.TensorIOMode.OUTPUT)
        names = [*_types(engine, trt.TensorIOMode.INPUT), *self._outputs]
        self._stream: cuda.Stream = own(cuda.Stream())
        self._device: dict[str, cuda.Memory] = {name: own(cuda.Memory()) for name in names}
        self._host: dict[str, cuda.PinnedMemory] = {n: own(cuda.PinnedMemory()) for n in names}
        self._allocator = _Allocator(self._device)
        size = engine.device_memory_size_v2
        activations = own(cuda.Memory()).reserve(size)
        self._contexts: list[Any] = []
        owned.callback(self._contexts.clear)
        for profile in range(engine.num_optimization_profiles):
            context = engine.create_execution_context(
                trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            _check(context is not None, "create a context")
            self._contexts.append(context)
            context.set_optimization_profile_async(profile, self._stream.handle)
            context.set_device_memory(activations, size)
        self._stream.wait()

    def run(self, profile: int, inputs: Tensors) -> Tensors:
        context = self._contexts[profile]
        _set_shapes(context, inputs)
        try:
            for name, array in inputs.items():
                self._host[name].array(array.shape, array.dtype)[...] = array
                self._bind(context, name, array.nbytes)
                self._stream.upload(self._host[name], self._device[name], array.nbytes)
            staged = {}
            for name, shape in self._enqueue(context).items():
                staged[name] = self._host[name].array(shape, self._outputs[name])
                self._stream.download(self._device[name], self._host[name], staged[name].nbytes)
        finally:
            # After a failure too: the next caller will write to these buffers.
            self._stream.wait()
        return {name: array.copy() for name, array in staged.items()}

    def _enqueue(self, context: Any) -> dict[str, Shape]:
        """Start the run. Returns the outputs' shapes."""
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self._outputs}
        for name, shape in shapes.items():
            if -1 in shape:  # it depends on the inputs' values
                # The last run's block may have moved, so TensorRT must ask for it again.
                _check(context.set_tensor_address(name, 0), f"unbind {name!r}")
                _check(context.set_output_allocator(name, self._allocator), f"bind {name!r}")
            else:
                self._bind(context, name, math.prod(shape) * self._outputs[name].itemsize)
        self._allocator.shapes.clear()
        _check(context.execute_async_v3(self._stream.handle), "run the plan")
        return shapes | self._allocator.shapes

    def _bind(self, context: Any, name: str, size: int) -> None:
        _check(context.set_tensor_address(name, self._device[name].reserve(size)), f"bind {name!r}")


class _Allocator(trt.IOutputAllocator):  # type: ignore[misc]
    """TensorRT calls it from within execute_async_v3, once it knows an output's size."""

    def __init__(self, blocks: Mapping[str, cuda.Memory]) -> None:
        super().__init__()
        self._blocks = blocks
        self.shapes: dict[str, Shape] = {}

    def reallocate_output_async(
        self, name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self._blocks[name].reserve(size)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shapes[name] = tuple(shape)


def _set_shapes(context: Any, inputs: Tensors) -> None:
    """Each shape is within the profile, but the graph may need them to agree with one another."""
    try:
        is_set = all(context.set_input_shape(name, array.shape) for name, array in inputs.items())
        if is_set and not context.infer_shapes():
            return
    except RuntimeError:
        pass
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    raise InvalidRequest(f"The graph cannot take {shapes}: {tensorrt_log.take()}")


def _types(engine: Any, mode: Any) -> Types:
    names = (engine.get_tensor_name(index) for index in range(engine.num_io_tensors))
    return {
        name: np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        for name in names
        if engine.get_tensor_mode(name) == mode
    }


def _range(engine: Any, name: str, profile: int) -> ShapeRange:
    shape = tuple(engine.get_tensor_shape(name))
    if -1 not in shape:
        return ShapeRange(shape, shape, shape)
    return ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, profile)))


def _check(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise SlipwayError(f"TensorRT could not {action}: {tensorrt_log.take()}")


def _release(owned: ExitStack, gpu: int) -> None:
    with cuda.using(gpu):
        owned.close()
