"""PyTorch, on the CPU or an NVIDIA GPU. It runs traced graphs, and networks written in Python."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from slipway.wire import Floats
from slipway_backend.cores import Threads
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.on_torch import DecoderRunner
from slipway_backend.manifest import Precision
from slipway_backend.networks.on_torch import Operators
from slipway_backend.networks.operators import Program
from slipway_backend.networks.replays import Replays
from slipway_backend.networks.traced import Traced
from slipway_backend.networks.traced_on_torch import TracedRunner
from slipway_backend.networks.weights_file import BF16_BITS, Weights

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def precisions(gpu: int | None) -> list[Precision]:
    if gpu is None:
        return ["f32", "bf16"]
    if gpu >= torch.cuda.device_count():
        return []
    has_bf16 = torch.cuda.get_device_capability(gpu) >= (8, 0)
    return ["f32", "f16", "bf16"] if has_bf16 else ["f32", "f16"]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> TracedRunner:
    weights, device = Weights(graph), _set_up(threads, gpu)
    dtype = _dtype(weights.precision, gpu)
    tensors = {
        name: tensor.to(dtype) if tensor.dtype == DTYPES[weights.precision] else tensor
        for name, tensor in _tensors(weights, "", device).items()
    }
    return TracedRunner(Traced.model_validate_json(weights.description), tensors, device)


class Compiler:
    def __init__(
        self, weights: Weights, precision: Precision, threads: Threads, gpu: int | None
    ) -> None:
        self.weights = weights
        self._device, self._dtype = _set_up(threads, gpu), _dtype(precision, gpu)

    def decoder(self, architecture: Architecture, prefix: str = "") -> DecoderRunner:
        tensors = _tensors(self.weights, prefix, self._device)
        return DecoderRunner(architecture, tensors, self._dtype)

    def program(
        self, program: Program, prefix: str, *shapes: Sequence[int]
    ) -> Callable[..., Floats]:
        operators = Operators(_tensors(self.weights, prefix, self._device), self._dtype)
        return Replays(partial(program, operators), self._device, self._dtype).replay


def _set_up(threads: Threads, gpu: int | None) -> torch.device:
    torch.set_num_threads(threads.per_stream)
    torch.backends.cudnn.allow_tf32 = False  # or a convolution in f32 would keep 10 bits
    torch.backends.cuda.enable_cudnn_sdp(False)  # which compiles a kernel for each new shape
    return torch.device("cpu" if gpu is None else f"cuda:{gpu}")


def _dtype(precision: Precision, gpu: int | None) -> torch.dtype:
    offered = precisions(gpu)
    return DTYPES[precision if precision in offered else "f32" if gpu is None else offered[-1]]


def _tensors(weights: Weights, prefix: str, device: torch.device) -> dict[str, torch.Tensor]:
    return {
        name: (
            torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            if array.dtype == BF16_BITS
            else torch.from_numpy(array)
        ).to(device)
        for name, array in weights.under(prefix).items()
    }
