"""PyTorch, on the CPU or an NVIDIA GPU. It runs the networks that are written in Python."""

from collections.abc import Callable, Sequence
from functools import partial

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
from slipway_backend.networks.weights_file import BF16_BITS, Weights

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def precisions(gpu: int | None) -> list[Precision]:
    if gpu is None:
        return ["f32", "bf16"]
    if gpu >= torch.cuda.device_count():
        return []
    has_bf16 = torch.cuda.get_device_capability(gpu) >= (8, 0)
    return ["f32", "f16", "bf16"] if has_bf16 else ["f32", "f16"]


class Compiler:
    def __init__(
        self, weights: Weights, precision: Precision, threads: Threads, gpu: int | None
    ) -> None:
        torch.set_num_threads(threads.per_stream)
        torch.backends.cudnn.allow_tf32 = False  # or a convolution in f32 would keep 10 bits
        self.weights, self._device = weights, torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        offered = precisions(gpu)
        widened = "f32" if gpu is None else offered[-1]
        self._dtype = DTYPES[precision if precision in offered else widened]

    def decoder(self, architecture: Architecture, prefix: str = "") -> DecoderRunner:
        return DecoderRunner(architecture, self._tensors(prefix), self._dtype)

    def program(
        self, program: Program, prefix: str, *shapes: Sequence[int]
    ) -> Callable[..., Floats]:
        function = partial(program, Operators(self._tensors(prefix), self._dtype))
        return Replays(function, self._device, self._dtype).replay

    def _tensors(self, prefix: str) -> dict[str, torch.Tensor]:
        return {
            name: (
                torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
                if array.dtype == BF16_BITS
                else torch.from_numpy(array)
            ).to(self._device)
            for name, array in self.weights.under(prefix).items()
        }
