"""What an engine's runner of a decoder has, beyond `run`."""

from typing import Protocol

from slipway.wire import Tensors
from slipway_backend.decoder.architecture import Architecture


class DecoderRunner(Protocol):
    architecture: Architecture

    @property
    def block_bytes(self) -> int:
        """Of one block of the cache, over all layers."""

    def reserve(self, blocks: int) -> None:
        """Make the cache, once, before any run."""

    def run(self, inputs: Tensors) -> Tensors:
        """From the fields of a `Step` to its LOGITS. Runs at once must not share a sequence."""
