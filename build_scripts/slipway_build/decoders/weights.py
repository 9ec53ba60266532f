"""Turns a checkpoint's weights into the decoder graph's, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from slipway_backend.decoder.architecture import Latent, Routing
from slipway_build.decoders.delegates import Blueprint
from slipway_build.decoders.stored import Stored

Named = Iterator[tuple[str, Tensor]]


def convert(files: Sequence[Path], blueprint: Blueprint) -> Named:
    """In fp32, by the graph's names. A weight that is missing or left over is refused."""
    stored = Stored(files, blueprint.adapter)
    yield from _Converter(stored, blueprint).model()
    stored.refuse_untaken()


class _Converter:
    def __init__(self, stored: Stored, blueprint: Blueprint) -> None:
        self._stored, self._blueprint = stored, blueprint
        self._architecture, self._width = blueprint.architecture, blueprint.architecture.width

    def model(self) -> Named:
        table = (self._architecture.vocabulary, self._width)
        yield "embedding", self._stored.take("model.embed_tokens.weight", *table)
        for index, layer in enumerate(self._architecture.layers):
            for name, weights in self._layer(f"model.layers.{index}", layer.routing):
                yield f"{index}.{name}", weights
        yield "norm", self._norm("model.norm", self._width)
        if self._architecture.is_tied:
            self._stored.skip("lm_head.weight")
        else:
            yield "head", self._stored.take("lm_head.weight", *table)

    def _layer(self, layer: str, routing: Routing | None) -> Named:
        norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self._architecture.has_output_norms:
            norms |= {f"{b}_output_norm": f"{b}_output_layernorm" for b in ("attention", "mlp")}
        for name, module in norms.items():
            yield name, self._norm(f"{layer}.{module}", self._width)
        attention, owner = self._architecture.attention, f"{layer}.self_attn"
        yield from self._latent(owner, attention.latent) if attention.latent else self._qkv(owner)
        mixed = attention.heads * self._blueprint.output_size
        yield from self._linear("out", "out", owner, {"o_proj": self._width}, mixed)
        if not routing:
            yield from self._mlp("", f"{layer}.mlp", "dense")
            return
        yield "router", self._stored.take(f"{layer}.mlp.gate.weight", routing.experts, self._width)
        for number in range(routing.experts):
            yield from self._mlp(f"expert{number}.", f"{layer}.mlp.experts.{number}", "expert")
        if routing.has_shared:
            yield from self._mlp("shared.", f"{layer}.mlp.shared_experts", "shared")

    def _norm(self, module: str, size: int) -> Tensor:
        return (
            self._stored.take(f"{module}.weight", size)
            + self._blueprint.adapter.features.offset_norms
        )

    def _linear(
        self, name: str, group: str, owner: str, rows: Mapping[str, int], columns: int
    ) -> Named:
        yield name, self._stored.stacked(owner, rows, "weight", columns)
        if group in self._blueprint.biased:
            yield f"{name}.bias", self._stored.stacked(owner, rows, "bias")

    def _mlp(self, prefix: str, owner: str, kind: str) -> Named:
        inner = self._blueprint.mlp_widths[kind]
        both = {"gate_proj": inner, "up_proj": inner}
        yield from self._linear(f"{prefix}gate_up", "mlp", owner, both, self._width)
        yield from self._linear(f"{prefix}down", "mlp", owner, {"down_proj": self._width}, inner)

    def _qkv(self, owner: str) -> Named:
        attention = self._architecture.attention
        heads = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}
        rows = {f"{kind}_proj": count * attention.key_size for kind, count in heads.items()}
        yield from self._linear("qkv", "qkv", owner, rows, self._width)
        for kind in "qk" if attention.qk_norm else "":
            size = attention.key_size if attention.qk_norm == "head" else rows[f"{kind}_proj"]
            yield f"{kind}_norm", self._norm(f"{owner}.{kind}_norm", size)

    def _latent(self, owner: str, latent: Latent) -> Named:
        take, turning = self._stored.take, self._architecture.rotary.width
        heads, output_size = self._architecture.attention.heads, self._blueprint.output_size

        def queries(module: str, columns: int) -> Tensor:
            weights = take(
                f"{owner}.{module}.weight", heads * (latent.plain_size + turning), columns
            )
            return paired_by_halves(weights.reshape(heads, -1, columns), turning).flatten(0, 1)

        if latent.query_rank:
            first = take(f"{owner}.q_a_proj.weight", latent.query_rank, self._width)
            yield "q_norm", self._norm(f"{owner}.q_a_layernorm", latent.query_rank)
            yield "q_up", queries("q_b_proj", latent.query_rank)
        else:
            first = queries("q_proj", self._width)
        shared = take(f"{owner}.kv_a_proj_with_mqa.weight", latent.rank + turning, self._width)
        yield "qkv", torch.cat([first, paired_by_halves(shared, turning)])
        yield "kv_norm", self._norm(f"{owner}.kv_a_layernorm", latent.rank)
        up = take(
            f"{owner}.kv_b_proj.weight", heads * (latent.plain_size + output_size), latent.rank
        )
        keys, values = torch.split(
            up.reshape(heads, -1, latent.rank), [latent.plain_size, output_size], 1
        )
        yield "k_up", keys.mT.contiguous()
        yield "v_up", values.contiguous()


def paired_by_halves(weights: Tensor, turning: int) -> Tensor:
    """For last rows that each turn with the next. Attention does not mind their order."""
    plain, turned = weights[..., :-turning, :], weights[..., -turning:, :]
    return torch.cat([plain, turned[..., 0::2, :], turned[..., 1::2, :]], -2)
