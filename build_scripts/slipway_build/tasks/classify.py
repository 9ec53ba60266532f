"""`classify`: a `transformers` sequence classifier, single- or multi-label."""

from typing import TYPE_CHECKING

import numpy as np

from slipway import Decision
from slipway_build.source import Source
from slipway_build.tasks import Checkpoint, Comparison
from slipway_build.text import detect, samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "probability error"
LIMIT = 0.02
OPTIONS = samples.OPTIONS
BUNDLED_SAMPLES = samples.BUNDLED_TEXTS

read_samples = samples.read_texts
load_test_calls = samples.load_test_calls


def matches(source: Source) -> bool:
    return detect.classifier_labels(source) > 1 and not detect.is_nli(source)


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.text.classifier import Classifier

    return Classifier(source, recipe)


def compare(answer: list[Decision], expected: list[dict[str, float]], limit: float) -> Comparison:
    errors, failure = [], None
    for decision, wanted in zip(answer, expected, strict=True):
        if decision.scores.keys() != wanted.keys():
            return Comparison(np.ones(len(expected)), "the labels are not the checkpoint's")
        errors.append(np.max([abs(decision.scores[label] - p) for label, p in wanted.items()]))
        best = max(wanted, key=wanted.__getitem__)
        # A choice is clear-cut when it leads by more than the limit.
        if wanted[best] - wanted[decision.label] > limit:
            failure = f"it chose {decision.label!r} where the reference clearly chose {best!r}"
    return Comparison(np.array(errors), failure)
