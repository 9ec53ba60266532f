"""The most tokens that a text checkpoint can take."""

from typing import Any

from slipway.errors import SlipwayError
from slipway_build.recipe import Recipe
from slipway_build.source import Source

# Tokenizers with no stated limit report a huge one.
_NO_LIMIT = 1 << 20
# For a model that knows only distances. Attention's memory grows with the square of this.
_MOST_RELATIVE = 2048


def max_tokens(source: Source, recipe: Recipe, model: Any, tokenizer: Any) -> int:
    limit: int = tokenizer.model_max_length
    if (positions := getattr(model.config, "max_position_embeddings", -1)) > 0:
        # RoBERTa and its kin keep their first positions for padding.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        limit = min(limit, positions - (0 if padding is None else padding + 1))
    if recipe.max_tokens is None:
        if limit >= _NO_LIMIT:
            raise SlipwayError(f"{source.label} states no length limit. Pass --max-tokens.")
        return limit
    if not getattr(model.config, "position_biased_input", True):
        limit = max(limit, _MOST_RELATIVE)
    if recipe.max_tokens > limit:
        raise SlipwayError(
            f"max_tokens is {recipe.max_tokens}; this checkpoint's limit is {limit}."
        )
    return recipe.max_tokens
