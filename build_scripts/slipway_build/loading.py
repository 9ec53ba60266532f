"""Guards around the makers' libraries as they load a checkpoint."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from slipway.errors import SlipwayError
from slipway_build.source import Source

# Eager attention exports as plain products, which the engines know how to fuse.
MODEL_OPTIONS: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Quiet the makers' libraries, and report whatever they raise as the checkpoint's fault."""
    source.config()  # for its clearer errors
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


def load_classifier(source: Source, pipeline: Callable[..., Any]) -> Any:
    """A sequence classifier, in the given kind of `transformers` pipeline."""
    with loading(source):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            source.folder, trust_remote_code=False, **MODEL_OPTIONS
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False
        )
        loaded = pipeline(model=model, tokenizer=tokenizer, device="cpu")
    check_weights(source, model)
    return loaded


def check_weights(source: Source, model: Any, unused: tuple[str, ...] = ()) -> None:
    """`transformers` fills a missing weight with noise, and the reference would share it.

    `unused` are prefixes of the weights that the task never reads.
    """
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
