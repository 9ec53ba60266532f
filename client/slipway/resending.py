"""When a request is sent again: after a passing failure, or to get one version's answers."""

import random
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from slipway.errors import Overloaded, SlipwayError, TurnedAway, Unavailable
from slipway.wire import Request, Tensors

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
# Triton 2.51 keeps its connections while it drains, so round-robin goes on picking it, and gRPC
# cannot be told to pick another. These tries are on top of the retries, and need no pause.
_DETOURS = 20
# A version that gave none of so many answers is taken to be gone.
_LATEST_ANSWERS = 8
# Among replicas of two versions, a round about halves what is left to send.
_MOST_ROUNDS = 64


class Attempts:
    """Of one request. gRPC's own retries see no error in a stream, nor any after its headers."""

    def __init__(self, retries: int, timeout: float) -> None:
        self.timeout, self._deadline = timeout, time.monotonic() + timeout
        self._retries, self._pause = retries, _FIRST_PAUSE_SECONDS
        self._detours = _DETOURS if retries else 0

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, error: SlipwayError) -> float:
        """Seconds to wait before the next attempt. Raises `error` if there is to be none."""
        if isinstance(error, TurnedAway) and self._detours:
            self._detours -= 1
            return 0
        pause = self._pause * random.SystemRandom().uniform(0.8, 1.2)
        may_pass = isinstance(error, Overloaded | Unavailable)
        if not may_pass or not self._retries or pause >= self.seconds_left:
            raise error
        self._retries -= 1
        self._pause = min(3 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause


class Answer(NamedTuple):
    version: str
    tensors: Tensors


class OneVersion:
    """A call's answers. Vectors or scores from two versions of a model could not be compared."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests, self._rounds = requests, 0
        self._needed: Sequence[int] = range(len(requests))
        self._answers: dict[int, Answer] = {}
        self._latest: deque[str] = deque(maxlen=_LATEST_ANSWERS)

    def needed(self) -> list[Request]:
        return [self._requests[index] for index in self._needed]

    def take(self, answers: Sequence[Answer]) -> None:
        """Those to the requests that were needed."""
        self._answers.update(zip(self._needed, answers, strict=True))
        self._rounds += 1
        counts = Counter(answer.version for answer in self._answers.values())
        self._latest.extend(answer.version for answer in answers)
        wanted = max(reversed(self._latest), key=counts.__getitem__)
        self._needed = [i for i, answer in self._answers.items() if answer.version != wanted]
        if self._needed and self._rounds == _MOST_ROUNDS:
            raise Unavailable(
                f"Versions {' and '.join(sorted(counts))} of the model each answered part of this "
                "call. Try again once all servers have the same one."
            )

    def tensors(self) -> list[Tensors]:
        return [answer.tensors for answer in self._answers.values()]
