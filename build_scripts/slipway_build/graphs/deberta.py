"""DeBERTa-v3: a BERT-like encoder whose attention also scores the distance between two tokens.

score(i, j) = (q[i].k[j] + q[i].K[i - j] + k[j].Q[i - j]) / sqrt(3 * head size)

K and Q are one table of distances through the layer's key and query projections. They depend on no
input, so they are projected here, once. Distances are the same wherever a text lies in its row.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slipway_build.graphs.encoder import Family, Layer, PackedEncoder

FAMILY = Family(projections=tuple(f"attention.self.{p}_proj" for p in ("query", "key", "value")))


def is_version_3(config: Any) -> bool:
    """Version 2 has the same `model_type`, and a convolution beside its first layer."""
    return bool(
        config.relative_attention
        and getattr(config, "share_att_key", False)
        and set(config.pos_att_type or ()) == {"c2p", "p2c"}
        and getattr(config, "conv_kernel_size", 0) == 0
        and getattr(config, "embedding_size", config.hidden_size) == config.hidden_size
    )


class EveryPair(NamedTuple):
    mask: Tensor
    # The table's entries for the distances from width down to -width, and their opposites.
    falling: Tensor
    rising: Tensor


class FewPairs(NamedTuple):
    mask: Tensor
    # The table's entry for each asking token and each token of its row: [rows, 1, slots, width].
    entries: Tensor


class DebertaLayer(Layer):
    def __init__(self, source: Any, heads: int, distances: Tensor) -> None:
        super().__init__(source, FAMILY, heads)
        keys, queries = (self.by_head(p(distances[None]))[0] for p in (self.key, self.query))
        scale = self.scale(keys.shape[-1])
        # What all distances share adds the same to each of a query's scores, which the softmax
        # ignores. Without it the scores are smaller, and lose less in half precision.
        keys = keys - keys.mean(1, keepdim=True)
        # Each is [heads, entries, head size].
        self.distance_keys = nn.Buffer((keys * scale).contiguous())
        self.distance_queries = nn.Buffer((queries * scale).contiguous())

    def scale(self, head_size: int) -> float:
        return super().scale(3 * head_size)

    def biases(self, query: Tensor, key: Tensor, view: EveryPair | FewPairs) -> tuple[Tensor, ...]:
        if isinstance(view, EveryPair):
            of_query = _skew(query @ self.distance_keys.index_select(1, view.falling).mT)
            of_key = _skew(key @ self.distance_queries.index_select(1, view.rising).mT).mT
        else:
            entries = view.entries.expand(-1, self.heads, -1, -1)
            of_query = (query @ self.distance_keys.mT).gather(3, entries)
            of_key = (self.distance_queries @ key.mT).gather(2, entries)
        return of_query, of_key, view.mask


def _skew(scores: Tensor) -> Tensor:
    """From [..., width, 2 * width + 1] to [..., width, width]: [i, j] is [i, width - i + j].

    Read as rows of `width`, those are the odd ones. So it takes one copy of whole rows, where a
    gather would move one number at a time.
    """
    width = scores.shape[-2]
    return torch.unflatten(scores.flatten(-2), -1, (2 * width + 1, width))[..., 1::2, :]


class DebertaEncoder(PackedEncoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model, FAMILY)
        # From here on, all distances in one direction share an entry.
        self.reach = 2 * model.encoder.max_relative_positions
        tokens = torch.empty(1, self.reach + 1, 0)
        buckets = model.encoder.get_rel_pos(tokens)[0]
        buckets = torch.cat([buckets[0, 1:].flip(0), buckets[:, 0]])
        size = model.encoder.rel_embeddings.num_embeddings
        # By distance, from -reach to reach.
        self.entries = nn.Buffer((buckets + size // 2).clamp(0, size - 1).int())

    @torch.no_grad()
    def make_layers(self, model: Any, family: Family) -> Iterable[Layer]:
        distances, heads = model.encoder.get_rel_embedding(), model.config.num_attention_heads
        return [DebertaLayer(layer, heads, distances) for layer in model.encoder.layer]

    def view(self, segments: Tensor, asking: Tensor | None = None) -> EveryPair | FewPairs:
        mask, (rows, width) = super().view(segments, asking), segments.shape
        if asking is None:
            distances = torch.arange(2 * width + 1, dtype=torch.int32) - width
            return EveryPair(mask, self._entries(-distances), self._entries(distances))
        offsets = torch.arange(rows * width, dtype=torch.int32).view(rows, 1, 1, width)
        return FewPairs(mask, self._entries(asking[:, None, :, None] - offsets).long())

    def _entries(self, distances: Tensor) -> Tensor:
        places = distances.clamp(-self.reach, self.reach) + self.reach
        return self.entries.index_select(0, places.flatten()).view_as(places)
