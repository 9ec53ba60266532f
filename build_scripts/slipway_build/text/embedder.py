"""An embedding checkpoint, with sentence-transformers as its reference."""

from collections.abc import Sequence
from typing import Any

import sentence_transformers
import torch
from sentence_transformers.sentence_transformer import modules

from slipway.errors import SlipwayError
from slipway_backend.tasks.embed import Prompt, Settings
from slipway_build.gate import Probe
from slipway_build.graphs.heads import Embedding
from slipway_build.int8.planning import Distance
from slipway_build.loading import MODEL_OPTIONS, check_weights, loading
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Arguments, embed
from slipway_build.text import detect
from slipway_build.text.checkpoint import TextCheckpoint

_AFTER_POOLING = (modules.Dense, modules.Dropout, modules.LayerNorm, modules.Normalize)
_TEXTS_A_PROMPT = 24


class Embedder(TextCheckpoint):
    reference = f"sentence-transformers {sentence_transformers.__version__}"
    task = embed

    def __init__(self, source: Source, recipe: Recipe) -> None:
        if (kind := detect.declared_kind(source)) not in (None, "SentenceTransformer"):
            raise SlipwayError(f"{source.label} is a {kind}, not a dense embedding model.")
        with loading(source):
            self._library: Any = sentence_transformers.SentenceTransformer(
                str(source.folder), device="cpu", model_kwargs=dict(MODEL_OPTIONS)
            ).eval()
        encoder, *rest = self._library
        if not (
            isinstance(encoder, modules.Transformer)
            and rest
            and isinstance(rest[0], modules.Pooling)
            and all(isinstance(module, _AFTER_POOLING) for module in rest[1:])
        ):
            found = ", ".join(type(module).__name__ for module in self._library)
            later = ", ".join(kind.__name__ for kind in _AFTER_POOLING)
            raise SlipwayError(
                f"{source.label} has the modules {found}. Slipway serves a Transformer, then "
                f"Pooling, then any of {later}."
            )
        # The library makes up empty "query" and "document" prompts for a checkpoint that has none.
        # Accepting those names would suggest that a prefix had been applied.
        prompts: Any = self._library.prompts
        self._prompts: dict[str, str] = prompts if any(prompts.values()) else {}
        self._pooling: Any = rest[0]
        self._later = rest[1:]
        self._size: Any = self._library.get_embedding_dimension()
        check_weights(source, encoder.auto_model, unused=("pooler.",))
        super().__init__(source, recipe, encoder.auto_model, encoder.tokenizer)

    def module(self) -> torch.nn.Module:
        modes = self._pooling.pooling_mode
        return Embedding(
            self.model, [modes] if isinstance(modes, str) else modes, self._later, self._size
        )

    def int8_target(self) -> tuple[torch.nn.Module, Distance]:
        return self.module(), lambda found, wanted: 1 - torch.cosine_similarity(found, wanted)

    def answer(self, arguments: Arguments) -> list[Any]:
        vectors = self._library.encode(
            arguments["texts"],
            prompt_name=arguments.get("prompt"),
            batch_size=1,
            show_progress_bar=False,
        )
        return list(vectors.astype(float).round(8).tolist())

    def probes(self, samples: Sequence[str], origin: str) -> list[Probe]:
        some = [
            *samples[:: -(-len(samples) // _TEXTS_A_PROMPT)],
            *self.edge_texts(samples).values(),
        ]
        return super().probes(samples, origin) + [
            self.probe(f"{origin} with the prompt {name!r}", texts=some, prompt=name)
            for name, text in self._prompts.items()
            if text
        ]

    def settings(self) -> dict[str, Any]:
        return Settings(
            **self.shared_settings(self._size),
            prompts={name: self._prompt(text) for name, text in self._prompts.items()},
            default_prompt=self._library.default_prompt_name if self._prompts else None,
        ).model_dump()

    def _prompt(self, text: str) -> Prompt:
        if self._pooling.include_prompt or not text:
            return Prompt(text=text)
        features = self._library.preprocess([""], prompt=text)
        return Prompt(text=text, unpooled_tokens=int(features["prompt_length"]))
