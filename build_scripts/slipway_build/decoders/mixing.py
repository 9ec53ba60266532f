"""Mixes a decoder's channels by an orthogonal matrix, which leaves its answers as they are.

A few channels are far larger than the rest, and would set the scale of any wide int8 group that
they are in. Mixed, all are alike. Wide groups multiply a fifth faster than groups of 32.
"""

import math

import torch
from torch import Tensor

from slipway_backend.decoder.architecture import Architecture
from slipway_backend.networks.weights_file import GROUP
from slipway_build.decoders.delegates import Blueprint
from slipway_build.decoders.weights import Named

_WIDEST_GROUP = 192
# The layers that read the residual stream, by the norm before them; and those that add to it.
_READERS = {"qkv": "attention_norm", "gate_up": "mlp_norm", "head": "norm"}
_WRITERS = ("out", "down")


def wide_groups(blueprint: Blueprint) -> list[int]:
    """The two widest that divide every matrix's inputs, if the decoder can be mixed."""
    architecture, attention = blueprint.architecture, blueprint.architecture.attention
    if architecture.has_output_norms or attention.latent or "expert" in blueprint.mlp_widths:
        return []
    inputs = (architecture.width, attention.heads * attention.value_size)
    common = math.gcd(*inputs, *blueprint.mlp_widths.values())
    return [n for n in range(_WIDEST_GROUP, GROUP, -GROUP) if common % n == 0][:2]


def mixed(weights: Named, blueprint: Blueprint, group: int) -> tuple[Architecture, Named]:
    """Norms' gains go into their readers, so a tied head becomes one of its own."""
    changes = {"is_tied": False, "mixed_runs": blueprint.mlp_widths["dense"] // GROUP}
    architecture = blueprint.architecture
    return architecture.model_copy(update=changes), _mixed(weights, architecture, group)


def _mixed(weights: Named, architecture: Architecture, group: int) -> Named:
    attention, random = architecture.attention, torch.Generator().manual_seed(0)
    stream, head, inner = (
        torch.linalg.qr(torch.randn(size, size, generator=random)).Q
        for size in (group, attention.value_size, GROUP)
    )
    yield "mixer", inner.T
    kept = {}
    # A head's values can be mixed too, unless they are clipped on the way.
    head = torch.eye(len(head)) if attention.clip else head
    values = attention.kv_heads * attention.value_size
    for name, own in weights:
        kind = name.removesuffix(".bias").rpartition(".")[2]
        is_bias = name.endswith(".bias")
        if kind in _READERS.values():
            kept[kind], own = own, torch.ones_like(own)
        if kind in _READERS and not is_bias:
            own = _mix(own * kept[_READERS[kind]], stream)
        if kind == "qkv":
            own = torch.cat([own[:-values], _mix_outputs(own[-values:], head)])
        if kind == "out" and not is_bias:
            own = _mix(own, head)
        if kind == "down" and not is_bias:
            own = _mix(own, inner)
        if kind in _WRITERS:
            own = _mix_outputs(own, stream)
        if kind == "embedding":
            kept[kind], own = own, _mix(own, stream)
        yield name, own
    if architecture.is_tied:
        yield "head", _mix(kept["embedding"] * kept["norm"], stream)


def _mix(weights: Tensor, by: Tensor) -> Tensor:
    """Each run of `len(by)` along the last axis."""
    return (weights.reshape(-1, len(by)) @ by).reshape(weights.shape)


def _mix_outputs(weights: Tensor, by: Tensor) -> Tensor:
    return _mix(weights.t(), by).t().contiguous()
