"""Runs a PyTorch function on arrays. On a GPU it can replay a CUDA graph for each set of shapes."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from slipway.wire import Floats

# Recordings share their working memory, and nothing else may run while one is made.
_gpu_turn = threading.Lock()

Replay = Callable[[], Tensor]


class _Recording(NamedTuple):
    # What it reads.
    inputs: list[Tensor]
    replay: Replay


class Replays:
    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Floats are given to it in `dtype`."""
        self._function, self._device, self._dtype = function, device, dtype
        self._record = _recorder(device)
        self.records = self._record is not None
        self._turn = _gpu_turn if self.records else nullcontext()
        self._recordings: dict[tuple[tuple[int, ...], ...], _Recording] = {}

    @torch.inference_mode()
    def run(self, *arrays: NDArray[Any]) -> Floats:
        with self._turn:
            return _to_array(self._function(*map(self._to_tensor, arrays)))

    @torch.inference_mode()
    def replay(self, *arrays: NDArray[Any]) -> Floats:
        """For shapes that recur. To run the function twice must do no more than to run it once."""
        if not self._record:
            return self.run(*arrays)
        with self._turn:
            if (shapes := tuple(array.shape for array in arrays)) not in self._recordings:
                inputs = list(map(self._to_tensor, arrays))
                self._recordings[shapes] = _Recording(inputs, self._record(self._function, inputs))
            inputs, replay = self._recordings[shapes]
            for held, array in zip(inputs, arrays, strict=True):
                held.copy_(torch.tensor(array))
            return _to_array(replay())

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        dtype = self._dtype if array.dtype.kind == "f" else torch.int64
        return torch.tensor(array, dtype=dtype, device=self._device)


def _to_array(tensor: Tensor) -> Floats:
    return tensor.float().cpu().numpy()


def _recorder(
    device: torch.device,
) -> Callable[[Callable[..., Tensor], list[Tensor]], Replay] | None:
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(function: Callable[..., Tensor], inputs: list[Tensor]) -> Replay:
        with torch.cuda.device(device):
            # Libraries set themselves up on a first run, which cannot be recorded.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(*inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = function(*inputs)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record
