"""An NLI checkpoint, with the `transformers` zero-shot pipeline as its reference."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from slipway.schema import Question
from slipway_backend.decide.entailment import Classes
from slipway_backend.tasks.decide import Settings
from slipway_build.graphs.heads import Scores, probability_error
from slipway_build.int8.planning import Distance
from slipway_build.loading import load_classifier
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.text.decider import Decider


class Nli(Decider):
    reference = f"transformers {transformers.__version__}"
    passes = 4

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._pipeline = load_classifier(source, transformers.ZeroShotClassificationPipeline)
        super().__init__(source, recipe, self._pipeline.model, self._pipeline.tokenizer)

    def module(self) -> torch.nn.Module:
        return Scores(self.model, torch.nn.Identity())

    def int8_target(self) -> tuple[torch.nn.Module, Distance]:
        return self.module(), probability_error

    def probabilities(self, text: str, questions: Sequence[Question]) -> dict[str, Any]:
        return {question.name: self._scores(text, question) for question in questions}

    def _scores(self, text: str, question: Question) -> dict[str, float]:
        meanings = [question.label_descriptions.get(label) or label for label in question.labels]
        options: dict[str, Any] = {"multi_label": question.activation == "sigmoid"}
        if question.prompt:
            # The pipeline formats it, so all braces but the label's are escaped.
            parts = (p.replace("{", "{{").replace("}", "}}") for p in question.prompt.split("{}"))
            options["hypothesis_template"] = "{}".join(parts)
        # Nested, since the pipeline takes a bare empty text for no text at all.
        (result,) = self._pipeline([[text]], candidate_labels=meanings, **options)
        scores = dict(zip(result["labels"], result["scores"], strict=True))
        return dict(zip(question.labels, map(scores.__getitem__, meanings), strict=True))

    def settings(self) -> dict[str, Any]:
        count, entailment = self.model.config.num_labels, self._pipeline.entailment_id
        # The pipeline's rule, whatever the other labels are called.
        classes = Classes(entailment=entailment, contradiction=0 if entailment else count - 1)
        return Settings(**self.shared_settings(count), method=classes).model_dump()
