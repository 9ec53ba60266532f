"""Continuous batching. Each step has a token of every decoding sequence, and a chunk of prompts."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from slipway.wire import Floats
from slipway_backend.cores import Threads
from slipway_backend.decoder.runner import DecoderRunner
from slipway_backend.decoder.step import BLOCK, LOGITS, Chunk, Step
from slipway_backend.generate.blocks import Blocks, keys_of
from slipway_backend.generate.guesses import Guesser, Planner
from slipway_backend.meter import Abandoned
from slipway_backend.streams import Streams

MOST_RUNNING = 64
# Asking Triton whether a caller has gone is a round trip, so it is done beside the steps: each
# step while a request waits for room, and otherwise this often.
_WATCH_SECONDS = 0.05


class Consumer(Protocol):
    """What becomes of a sequence's logits."""

    def take(self, logits: Floats) -> int | None:
        """Of some more positions. At the sequence's end, the next token, or None to finish."""

    def result(self) -> Any: ...


@dataclass(eq=False)
class Sequence:
    ids: list[int]
    # The most tokens that it will hold.
    capacity: int
    consumer: Consumer
    cancelled: Callable[[], bool]
    # Positions from this one on get logits.
    first_wanted: int
    # Whether those are computed one at a time, as in generation.
    is_stepwise: bool = False
    guesser: Guesser | None = None
    answer: Future[Any] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    blocks: list[int] = field(default_factory=list)
    # Of its full blocks. None if it neither uses nor offers shared ones.
    keys: list[bytes] | None = None
    # How many of its tokens the cache holds, and with which rotary frequencies.
    computed: int = 0
    is_long: bool = False
    is_busy: bool = False
    is_abandoned: bool = False
    outcome: BaseException | bool = False


class _Work(NamedTuple):
    sequences: list[Sequence]
    chunks: list[Chunk]
    # For each chunk, tokens that may follow it.
    guesses: list[list[int]]


class Scheduler(Streams[_Work]):
    """A sequence starts only when all the blocks that it may need are free, so none is evicted."""

    def __init__(
        self,
        runner: DecoderRunner,
        blocks: int,
        step_tokens: int,
        core_locks: Path,
        threads: Threads,
    ) -> None:
        self._runner, self._rotary = runner, runner.architecture.rotary
        self._blocks, self._step_tokens = Blocks(blocks), step_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._planner = Planner()
        self._watcher, self._watched_at = ThreadPoolExecutor(1), 0.0
        super().__init__(core_locks, threads)
        self.meter.cache_fill = self._blocks.share_lent

    @property
    def waiting_requests(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        sequence.is_long = self._rotary.is_long(len(sequence.ids))
        # One that may pass LongRoPE's switch would then write its blocks again.
        if sequence.is_long == self._rotary.is_long(sequence.capacity):
            sequence.keys = list(keys_of(sequence.ids, bytes([sequence.is_long])))
        with self._changed:
            self._waiting.append(sequence)
            self._admit()

    def close(self) -> None:
        super().close()
        self._watcher.shutdown()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < MOST_RUNNING:
            first = self._waiting[0]
            reusable = (first.keys or [])[: first.first_wanted // BLOCK]
            if not (lent := self._blocks.lend(-(-first.capacity // BLOCK), reusable)):
                break
            first.blocks, first.computed = lent[0], lent[1] * BLOCK
            self._running.append(self._waiting.popleft())
            self.meter.start(first.queued_at)
            self.meter.add("input_tokens", len(first.ids))
            self.meter.add("cached_tokens", first.computed)
        if self._has_work():
            self._changed.notify()

    def _has_work(self) -> bool:
        return any(not sequence.is_busy for sequence in self._running)

    def _take(self, idle_streams: int) -> _Work:
        free = [sequence for sequence in self._running if not sequence.is_busy]
        share = -(-len(self._running) // len(self._streams))
        # Stable, so prompts go in the order in which they came.
        free.sort(key=lambda sequence: sequence.computed < sequence.first_wanted)
        sequences, chunks, room = [], [], self._step_tokens
        for sequence in free[:share]:
            if room:
                sequence.is_busy = True
                sequences.append(sequence)
                chunks.append(_next_chunk(sequence, room))
                room -= len(chunks[-1].ids)
        self.meter.run(self._step_tokens - room, self._step_tokens)
        guessers = {
            s: (s.guesser, min(s.capacity - len(s.ids) - 1, room // len(sequences)))
            for s in sequences
            if s.guesser and s.computed == len(s.ids) - 1
        }
        planned = dict(zip(guessers, self._planner.plan([*guessers.values()]), strict=True))
        return _Work(sequences, chunks, [planned.get(sequence, []) for sequence in sequences])

    def _compute(self, work: _Work) -> None:
        # Each guess goes as a sequence of its own on the same blocks, since engines attend faster
        # for single tokens. They store a step's keys before they read any.
        chunks = [
            chunk._replace(ids=ids, past=chunk.past + ahead)
            for chunk, guesses in zip(work.chunks, work.guesses, strict=True)
            for ahead, ids in enumerate([chunk.ids, *([token] for token in guesses)])
        ]
        try:
            logits = self._runner.run(Step.of(chunks, self._rotary)._asdict())[LOGITS]
        except Exception as error:
            for sequence in work.sequences:
                sequence.outcome = error
            return
        for sequence, chunk, guesses in zip(*work, strict=True):
            own, logits = (
                logits[: chunk.wanted + len(guesses)],
                logits[chunk.wanted + len(guesses) :],
            )
            try:
                token = self._advance(sequence, len(chunk.ids), own[: chunk.wanted])
                for guess, row in zip(guesses, own[chunk.wanted :], strict=True):
                    if token != guess:
                        break
                    token = self._advance(sequence, 1, row[None])
            except Exception as error:
                sequence.outcome = error

    def _advance(self, sequence: Sequence, count: int, logits: Floats) -> int | None:
        """Returns the new token, if there is one and the cache holds all before it."""
        sequence.computed += count
        token = sequence.consumer.take(logits) if len(logits) else None
        if token is None:
            sequence.outcome = sequence.computed == len(sequence.ids)
            return None
        sequence.first_wanted = len(sequence.ids)
        sequence.ids.append(token)
        if sequence.guesser:
            sequence.guesser.add(token)
        if self._rotary.is_long(len(sequence.ids)) != sequence.is_long:
            sequence.is_long, sequence.computed = True, 0
            return None
        return token

    def _finish(self, work: _Work) -> None:
        with self._changed:
            for sequence, chunk, _ in zip(*work, strict=True):
                sequence.is_busy = False
                self._publish(sequence, chunk.past)
            everyone = [*self._running, *self._waiting]
            ended = [s for s in everyone if (s.outcome or s.is_abandoned) and not s.is_busy]
            for sequence in ended:
                (self._running if sequence.blocks else self._waiting).remove(sequence)
                self._blocks.give_back(sequence.blocks)
            self._admit()
            pause = 0 if self._waiting else _WATCH_SECONDS
            if is_due := time.monotonic() - self._watched_at > pause:
                self._watched_at = float("inf")
        if is_due:
            self._watcher.submit(self._watch, everyone)
        for sequence in ended:
            _settle(sequence)

    def _publish(self, sequence: Sequence, past: int) -> None:
        if (keys := sequence.keys) is None or past // BLOCK == (full := sequence.computed // BLOCK):
            return
        before = keys[-1] if keys else bytes([sequence.is_long])
        keys += keys_of(sequence.ids[len(keys) * BLOCK : full * BLOCK], before)
        for place in range(past // BLOCK, full):
            self._blocks.publish(sequence.blocks[place], keys[place])

    def _watch(self, sequences: list[Sequence]) -> None:
        try:
            for sequence in sequences:
                sequence.is_abandoned = sequence.cancelled()
        finally:
            self._watched_at = time.monotonic()


def _next_chunk(sequence: Sequence, room: int) -> Chunk:
    start = sequence.computed
    stop = min(len(sequence.ids), start + room)
    if sequence.is_stepwise:
        stop = min(stop, max(start, sequence.first_wanted) + 1)
    wanted = max(0, stop - max(start, sequence.first_wanted))
    return Chunk(sequence.ids[start:stop], start, sequence.blocks, wanted, sequence.is_long)


def _settle(sequence: Sequence) -> None:
    try:
        if sequence.outcome is not True:
            raise sequence.outcome or Abandoned()
        sequence.answer.set_result(sequence.consumer.result())
    except Exception as error:
        sequence.answer.set_exception(error)
