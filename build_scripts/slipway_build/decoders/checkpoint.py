"""What a language model does in a build."""

import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from slipway import sampling
from slipway.errors import InvalidRequest, SlipwayError
from slipway.sampling import Prompt
from slipway_backend.decoder.step import BLOCK
from slipway_backend.generate.prompts import compile_template
from slipway_backend.manifest import Precision
from slipway_backend.networks.weights_file import GROUP, SUFFIX
from slipway_backend.tasks.generate import GRAPH, MOST_LOGPROB_VALUES, TOKENIZER, Settings
from slipway_build.decoders import delegates, memory, mixing, reference, storage, weights
from slipway_build.decoders.stored import Stored
from slipway_build.gate import Probe
from slipway_build.loading import loading
from slipway_build.progress import step
from slipway_build.recipe import DEFAULT_QUEUE_REQUESTS, Recipe
from slipway_build.source import Source
from slipway_build.tasks import Choice, Evidence, Limits, Variant, Workload
from slipway_build.tasks.generate import LIMIT
from slipway_build.text import samples

DEFAULT_CACHE_MB = 1024
# The gate scores the last tokens of passages: half of them in chunks, and half a token a step.
_GATE_TOKENS, _SCORED, _PASSAGE = 2000, 125, 160
# One passage is long: past a window or LongRoPE's switch, where the reference can afford it.
_LONG, _LONGEST = 1024, 4500
_STORED_TOKENS = 16
# One stream takes all the cores: a step's time goes on reading weights, which its sequences share.
ALL_CORES = 1024
# Of the fp32 weights, at most: two candidates are loaded at once.
_COPIES = 2.5
_TIMED_CALLS, _TIMED_TOKENS = 4, 16


class Decoder:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._source, self._recipe, self.limit = source, recipe, recipe.tolerance or LIMIT
        self._blueprint = blueprint = delegates.read(source.config())
        self._files = [file for file in source.files() if file.suffix == SUFFIX]
        if not self._files:
            raise SlipwayError(f"{source.label} has no model*.safetensors. Save it in that format.")
        in_fp32 = 4 * Stored(self._files, blueprint.adapter).parameters
        memory.require(source.label, _COPIES * in_fp32 + memory.BESIDES)
        for _ in weights.convert(self._files, blueprint):  # refuses a misfit before the long steps
            pass
        self.reference, adapter = reference.name(blueprint), blueprint.adapter
        self.graph = f"{adapter.model_type} on the {adapter.family}"
        self._max_tokens = recipe.max_tokens or blueprint.architecture.max_positions
        if self._max_tokens > (most := blueprint.architecture.max_positions):
            raise SlipwayError(
                f"max_tokens is {self._max_tokens:,}; {source.label} has {most:,} positions."
            )
        self._tokenizer = _tokenizer(source)
        self._settings = self._read_settings()

    def evidence(self) -> Evidence:
        logits = self._load_reference()
        passages = self._passages(samples.read_texts(samples.BUNDLED_TEXTS))
        architecture = self._blueprint.architecture
        marks = [architecture.rotary.switch, *(layer.window for layer in architecture.layers)]
        longest = max(
            [_LONG, *(mark + _SCORED for mark in marks if mark and mark < _LONGEST - _SCORED)]
        )
        chats = self._chats(passages[0])
        gate = [
            self._probe(logits, "passages in chunks", [*passages[::2], *chats, passages[0][:1]]),
            self._probe(logits, "passages a token at a time", passages[1::2], stepwise=True),
            self._probe(logits, "a long passage", [self._cut("\n\n".join(passages * 3), longest)]),
        ]
        stored = [
            self._probe(logits, "short passages", [*passages[:3], *chats[:1]], _STORED_TOKENS)
        ]
        return Evidence(gate + self._own_probes(logits), stored)

    def sample_probes(self) -> list[Probe]:
        return self._own_probes(self._load_reference())

    def settings(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json")

    def notes(self) -> dict[str, str]:
        template = "with" if self._settings.chat_template else "without"
        cache = f"a cache of {self._settings.cache_mb:,} MiB"
        return {
            "Context": f"up to {self._max_tokens:,} tokens, in {cache}; {template} a chat template"
        }

    def workload(self) -> Workload:
        passages = self._passages(samples.read_texts(samples.BUNDLED_TEXTS))[:_TIMED_CALLS]
        # Under a block, so that no round finds its prompts in the cache.
        prompts = [
            self._cut(passage, min(BLOCK - 1, self._max_tokens // 2)) for passage in passages
        ]
        count = min(_TIMED_TOKENS, self._max_tokens // 2)
        options = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        return Workload([{"prompt": prompt, **options} for prompt in prompts], len(prompts) * count)

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        tokenizer = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.save(str(folder / TOKENIZER))
        files, blueprint = self._files, self._blueprint

        def variant(precision: Precision, wide: Sequence[int]) -> Variant:
            group = wide[0] if wide else None
            file = folder / f"{GRAPH}.{precision}{f'.{group}' if group else ''}{SUFFIX}"
            architecture, converted = blueprint.architecture, weights.convert(files, blueprint)
            if group:
                architecture, converted = mixing.mixed(converted, blueprint, group)
            if not file.exists():
                storage.write(
                    file, converted, precision, architecture.model_dump_json(), group or GROUP
                )
            return Variant(
                {GRAPH: file.name},
                {},
                [TOKENIZER],
                {GRAPH: Limits([])},
                narrowest_stream=ALL_CORES,
                detail=f"in groups of {group or GROUP}" if precision == "int8" else "",
                safer=(lambda _: variant(precision, wide[1:])) if group else None,
            )

        groups = {Choice("openvino", "int8"): mixing.wide_groups(blueprint)}
        with step("Writing the weights"):
            return {choice: variant(choice.precision, groups.get(choice, [])) for choice in choices}

    def close(self) -> None:
        pass

    def _load_reference(self) -> reference.Logits:
        return reference.load(self._source, self._files, self._blueprint, _LONGEST)

    def _read_settings(self) -> Settings:
        source, name = self._source, "generation_config.json"
        generation = {**source.config(), **(source.json(name) if source.has(name) else {})}
        ends = np.ravel(np.array(generation.get("eos_token_id"), object)).tolist()
        template = self._tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        names = {k: v for k, v in self._tokenizer.special_tokens_map.items() if isinstance(v, str)}
        keys = ("temperature", "top_k", "top_p", "repetition_penalty")
        try:
            defaults = sampling.check({key: generation.get(key) for key in keys})
            compile_template(template or "", names)
        except (InvalidRequest, jinja2.TemplateError) as error:
            raise SlipwayError(
                f"The {name} or chat template of {source.label} is unusable: {error}"
            ) from None
        return Settings(
            max_tokens=self._max_tokens,
            cache_mb=self._recipe.cache_mb or DEFAULT_CACHE_MB,
            end_tokens=sorted({*ends, self._tokenizer.eos_token_id} - {None}),
            chat_template=template,
            token_names=names,
            sampling=defaults if generation.get("do_sample") else {**defaults, "temperature": 0},
            queue_requests=self._recipe.queue_requests or DEFAULT_QUEUE_REQUESTS,
        )

    @property
    def _room(self) -> int:
        """The longest prompt that every candidate takes: fp32's cache holds the fewest tokens."""
        held = (self._settings.cache_mb << 20) // (4 * self._blueprint.architecture.cached_values)
        return min(self._max_tokens, held // BLOCK * BLOCK) - 1

    @property
    def _scored(self) -> int:
        return min(
            _SCORED, self._room, MOST_LOGPROB_VALUES // self._blueprint.architecture.vocabulary
        )

    def _ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokenizer(prompt)["input_ids"])
        return list(
            self._tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        )

    def _cut(self, text: str, tokens: int) -> str:
        tokens = min(tokens, self._room)
        while (count := len(self._ids(text))) > tokens and text:
            text = text[: min(len(text) - 1, len(text) * tokens // count)]
        return text

    def _passages(self, texts: Sequence[str]) -> list[str]:
        """Enough for the gate. Short texts are run together."""
        shuffled, passages = random.Random(0).sample(list(texts), len(texts)), [""]
        for text in shuffled:
            passages[-1] = f"{passages[-1]}\n\n{text}".strip()
            if len(self._ids(passages[-1])) >= _PASSAGE:
                if len(passages) * self._scored >= _GATE_TOKENS:
                    break
                passages.append("")
        return [cut for passage in passages if (cut := self._cut(passage, _PASSAGE))]

    def _chats(self, text: str) -> list[Prompt]:
        """Those that the template takes, and that fit."""
        turns = [("user", text[:60]), ("assistant", " Yes. 船 🚢\n"), ("user", "Why?")]
        chats: list[Prompt] = []
        for chosen in (turns[:1], turns, [("system", "Be brief."), turns[0]]) * bool(
            self._settings.chat_template
        ):
            messages = [{"role": role, "content": content} for role, content in chosen]
            try:
                chats += [messages] * (len(self._ids(messages)) <= self._room)
            except jinja2.TemplateError:
                continue
        return chats

    def _own_probes(self, logits: reference.Logits) -> list[Probe]:
        if not self._recipe.samples:
            return []
        texts = samples.read_texts(Path(self._recipe.samples), self._recipe.column)
        return [self._probe(logits, "your samples", self._passages(texts))]

    def _probe(
        self,
        logits: reference.Logits,
        label: str,
        prompts: Sequence[Prompt],
        last: int = _SCORED,
        stepwise: bool = False,
    ) -> Probe:
        last = min(last, self._scored)
        rows = (
            torch.from_numpy(logits(self._ids(prompt), last)).log_softmax(-1) for prompt in prompts
        )
        # In f16 these take half the memory, and move a mean KL by under 1e-6.
        expected = [row.clamp(min=-1e4).half().numpy() for row in rows]
        if not all(np.isfinite(row).all() for row in expected):
            raise SlipwayError(
                f"The checkpoint is corrupt: its own answer for {label} is not finite."
            )
        arguments = {"prompts": list(prompts), "last": last, "stepwise": stepwise}
        return Probe(label=label, method="logprobs", arguments=arguments, expected=expected)


def _tokenizer(source: Source) -> Any:
    if not source.has(TOKENIZER):
        raise SlipwayError(
            f"{source.label} has no {TOKENIZER}. Save its tokenizer with transformers."
        )
    with loading(source):
        known = source.config()["model_type"] in transformers.CONFIG_MAPPING
        options = {} if known else {"config": transformers.PreTrainedConfig()}
        return transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, **options
        )
