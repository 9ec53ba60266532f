"""The first releases of Yi: Llama with other names for its norms."""

from slipway_build.decoders.adapter import Adapter

ADAPTER = Adapter(
    "yi",
    "llama",
    aliases=("Yi",),
    defaults={"rope_theta": 5e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    renames={"ln1": "input_layernorm", "ln2": "post_attention_layernorm"},
)
