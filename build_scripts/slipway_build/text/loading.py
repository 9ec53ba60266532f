"""Guards around the makers' libraries as they load a text checkpoint."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from slipway.errors import SlipwayError
from slipway_build.recipe import Recipe
from slipway_build.source import Source

# Eager attention exports as plain products, which the engines know how to fuse.
MODEL_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
# Tokenizers with no stated limit report a huge one.
_NO_LIMIT = 1 << 20


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Quiet the makers' libraries, and report whatever they raise as the checkpoint's fault."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SlipwayError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause or "weights_only" in cause.lower().replace(" ", "_"):
            cause = (
                "it would run code of its own, or is damaged. Slipway runs no checkpoint's code."
            )
        raise SlipwayError(f"Cannot load {source.label}: {cause:.500}") from error


def check_weights(source: Source, model: Any, unused: tuple[str, ...]) -> None:
    """`transformers` fills a missing weight with noise, and the reference would share it."""
    with loading(source):
        folder = source.folder / source.module_folders()[0]
        _, report = type(model).from_pretrained(
            folder, config=model.config, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise SlipwayError(
            f"{source.label} lacks {len(missing)} of the weights that this task needs, such as "
            f"{missing[0]}. It is incomplete, or was trained for another task."
        )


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
    if recipe.max_tokens > limit:
        raise SlipwayError(
            f"max_tokens is {recipe.max_tokens}; this checkpoint's limit is {limit}."
        )
    return recipe.max_tokens
