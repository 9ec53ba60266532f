"""A GLiNER2 checkpoint, span or boundary, with the `gliner2` package as its reference."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import gliner2
import numpy as np
import torch

from slipway import SlipwayError
from slipway.schema import Question
from slipway_backend.decide import windows
from slipway_backend.decide.prompt import Markers
from slipway_backend.engines import ENGINES
from slipway_backend.tasks.decide import Settings
from slipway_backend.text.batcher import WORD_TABLE_FILE
from slipway_backend.text.tokenizing import TOKENIZER_FILE
from slipway_build.graphs import window
from slipway_build.graphs.deberta import DebertaEncoder
from slipway_build.graphs.heads import LabelScores, probability_error
from slipway_build.int8.planning import Distance
from slipway_build.loading import loading
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Choice, Limits, Variant
from slipway_build.text.decider import Decider

_ENCODER_CONFIG = "encoder_config/config.json"
MARKER_NAMES = {
    "task": "[P]",
    "label": "[L]",
    "description": "[DESCRIPTION]",
    "example": "[EXAMPLE]",
    "output": "[OUTPUT]",
    "between_tasks": "[SEP_STRUCT]",
    "before_text": "[SEP_TEXT]",
}


class Gliner(Decider):
    reference = f"gliner2 {gliner2.__version__}"

    def __init__(self, source: Source, recipe: Recipe) -> None:
        _check_files(source)
        logging.getLogger("gliner2").setLevel(logging.ERROR)
        with loading(source):
            self._library = gliner2.AutoExtractor.from_pretrained(
                str(source.folder), attention_backend="standard"
            ).eval()
        self._has_windows = bool(recipe.engine and ENGINES[recipe.engine].reads == ("windows",))
        super().__init__(source, recipe, self._library.encoder, self._library.processor.tokenizer)
        if self._has_windows:
            if self.max_tokens > max(windows.SIZES):
                raise SlipwayError(
                    f"The widest window holds {max(windows.SIZES)} tokens, not {self.max_tokens}. "
                    "Lower --max-tokens."
                )
            self.graph = f"fixed-window {self.model.config.model_type}"
            self._layout = self._layout.model_copy(update={"packed": False, "tile_tokens": 1})

    def module(self) -> LabelScores:
        boundary = getattr(self._library, "boundary_settings", None)
        temperature = boundary.classification_temperature if boundary else 1.0
        return LabelScores(self.model, self._library.classifier, temperature)

    def int8_target(self) -> tuple[torch.nn.Module, Distance]:
        return self.module(), probability_error

    def probabilities(self, text: str, questions: Sequence[Question]) -> dict[str, Any]:
        library, asked = self._library, self._library.create_schema()
        for question in questions:
            asked.classification(
                question.name,
                question.labels,
                # The model reads neither of these two, and with them every label is returned.
                multi_label=True,
                cls_threshold=0,
                class_act=question.activation,
                prompt=question.prompt,
                label_descriptions=question.label_descriptions,
                examples=question.examples,
            )
        # The library cuts only between words. Past the limit, it gets the states of the cut ids.
        states, words = None, self.max_tokens
        ids = library.processor.transform_record(text, asked, words).input_ids
        if (excess := len(ids) - self.max_tokens) > 0:
            (kept,) = self.model(torch.tensor([ids[: self.max_tokens]])).last_hidden_state
            states = [torch.nn.functional.pad(kept, (0, 0, 0, excess))]
        (result,) = library.batch_extract(
            [text], asked, format_results=False, max_len=words, hidden_states=states
        )
        return {question.name: dict(result[question.name]) for question in questions}

    def settings(self) -> dict[str, Any]:
        ids = {
            role: self.tokenizer.convert_tokens_to_ids(name) for role, name in MARKER_NAMES.items()
        }
        return Settings(
            **self.shared_settings(1), method=Markers(**ids), has_windows=self._has_windows
        ).model_dump()

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        if not self._has_windows:
            return super().export(folder, choices)
        module = self.module()
        if not isinstance(module.encoder, DebertaEncoder):
            return dict.fromkeys(choices, "fixed windows need a DeBERTa-v3 encoder")
        np.save(folder / WORD_TABLE_FILE, module.encoder.words.weight.detach().numpy())
        widest = min(size for size in windows.SIZES if size >= self.max_tokens)
        files = {size: f"{windows.role(size)}.tflite" for size in windows.SIZES if size <= widest}
        window.write(module, folder, files)
        graphs = {windows.role(size): file for size, file in files.items()}
        assets = [self.write_tokenizer(folder), WORD_TABLE_FILE]
        limits = dict.fromkeys(graphs, Limits([]))
        variant = Variant(graphs, {}, assets, limits, narrowest_stream=window.NARROWEST_STREAM)
        return dict.fromkeys(choices, variant)


def _check_files(source: Source) -> None:
    if not source.has("model.safetensors") and not source.has("pytorch_model.bin"):
        raise SlipwayError(f"{source.label} lacks its weights (model.safetensors).")
    if source.has(TOKENIZER_FILE):
        source.json(TOKENIZER_FILE)  # for an error that names the file
    # The library would trust the encoder's own code, and offer to run the tokenizer's.
    for name in (_ENCODER_CONFIG, "tokenizer_config.json"):
        settings = source.json(name)
        if isinstance(settings, dict) and "auto_map" in settings:
            raise SlipwayError(
                f"{name} of {source.label} names code of its own, under auto_map. Slipway runs no "
                "checkpoint's code."
            )
