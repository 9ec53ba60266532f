"""Qwen2 and Qwen2.5."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "qwen2",
    "llama",
    features=Features(qkv_bias=True, windows="from_max_window_layers"),
    defaults={
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)
