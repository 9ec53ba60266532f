"""An adapter says how an architecture differs from its delegate. It holds no code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Delegate = Literal["llama", "qwen3_moe"]
FAMILIES: dict[Delegate, str] = {"llama": "dense-transformer", "qwen3_moe": "moe-transformer"}


@dataclass(frozen=True)
class Features:
    """Each also has the delegate read the config keys that go with it."""

    # Norms multiply by 1 + w.
    offset_norms: bool = False
    # `attention_output_layernorm` and `mlp_output_layernorm` follow the two branches.
    output_norms: bool = False
    # Embeddings are multiplied by the root of their width.
    scaled_embeddings: bool = False
    # `query_pre_attn_scalar`, `attn_logit_softcapping` and `final_logit_softcapping`.
    soft_caps: bool = False
    # Which layers `sliding_window` binds. Unless it is all of them, `layer_types` may say.
    windows: Literal["all", "alternate", "from_max_window_layers"] | None = None
    # What `q_norm` and `k_norm` span. Under `qwen3_moe` it is a head, unless it is set here.
    qk_norm: Literal["head", "projection"] | None = None
    # `clip_qkv`.
    clipping: bool = False
    # Queries, keys and values have biases, whatever `attention_bias` says of the output's.
    qkv_bias: bool = False
    # `partial_rotary_factor`.
    partial_rotary: bool = False
    # DeepSeek's, with `kv_lora_rank` and its kin. It has no `q_norm` or `k_norm`.
    latent_attention: bool = False
    # `n_shared_experts`, `first_k_dense_replace`, `routed_scaling_factor` and `topk_method`.
    shared_experts: bool = False


@dataclass(frozen=True)
class Adapter:
    model_type: str
    delegate: Delegate
    # Other values of `model_type` that mean the same.
    aliases: tuple[str, ...] = ()
    features: Features = Features()
    # For keys that a config leaves out, by the delegate's names.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The config's own name for a key of the delegate's.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Keys that the architecture's own library does not read either.
    ignored: tuple[str, ...] = ()
    # Keys that are implemented for one value alone.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # The delegate's name for each of this architecture's kinds of rotary scaling.
    rope_types: Mapping[str, str] = field(default_factory=dict)
    # A checkpoint's module, and the delegate's name for it.
    renames: Mapping[str, str] = field(default_factory=dict)
    # A checkpoint's module, and the delegate's modules whose rows it stacks.
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return FAMILIES[self.delegate]
