"""Runs a PyTorch function on arrays. On a GPU it can replay a CUDA graph for each set of shapes."""

import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slipway.wire import Floats

# Each keeps its inputs, its output and its kernels on the card. Further shapes run unrecorded.
MOST_RECORDINGS, _MOST_HELD_BYTES = 256, 2 << 30
# In bytes. Kernels that load several values at once need it.
_ALIGNMENT = 256

# Held while work is queued, not while it runs. All goes to one CUDA stream, so runs do not overlap,
# and recordings can share their working memory.
_gpu_turn = threading.Lock()

Replay = Callable[[], Tensor]


class _Recording(NamedTuple):
    # The bytes of all that it reads, so that one copy brings them.
    held: Tensor
    replay: Replay


class Replays:
    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Floats are given to it in `dtype`."""
        self._function, self._device, self._dtype = function, device, dtype
        self._record = _recorder(device)
        self.records = self._record is not None
        self._recordings: dict[tuple[tuple[int, ...], ...], _Recording] = {}
        self._held_bytes = 0

    @torch.inference_mode()
    def run(self, *arrays: NDArray[Any]) -> Floats:
        if not self.records:
            return self._call(*map(torch.tensor, arrays)).numpy()
        packed = self._packed(arrays)
        with _gpu_turn:
            held = packed.to(self._device, non_blocking=True)
            arriving = _fetch(self._call(*_unpacked(held, arrays)))
        return arriving()

    @torch.inference_mode()
    def replay(self, *arrays: NDArray[Any]) -> Floats:
        """For shapes that recur. To run the function twice must do no more than to run it once."""
        shapes = tuple(array.shape for array in arrays)
        has_room = len(self._recordings) < MOST_RECORDINGS and self._held_bytes < _MOST_HELD_BYTES
        if not self._record or not (has_room or shapes in self._recordings):
            return self.run(*arrays)
        packed = self._packed(arrays)
        with _gpu_turn:
            if shapes not in self._recordings:
                held = packed.to(self._device, copy=True)
                recorded = self._record(self._call, _unpacked(held, arrays))
                self._recordings[shapes] = _Recording(held, recorded)
                self._held_bytes += held.nbytes + recorded().nbytes
            held, replay = self._recordings[shapes]
            held.copy_(packed, non_blocking=True)
            arriving = _fetch(replay())
        return arriving()

    def _call(self, *inputs: Tensor) -> Tensor:
        given = (x.to(self._dtype) if x.is_floating_point() else x for x in inputs)
        return self._function(*given).float()

    def _packed(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        *starts, size = _starts(arrays)
        packed = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        memory = packed.numpy()
        for start, array in zip(starts, arrays, strict=True):
            np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        return packed


def _starts(arrays: Sequence[NDArray[Any]]) -> list[int]:
    return [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]


def _unpacked(packed: Tensor, like: Sequence[NDArray[Any]]) -> list[Tensor]:
    return [
        packed[start : start + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for start, array in zip(_starts(like), like, strict=False)
    ]


def _fetch(tensor: Tensor) -> Callable[[], Floats]:
    """Queues a copy to the host, and returns the way to wait for it."""
    if not tensor.is_cuda:
        return tensor.numpy
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

    def arrive() -> Floats:
        copied.synchronize()
        return copy.numpy()

    return arrive


def _recorder(
    device: torch.device,
) -> Callable[[Callable[..., Tensor], list[Tensor]], Replay] | None:
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(function: Callable[..., Tensor], inputs: list[Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)
        # Not `torch.cuda.graph`, which gives all cached memory back first, and takes long for it.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            function(*inputs)  # libraries set themselves up on a first run
            stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = function(*inputs)
            finally:
                graph.capture_end()
        torch.cuda.synchronize(device)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record
