"""The decoder's operators in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from slipway.wire import Tensors
from slipway_backend.decoder import groups
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.graph import Graph
from slipway_backend.decoder.step import BLOCK, LOGITS, Step
from slipway_backend.networks.on_torch import Operators
from slipway_backend.networks.replays import Replays


class DecoderRunner:
    """It computes on its weights' device."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], dtype: torch.dtype
    ) -> None:
        self.architecture, self._weights, self._dtype = architecture, weights, dtype
        self._device = weights["norm"].device
        self.block_bytes = BLOCK * architecture.cached_values * dtype.itemsize
        # Which experts run depends on the tokens, so a recording would not hold for others.
        self._has_experts = any(layer.routing for layer in architecture.layers)

    def reserve(self, blocks: int) -> None:
        architecture, attention = self.architecture, self.architecture.attention
        shape = (len(architecture.layers), blocks * BLOCK, attention.kv_heads)
        cache = [self._zeros((*shape, size)) for size in (attention.key_size, attention.value_size)]
        logits = partial(_logits, architecture, self._weights, cache)
        self._logits = Replays(logits, self._device, self._dtype)

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        if self._has_experts or not self._logits.records:
            exact = groups.exact(step)
            order = np.concatenate([group.rows.ravel() for group in exact])
            return {LOGITS: self._logits.run(order.argsort()[step.wanted], *_inputs(step, exact))}
        answered, logits = [], []
        for group in groups.padded(step):
            rows, places = np.unique(group.rows, return_index=True)
            count = np.count_nonzero(is_wanted := np.isin(rows, step.wanted))
            wanted = np.zeros(groups.bucket(max(count, len(group.rows))), np.int64)
            wanted[:count] = places[is_wanted]
            answered.append(rows[is_wanted])
            logits.append(self._logits.replay(wanted, *_inputs(step, [group]))[:count])
        if len(logits) == 1:
            return {LOGITS: logits[0]}
        return {LOGITS: np.concatenate(logits)[np.concatenate(answered).argsort()]}

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        if self._device.type != "cpu":
            return torch.zeros(shape, dtype=self._dtype, device=self._device)
        # numpy's take memory only as they are written.
        return torch.from_numpy(np.zeros(shape, f"i{self._dtype.itemsize}")).view(self._dtype)


def _inputs(step: Step, own: Sequence[groups.Group]) -> list[NDArray[Any]]:
    """What `_logits` takes after `wanted`, with the tokens in the groups' order."""
    order = np.concatenate([group.rows.ravel() for group in own])
    places = (array for group in own for array in (group.positions, group.blocks))
    return [step.ids[order], step.cosines[order], step.sines[order], *places]


def _logits(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    cache: Sequence[Tensor],
    wanted: Tensor,
    ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *places: Tensor,
) -> Tensor:
    contexts = [_Context(architecture, cache[0].dtype, *pair) for pair in batched(places, 2)]
    operators = _Operators(architecture, weights, cache, contexts, (cosines, sines))
    found: Tensor = Graph(architecture, operators).logits(ids, wanted)
    return found


class _Context:
    """What a `Group`'s tokens see. It is the same in all layers."""

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, positions: Tensor, blocks: Tensor
    ) -> None:
        self.shape, attention = positions.shape, architecture.attention
        every = torch.arange(blocks.shape[1] * BLOCK, device=blocks.device)
        # Past its end a piece's last slot is repeated: a stranger's NaN would spoil a sum even if
        # it were masked.
        seen = torch.minimum(every, positions[:, -1:])
        slots = blocks.gather(1, seen // BLOCK) * BLOCK + seen % BLOCK
        self.slots, self.new_slots = slots.flatten(), slots.gather(1, positions).flatten()
        # The query heads that share a key's head attend as so many more tokens.
        asking = positions[..., None].expand(-1, -1, attention.heads // attention.kv_heads)
        back = asking.flatten(1)[:, None, :, None] - every
        # By window, to add to the scores.
        self.masks = {
            window: torch.where((back < 0) | (back >= (window or len(every))), -torch.inf, 0).to(
                dtype
            )
            for window in {layer.window for layer in architecture.layers}
        }


class _Operators(Operators):
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        cache: Sequence[Tensor],
        contexts: Sequence[_Context],
        turn: Sequence[Tensor],
    ) -> None:
        super().__init__(weights, cache[0].dtype)
        self._architecture, self._cache, self._contexts = architecture, cache, contexts
        self._rotate = self.rotation(*turn)
        self._new_slots = torch.cat([context.new_slots for context in contexts])

    def rotate(self, x: Tensor) -> Tensor:
        return self._rotate(x)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        for cache, new in zip(self._cache, (keys, values), strict=True):
            cache[layer].index_copy_(0, self._new_slots, new.to(cache.dtype))
        asking = torch.split(queries, [context.shape.numel() for context in self._contexts])
        mixed = [self._attend(layer, *pair) for pair in zip(asking, self._contexts, strict=True)]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _attend(self, layer: int, queries: Tensor, context: _Context) -> Tensor:
        attention, (pieces, tokens) = self._architecture.attention, context.shape
        mask = context.masks[self._architecture.layers[layer].window]
        # Each is [pieces, a key's head, positions, size].
        keys, values = (
            cache[layer].index_select(0, context.slots).unflatten(0, (pieces, -1)).transpose(1, 2)
            for cache in self._cache
        )
        grouped = queries.reshape(pieces, tokens, attention.kv_heads, -1, attention.key_size)
        grouped = grouped.transpose(1, 2).flatten(2, 3)
        if cap := attention.score_cap:
            scores = ((grouped @ keys.mT).float() * (attention.scale / cap)).tanh() * cap
            mixed = (scores + mask).softmax(-1).to(values.dtype) @ values
        else:
            mixed = functional.scaled_dot_product_attention(
                grouped, keys, values, mask, scale=attention.scale
            )
        by_token: Tensor = mixed.unflatten(2, (tokens, -1)).transpose(1, 2)
        return by_token.reshape(pieces * tokens, attention.heads, attention.value_size)

    def dispatch(
        self, x: Tensor, shares: Tensor, expert: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        mixed = torch.zeros_like(x)
        for number in shares.any(0).nonzero()[:, 0].tolist():
            own = shares[:, number].nonzero()[:, 0]
            mixed.index_add_(
                0, own, (expert(number, x[own]) * shares[own, number, None]).to(x.dtype)
            )
        return mixed
