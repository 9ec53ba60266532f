"""LiteRT on the CPU, through XNNPACK. Its graphs have fixed shapes."""

from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from slipway.wire import Tensors
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision


def precisions(gpu: int | None) -> list[Precision]:
    # That is how the weights are stored. XNNPACK widens them as it loads, and computes in fp32.
    return ["f16"]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> "SignatureRunner":
    return SignatureRunner(graph, threads)


class SignatureRunner:
    def __init__(self, graph: Path, threads: Threads) -> None:
        # An interpreter serves one thread at a time.
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(threads.streams):
            interpreter = Interpreter(model_path=str(graph), num_threads=threads.per_stream)
            interpreter.allocate_tensors()
            signature = interpreter.get_signature_runner()
            self._inputs = list(signature.get_input_details())
            self._idle.put(signature)

    def run(self, inputs: Tensors) -> Tensors:
        signature = self._idle.get()
        try:
            return dict(signature(**{name: inputs[name] for name in self._inputs}))
        finally:
            self._idle.put(signature)
