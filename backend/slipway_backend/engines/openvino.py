"""OpenVINO on the CPU."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.errors import InvalidRequest, SlipwayError
from slipway.wire import Floats, Tensors
from slipway_backend import cpu
from slipway_backend.cores import Threads
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.engines import Runner
from slipway_backend.manifest import Precision
from slipway_backend.networks.operators import Program
from slipway_backend.networks.weights_file import Weights

# `import openvino` loads its model converter, which reports the import to an analytics service.
# We convert nothing with it, and openvino goes on without it if this import fails.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402
from openvino import opset13 as opset  # noqa: E402

from slipway_backend.decoder import on_openvino as decoder_on_openvino  # noqa: E402
from slipway_backend.decoder.openvino_runner import DecoderRunner  # noqa: E402
from slipway_backend.networks import on_openvino  # noqa: E402

# Before a product with 8-bit weights, activations are quantised in groups of this many channels.
_ACTIVATION_GROUP = 128
_CAPS_WITHOUT_INT8 = {"SSE41", "AVX", "AVX2", "AVX512_CORE"}
_CAPS_WITHOUT_BF16 = {*_CAPS_WITHOUT_INT8, "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE_VNNI"}

_core = openvino.Core()


def precisions(gpu: int | None) -> list[Precision]:
    has_int8 = cpu.has_int8() and _isa_cap() not in _CAPS_WITHOUT_INT8
    native: dict[Precision, bool] = {"f32": True, "bf16": _has_bf16(), "int8": has_int8}
    return [precision for precision in native if native[precision]]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> Runner:
    model = _core.read_model(str(graph))
    if doubles := [port for port in model.inputs if port.element_type == openvino.Type.f64]:
        raise SlipwayError(f"OpenVINO would compute the FP64 {doubles[0].any_name!r} in fp32.")
    hint = "bf16" if precision != "f32" and _has_bf16() else "f32"
    if precision == "bf16" and (casts := list(filter(_is_cast_to_bf16, model.get_ops()))):
        hint = "dynamic"  # the graph's own types
        _centre_rounding(casts)
    for widening in filter(_is_widened_weight, model.get_ops()):
        # Unmarked, it would be folded into an fp32 copy, only to be rounded again.
        widening.get_rt_info()["decompression_0"] = ""
    config = _config(hint, _ACTIVATION_GROUP if precision == "int8" else 0, threads)
    # Taken now: a compiled port also has the names of the nodes that were folded into it.
    inputs = [port.node.friendly_name for port in model.inputs]
    return RequestRunner(_core.compile_model(model, "CPU", config), inputs, threads.streams)


class Compiler:
    def __init__(
        self, weights: Weights, precision: Precision, threads: Threads, gpu: int | None
    ) -> None:
        self.weights, self._streams = weights, threads.streams
        hint = "bf16" if precision == "bf16" and _has_bf16() else "f32"
        self._config = _config(hint, weights.group if precision == "int8" else 0, threads)
        # By default the cache would be rounded to 8 bits.
        self._config["KV_CACHE_PRECISION"] = "f16" if precision == "int8" else hint

    def decoder(self, architecture: Architecture, prefix: str = "") -> DecoderRunner:
        model = decoder_on_openvino.model(architecture, self.weights.under(prefix))
        return DecoderRunner(
            _core.compile_model(model, "CPU", self._config), architecture, self._streams
        )

    def program(
        self, program: Program, prefix: str, *shapes: Sequence[int]
    ) -> Callable[..., Floats]:
        model = on_openvino.model(program, self.weights.under(prefix), shapes)
        request = _core.compile_model(model, "CPU", self._config).create_infer_request()
        return lambda *inputs: request.infer(list(inputs), share_inputs=True)[0]


def _config(hint: str, activation_group: int, threads: Threads) -> dict[str, Any]:
    return {
        # Left unset, OpenVINO would choose bf16 by itself.
        "INFERENCE_PRECISION_HINT": hint,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(activation_group),
        "NUM_STREAMS": threads.streams,
        "INFERENCE_NUM_THREADS": threads.streams * threads.per_stream,
        "ENABLE_HYPER_THREADING": True,
        # Every model's process would pin its threads to the same cores.
        "ENABLE_CPU_PINNING": False,
    }


class RequestRunner:
    def __init__(self, model: openvino.CompiledModel, inputs: list[str], streams: int) -> None:
        self._inputs = inputs
        self._outputs = [port.names for port in model.outputs]
        self._idle: SimpleQueue[openvino.InferRequest] = SimpleQueue()
        for _ in range(streams):
            self._idle.put(model.create_infer_request())

    def run(self, inputs: Tensors) -> Tensors:
        for name in self._inputs:
            _check_width(name, inputs[name])
        request = self._idle.get()
        try:
            outputs = request.infer([inputs[name] for name in self._inputs], share_inputs=True)
        finally:
            self._idle.put(request)
        arrays = zip(self._outputs, outputs.to_tuple(), strict=True)
        return {name: array for names, array in arrays for name in names}


def _check_width(name: str, array: NDArray[Any]) -> None:
    """OpenVINO's CPU kernels hold every integer in 32 bits, and clamp the rest without a word."""
    is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
    if is_wide and array.size and not -(1 << 31) <= array.min() <= array.max() < 1 << 31:
        raise InvalidRequest(
            f"Input {name!r} holds a value past 32 bits, which OpenVINO cannot compute with. "
            "Build the model with --engine onnxruntime."
        )


def _is_cast_to_bf16(node: openvino.Node) -> bool:
    return bool(
        node.get_type_name() == "Convert" and node.get_output_element_type(0) == openvino.Type.bf16
    )


def _is_widened_weight(node: openvino.Node) -> bool:
    if node.get_type_name() != "Convert" or node.get_input_element_type(0) != openvino.Type.bf16:
        return False
    return bool(node.input_value(0).node.get_type_name() == "Constant")


def _centre_rounding(casts: list[openvino.Node]) -> None:
    """On a dynamic shape, OpenVINO's cast to bf16 rounds down more often than up.

    Over many layers that bias is as large as all the other errors, so it is measured and undone.
    """
    probe = opset.parameter([-1], np.float32)
    graph = openvino.Model([opset.convert(probe, openvino.Type.bf16)], [probe])
    exact = np.geomspace(1, 2, 1 << 14, dtype=np.float32)
    bits = _core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "dynamic"})(exact)[0]
    rounded = (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    gain = np.mean(exact / rounded, dtype=np.float32)
    for cast in casts:
        source = cast.input_value(0)
        if source.partial_shape.is_dynamic and source.element_type == openvino.Type.f32:
            cast.input(0).replace_source_output(opset.multiply(source, gain).output(0))


def _has_bf16() -> bool:
    reported = "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return reported and _isa_cap() not in _CAPS_WITHOUT_BF16


def _isa_cap() -> str:
    """OpenVINO's kernels obey this limit on the instruction set, but its capabilities do not."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
