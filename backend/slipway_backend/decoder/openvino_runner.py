"""Runs a decoder that OpenVINO has compiled. All its streams share one cache, written in place."""

from queue import SimpleQueue

import numpy as np
import openvino

from slipway.wire import Tensors
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.step import LOGITS, Step


class DecoderRunner:
    def __init__(
        self, model: openvino.CompiledModel, architecture: Architecture, streams: int
    ) -> None:
        self.architecture = architecture
        self._requests = [model.create_infer_request() for _ in range(streams)]
        self._idle: SimpleQueue[openvino.InferRequest] = SimpleQueue()
        # Each with the type and the shape of a block, which OpenVINO chooses.
        self._caches = [
            (port, port.element_type, [size.get_length() for size in list(port.partial_shape)[1:]])
            for port in model.inputs[len(Step._fields) + 1 :]
        ]

    @property
    def block_bytes(self) -> int:
        return sum(kind.size * int(np.prod(shape)) for _, kind, shape in self._caches)

    def reserve(self, blocks: int) -> None:
        # numpy's zeros take memory only as they are written.
        self._memory = [
            np.zeros((blocks, *shape), f"u{kind.size}") for _, kind, shape in self._caches
        ]
        for request in self._requests:
            for (port, kind, _), memory in zip(self._caches, self._memory, strict=True):
                request.set_tensor(
                    port, openvino.Tensor(memory, openvino.Shape(memory.shape), kind)
                )
            self._idle.put(request)

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        longest = np.array((step.past + np.diff(step.starts)).max(), np.int32)
        request = self._idle.get()
        try:
            return {LOGITS: request.infer(dict(enumerate([*step, longest])), share_inputs=True)[0]}
        finally:
            self._idle.put(request)
