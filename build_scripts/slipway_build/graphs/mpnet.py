"""MPNet: a RoBERTa-like encoder whose heads each add a bias for the distance between two tokens.

All layers share the biases, so they are added to the mask once. Distances are the same wherever a
text lies in its row.
"""

from typing import Any

import torch
from torch import Tensor, nn

from slipway_build.graphs.encoder import Family, PackedEncoder

FAMILY = Family(
    projections=tuple(f"attention.attn.{p}" for p in "qkv"),
    attention_out="attention.attn.o",
    attention_norm="attention.LayerNorm",
    positions_follow_pad=True,
)
# From here on, all distances in one direction share a bias.
_REACH = 128


class MpnetEncoder(PackedEncoder):
    def __init__(self, model: Any) -> None:
        super().__init__(model, FAMILY)
        buckets = model.encoder.relative_position_bucket(torch.arange(-_REACH, _REACH + 1))
        # [heads, distances from -reach to reach]
        self.biases = nn.Buffer(model.encoder.relative_attention_bias(buckets).T.detach().clone())

    def view(self, segments: Tensor, asking: Tensor | None = None) -> Tensor:
        rows, width = segments.shape
        if asking is None:
            places = torch.arange(width, dtype=torch.int32)
            distances = (places - places[:, None])[None]
        else:
            offsets = torch.arange(rows * width, dtype=torch.int32).view(rows, 1, width)
            distances = offsets - asking[..., None]
        entries = distances.clamp(-_REACH, _REACH) + _REACH
        biases = self.biases.index_select(1, entries.flatten()).unflatten(1, entries.shape)
        biased: Tensor = super().view(segments, asking) + biases.transpose(0, 1)
        return biased
