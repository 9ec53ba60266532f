"""Qwen3 with experts."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "qwen3_moe",
    "qwen3_moe",
    features=Features(windows="all"),
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
    },
    keys={"num_experts": "num_local_experts"},
    ignored=("max_window_layers",),
)
