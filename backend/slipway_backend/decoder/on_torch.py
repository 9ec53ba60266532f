"""The decoder's operators in PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slipway.wire import Tensors
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.graph import Graph
from slipway_backend.decoder.step import BLOCK, LOGITS, Step
from slipway_backend.networks.on_torch import Operators
from slipway_backend.networks.replays import Replays

_SHORTEST_PADDED_CONTEXT = 256


class DecoderRunner:
    """It computes on its weights' device."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], dtype: torch.dtype
    ) -> None:
        self.architecture, self._weights, self._dtype = architecture, weights, dtype
        self._device = weights["norm"].device
        self.block_bytes = BLOCK * architecture.cached_values * dtype.itemsize

    def reserve(self, blocks: int) -> None:
        architecture, attention = self.architecture, self.architecture.attention
        shape = (len(architecture.layers), blocks * BLOCK, attention.kv_heads)
        # Zeros, since a masked slot's NaN would still spoil a weighted sum.
        cache = [self._zeros((*shape, size)) for size in (attention.key_size, attention.value_size)]
        weights = self._weights

        def logits(wanted: Tensor, ids: Tensor, cos: Tensor, sin: Tensor, *rest: Tensor) -> Tensor:
            groups = [_Group(*rest[start : start + 4]) for start in range(0, len(rest), 4)]
            operators = _Operators(architecture, weights, cache, groups, (cos, sin))
            found: Tensor = Graph(architecture, operators).logits(ids, wanted)
            return found

        self._logits = Replays(logits, self._device, self._dtype)

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        tokens, groups = (step.ids, step.cosines, step.sines), list(_groups(step))
        is_decoding = len(step.ids) == len(step.past)
        # Which experts run depends on the tokens, so a recording would not hold for others.
        has_experts = any(layer.routing for layer in self.architecture.layers)
        if has_experts or not is_decoding or not self._logits.records:
            flat = (array for group in groups for array in group)
            return {LOGITS: self._logits.run(step.wanted, *tokens, *flat)}
        # Padded to one of a few shapes. The last token's copies store what it stores.
        ((_, positions, new_slots, slots),) = groups
        rows = np.arange(_power_of_two(len(slots)))
        seen = np.arange(_power_of_two(max(slots.shape[1], _SHORTEST_PADDED_CONTEXT)))
        by_token = (positions, new_slots, slots.take(seen, 1, mode="clip"))
        padded = [array.take(rows, 0, mode="clip") for array in (*tokens, *by_token)]
        logits = self._logits.replay(rows, *padded[:3], rows[:, None], *padded[3:])
        return {LOGITS: logits[step.wanted]}

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        if self._device.type != "cpu":
            return torch.zeros(shape, dtype=self._dtype, device=self._device)
        # numpy's take memory only as they are written.
        return torch.from_numpy(np.zeros(shape, f"i{self._dtype.itemsize}")).view(self._dtype)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Group(NamedTuple):
    """Sequences with equally many new tokens, which attend in one product."""

    # [sequences, new tokens]: their rows in the step, positions, and slots in the cache.
    rows: Tensor
    positions: Tensor
    new_slots: Tensor
    # [sequences, longest], by position. A shorter sequence's last slot is repeated.
    slots: Tensor


def _groups(step: Step) -> Iterator[tuple[NDArray[Any], ...]]:
    counts = np.diff(step.starts)
    for count in np.unique(counts):
        members = np.flatnonzero(counts == count)[:, None]
        positions = step.past[members] + np.arange(count)
        seen = np.minimum(np.arange(positions.max() + 1), positions[:, -1:])
        slots = step.blocks[step.block_starts[members] + seen // BLOCK] * BLOCK + seen % BLOCK
        rows = step.starts[members] + np.arange(count)
        yield rows, positions, np.take_along_axis(slots, positions, 1), slots


class _Operators(Operators):
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        cache: Sequence[Tensor],
        groups: Sequence[_Group],
        turn: Sequence[Tensor],
    ) -> None:
        super().__init__(weights, cache[0].dtype)
        self._architecture, self._cache, self._groups = architecture, cache, groups
        self._rotate = self.rotation(*turn)

    def rotate(self, x: Tensor) -> Tensor:
        return self._rotate(x)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attention, window = self._architecture.attention, self._architecture.layers[layer].window
        all_keys, all_values = (cache[layer] for cache in self._cache)
        mixed = queries.new_empty(*queries.shape[:2], attention.value_size)
        for rows, positions, new_slots, slots in self._groups:
            all_keys[new_slots], all_values[new_slots] = keys[rows], values[rows]
            # s: sequence, q and k: positions, g: a key's head, h: the query heads that share it.
            grouped = queries[rows].reshape(*rows.shape, attention.kv_heads, -1, attention.key_size)
            scores = (
                torch.einsum("sqghd,skgd->sghqk", grouped, all_keys[slots]).float()
                * attention.scale
            )
            if cap := attention.score_cap:
                scores = (scores / cap).tanh() * cap
            back = positions[:, None, None, :, None] - torch.arange(
                slots.shape[1], device=slots.device
            )
            is_hidden = (back < 0) | (back >= (window or slots.shape[1]))
            shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1).to(values.dtype)
            mixed[rows] = torch.einsum("sghqk,skgd->sqghd", shares, all_values[slots]).flatten(2, 3)
        return mixed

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
