"""Runs a text on the smallest of several fixed-shape graphs that holds it."""

from collections.abc import Mapping

import numpy as np

from slipway.wire import Tensors
from slipway_backend.engines import Runner
from slipway_backend.text.batcher import OUTPUT, WORD_VECTORS

SIZES = (128, 256, 512)
LABEL_SLOTS = 32
LOGITS = "logits"


def role(size: int) -> str:
    return f"window{size}"


class Windows:
    """Takes a tile of one text, as the dynamic graph would."""

    def __init__(self, runners: Mapping[str, Runner]) -> None:
        self._runners = {size: runners[role(size)] for size in SIZES if role(size) in runners}

    def run(self, inputs: Tensors) -> Tensors:
        (vectors,), (markers,) = inputs[WORD_VECTORS], inputs["markers"]
        length = np.count_nonzero(inputs["segments"])
        size = next(size for size in self._runners if size >= length)
        embeds = np.zeros((1, size, vectors.shape[1]), np.float32)
        embeds[0, :length] = vectors[:length]
        mask = (np.arange(size) < length)[None].astype(np.float32)
        routing = np.zeros((1, LABEL_SLOTS, size), np.float32)
        routing[0, np.arange(len(markers)), markers] = 1
        window = {"inputs_embeds": embeds, "attention_mask": mask, "label_routing": routing}
        return {OUTPUT: self._runners[size].run(window)[LOGITS].reshape(1, LABEL_SLOTS)}
