"""`embed`: a sentence-transformers checkpoint, or a bare encoder with mean pooling."""

from typing import TYPE_CHECKING, Any

import numpy as np

from slipway.wire import Floats
from slipway_build.source import Source
from slipway_build.tasks import Checkpoint, Comparison
from slipway_build.text import detect, samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "1 - cosine"
LIMIT = 0.001
OPTIONS = samples.OPTIONS
BUNDLED_SAMPLES = samples.BUNDLED_TEXTS

read_samples = samples.read_texts
load_test_calls = samples.load_test_calls


def matches(source: Source) -> bool:
    if kind := detect.declared_kind(source):
        return kind == "SentenceTransformer"
    return not detect.is_gliner2(source) and any(
        name.endswith(("ForMaskedLM", "ForPreTraining"))
        or (name.endswith("Model") and not name.endswith("LMHeadModel"))
        for name in source.architectures()
    )


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.text.embedder import Embedder

    return Embedder(source, recipe)


def compare(answer: Floats, expected: list[Any], limit: float) -> Comparison:
    found, wanted = answer.astype(np.float64), np.array(expected)
    if found.shape != wanted.shape:
        return Comparison(np.ones(len(wanted)), f"the shape is {found.shape}, not {wanted.shape}")
    found_norms, wanted_norms = np.linalg.norm(found, axis=1), np.linalg.norm(wanted, axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = 1 - (found * wanted).sum(axis=1) / (found_norms * wanted_norms)
        stretch = np.abs(found_norms / wanted_norms - 1).max()
    # A cosine cannot see a missing normalisation. A vector may be off along itself by as much as
    # the limit lets it be off sideways.
    is_stretched = stretch > np.sqrt(2 * limit)
    return Comparison(
        errors, f"a vector's length is off by {stretch:.0%}" if is_stretched else None
    )
