"""A cross-encoder checkpoint, with sentence-transformers as its reference."""

import math
from collections.abc import Sequence
from typing import Any

import sentence_transformers
import torch

from slipway.errors import SlipwayError
from slipway_backend.tasks.rerank import Settings
from slipway_backend.text.tokenizing import Item
from slipway_build.gate import Probe
from slipway_build.graphs.heads import Scores, probability_error
from slipway_build.int8.planning import Distance
from slipway_build.loading import MODEL_OPTIONS, check_weights, loading
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Workload, rerank
from slipway_build.tasks.rerank import Expected, Search
from slipway_build.text import detect
from slipway_build.text.checkpoint import TextCheckpoint
from slipway_build.text.samples import EXCERPTS, excerpts

_TIMED_DOCUMENTS = 32


class Ranker(TextCheckpoint):
    reference = f"sentence-transformers {sentence_transformers.__version__}"
    task = rerank

    def __init__(self, source: Source, recipe: Recipe) -> None:
        if (labels := detect.classifier_labels(source)) != 1:
            raise SlipwayError(
                f"rerank needs a sequence classifier with one output; {source.label} has {labels}."
            )
        with loading(source):
            self._library: Any = sentence_transformers.CrossEncoder(
                str(source.folder), device="cpu", model_kwargs=dict(MODEL_OPTIONS)
            ).eval()
        if len(self._library) > 1:
            found = ", ".join(type(module).__name__ for module in self._library)
            raise SlipwayError(f"{source.label} has the modules {found}; rerank serves only one.")
        check_weights(source, self._library.model)
        super().__init__(source, recipe, self._library.model, self._library.tokenizer)

    def module(self) -> torch.nn.Module:
        return Scores(self.model, self._library.activation_fn)

    def int8_target(self) -> tuple[torch.nn.Module, Distance]:
        return Scores(self.model, torch.nn.Identity()), probability_error

    def answer(self, arguments: Arguments) -> list[Any]:
        pairs = [(arguments["query"], document) for document in arguments["documents"]]
        scores = self._library.predict(pairs, batch_size=1, show_progress_bar=False)
        is_probability = isinstance(self._library.activation_fn, torch.nn.Sigmoid)
        return [Expected(float(score), is_probability) for score in scores]

    def probes(self, samples: Sequence[Search], origin: str) -> list[Probe]:
        query, documents = samples[0]
        edges = self.edge_texts([text for search in samples for text in search.documents])
        each = -(-EXCERPTS // len(samples))
        pairs = [
            Search(q, [text]) for q, texts in samples[:EXCERPTS] for text in excerpts(texts, each)
        ]
        unsure = self.borderline(pairs, self._probabilities)
        return [
            *(self.probe(f"borderline excerpts of {origin}", **s._asdict()) for s in unsure),
            *(self.probe(origin, **search._asdict()) for search in samples),
            self.probe("a mixed batch", query=query, documents=[*documents, *edges.values()]),
            *(
                self.probe(f"{name} alone", query=text, documents=[text])
                for name, text in edges.items()
            ),
        ]

    def _probabilities(self, search: Search) -> list[float]:
        return [
            score if is_probability else (1 + math.tanh(score / 2)) / 2
            for score, is_probability in self.answer(search._asdict())
        ]

    def items(self, samples: Sequence[Search]) -> list[Item]:
        return [self.item(query, text) for query, documents in samples for text in documents]

    def timed_calls(self, samples: Sequence[Search], items: int) -> Workload:
        each = min(items, _TIMED_DOCUMENTS)
        calls = rerank.calls(samples, each)[: items // each]
        return Workload(calls, len(calls) * each)

    def settings(self) -> dict[str, Any]:
        prefix = self._library.prompts.get(self._library.default_prompt_name, "")
        return Settings(**self.shared_settings(1), query_prefix=prefix).model_dump()
