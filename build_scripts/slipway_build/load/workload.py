"""What a load test sends to a model, and how the answers are checked."""

import random
import statistics
import time
from collections import deque
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from slipway import (
    Client,
    Completion,
    InvalidRequest,
    Overloaded,
    SlipwayError,
    soundness,
    traffic,
    wire,
)
from slipway.protocol import unknown_model
from slipway.soundness import Arguments, WrongAnswer
from slipway_build import tasks
from slipway_build.load import agreement

_WARM_UP_SECONDS = 2
_STREAMS = {"generate": "stream", "music": "stream_music"}
# A stream gives no token ids. So one prompt in so many is asked for whole and greedily, and the
# last few of those are asked again after the load.
_WHOLE_EVERY, _REPLAYS = 8, 8
_GREEDY = {"temperature": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class Inputs:
    # None for the bundled ones.
    samples: Path | None = None
    column: str | None = None
    items: int = 1
    max_tokens: int | None = None


class Workload:
    """Threads may share one."""

    def __init__(self, client: Client, model: str, inputs: Inputs, compares: bool = True) -> None:
        """Without `compares`, answers need only be sound."""
        models = {status.name: status for status in client.status()}
        if model not in models:
            raise unknown_model(model, list(models.values()))
        self.model, self.items, self._compares = models[model], inputs.items, compares
        if not (task := self.model.task):
            raise SlipwayError(f"{model} has no task. Slipway did not build it, or not as a whole.")
        wire.check_counts(items=inputs.items)
        if inputs.max_tokens and task != "generate":
            raise SlipwayError(f"--max-tokens is for generate models; {model} serves {task}.")
        self._calls = tasks.get(task).load_test_calls(
            client, model, inputs.samples, inputs.items, inputs.column
        )
        if not self._calls:
            raise SlipwayError(f"{inputs.samples} has no samples.")
        if inputs.max_tokens:
            self._calls = [call | {"max_tokens": inputs.max_tokens} for call in self._calls]
        # Files often keep like with like, and a short test would see only their beginning.
        random.Random(0).shuffle(self._calls)
        self._turns = count()
        # By the identity of the call's arguments, which `_calls` keeps alive.
        self._first_answers: dict[int, list[Any]] = {id(call): [] for call in self._calls}
        self._completions: deque[tuple[Arguments, Completion]] = deque(maxlen=_REPLAYS)

    def next_call(self) -> tuple[str, Arguments]:
        task, turn = self.model.task, next(self._turns)
        arguments = self._calls[turn % len(self._calls)]
        if task == "generate":
            arguments = arguments | {"prompt": traffic.uncached(arguments["prompt"])}
            if turn % _WHOLE_EVERY == 1:
                return "generate", arguments | _GREEDY
        return _STREAMS.get(task, wire.method(task)), arguments

    def check(self, method: str, arguments: Arguments, answer: Any) -> None:
        soundness.check(method, arguments, answer)
        if not self._compares:
            return
        if method == "generate":
            self._completions.append((arguments, answer))
        elif self.model.task not in _STREAMS and id(arguments) in self._first_answers:
            if first := self._first_answers[id(arguments)]:
                agreement.check(self.model.task, answer, first[0])
            else:
                first.append(answer)

    def warm_up(self, client: Client) -> float:
        """Send calls one at a time, so that answers under load have lone ones to agree with.

        Returns the median of their seconds.
        """
        seconds: list[float] = []
        end = time.perf_counter() + _WARM_UP_SECONDS
        for _ in self._calls:
            method, arguments = self.next_call()
            if (start := time.perf_counter()) > end:
                break
            try:
                answer = getattr(client, method)(self.model.name, **arguments)
                answer = list(answer) if method in _STREAMS.values() else answer
                seconds.append(time.perf_counter() - start)
                self.check(method, arguments, answer)
            except Overloaded:
                pass  # by other callers; the run itself will count its refusals
            except (InvalidRequest, WrongAnswer) as error:
                raise type(error)(f"A sample failed before any load: {error}") from None
        self._turns = count()
        self._completions.clear()
        return statistics.median(seconds or [_WARM_UP_SECONDS])

    def replay(self, client: Client) -> list[SlipwayError]:
        """Check the latest completions, now that the server is at rest. Returns the failures."""
        failures = []
        while self._completions:
            try:
                agreement.check_replay(client, self.model.name, *self._completions.pop())
            except SlipwayError as failure:
                failures.append(failure)
        return failures
