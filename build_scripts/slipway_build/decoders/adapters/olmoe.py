"""OLMoE."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "olmoe",
    "qwen3_moe",
    features=Features(qk_norm="projection", clipping=True),
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    keys={"moe_intermediate_size": "intermediate_size"},
)
