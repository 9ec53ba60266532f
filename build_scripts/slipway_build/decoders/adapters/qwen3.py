"""The dense Qwen3 models."""

from slipway_build.decoders.adapter import Adapter, Features
from slipway_build.decoders.adapters import qwen2

ADAPTER = Adapter(
    "qwen3",
    "llama",
    features=Features(qk_norm="head", windows="from_max_window_layers"),
    defaults={**qwen2.ADAPTER.defaults, "head_dim": 128},
)
