"""ONNX Runtime on the CPU."""

import os
from pathlib import Path

from slipway.wire import Tensors
from slipway_backend import cpu
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision

# The official wheels report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


def precisions(gpu: int | None) -> list[Precision]:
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
    return SessionRunner(onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]))


class SessionRunner:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._inputs = [tensor.name for tensor in session.get_inputs()]
        self._outputs = [tensor.name for tensor in session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self._session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))
