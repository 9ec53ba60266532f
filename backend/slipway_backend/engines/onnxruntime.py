"""ONNX Runtime on the CPU, or on an NVIDIA GPU."""

import os
from pathlib import Path

from slipway.errors import SlipwayError
from slipway.wire import Tensors, TensorSpec
from slipway_backend import cpu
from slipway_backend import gpu as gpus
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision

# The official wheels report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_CUDA = "CUDAExecutionProvider"
# Triton's name for each type that both it and numpy can carry.
_DATATYPES = {
    "tensor(bool)": "BOOL",
    "tensor(string)": "BYTES",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    **{f"tensor(int{bits})": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"tensor(uint{bits})": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


def precisions(gpu: int | None) -> list[Precision]:
    if gpu is not None:
        is_usable = _CUDA in onnxruntime.get_available_providers() and gpus.find(gpu)
        return ["f32", "f16"] if is_usable else []
    return ["f32", "int8"] if cpu.has_int8() else ["f32"]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> "SessionRunner":
    options = onnxruntime.SessionOptions()
    # Each calling thread computes too, and all of them share the session's pool of helpers.
    options.intra_op_num_threads = 1 + threads.streams * (threads.per_stream - 1)
    # A spinning helper would take a core from another model.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A memory plan is kept for every input shape, and ours vary with each run.
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    if gpu is not None:
        return SessionRunner(_cuda_session(graph, options, gpu))
    return SessionRunner(onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]))


def _cuda_session(
    graph: Path, options: onnxruntime.SessionOptions, gpu: int
) -> onnxruntime.InferenceSession:
    if _CUDA not in onnxruntime.get_available_providers():
        raise SlipwayError("This ONNX Runtime has no CUDA. Install onnxruntime-gpu in its place.")
    device = gpus.require(gpu)
    # Finds CUDA and cuDNN where pip puts them.
    onnxruntime.preload_dlls()
    settings = {
        "device_id": str(gpu),
        # On by default, it would round the operands of fp32 products to 10 bits.
        "use_tf32": "0",
        # The default times every algorithm again for each new shape.
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    # With fallback, a failure on the GPU, now or in any run, moves the session to the CPU.
    session = onnxruntime.InferenceSession(graph, options, [(_CUDA, settings)], enable_fallback=0)
    session.disable_fallback()
    if _CUDA not in session.get_providers():
        raise SlipwayError(
            f"ONNX Runtime could not start CUDA on {device.name}, and would run on the CPU. "
            "Install the CUDA and cuDNN libraries that this onnxruntime-gpu was built for."
        )
    return session


class SessionRunner:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self._session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))

    def specs(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """The inputs and the outputs. A scalar and a tensor of unknown rank both have no dims."""
        return (
            [_spec("Input", tensor) for tensor in self._session.get_inputs()],
            [_spec("Output", tensor) for tensor in self._session.get_outputs()],
        )


def _spec(role: str, tensor: onnxruntime.NodeArg) -> TensorSpec:
    if tensor.type not in _DATATYPES:
        raise SlipwayError(
            f"{role} {tensor.name!r} has the type {tensor.type}, which cannot be served. Export "
            "the model with plain tensors of booleans, integers, strings or IEEE floats."
        )
    dims = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, _DATATYPES[tensor.type], dims)
