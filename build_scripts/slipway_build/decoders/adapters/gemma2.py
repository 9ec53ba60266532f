"""Gemma 2."""

from slipway_build.decoders.adapter import Adapter, Features

ADAPTER = Adapter(
    "gemma2",
    "llama",
    features=Features(
        offset_norms=True,
        output_norms=True,
        scaled_embeddings=True,
        soft_caps=True,
        windows="alternate",
    ),
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    keys={"hidden_act": "hidden_activation"},
    ignored=("hidden_act", "sliding_window_size"),
    renames={
        # Llama has a norm of this name, in another place.
        "post_attention_layernorm": "attention_output_layernorm",
        "pre_feedforward_layernorm": "post_attention_layernorm",
        "post_feedforward_layernorm": "mlp_output_layernorm",
    },
)
