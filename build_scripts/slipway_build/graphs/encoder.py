"""Text encoders over a tile of tokens (see slipway_backend.text.packing)."""

import inspect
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


_ROBERTA = Family(positions_follow_pad=True)
FAMILIES = {
    "bert": Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        layers="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        norm="output_layer_norm",
    ),
}


def family_of(config: Any) -> Family | None:
    """The family whose tuned graph computes this configuration, if there is one."""
    is_absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "is_causal", False)
    return FAMILIES.get(config.model_type) if is_absolute and not is_causal else None


class Layer(nn.Module):
    def __init__(self, source: Any, family: Family, heads: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(source.get_submodule(name) for name in family.projections)
        self.heads = heads
        self.attention_out = source.get_submodule(family.attention_out)
        self.attention_norm = source.get_submodule(family.attention_norm)
        self.up = source.get_submodule(family.up)
        self.activation = source.get_submodule(family.activation)
        self.down = source.get_submodule(family.down)
        self.norm = source.get_submodule(family.norm)

    def forward(self, hidden: Tensor, mask: Tensor, keep: Tensor | None = None) -> Tensor:
        """[rows, width, hidden], or [len(keep), hidden] for the flat offsets in `keep`."""
        # Each is [rows, heads, width, head size].
        query, key, value = (
            project(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in self.projections
        )
        # Scaling here also keeps the key's two transposes apart. Merged, they become an
        # element-wise copy that OpenVINO cannot fuse into its attention kernel.
        key = key * key.shape[-1] ** -0.5
        weights = (query @ key.transpose(-1, -2) + mask).softmax(-1)
        attended = (weights @ value).transpose(1, 2).flatten(2)
        if keep is not None:
            attended, hidden = take(attended, keep), take(hidden, keep)
        hidden = self.attention_norm(self.attention_out(attended) + hidden)
        output: Tensor = self.norm(self.down(self.activation(self.up(hidden))) + hidden)
        return output


class PackedEncoder(nn.Module):
    """A BERT-like encoder whose rows hold several texts, kept apart by a block-diagonal mask."""

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        embeddings = model.embeddings
        self.words = embeddings.word_embeddings
        self.positions = embeddings.position_embeddings
        self.types = getattr(embeddings, "token_type_embeddings", None)
        self.norm = embeddings.LayerNorm
        heads = model.config.num_attention_heads
        self.layers = nn.ModuleList(
            Layer(layer, family, heads) for layer in model.get_submodule(family.layers)
        )

    def forward(self, tile: Tile, keep: Tensor | None = None) -> Tensor:
        """Every token's state, or only those at the flat offsets in `keep`, which costs less."""
        hidden = self.words(tile.token_ids) + self.positions(tile.positions)
        if self.types is not None:
            hidden = hidden + self.types(tile.token_types)
        hidden = self.norm(hidden)
        same_text = tile.segments[:, None, :, None] == tile.segments[:, None, None, :]
        mask = torch.where(same_text, 0.0, _MASKED)
        for layer in self.layers[:-1]:
            hidden = layer(hidden, mask)
        output: Tensor = self.layers[-1](hidden, mask, keep)
        return output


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
    if "token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["token_type_ids"] = tile.token_types.long()
    return model(**inputs, return_dict=True)


def take(hidden: Tensor, offsets: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, offsets)
