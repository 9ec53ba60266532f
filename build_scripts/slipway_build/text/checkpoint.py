"""What every text checkpoint does in a build, whatever its head."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from slipway.errors import SlipwayError
from slipway_backend.engines import ENGINES
from slipway_backend.text import batcher
from slipway_backend.text.packing import Layout, tile_tensors
from slipway_backend.text.scheduler import EXACT_GRAPH, MAIN_GRAPH
from slipway_backend.text.tokenizing import TOKENIZER_FILE, Item, TokenizerSettings
from slipway_build.gate import Probe
from slipway_build.graphs import word_table
from slipway_build.graphs.encoder import Tile, with_fused_attention
from slipway_build.graphs.export import export
from slipway_build.graphs.families import family_of
from slipway_build.graphs.files import save
from slipway_build.graphs.tracing import Trace
from slipway_build.int8 import planning
from slipway_build.int8.rewriting import rewrite
from slipway_build.progress import step
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import (
    Arguments,
    Choice,
    Evidence,
    Limits,
    Sample,
    Samples,
    Variant,
    Workload,
)
from slipway_build.text import bf16, calibration, length_limit
from slipway_build.text.samples import text_calls
from slipway_build.text.tile_shapes import tile_profiles

_GRAPH = "encoder.onnx"
_INT8_GRAPH = "encoder.int8.onnx"
_AXES = {
    **{name: {0: "rows", 1: "width"} for name in Tile._fields},
    "spans": {0: "texts"},
    "markers": {0: "rows", 1: "slots"},
}
_DEFAULT_QUEUE_TOKENS = 1 << 17
_GPU_TILES = {"tile_tokens": 4096}
# For CUDA graphs. Padding costs a card less than the search for a better width costs Python.
_RECORDED_TILES = {"bucketed": True, "width_step": 32, "widest_tried": 0, "run_cost": 2048}
# From this size, outside the word table, one text keeps several cores busy, and a second copy of
# the weights is too much memory.
_HEAVY_PARAMETERS = 200_000_000
# Its tokens cost so much that padding matters more than attention's kernels or a run's overhead.
_HEAVY_TILES = {"tile_tokens": 512, "width_step": 8, "run_cost": 24, "widest_tried": 192}
_HEAVY_STREAM_THREADS = 4
_HEAVY_QUEUE_TOKENS = 1 << 15
_TEXTS_ALONE = 6
_BORDERLINE = 48
# The rest is left for bf16 around the products, and for inputs harder than calibration's.
_INT8_SHARE_OF_LIMIT = 0.5
# Items times parameters in a candidate's timing: 256 texts for a model of MiniLM's size.
_WORKLOAD = 256 * 11_000_000


class TextCheckpoint(ABC):
    reference: str
    # The task's module in slipway_build.tasks.
    task: Any

    def __init__(self, source: Source, recipe: Recipe, model: Any, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise SlipwayError(f"{source.label} has no tokenizer that `tokenizers` can run.")
        # Without its file, `transformers` makes one of special tokens, and all words are unknown.
        if tokenizer.get_vocab().keys() <= {
            *tokenizer.all_special_tokens,
            *tokenizer.get_added_vocab(),
        }:
            raise SlipwayError(f"{source.label} lacks its tokenizer's vocabulary (tokenizer.json).")
        self.model, self.tokenizer = model, tokenizer
        self.max_tokens = length_limit.max_tokens(source, recipe, model, tokenizer)
        tokenizer.model_max_length = self.max_tokens  # so the reference truncates as we do
        self.limit: float = recipe.tolerance or self.task.LIMIT
        self._bundled = Samples.split(self.task.read_samples(self.task.BUNDLED_SAMPLES))
        own = (
            self.task.read_samples(Path(recipe.samples), recipe.column) if recipe.samples else None
        )
        self._own = Samples.split(own) if own else None
        self.parameters: int = model.num_parameters(exclude_embeddings=True)
        self._is_heavy = self.parameters >= _HEAVY_PARAMETERS
        self._on_gpu = recipe.gpu is not None
        self._wants_int8 = recipe.precision == "int8"
        # Elsewhere, word vectors would have to be copied to another process or to the card.
        self._lifts_word_table = not self._on_gpu and not recipe.is_split
        is_slow = self._is_heavy and not self._on_gpu
        usual_queue = _HEAVY_QUEUE_TOKENS if is_slow else _DEFAULT_QUEUE_TOKENS
        self._queue_tokens = recipe.queue_tokens or usual_queue
        family = family_of(model.config)
        self.graph = f"{'tuned' if family else 'stock'} {model.config.model_type}"
        follow_pad = bool(family and family.positions_follow_pad)
        self._layout = Layout(
            packed=family is not None,
            pad_id=model.config.pad_token_id if follow_pad else tokenizer.pad_token_id or 0,
            max_width=self.max_tokens,
            positions_follow_pad=follow_pad,
        )
        if self._on_gpu or self._is_heavy:
            self._layout = self._layout.model_copy(
                update=_GPU_TILES if self._on_gpu else _HEAVY_TILES
            )

    @abstractmethod
    def module(self) -> torch.nn.Module:
        """The graph, from a `Tile` to one row a text."""

    @abstractmethod
    def int8_target(self) -> tuple[torch.nn.Module, planning.Distance]:
        """A graph on the same layers, and the error in the gate's metric that a change implies."""

    @abstractmethod
    def answer(self, arguments: Arguments) -> list[Any]:
        """The reference's answer to a call, each text run alone."""

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    def shared_settings(self, output_size: int) -> dict[str, Any]:
        tokenizer = TokenizerSettings(
            max_tokens=self.max_tokens,
            truncation_side=self.tokenizer.truncation_side,
            token_types="token_type_ids" in self.tokenizer.model_input_names,
            special_ids=sorted({*self.tokenizer.all_special_ids} - {self.tokenizer.unk_token_id}),
        )
        return {
            "tokenizer": tokenizer,
            "layout": self._layout,
            "output_size": output_size,
            "queue_tokens": self._queue_tokens,
        }

    def notes(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        # onnxscript's global rules keep the last graph that they saw, and so these tensors.
        for weights in self.model.parameters():
            weights.data = torch.empty(0)

    def evidence(self) -> Evidence:
        stored = self.probes(self._bundled.gate, "bundled samples")
        own = self.probes(self._own.gate, "your samples") if self._own else []
        return Evidence(stored + own, stored)

    def sample_probes(self) -> list[Probe]:
        assert self._own
        return self.probes(self._own.gate + self._own.calibration, "your samples")

    def probe(self, label: str, **arguments: Any) -> Probe:
        arguments["truncate"] = True
        with torch.inference_mode():
            return Probe(label=label, arguments=arguments, expected=self.answer(arguments))

    def probes(self, samples: Sequence[Sample], origin: str) -> list[Probe]:
        edges = self.edge_texts(samples)
        few = samples[:: max(1, len(samples) // _TEXTS_ALONE)]
        return [
            self.probe(f"{origin} in a mixed batch", texts=[*samples, *edges.values()]),
            *(self.probe(f"{label} alone", texts=[text]) for label, text in edges.items()),
            *(self.probe(f"one of {origin} alone", texts=[text]) for text in few),
        ]

    def edge_texts(self, texts: Sequence[str]) -> dict[str, str]:
        # Every word is at least one token, so this one is cut to the longest that can be served.
        words = " ".join(["text", *reversed(texts)]).split()
        longest = " ".join(words[i % len(words)] for i in range(self.max_tokens + 8))
        specials = " and ".join(self.tokenizer.all_special_tokens[:8])
        return {
            "the empty text": "",
            "the longest text": longest,
            "a text with stray spaces and a NUL": "  Padded\x00 with\tspace. \n",
            "a text that spells special tokens": f"The markers are {specials}, as written.",
        }

    def borderline[T](
        self, samples: Sequence[T], probability_of: Callable[[T], Iterable[float]]
    ) -> list[T]:
        """The samples on which the reference is least sure.

        A probability near 0 or 1 hides all but gross errors, and most samples have one.
        """
        with torch.inference_mode():
            doubt = [max(p * (1 - p) for p in probability_of(sample)) for sample in samples]
        order = sorted(range(len(samples)), key=doubt.__getitem__, reverse=True)
        return [samples[index] for index in order[:_BORDERLINE]]

    def items(self, samples: Sequence[Sample]) -> list[Item]:
        """The samples as the model reads them."""
        return list(map(self.item, samples))

    def example_items(self) -> list[Item]:
        """A longer and a shorter one, to trace the graph on."""
        return [self.item("one two three four five six"), self.item("seven")]

    def workload(self) -> Workload:
        items = min(256, max(8, _WORKLOAD // self.parameters))
        return self.timed_calls((self._own or self._bundled).gate, items)

    def timed_calls(self, samples: Sequence[Sample], items: int) -> Workload:
        evenly_spread = samples[:: -(-len(samples) // items)]
        return Workload(text_calls(evenly_spread, items), items)

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        traced = [choice for choice in choices if "traced" in ENGINES[choice.engine].reads]
        others = [choice for choice in choices if choice not in traced]
        variants = self._export_onnx(folder, others) if others else {}
        return variants | (self._trace(folder, traced) if traced else {})

    def _trace(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        layout = self._layout.model_copy(update=_RECORDED_TILES if self._on_gpu else {})
        shared = Variant(
            {},
            {},
            [self.write_tokenizer(folder)],
            {MAIN_GRAPH: Limits([])},
            narrowest_stream=_HEAVY_STREAM_THREADS if self._is_heavy and not self._on_gpu else 1,
            settings={"layout": layout.model_dump()},
        )
        with step(f"Tracing the {self.graph} graph"):
            try:
                module = with_fused_attention(self.module())
                trace = Trace(module, self._example(), _AXES, batcher.OUTPUT)
            except SlipwayError as error:
                return dict.fromkeys(choices, str(error))
            files = {own: trace.write(folder, MAIN_GRAPH, own.precision) for own in choices}
        return {own: replace(shared, graphs={MAIN_GRAPH: file}) for own, file in files.items()}

    def _export_onnx(
        self, folder: Path, choices: Collection[Choice]
    ) -> dict[Choice, Variant | str]:
        assets = [self.write_tokenizer(folder)]
        with step(f"Exporting the {self.graph} graph"):
            model = export(self.module(), self._example(), _AXES, batcher.OUTPUT)
            table = folder / batcher.WORD_TABLE_FILE
            if self._lifts_word_table and word_table.lift(
                model.graph, "token_ids", batcher.WORD_VECTORS, table
            ):
                assets.append(table.name)
            save(model, folder / _GRAPH)
        limits = dict.fromkeys((MAIN_GRAPH, EXACT_GRAPH), Limits(tile_profiles(self._layout)))
        plain = {MAIN_GRAPH: _GRAPH}
        full = Variant(plain, plain, assets, limits, gains_from_width=True)
        if self._is_heavy and not self._on_gpu:
            full = replace(full, gains_from_width=False, narrowest_stream=_HEAVY_STREAM_THREADS)
        variants: dict[str, Variant | str] = {}
        precisions = {choice.precision for choice in choices}
        if "bf16" in precisions and not self._on_gpu:
            variants["bf16"] = bf16.variant(folder, full, halve_file=self._is_heavy)
        if "int8" in precisions:
            variants["int8"] = self._int8(folder, full)
        return {choice: variants.get(choice.precision, full) for choice in choices}

    def write_tokenizer(self, folder: Path) -> str:
        (folder / TOKENIZER_FILE).write_text(self.tokenizer.backend_tokenizer.to_str(), "utf-8")
        return TOKENIZER_FILE

    def _int8(self, folder: Path, full: Variant) -> Variant | str:
        if self._is_heavy and not self._wants_int8:
            return "not tried: a model this large is calibrated only with --precision int8"
        with step("Calibrating int8"):
            own = self._own.calibration if self._own else []
            plan = self._plan_int8(own + self._bundled.calibration)
            if not plan or not rewrite(folder / _GRAPH, plan, folder / _INT8_GRAPH):
                return "calibration found no layer that stays within the limit"
        graphs = {MAIN_GRAPH: _INT8_GRAPH, EXACT_GRAPH: _GRAPH}
        return replace(full, graphs=graphs, gains_from_width=False)

    def _plan_int8(self, samples: Sequence[Sample]) -> planning.Plan:
        module, distance = self.int8_target()
        vocabulary = sorted(
            {*self.tokenizer.get_vocab().values()} - {*self.tokenizer.all_special_ids}
        )
        known = self.items(samples)
        items = calibration.items(known, vocabulary, self.max_tokens, planning.token_budget(module))
        feeds = [self._tile([[item]], exact_width=len(item.token_ids)) for item in items]
        budget = _INT8_SHARE_OF_LIMIT * self.limit
        return planning.plan(
            module.eval(),
            feeds,
            lambda found, wanted: distance(found, wanted) / budget,
            static_only=self._on_gpu,
        )

    def item(self, *texts: str) -> Item:
        encoded = self.tokenizer(*texts, truncation=True)
        ids = encoded["input_ids"]
        return Item(ids, encoded.get("token_type_ids") or [0] * len(ids))

    def _tile(self, rows: list[list[Item]], exact_width: int | None = None) -> Tile:
        layout = self._layout.model_copy(update={"max_width": exact_width or sys.maxsize})
        return Tile(**{name: torch.tensor(a) for name, a in tile_tensors(rows, layout).items()})

    def _example(self) -> Tile:
        long, short = self.example_items()
        return self._tile(
            [[long], [short, short]] if self._layout.packed else [[long], [short], [short]]
        )
