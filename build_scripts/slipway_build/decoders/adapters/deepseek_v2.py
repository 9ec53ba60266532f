"""DeepSeek-V2 and its Lite."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "deepseek_v2",
    "qwen3_moe",
    aliases=("deepseek_v2_lite",),
    features=Features(latent_attention=True, shared_experts=True),
    defaults={
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": 2,
    },
    keys={"num_experts": "n_routed_experts"},
    ignored=("head_dim", "qk_head_dim", "num_key_value_heads"),
    # `transformers` and DeepSeek's own code disagree on what `norm_topk_prob` does.
    fixed={"scoring_func": "softmax", "moe_layer_freq": 1, "norm_topk_prob": False},
)
