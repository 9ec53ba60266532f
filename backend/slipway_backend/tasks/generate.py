"""`generate`: a prompt's continuation, whole or as it is written."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from slipway import bounded_json, sampling, wire
from slipway.errors import InvalidRequest, Overloaded, SlipwayError
from slipway.wire import Request, Tensors
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.step import BLOCK, Chunk, Step
from slipway_backend.generate.consumers import Scorer, Writer
from slipway_backend.generate.guesses import Guesser
from slipway_backend.generate.prompts import Prompts
from slipway_backend.generate.sampler import Sampler
from slipway_backend.generate.scheduler import Scheduler, Sequence
from slipway_backend.generate.transcript import Transcript
from slipway_backend.manifest import Record
from slipway_backend.tasks import Cancelled, Emit, Resources

GRAPH, TOKENIZER = "decoder", "tokenizer.json"
DEFAULT_MAX_TOKENS = 256
# A longer step would keep the decoding sequences waiting.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 2048
# Of all the log-probabilities that open requests hold, and of one request's.
_LOGPROB_VALUES, MOST_LOGPROB_VALUES = 1 << 28, 1 << 25


class Settings(Record):
    # Of a prompt and its continuation together.
    max_tokens: int
    cache_mb: int
    end_tokens: list[int]
    chat_template: str | None
    # The template's variables.
    token_names: dict[str, str]
    # For options that a request leaves out.
    sampling: dict[str, Any]
    # New requests are refused while this many wait.
    queue_requests: int


class Generate:
    def __init__(self, resources: Resources, settings: Settings) -> None:
        self._settings, self._compiler = settings, resources.compilers[GRAPH]
        weights = self._compiler.weights
        runner = self._compiler.decoder(Architecture.model_validate_json(weights.description))
        self._prompts = Prompts(
            resources.folder / TOKENIZER, settings.chat_template, settings.token_names
        )
        self._vocabulary = runner.architecture.vocabulary
        # With experts, a guess would read weights of its own.
        self._guesses = not any(layer.routing for layer in runner.architecture.layers)
        self._lock, self._logprob_values = threading.Lock(), 0
        if not (blocks := (settings.cache_mb << 20) // runner.block_bytes):
            raise SlipwayError(
                f"cache_mb is {settings.cache_mb}; one block needs {runner.block_bytes / 2**20:.1f}"
            )
        self._max_tokens = min(settings.max_tokens, blocks * BLOCK)
        runner.reserve(blocks)
        # Engines lay out their weights on a first run. No stream is running yet: see TextTask.
        for chunk in (Chunk([0] * (BLOCK - 1), 0, [0]), Chunk([0], BLOCK - 1, [0])):
            runner.run(Step.of([chunk], runner.architecture.rotary)._asdict())
        weights.release()
        step_tokens = _GPU_STEP_TOKENS if resources.on_gpu else _CPU_STEP_TOKENS
        self._scheduler = Scheduler(
            runner, blocks, step_tokens, resources.core_locks, resources.threads
        )
        self.meter = self._scheduler.meter
        self.meter.queue_fill = lambda: self._scheduler.waiting_requests / settings.queue_requests

    def submit(self, request: Request, cancelled: Cancelled, emit: Emit) -> Future[Tensors]:
        if (waiting := self._scheduler.waiting_requests) >= self._settings.queue_requests:
            raise Overloaded(
                f"{wire.QUEUE_FULL}: {waiting:,} requests wait for the cache. Try again later."
            )
        given = {name: array[0] for name, array in request.inputs.items()}
        options = _options(request)  # first, since tokenising is slow
        text, ids = self._read_prompt(given)
        if "logprobs_of_last" in given:
            sequence = self._scoring(ids, int(given["logprobs_of_last"]), cancelled)
            sequence.is_stepwise = bool(given.get("stream"))
        else:
            writer = self._writer(text, ids, options, emit if given.get("stream") else None)
            # As vLLM's backend does, a whole answer begins with its prompt unless told not to.
            if text and not given.get("stream") and not given.get("exclude_input_in_output"):
                writer.unsent.append(text)
            sequence = Sequence(ids, len(ids) + writer.max_tokens, writer, cancelled, len(ids) - 1)
            sequence.guesser = Guesser(ids) if self._guesses else None
        self._scheduler.add(sequence)
        return sequence.answer

    def close(self) -> None:
        self._scheduler.close()

    def _read_prompt(self, given: dict[str, Any]) -> tuple[str | None, list[int]]:
        if len(names := [name for name in ("text_input", "messages") if name in given]) != 1:
            raise InvalidRequest("A request must have either text_input or messages.")
        wire.check_text_size(names[0], content := given[names[0]])
        if "messages" in given:
            messages = bounded_json.read("messages", content, wire.MAX_TEXT_BYTES)
            text, ids = None, self._prompts.of_messages(sampling.check_messages(messages))
        else:
            ids = self._prompts.of_text(text := wire.decode_text("text_input", content))
        if not content or not ids:
            raise InvalidRequest("The prompt is empty; it must have at least 1 token.")
        if len(ids) >= self._max_tokens:
            raise InvalidRequest(
                f"The prompt has {len(ids):,} tokens; the limit is {self._max_tokens - 1:,}. "
                "Shorten it."
            )
        if max(ids) >= self._vocabulary:
            raise InvalidRequest(
                "The prompt holds an added token that the model has no vector for."
            )
        return text, ids

    def _writer(
        self, text: str | None, ids: list[int], given: dict[str, Any], emit: Emit | None
    ) -> Writer:
        options, room = self._settings.sampling | given, self._max_tokens - len(ids)
        if (most := options.pop("max_tokens", min(DEFAULT_MAX_TOKENS, room))) > room:
            raise InvalidRequest(
                f"The prompt has {len(ids):,} tokens and max_tokens is {most:,}; the limit is "
                f"{self._max_tokens:,} together."
            )
        stops, ends = (
            options.pop("stop", []),
            () if options.pop("ignore_eos", False) else self._settings.end_tokens,
        )
        stops = [stops] if isinstance(stops, str) else stops
        transcript = Transcript(self._prompts.tokenizer, ids if text else [], stops)
        count = partial(self.meter.add, "output_tokens")
        return Writer(Sampler(ids, **options), transcript, len(ids), most, ends, emit, [], count)

    def _scoring(self, ids: list[int], last: int, cancelled: Cancelled) -> Sequence:
        def release(_: object) -> None:
            with self._lock:
                self._logprob_values -= values

        most, positions = MOST_LOGPROB_VALUES // self._vocabulary, min(last, len(ids))
        if not 1 <= positions <= most:
            raise InvalidRequest(f"logprobs_of_last is {last:,}; it must be from 1 to {most:,}.")
        with self._lock:
            if self._logprob_values + (values := positions * self._vocabulary) > _LOGPROB_VALUES:
                raise Overloaded(
                    f"{wire.QUEUE_FULL}: 1 GiB of log-probabilities is asked for. Try again later."
                )
            self._logprob_values += values
        sequence = Sequence(
            ids, len(ids), Scorer(positions, self._vocabulary), cancelled, len(ids) - positions
        )
        sequence.answer.add_done_callback(release)
        return sequence


def _options(request: Request) -> dict[str, Any]:
    """They may come as the request's parameters too, which is how Triton's HTTP API takes them."""
    listed = request.inputs.get("sampling_parameters")
    own = {} if listed is None else sampling.from_json("sampling_parameters", listed[0])
    return sampling.check(request.options) | sampling.check(own)


def load(resources: Resources) -> Generate:
    return Generate(resources, Settings(**resources.settings))
