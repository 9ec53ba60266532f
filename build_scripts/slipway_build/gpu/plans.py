"""Builds TensorRT plans, in one way for TensorRT 10.5 to 11: the graph's types are the plan's."""

import re
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from slipway.errors import SlipwayError
from slipway.shapes import Profile
from slipway.wire import TensorSpec
from slipway_backend import engines, tensorrt_log
from slipway_backend import gpu as gpus
from slipway_backend.manifest import Precision
from slipway_backend.plan_origin import Origin

# Where Triton's name for a type is not TensorRT's.
_DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"}


def write(
    graph: Path,
    precision: Precision,
    profiles: Sequence[Profile],
    gpu: int,
    plan: Path,
    cache_folder: Path,
) -> None:
    """Build `plan` on the GPU from `graph`, written in `precision`, and note its origin."""
    device = gpus.require(gpu)
    if precision not in engines.get("tensorrt").precisions(gpu):
        raise SlipwayError(f"TensorRT cannot compute {precision} on {device.name}.")
    from slipway_backend import cuda  # needs cuda-bindings, which `require` has just found

    trt = import_module("tensorrt")
    origin = Origin.of(trt.__version__, device)
    timing_cache = cache_folder / (re.sub(r"[^\w.]+", "-", str(origin)) + "timings")
    with cuda.using(gpu):
        plan.write_bytes(build(trt, graph, profiles, timing_cache))
    origin.write(plan)


def build(
    trt: ModuleType, graph: Path, profiles: Sequence[Profile], timing_cache: Path | None
) -> memoryview:
    """The serialised plan. Its profiles are `profiles` in order, less inputs that it lacks."""
    parsed = _Parsed(trt, graph)
    config = parsed.builder.create_builder_config()
    # On by default, it would round the operands of fp32 products to 10 bits.
    config.clear_flag(trt.BuilderFlag.TF32)
    for profile in profiles:
        parsed.add_profile(config, profile)
    timings = _attach_timings(config, timing_cache) if timing_cache else None
    tensorrt_log.take()
    plan = parsed.builder.build_serialized_network(parsed.network, config)
    if plan is None:
        raise SlipwayError(f"TensorRT cannot build {graph.name}: {tensorrt_log.take()}")
    if timing_cache and timings is not None:
        _save_timings(timings, timing_cache)
    return memoryview(plan)


def describe(trt: ModuleType, graph: Path) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and the outputs, as TensorRT's parser sees them."""

    def spec(tensor: Any) -> TensorSpec:
        datatype = _DATATYPES.get(tensor.dtype.name, tensor.dtype.name)
        return TensorSpec(tensor.name, datatype, tuple(tensor.shape))

    parsed = _Parsed(trt, graph)
    return list(map(spec, parsed.inputs)), list(map(spec, parsed.outputs))


class _Parsed:
    def __init__(self, trt: ModuleType, graph: Path) -> None:
        logger = tensorrt_log.logger(trt)
        self.builder = trt.Builder(logger)
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = self.builder.create_network(flags)
        # It owns the network's weights, so it must outlive the build.
        self._parser = trt.OnnxParser(self.network, logger)
        tensorrt_log.take()
        # By path, so that it finds external data.
        if not self._parser.parse_from_file(str(graph)):
            errors = (self._parser.get_error(i) for i in range(self._parser.num_errors))
            reason = " ".join(dict.fromkeys(map(str, errors))) or tensorrt_log.take()
            raise SlipwayError(f"TensorRT cannot read {graph.name}: {reason}")
        self.inputs = [self.network.get_input(i) for i in range(self.network.num_inputs)]
        self.outputs = [self.network.get_output(i) for i in range(self.network.num_outputs)]
        _refuse_doubles(graph, {tensor.name for tensor in self.inputs + self.outputs})
        for tensor in self.inputs:
            if tensor.is_shape_tensor:
                raise SlipwayError(
                    f"The values of input {tensor.name!r} decide a shape in the graph, and "
                    "TensorRT needs a range for those. Make it a constant, or use onnxruntime."
                )

    def add_profile(self, config: Any, profile: Profile) -> None:
        ranges = {t.name: profile[t.name] for t in self.inputs if t.name in profile}
        added = self.builder.create_optimization_profile()
        try:
            for name, limits in ranges.items():
                added.set_shape(name, limits.min, limits.opt, limits.max)
            is_accepted = config.add_optimization_profile(added) >= 0
        except RuntimeError:
            is_accepted = False
        if not is_accepted:
            shown = " ".join(f"{name}={limits}" for name, limits in ranges.items())
            raise SlipwayError(f"TensorRT rejects the shapes {shown}: {tensorrt_log.take()}")


def _refuse_doubles(graph: Path, names: set[str]) -> None:
    """The parser would make them fp32 without a word, and so change the model's interface."""
    declared = onnx.load(graph, load_external_data=False).graph
    for tensor in (*declared.input, *declared.output):
        if tensor.name in names and tensor.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            raise SlipwayError(f"TensorRT has no FP64, which {tensor.name!r} is. Use onnxruntime.")


def _attach_timings(config: Any, file: Path) -> Any:
    """What the file holds if TensorRT accepts it, or else an empty cache."""
    try:
        saved = file.read_bytes()
    except OSError:
        saved = b""
    for contents in (saved, b""):
        timings = config.create_timing_cache(contents)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    return None


def _save_timings(timings: Any, file: Path) -> None:
    # Other builds may be reading it.
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(timings.serialize())
        draft.replace(file)
