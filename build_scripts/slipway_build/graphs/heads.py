"""From a tile to final answers, one row a text: pooled vectors, or a classifier's scores."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slipway_build.graphs.encoder import Tile, run_stock, take
from slipway_build.graphs.families import encoder_of, family_of


class Embedding(nn.Module):
    """Pools as sentence-transformers does, then runs the checkpoint's own later modules."""

    def __init__(
        self, model: Any, pooling: Sequence[str], later: Sequence[nn.Module], size: int
    ) -> None:
        super().__init__()
        self.encoder = encoder_of(model)
        self.pooling = tuple(pooling)
        self.later = nn.Sequential(*later)
        self.size = size

    def forward(self, tile: Tile) -> Tensor:
        if self.pooling == ("cls",):
            pooled = self.encoder(tile, keep=tile.spans[:, 1])
        else:
            hidden = self.encoder(tile)
            pooled = torch.cat([pool(mode, hidden, tile.spans) for mode in self.pooling], -1)
        vectors: Tensor = self.later({"sentence_embedding": pooled})["sentence_embedding"]
        return vectors[:, : self.size]


def pool(mode: str, hidden: Tensor, spans: Tensor) -> Tensor:
    start, first, end = (spans[:, column, None] for column in range(3))
    if mode == "cls":
        return take(hidden, first[:, 0])
    if mode == "lasttoken":
        return take(hidden, end[:, 0] - 1)
    tokens = hidden.flatten(0, 1)
    offsets = torch.arange(tokens.shape[0], dtype=spans.dtype, device=spans.device)
    inside = (offsets >= first) & (offsets < end)  # [texts, tokens]
    if mode == "max":
        return torch.where(inside[:, :, None], tokens, -1e4).amax(1)
    weights = inside.to(tokens.dtype)
    if mode == "weightedmean":
        weights = weights * (offsets - start + 1)
    total = weights.sum(1, keepdim=True)
    divisor = {"mean": total, "weightedmean": total, "mean_sqrt_len_tokens": total.sqrt()}[mode]
    # Gathered, since TensorRT cannot compile a product that sums along a flattened axis.
    return weights @ take(hidden, offsets) / divisor


class Scores(nn.Module):
    """A `...ForSequenceClassification` model, and the activation that follows its logits."""

    def __init__(self, model: Any, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.encoder = encoder_of(model.base_model) if family_of(model.config) else None
        self.model = model
        self.activation = activation

    def forward(self, tile: Tile) -> Tensor:
        if self.model.config.model_type == "bart":
            # Its own forward looks for the last end token, which makes shapes depend on the text.
            states = run_stock(self.model.base_model, tile).last_hidden_state
            last_tokens = take(states, tile.spans[:, 2] - 1)
            return self.activation(self.model.classification_head(last_tokens))
        if self.encoder is None:
            return self.activation(run_stock(self.model, tile).logits)
        return self.activation(self._logits(self.encoder(tile, keep=tile.spans[:, 0])))

    def _logits(self, first_tokens: Tensor) -> Any:
        model, as_sequences = self.model, first_tokens[:, None]
        match model.config.model_type:
            case "bert":
                return model.classifier(model.base_model.pooler(as_sequences))
            case "deberta-v2":
                return model.classifier(model.pooler(as_sequences))
            case "distilbert":
                return model.classifier(model.pre_classifier(first_tokens).relu())
            case _:
                return model.classifier(as_sequences)


class LabelScores(nn.Module):
    """GLiNER2's classifier: one logit for each marker, [rows, slots]."""

    def __init__(self, encoder: Any, classifier: nn.Module, temperature: float) -> None:
        super().__init__()
        self.encoder: Any = encoder_of(encoder)
        self.classifier = classifier
        self.temperature = temperature

    def forward(self, tile: Tile) -> Tensor:
        return self.logits(self.encoder(tile, keep=tile.markers))

    def logits(self, marker_states: Tensor) -> Tensor:
        logits: Tensor = self.classifier(marker_states)[..., 0] / self.temperature
        return logits


def probability_error(found: Tensor, wanted: Tensor) -> Tensor:
    """The most that these changes in logits could move a probability, were the text borderline.

    Most samples are far from any boundary, and would hide an error that matters near one.
    """
    change = nn.functional.pad(found - wanted, (0, 1))  # a sigmoid is a softmax against zero
    return (change.amax(-1) - change.amin(-1)) / 4
