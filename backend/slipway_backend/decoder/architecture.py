"""All that a decoder computes, apart from its weights. Adapters make one from a source's config."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Floats
from slipway_backend.manifest import Record
from slipway_backend.networks.operators import Activation


class Rotary(Record):
    """Channel k of a head turns with channel k + len(frequencies). Any others do not turn."""

    # Radians a position.
    frequencies: tuple[float, ...]
    # On cosines and sines alike.
    gain: float = 1
    # LongRoPE: a sequence longer than `switch` has these instead, at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    switch: int | None = None

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def is_long(self, length: int) -> bool:
        return self.switch is not None and length > self.switch

    def turns(
        self, positions: NDArray[np.int64], is_long: NDArray[np.bool_]
    ) -> tuple[Floats, Floats]:
        """Cosines and sines, [tokens, 1, width / 2]. A graph in half precision would blur these."""
        short, long = self.frequencies, self.long_frequencies or self.frequencies
        angles = (positions[:, None] * np.where(is_long[:, None], long, short))[:, None]
        return (np.cos(angles) * self.gain).astype("f"), (np.sin(angles) * self.gain).astype("f")


class Latent(Record):
    """DeepSeek's attention: all heads share one compressed key and value."""

    rank: int
    # Whether queries are compressed too.
    query_rank: int | None
    # Of a head's query, the channels that do not turn.
    plain_size: int
    epsilon: float


class Attention(Record):
    heads: int
    # As the cache holds them.
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    score_cap: float | None = None
    # What an RMS norm of queries and keys spans.
    qk_norm: Literal["head", "projection"] | None = None
    # A bound on queries, keys and values.
    clip: float | None = None
    latent: Latent | None = None


class Routing(Record):
    experts: int
    chosen: int
    renormalises: bool
    scale: float = 1
    # Experts are chosen from the best `chosen_groups` of `groups`.
    groups: int = 1
    chosen_groups: int = 1
    # Whether every token also passes one more expert.
    has_shared: bool = False


class Layer(Record):
    # A token sees this many, itself included.
    window: int | None = None
    routing: Routing | None = None


class Architecture(Record):
    width: int
    # 0 if its caller embeds the tokens and reads the final states.
    vocabulary: int
    max_positions: int
    layers: tuple[Layer, ...]
    attention: Attention
    rotary: Rotary
    activation: Activation
    norm_epsilon: float
    # Whether each branch's output is normalised too.
    has_output_norms: bool = False
    embedding_scale: float = 1
    # Whether the head is the embedding table.
    is_tied: bool = False
    logit_cap: float | None = None
    # If not 0, an MLP's inner channels are so many runs, and each is multiplied by `mixer`.
    mixed_runs: int = 0

    @property
    def cached_values(self) -> int:
        """For each token."""
        attention = self.attention
        return len(self.layers) * attention.kv_heads * (attention.key_size + attention.value_size)
