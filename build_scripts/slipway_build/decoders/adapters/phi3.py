"""Phi-3, Phi-3.5 and Phi-4."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "phi3",
    "llama",
    features=Features(windows="all", partial_rotary=True),
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    rope_types={"su": "longrope", "yarn": "longrope"},
    splits={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
)
