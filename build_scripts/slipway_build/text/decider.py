"""What GLiNER2 and NLI checkpoints share in a build: their samples are texts with tasks."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch

from slipway import InvalidRequest, SlipwayError, schema
from slipway.schema import Question
from slipway.wire import Request
from slipway_backend.tasks.decide import Settings
from slipway_backend.text.tokenizing import Item, Tokenizer
from slipway_build.gate import Probe
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Workload, decide
from slipway_build.tasks.decide import Case
from slipway_build.text.checkpoint import TextCheckpoint
from slipway_build.text.samples import excerpts

# Bundled texts in the gate, times parameters. The reference takes a second a text on a large model.
_GATED = 48 * 300_000_000
_FEWEST_GATED = 24
_TEXTS_ALONE = 4
_TINY = 1e-30


class Decider(TextCheckpoint):
    task = decide
    # About how many times the model reads each text.
    passes = 1

    def __init__(self, source: Source, recipe: Recipe, model: Any, tokenizer: Any) -> None:
        super().__init__(source, recipe, model, tokenizer)
        settings = Settings(**self.settings())
        definition = tokenizer.backend_tokenizer.to_str().encode()
        self._reader = settings.reader(Tokenizer(definition, settings.tokenizer))
        self._spare = list(filter(self._is_readable, decide.bundled_tasks()))
        if not self._spare:
            raise SlipwayError(f"max_tokens is {self.max_tokens}, too few for a task and a text.")
        for text, tasks in [*self._own.gate, *self._own.calibration] if self._own else []:
            try:
                self._read("", tasks or self._spare[0])
            except InvalidRequest as error:
                raise SlipwayError(f"The sample that starts {text[:40]!r}: {error}") from None
        count = max(_FEWEST_GATED, _GATED // (self.parameters * self.passes))
        gated = self._bundled.gate
        self._bundled = replace(self._bundled, gate=gated[:: max(1, len(gated) // count)])
        self._answer = cache(self._answer_one)

    @abstractmethod
    def probabilities(self, text: str, questions: Sequence[Question]) -> dict[str, Any]:
        """The reference's, by task and label, with the text cut to the limit."""

    def answer(self, arguments: Arguments) -> list[Any]:
        tasks = schema.to_json(schema.parse(arguments["tasks"]))
        return [self._answer(text, tasks) for text in arguments["texts"]]

    def _answer_one(self, text: str, tasks: bytes) -> dict[str, Any]:
        return self.probabilities(text, schema.parse(schema.from_json(tasks)))

    def probes(self, samples: Sequence[Case], origin: str) -> list[Probe]:
        cases = decide.with_tasks(samples, self._spare)
        texts = [case.text for case in cases]
        # Cut loose from their texts, many have no clear answer, and there errors show most.
        unclear = excerpts(texts, max(1, len(texts) // 3))
        vague = [Case(text, case.tasks) for text, case in zip(unclear, cases, strict=False)]
        edges, tasks = self.edge_texts(texts), self._spare[0]
        mixed = [*cases, *vague, *(Case(text, tasks) for text in edges.values())]
        close = decide.by_tasks(filter(None, map(self._close_call, cases)))
        few = cases[:: max(1, len(cases) // _TEXTS_ALONE)]
        return [
            *(self.probe(f"{origin} in a mixed batch", **call) for call in decide.by_tasks(mixed)),
            *(self.probe(f"close calls made of {origin}", **call) for call in close),
            *(self.probe(f"{name} alone", texts=[t], tasks=tasks) for name, t in edges.items()),
            *(self.probe(f"one of {origin} alone", texts=[t], tasks=own) for t, own in few),
        ]

    def _close_call(self, case: Case) -> Case | None:
        """A choice between the two labels that the reference scores most alike.

        A probability near 0 or 1 hides all but gross errors, and a good model gives few others.
        """
        with torch.inference_mode():
            (answer,) = self.answer({"texts": [case.text], "tasks": case.tasks})
        pairs = [
            (math.log(max(high, _TINY) / max(low, _TINY)), question, [one, other])
            for question in schema.parse(case.tasks)
            for (one, low), (other, high) in pairwise(
                sorted(answer[question.name].items(), key=itemgetter(1))
            )
        ]
        if not pairs:
            return None
        _, question, labels = min(pairs, key=itemgetter(0))
        choice = replace(question, labels=labels, multi_label=False, activation="softmax")
        return Case(case.text, schema.from_json(schema.to_json([choice])))

    def items(self, samples: Sequence[Case]) -> list[Item]:
        cases = decide.with_tasks(samples, self._spare)
        return [item for text, tasks in cases for item in self._read(text, tasks)]

    def example_items(self) -> list[Item]:
        return [self._read(text, self._spare[0])[0] for text in ("one two three four", "five")]

    def timed_calls(self, samples: Sequence[Case], items: int) -> Workload:
        some = samples[:: -(-len(samples) * self.passes // items)]
        return Workload(decide.by_tasks(decide.with_tasks(some, self._spare)), len(some))

    def _read(self, text: str, tasks: object) -> list[Item]:
        return self._reader.items(Request({}, {"truncate": True}), [text], schema.parse(tasks))

    def _is_readable(self, tasks: dict[str, Any]) -> bool:
        try:
            return bool(self._read("", tasks))
        except InvalidRequest:
            return False
