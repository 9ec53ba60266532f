"""The two delegates. Each reads a config, with its adapter's features, into an `Architecture`."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt

from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Architecture, Attention, Latent, Layer, Routing
from slipway_build.decoders import registry, rope
from slipway_build.decoders.adapter import Adapter
from slipway_build.decoders.config import Config, Count, Positive

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# DeepSeek's inner norms do not take the config's.
_LATENT_EPSILON = 1e-6


class Blueprint(NamedTuple):
    """An architecture, and what else decides which weights its checkpoint must have."""

    adapter: Adapter
    architecture: Architecture
    # Inner widths, by kind of MLP: "dense", "expert" and "shared".
    mlp_widths: dict[str, int]
    # The linear layers that have biases: any of "qkv", "out" and "mlp".
    biased: set[str]
    # Of one head's output.
    output_size: int


def read(source: Mapping[str, Any], adapter: Adapter | None = None) -> Blueprint:
    """`source` is config.json."""
    adapter = adapter or registry.get(source.get("model_type"))
    config, features = Config(source, adapter), adapter.features
    width, depth = config.get("hidden_size", Count), config.get("num_hidden_layers", Count)
    max_positions = config.get("max_position_embeddings", Count, 2048)
    attention, turning = (_latent if features.latent_attention else _attention)(config, width)
    rotary, score_gain = rope.read(config, turning, max_positions)
    if attention.latent:
        attention = attention.model_copy(update={"scale": attention.scale * score_gain})
    mlp_widths = {"dense": config.get("intermediate_size", Count)}
    routings = (
        _routings(config, depth, mlp_widths) if adapter.delegate == "qwen3_moe" else [None] * depth
    )
    layers = zip(_windows(config, depth), routings, strict=True)
    architecture = Architecture(
        width=width,
        vocabulary=config.get("vocab_size", Count),
        max_positions=max_positions,
        layers=tuple(Layer(window=window, routing=routing) for window, routing in layers),
        attention=attention,
        rotary=rotary,
        activation=_ACTIVATIONS[config.get("hidden_act", Literal[tuple(_ACTIVATIONS)], "silu")],  # type: ignore[arg-type]
        norm_epsilon=config.get("rms_norm_eps", Positive, 1e-6),
        has_output_norms=features.output_norms,
        embedding_scale=math.sqrt(width) if features.scaled_embeddings else 1,
        is_tied=config.get("tie_word_embeddings", bool, False),
        logit_cap=_if(features.soft_caps, config, "final_logit_softcapping"),
    )
    has_bias = not attention.latent and config.get("attention_bias", bool, False)
    biases = {"qkv": has_bias or features.qkv_bias, "out": has_bias}
    biases["mlp"] = adapter.delegate == "llama" and config.get("mlp_bias", bool, False)
    output_size = config.get("v_head_dim", Count) if attention.latent else attention.value_size
    config.refuse_unread()
    return Blueprint(
        adapter, architecture, mlp_widths, {k for k in biases if biases[k]}, output_size
    )


def _if(is_on: bool, config: Config, key: str) -> Any:
    return config.get(key, Positive | None, None) if is_on else None


def _attention(config: Config, width: int) -> tuple[Attention, int]:
    """And how many channels of a head may turn."""
    features, heads = config.adapter.features, config.get("num_attention_heads", Count)
    kv_heads = config.get("num_key_value_heads", Count | None, None) or heads
    if heads % kv_heads:
        raise SlipwayError(
            f"config.json has {heads} heads, which {kv_heads} key heads do not divide."
        )
    size = config.get("head_dim", Count | None, None) or width // heads
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        key_size=size,
        value_size=size,
        scale=(_if(features.soft_caps, config, "query_pre_attn_scalar") or size) ** -0.5,
        score_cap=_if(features.soft_caps, config, "attn_logit_softcapping"),
        qk_norm=features.qk_norm or ("head" if config.adapter.delegate == "qwen3_moe" else None),
        clip=_if(features.clipping, config, "clip_qkv"),
    )
    return attention, size


def _latent(config: Config, width: int) -> tuple[Attention, int]:
    latent = Latent(
        rank=config.get("kv_lora_rank", Count),
        query_rank=config.get("q_lora_rank", Count | None, None),
        plain_size=config.get("qk_nope_head_dim", Count),
        epsilon=_LATENT_EPSILON,
    )
    turning = config.get("qk_rope_head_dim", Count)
    attention = Attention(
        heads=config.get("num_attention_heads", Count),
        kv_heads=1,
        key_size=latent.rank + turning,
        value_size=latent.rank,
        scale=(latent.plain_size + turning) ** -0.5,
        latent=latent,
    )
    return attention, turning


def _windows(config: Config, depth: int) -> list[int | None]:
    if not (rule := config.adapter.features.windows):
        return [None] * depth
    window = config.get("sliding_window", Count | None, None)
    if "use_sliding_window" in config.adapter.defaults and not config.get(
        "use_sliding_window", bool
    ):
        window = None
    if rule == "all":
        return [window] * depth
    first = config.get("max_window_layers", NonNegativeInt) if rule != "alternate" else None
    slides = [index % 2 == 0 if first is None else index >= first for index in range(depth)]
    kinds = list[Literal["sliding_attention", "full_attention"]] | None
    if listed := config.get("layer_types", kinds, None):
        if len(listed) != depth:
            raise SlipwayError(f"config.json has {depth} layers and {len(listed)} layer_types.")
        slides = [kind == "sliding_attention" for kind in listed]
    return [window if is_sliding else None for is_sliding in slides]


def _routings(config: Config, depth: int, mlp_widths: dict[str, int]) -> list[Routing | None]:
    """Adds the experts' widths to `mlp_widths`."""
    mlp_widths["expert"] = config.get("moe_intermediate_size", Count)
    fields = {
        "experts": config.get("num_experts", Count),
        "chosen": config.get("num_experts_per_tok", Count),
        "renormalises": config.get("norm_topk_prob", bool, False),
    }
    if config.adapter.features.shared_experts:
        mlp_widths["shared"] = mlp_widths["expert"] * (
            config.get("n_shared_experts", Count | None, None) or 0
        )
        fields |= {
            "has_shared": bool(mlp_widths["shared"]),
            "scale": config.get("routed_scaling_factor", Positive, 1),
        }
        groups = [config.get(key, Count | None, None) or 1 for key in ("n_group", "topk_group")]
        if (
            config.get("topk_method", Literal["greedy", "group_limited_greedy"], "greedy")
            != "greedy"
        ):
            fields["groups"], fields["chosen_groups"] = groups
        dense = set(range(config.get("first_k_dense_replace", NonNegativeInt, 0)))
    else:
        step = config.get("decoder_sparse_step", Count, 1)
        dense = {index for index in range(depth) if (index + 1) % step}
        dense.update(config.get("mlp_only_layers", list[int] | None, None) or ())
    routing = Routing(**fields)
    if routing.chosen > routing.experts or routing.experts % routing.groups:
        raise SlipwayError(
            f"config.json routes to {routing.chosen} of {routing.experts} experts in "
            f"{routing.groups} groups, which cannot be."
        )
    return [None if index in dense else routing for index in range(depth)]
