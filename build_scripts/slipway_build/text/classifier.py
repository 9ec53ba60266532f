"""A sequence classifier, with the `transformers` pipeline as its reference."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from slipway.errors import SlipwayError
from slipway_backend.tasks.classify import Settings
from slipway_build.gate import Probe
from slipway_build.graphs.heads import Scores, probability_error
from slipway_build.int8.planning import Distance
from slipway_build.loading import load_classifier, loading
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Arguments, classify
from slipway_build.text.checkpoint import TextCheckpoint
from slipway_build.text.samples import EXCERPTS, excerpts


class Classifier(TextCheckpoint):
    reference = f"transformers {transformers.__version__}"
    task = classify

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._pipeline = load_classifier(source, transformers.TextClassificationPipeline)
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        with loading(source):
            config = model.config
            self._labels = [config.id2label[index] for index in range(config.num_labels)]
        if config.problem_type == "regression":
            raise SlipwayError(f"{source.label} is a regression model: it gives no probabilities.")
        if len(set(self._labels)) < len(self._labels):
            raise SlipwayError(f"{source.label} repeats a label's name in id2label of config.json.")
        self._multi_label = (
            config.problem_type == "multi_label_classification" or config.num_labels == 1
        )
        super().__init__(source, recipe, model, tokenizer)

    def module(self) -> torch.nn.Module:
        return Scores(self.model, torch.nn.Sigmoid() if self._multi_label else torch.nn.Softmax(-1))

    def int8_target(self) -> tuple[torch.nn.Module, Distance]:
        return Scores(self.model, torch.nn.Identity()), probability_error

    def answer(self, arguments: Arguments) -> list[Any]:
        results: Any = self._pipeline(arguments["texts"], top_k=None, truncation=True)
        return [{entry["label"]: entry["score"] for entry in result} for result in results]

    def probes(self, samples: Sequence[str], origin: str) -> list[Probe]:
        unsure = self.borderline(
            excerpts(samples, EXCERPTS), lambda text: self.answer({"texts": [text]})[0].values()
        )
        borderline = self.probe(f"borderline excerpts of {origin}", texts=unsure)
        return [*super().probes(samples, origin), borderline]

    def settings(self) -> dict[str, Any]:
        shared = self.shared_settings(len(self._labels))
        return Settings(**shared, labels=self._labels, multi_label=self._multi_label).model_dump()
