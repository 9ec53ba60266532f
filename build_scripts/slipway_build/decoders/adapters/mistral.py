"""Mistral: Llama with a window on every layer."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "mistral",
    "llama",
    features=Features(windows="all"),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
)
