"""The decoder's operators in PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slipway.wire import Floats
from slipway_backend.decoder.architecture import Activation, Architecture
from slipway_backend.decoder.graph import Graph
from slipway_backend.decoder.step import BLOCK, Step


class TorchDecoder:
    """It computes on its embedding's device, and in its type. Its cache has so many blocks."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], blocks: int
    ) -> None:
        self._architecture, self._weights, attention = architecture, weights, architecture.attention
        shape = (len(architecture.layers), blocks * BLOCK, attention.kv_heads)
        self._like = weights["embedding"]
        # Zeros, since a masked slot's NaN would still spoil a weighted sum.
        self._cache = [
            _zeros((*shape, size), self._like)
            for size in (attention.key_size, attention.value_size)
        ]

    @torch.inference_mode()
    def logits(self, step: Step) -> Floats:
        device = self._like.device
        groups = [
            _Group(*(torch.tensor(a, device=device) for a in group)) for group in _groups(step)
        ]
        turn = [torch.tensor(table).to(self._like) for table in (step.cosines, step.sines)]
        operators = _Operators(self._architecture, self._weights, self._cache, groups, turn)
        ids, wanted = (torch.tensor(array, device=device) for array in (step.ids, step.wanted))
        logits: Tensor = Graph(self._architecture, operators).logits(ids, wanted)
        return logits.float().cpu().numpy()


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if like.is_cuda:
        return like.new_zeros(shape)
    # numpy's take memory only as they are written.
    return torch.from_numpy(np.zeros(shape, f"i{like.itemsize}")).view(like.dtype)


class _Group(NamedTuple):
    """Sequences with equally many new tokens, which attend in one product."""

    # [sequences, new tokens]: their rows in the step, positions, and slots in the cache.
    rows: Tensor
    positions: Tensor
    new_slots: Tensor
    # [sequences, longest], by position. A shorter sequence's last slot is repeated.
    slots: Tensor


def _groups(step: Step) -> Iterator[tuple[np.ndarray[tuple[int, ...], np.dtype[np.int64]], ...]]:
    counts = np.diff(step.starts)
    for count in np.unique(counts):
        members = np.flatnonzero(counts == count)[:, None]
        positions = step.past[members] + np.arange(count)
        seen = np.minimum(np.arange(positions.max() + 1), positions[:, -1:])
        slots = step.blocks[step.block_starts[members] + seen // BLOCK] * BLOCK + seen % BLOCK
        rows = step.starts[members] + np.arange(count)
        yield rows, positions, np.take_along_axis(slots, positions, 1), slots


class _Operators:
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        cache: Sequence[Tensor],
        groups: Sequence[_Group],
        turn: Sequence[Tensor],
    ) -> None:
        self._architecture, self._weights = architecture, weights
        self._cache, self._groups, self._turn = cache, groups, turn

    def embed(self, name: str, ids: Tensor) -> Tensor:
        return self._weights[name][ids]

    def linear(self, name: str, x: Tensor) -> Tensor:
        weights, bias = self._weights[name], self._weights.get(f"{name}.bias")
        return functional.linear(x.to(weights), weights, None if bias is None else bias.to(weights))

    def linear_by_head(self, name: str, x: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.float(), self._weights[name]).to(x.dtype)

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        gains = self._weights[name].float()
        return functional.rms_norm(x.float(), gains.shape, gains, epsilon).to(x.dtype)

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return functional.silu(x) if kind == "silu" else functional.gelu(x, approximate="tanh")

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def clamp(self, x: Tensor, bound: float) -> Tensor:
        return x.clamp(-bound, bound)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1, torch.float32)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def largest(self, x: Tensor) -> Tensor:
        return x.amax(-1)

    def mark_best(self, x: Tensor, count: int) -> Tensor:
        return torch.zeros_like(x).scatter_(-1, x.topk(count).indices, 1)

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        rest = x.shape[-1] - sum(sizes) - 1
        return torch.split(x, [rest if size < 0 else size for size in sizes], -1)

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return x.chunk(2, -1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def fold(self, x: Tensor, groups: int) -> Tensor:
        return x.reshape(len(x), groups, x.shape[1] // groups)

    def unfold(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def rotate(self, x: Tensor) -> Tensor:
        (cosines, sines), (first, second) = self._turn, self.halves(x)
        return self.join([first * cosines - second * sines, second * cosines + first * sines])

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
