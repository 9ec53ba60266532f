"""The decoder's mathematics. An engine supplies the operators, and runs them or makes a graph.

Weights go by name: `embedding`, `head`, `norm`, and `LAYER.NAME` for those below.
"""

from collections.abc import Callable
from typing import Protocol

from slipway_backend.decoder.architecture import Architecture, Latent, Routing
from slipway_backend.networks import operators
from slipway_backend.networks.operators import Tensor


class Operators(operators.Operators, Protocol):
    def rotate(self, x: Tensor) -> Tensor:
        """[tokens, heads, size], by each token's position. See `Rotary`."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the keys and values, and let each token attend to its own sequence so far.

        All are [tokens, heads, size]. The scale, cap and window are the architecture's.
        """

    def dispatch(
        self, x: Tensor, shares: Tensor, expert: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """The experts' outputs, weighted by [tokens, experts]. Each gets only its own tokens."""


class Graph:
    def __init__(self, architecture: Architecture, operators: Operators) -> None:
        self._architecture, self._ops = architecture, operators

    def logits(self, ids: Tensor, wanted: Tensor) -> Tensor:
        """With no vocabulary, from vectors to states."""
        architecture, ops = self._architecture, self._ops
        if not architecture.vocabulary:
            return self.states(ids, wanted)
        x = ops.embed("embedding", ids)
        if architecture.embedding_scale != 1:
            x = ops.scale(x, architecture.embedding_scale)
        logits = ops.linear("embedding" if architecture.is_tied else "head", self.states(x, wanted))
        cap = architecture.logit_cap
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits

    def states(self, x: Tensor, wanted: Tensor) -> Tensor:
        """The final, normalised states of the wanted tokens."""
        layers = self._architecture.layers
        for index, layer in enumerate(layers):
            mixed = self._attention(index, self._norm(f"{index}.attention_norm", x))
            if index == len(layers) - 1:  # nothing reads the other tokens after this
                x, mixed = self._ops.rows(x, wanted), self._ops.rows(mixed, wanted)
            x = x + self._output(f"{index}.attention", self._ops.linear(f"{index}.out", mixed))
            inner = self._norm(f"{index}.mlp_norm", x)
            inner = (
                self._experts(index, inner, layer.routing)
                if layer.routing
                else self._mlp(f"{index}", inner)
            )
            x = x + self._output(f"{index}.mlp", inner)
        return self._norm("norm", x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self._ops.rms_norm(name, x, self._architecture.norm_epsilon)

    def _output(self, branch: str, x: Tensor) -> Tensor:
        return self._norm(f"{branch}_output_norm", x) if self._architecture.has_output_norms else x

    def _attention(self, index: int, x: Tensor) -> Tensor:
        ops, attention = self._ops, self._architecture.attention
        projected = ops.linear(f"{index}.qkv", x)
        if attention.latent:
            return self._latent_attention(index, projected, attention.latent)
        counts = (attention.heads, attention.kv_heads, attention.kv_heads)
        parts = list(ops.split(projected, [count * attention.key_size for count in counts]))
        for place, (kind, count) in enumerate(zip("qkv", counts, strict=True)):
            part, norm = parts[place], kind != "v" and attention.qk_norm
            if norm == "projection":
                part = self._norm(f"{index}.{kind}_norm", part)
            part = ops.fold(part, count)
            if norm == "head":
                part = self._norm(f"{index}.{kind}_norm", part)
            if attention.clip:
                part = ops.clamp(part, attention.clip)
            parts[place] = part if kind == "v" else self._rotated(part)
        return ops.unfold(ops.attend(index, *parts))

    def _latent_attention(self, index: int, projected: Tensor, latent: Latent) -> Tensor:
        """Queries go into the latent's space and results come out of it, so only it is cached."""
        ops, turning = self._ops, self._architecture.rotary.width
        queries, shared, key = ops.split(projected, [-1, latent.rank, turning])
        if latent.query_rank:
            queries = ops.rms_norm(f"{index}.q_norm", queries, latent.epsilon)
            queries = ops.linear(f"{index}.q_up", queries)
        queries = ops.fold(queries, self._architecture.attention.heads)
        plain, turned = ops.split(queries, [latent.plain_size, turning])
        queries = ops.join([ops.linear_by_head(f"{index}.k_up", plain), ops.rotate(turned)])
        shared = ops.fold(ops.rms_norm(f"{index}.kv_norm", shared, latent.epsilon), 1)
        key = ops.join([shared, ops.rotate(ops.fold(key, 1))])
        return ops.unfold(
            ops.linear_by_head(f"{index}.v_up", ops.attend(index, queries, key, shared))
        )

    def _rotated(self, x: Tensor) -> Tensor:
        ops, turning = self._ops, self._architecture.rotary.width
        if turning == self._architecture.attention.key_size:
            return ops.rotate(x)
        turned, plain = ops.split(x, [turning, -1])
        return ops.join([ops.rotate(turned), plain])

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        ops = self._ops
        gate, up = ops.halves(ops.linear(f"{name}.gate_up", x))
        inner = ops.activate(gate, self._architecture.activation) * up
        if runs := self._architecture.mixed_runs:
            inner = ops.unfold(ops.linear("mixer", ops.fold(inner, runs)))
        return ops.linear(f"{name}.down", inner)

    def _experts(self, index: int, x: Tensor, routing: Routing) -> Tensor:
        ops = self._ops
        shares = ops.softmax(ops.linear(f"{index}.router", x))
        if routing.chosen_groups < routing.groups:
            groups = ops.fold(shares, routing.groups)
            is_open = ops.mark_best(ops.largest(groups), routing.chosen_groups)
            shares = ops.unfold(groups * ops.fold(is_open, routing.groups))
        shares = shares * ops.mark_best(shares, routing.chosen)
        if routing.renormalises:
            shares = shares / ops.total(shares)
        mixed = ops.dispatch(
            x, ops.scale(shares, routing.scale), lambda n, own: self._mlp(f"{index}.expert{n}", own)
        )
        return mixed + self._mlp(f"{index}.shared", x) if routing.has_shared else mixed
