"""PyTorch, on the CPU or an NVIDIA GPU. It runs decoders."""

from pathlib import Path

import numpy as np
import torch

from slipway.wire import Tensors
from slipway_backend.cores import Threads
from slipway_backend.decoder import weights_file
from slipway_backend.decoder.on_torch import TorchDecoder
from slipway_backend.decoder.step import BLOCK, LOGITS, Step
from slipway_backend.manifest import Precision


def precisions(gpu: int | None) -> list[Precision]:
    if gpu is None:
        return ["f32", "bf16"]
    if gpu >= torch.cuda.device_count():
        return []
    has_bf16 = torch.cuda.get_device_capability(gpu) >= (8, 0)
    return ["f32", "f16", "bf16"] if has_bf16 else ["f32", "f16"]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> "DecoderRunner":
    torch.set_num_threads(threads.per_stream)
    return DecoderRunner(weights_file.read(graph), "cpu" if gpu is None else f"cuda:{gpu}")


class DecoderRunner:
    def __init__(self, weights: weights_file.Weights, device: str) -> None:
        self.architecture = weights.architecture
        self._weights = {
            name: (
                torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
                if array.dtype == weights_file.BF16_BITS
                else torch.from_numpy(array)
            ).to(device)
            for name, array in weights.arrays.items()
        }

    @property
    def block_bytes(self) -> int:
        return BLOCK * self.architecture.cached_values * self._weights["embedding"].itemsize

    def reserve(self, blocks: int) -> None:
        self._decoder = TorchDecoder(self.architecture, self._weights, blocks)

    def run(self, inputs: Tensors) -> Tensors:
        return {LOGITS: self._decoder.logits(Step(**inputs))}
