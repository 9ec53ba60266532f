"""`decide`: each text's probabilities over labels that come with the request."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway import schema
from slipway.schema import Question
from slipway.wire import Floats, Request, Tensors
from slipway_backend.decide import windows
from slipway_backend.decide.entailment import Classes, EntailmentReader
from slipway_backend.decide.prompt import Markers, PromptReader
from slipway_backend.tasks import Resources
from slipway_backend.text.scheduler import MAIN_GRAPH
from slipway_backend.text.task import EncoderSettings, Reading, TextTask
from slipway_backend.text.tokenizing import Tokenizer, read_texts

Reader = PromptReader | EntailmentReader


class Settings(EncoderSettings):
    # A GLiNER2 checkpoint's markers, or an NLI checkpoint's classes.
    method: Markers | Classes
    has_windows: bool = False

    def reader(self, tokenizer: Tokenizer) -> Reader:
        if isinstance(self.method, Classes):
            return EntailmentReader(tokenizer, self.method)
        max_labels = windows.LABEL_SLOTS if self.has_windows else None
        return PromptReader(tokenizer, self.method, max_labels)


class Decide(TextTask[Settings]):
    def __init__(self, resources: Resources, settings: Settings) -> None:
        if settings.has_windows:
            resources = replace(resources, runners={MAIN_GRAPH: windows.Windows(resources.runners)})
        self.has_markers = isinstance(settings.method, Markers)
        super().__init__(resources, settings)
        self._reader = settings.reader(self.tokenizer)

    def read(self, request: Request) -> Reading:
        (written,) = request.inputs["tasks"]
        questions = schema.parse(schema.from_json(written))
        items = self._reader.items(request, read_texts(request, "texts"), questions)
        size = schema.label_count(questions) if self.has_markers else None
        return Reading(items, partial(self._respond, questions), size)

    def _respond(self, questions: Sequence[Question], rows: Floats) -> Tensors:
        ends = np.cumsum([len(question.labels) for question in questions])
        by_text = rows if self.has_markers else rows.reshape(-1, ends[-1], rows.shape[-1])
        by_task = zip(np.split(by_text, ends[:-1], axis=1), questions, strict=True)
        probabilities = [_probabilities(*self._reader.logits(*task)) for task in by_task]
        chosen = list(map(choose, questions, probabilities))
        return {"probabilities": np.hstack(probabilities), "chosen": np.hstack(chosen)}


def _probabilities(logits: Floats, are_rivals: bool) -> Floats:
    total = np.logaddexp.reduce(logits, 1, keepdims=True) if are_rivals else np.logaddexp(logits, 0)
    return np.asarray(np.exp(logits - total))


def choose(question: Question, probabilities: Floats) -> NDArray[Any]:
    """The likeliest label always; for a multi-label task, also those from its threshold."""
    ranks = np.argsort(-probabilities, axis=1, kind="stable").argsort(axis=1)
    if not question.multi_label:
        return np.asarray(ranks == 0)
    applies = (probabilities.astype(float) >= question.threshold) | (ranks == 0)
    return np.asarray(applies & (ranks < (question.top_k or len(question.labels))))


def load(resources: Resources) -> Decide:
    return Decide(resources, Settings(**resources.settings))
