"""Text encoders over a tile of tokens (see slipway_backend.text.packing)."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Finite, since fp32's lowest value is infinite in half precision.
_MASKED = -1e4


class Tile(NamedTuple):
    token_ids: Tensor
    token_types: Tensor
    positions: Tensor
    segments: Tensor
    spans: Tensor
    markers: Tensor


@dataclass(frozen=True)
class Family:
    """Where `transformers` keeps the parts of a post-norm encoder's layer."""

    layers: str = "encoder.layer"
    projections: tuple[str, ...] = tuple(f"attention.self.{p}" for p in ("query", "key", "value"))
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"
    positions_follow_pad: bool = False


class Layer(nn.Module):
    # Whether attention is one operator. ONNX engines find it better in its plain products.
    is_fused = False

    def __init__(self, source: Any, family: Family, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value = map(source.get_submodule, family.projections)
        self.heads = heads
        self.attention_out = source.get_submodule(family.attention_out)
        self.attention_norm = source.get_submodule(family.attention_norm)
        self.up = source.get_submodule(family.up)
        self.activation = source.get_submodule(family.activation)
        self.down = source.get_submodule(family.down)
        self.norm = source.get_submodule(family.norm)

    def forward(self, hidden: Tensor, view: Any, keep: Tensor | None = None) -> Tensor:
        """The states of all tokens, or of those in `keep` (see `PackedEncoder.forward`)."""
        key, value = self.by_head(self.key(hidden)), self.by_head(self.value(hidden))
        if keep is not None and keep.ndim == 2:
            hidden = take(hidden, keep)
        attended = self.attend(self.by_head(self.query(hidden)), key, value, view)
        attended = attended.transpose(1, 2).flatten(2)
        if keep is not None and keep.ndim == 1:
            attended, hidden = take(attended, keep), take(hidden, keep)
        hidden = self.attention_norm(self.attention_out(attended) + hidden)
        output: Tensor = self.norm(self.down(self.activation(self.up(hidden))) + hidden)
        return output

    def by_head(self, states: Tensor) -> Tensor:
        """[rows, heads, tokens, head size]"""
        return torch.unflatten(states, -1, (self.heads, -1)).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, view: Any) -> Tensor:
        first, *rest = self.biases(query, key, view)
        scale = self.scale(key.shape[-1])
        if self.is_fused:
            bias = sum(rest, first)
            return nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        # Scaling the key also keeps its two transposes apart. Merged, they become an element-wise
        # copy that OpenVINO cannot fuse into its attention kernel.
        return sum(rest, query @ (key * scale).mT + first).softmax(-1) @ value

    def scale(self, head_size: int) -> float:
        return float(head_size**-0.5)

    def biases(self, query: Tensor, key: Tensor, view: Any) -> tuple[Tensor, ...]:
        """What is added to the scaled products of queries and keys."""
        return (view,)


def with_fused_attention(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.is_fused = True
    return module


class PackedEncoder(nn.Module):
    """A BERT-like encoder whose rows hold several texts, kept apart by a block-diagonal mask."""

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        embeddings = model.embeddings
        self.words = embeddings.word_embeddings
        self.positions = embeddings.position_embeddings
        self.types = getattr(embeddings, "token_type_embeddings", None)
        self.norm = embeddings.LayerNorm
        self.layers = nn.ModuleList(self.make_layers(model, family))

    def make_layers(self, model: Any, family: Family) -> Iterable[Layer]:
        heads = model.config.num_attention_heads
        return (Layer(layer, family, heads) for layer in model.get_submodule(family.layers))

    def forward(self, tile: Tile, keep: Tensor | None = None) -> Tensor:
        """Every token's state, or only those at the offsets `keep` into the flattened tile.

        The last layer then does less. If `keep` is [rows, slots], each row's own tokens, no other
        token even asks for attention.
        """
        hidden = self.words(tile.token_ids)
        if self.positions is not None:
            hidden = hidden + self.positions(tile.positions)
        if self.types is not None:
            hidden = hidden + self.types(tile.token_types)
        return self.encode(hidden, tile.segments, keep)

    def encode(self, vectors: Tensor, segments: Tensor, keep: Tensor | None = None) -> Tensor:
        hidden, view = self.norm(vectors), self.view(segments)
        for layer in self.layers[:-1]:
            hidden = layer(hidden, view)
        if keep is not None and keep.ndim == 2:
            view = self.view(segments, keep)
        output: Tensor = self.layers[-1](hidden, view, keep)
        return output

    def view(self, segments: Tensor, asking: Tensor | None = None) -> Any:
        """What the layers need to know of where tokens lie: here, a mask to add to the scores."""
        own = segments if asking is None else take(segments, asking)
        return torch.where(own[:, None, :, None] == segments[:, None, None, :], 0.0, _MASKED)


class StockEncoder(nn.Module):
    """Any other encoder as `transformers` wrote it, with one text a row."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tile: Tile, keep: Tensor | None = None) -> Tensor:
        hidden: Tensor = run_stock(self.model, tile).last_hidden_state
        return hidden if keep is None else take(hidden, keep)


def run_stock(model: Any, tile: Tile) -> Any:
    inputs = {"input_ids": tile.token_ids.long(), "attention_mask": tile.segments.long()}
    optional = {"token_type_ids": tile.token_types.long(), "use_cache": False}
    takes = inspect.signature(model.forward).parameters
    return model(**inputs, **{k: v for k, v in optional.items() if k in takes}, return_dict=True)


def take(tokens: Tensor, offsets: Tensor) -> Tensor:
    """From [rows, width, ...], at offsets of any shape into the flattened tile."""
    taken = tokens.flatten(0, 1).index_select(0, offsets.flatten())
    return taken if offsets.ndim == 1 else taken.unflatten(0, offsets.shape)
