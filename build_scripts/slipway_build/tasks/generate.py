"""`generate`: a causal language model that an adapter knows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slipway import Client, SlipwayError
from slipway.wire import Floats
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Checkpoint, Comparison
from slipway_build.text import samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "mean KL"
LIMIT = 0.01
OPTIONS = ("column", "max_tokens", "queue_requests", "cache_mb")
_LOAD_TEST_TOKENS, _LOAD_TEST_CHARACTERS = 32, 100

read_samples = samples.read_texts


def matches(source: Source) -> bool:
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in source.architectures())


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    if items > 1:
        raise SlipwayError(f"--items is {items}; {model} takes one prompt a call.")
    own = samples.read_texts(path or samples.BUNDLED_TEXTS, column)
    prompts = own if path else [text[:_LOAD_TEST_CHARACTERS] for text in own if text.isascii()]
    return [
        {"prompt": p, "max_tokens": _LOAD_TEST_TOKENS, "ignore_eos": True} for p in prompts if p
    ]


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.decoders.checkpoint import Decoder

    return Decoder(source, recipe)


def compare(answer: list[Floats], expected: list[Any], limit: float) -> Comparison:
    """Of log-probabilities. The mean is over all their tokens, and stands for each."""
    divergences = []
    for found, rounded in zip(answer, expected, strict=True):
        if found.shape != rounded.shape:
            return Comparison(np.ones(1), f"a prompt has {len(found)} tokens, not {len(rounded)}")
        wanted = rounded.astype(np.float32)
        shares = np.exp(wanted)
        total = shares.sum(1, dtype=float)  # rounding leaves it a little off 1
        divergences.append((shares * (wanted - found)).sum(1, dtype=float) / total - np.log(total))
    every = np.concatenate(divergences)
    return Comparison(np.full(len(every), np.maximum(every.mean(), 0)))
