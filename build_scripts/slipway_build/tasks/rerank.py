"""`rerank`: a cross-encoder with one score for a query and a document."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway import Client, Ranked
from slipway_build import inputs
from slipway_build.source import Source
from slipway_build.tasks import SAMPLES_FOLDER, Arguments, Checkpoint, Comparison
from slipway_build.text import detect, samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "probability error"
LIMIT = 0.02
OPTIONS = samples.OPTIONS
BUNDLED_SAMPLES = SAMPLES_FOLDER / "queries.jsonl"
# An order is clear-cut when logits differ by this many limits: 0.25 by default. Probabilities
# would not do, since most of a ranker's lie within the limit of 0 or 1.
_CLEAR_GAP_IN_LIMITS = 12.5


class Search(NamedTuple):
    query: str
    documents: list[str]


class Expected(NamedTuple):
    score: float
    # Whether the checkpoint's scores are probabilities already, not logits.
    is_probability: bool


def matches(source: Source) -> bool:
    return detect.classifier_labels(source) == 1


def read_samples(path: Path, column: str | None = None) -> list[Search]:
    """A row has a list of documents, or one document. Rows of one are joined by their query."""
    key = column or "documents"

    def pair(row: inputs.Row) -> tuple[str, str | list[str]]:
        documents = row.texts if isinstance(row.get(key), list) else row.text
        return row.text("query"), documents(key)

    searches, joined = [], dict[str, list[str]]()
    for query, found in samples.read(path, [key, "query"], pair):
        if isinstance(found, list):
            searches.append(Search(query, found))
        else:
            joined.setdefault(query, []).append(found)
    return searches + [Search(*search) for search in joined.items()]


def calls(searches: Sequence[Search], items: int) -> list[Arguments]:
    """Each query with its own documents, then with those that follow them."""
    documents = [document for search in searches for document in search.documents]
    starts = np.cumsum([0, *(len(search.documents) for search in searches)])
    return [
        {"query": search.query, "documents": samples.cycled(documents, i, items), "truncate": True}
        for search, i in zip(searches, starts[:-1], strict=True)
    ]


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    return calls(read_samples(path or BUNDLED_SAMPLES, column), items)


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.text.ranker import Ranker

    return Ranker(source, recipe)


def compare(answer: list[Ranked], expected: list[Expected], limit: float) -> Comparison:
    order = [ranked.index for ranked in answer]
    wanted_scores, is_probability = zip(*(expected[index] for index in order), strict=True)
    found = _logits([ranked.score for ranked in answer], is_probability[0])
    wanted = _logits(wanted_scores, is_probability[0])
    errors = np.abs(np.tanh(found / 2) - np.tanh(wanted / 2)) / 2  # the gap between the sigmoids
    # In our order, no document may be clearly better than one before it.
    climb = (wanted - np.minimum.accumulate(wanted)).max()
    is_swapped = climb > _CLEAR_GAP_IN_LIMITS * limit
    failure = f"two documents {climb:.2f} logits apart changed places" if is_swapped else None
    return Comparison(errors, failure)


def _logits(scores: Sequence[float], is_probability: bool) -> NDArray[np.float64]:
    values = np.array(scores, np.float64)
    if not is_probability:
        return values
    values = values.clip(1e-6, 1 - 1e-6)  # nearer to 1 than this, fp32 cannot tell them apart
    return np.asarray(np.log(values / (1 - values)))
