"""Gates and times the candidates, each in a child process, and finds the fastest that passes.

A machine's speed drifts by more than good candidates differ. So each is timed in turns with the
best so far, and only their ratio counts.
"""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from slipway.errors import Overloaded, SlipwayError
from slipway_backend import unused_memory
from slipway_backend.manifest import Candidate, Deployment, Verdict
from slipway_build import gate, local, tasks, worker
from slipway_build.gate import Probe
from slipway_build.tasks import Arguments, Choice, Workload

_ROUND_SECONDS = 0.15
_MIN_ROUNDS = 2
_MAX_ROUNDS = 11
# Further rounds are timed while the gap is under this, divided by the rounds so far.
_CLEAR_GAP = 0.4
# Lets a library's threads stop spinning before the other's turn.
_PAUSE_SECONDS = 0.02
_CALLERS_A_STREAM = 4
_RETRY_SECONDS = 0.002


class Contestant:
    """A candidate, loaded as the server would load it."""

    def __init__(self, folder: Path, deployment: Deployment, workload: Workload) -> None:
        self._loaded = local.load(folder, deployment)
        self._caller = self._loaded.__enter__()  # until the process is ended
        self._task, self._workload = deployment.task, workload
        self._callers = ThreadPoolExecutor(_CALLERS_A_STREAM * deployment.threads.streams)

    def gate(self, probes: Sequence[Probe], limit: float) -> Verdict:
        return gate.run(self._caller, "candidate", self._task, probes, limit)

    def trim(self) -> None:
        unused_memory.trim()

    def items_per_second(self) -> float:
        items, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _ROUND_SECONDS:
            list(self._callers.map(self._call, self._workload.calls))
            items += self._workload.items
        return items / seconds

    def _call(self, arguments: Arguments) -> None:
        while True:
            with suppress(Overloaded):  # a short queue, or very large inputs
                tasks.call(self._caller, "candidate", self._task, arguments)
                return
            time.sleep(_RETRY_SECONDS)


@dataclass(frozen=True)
class _Leader:
    contestant: Contestant
    items_per_second: float


class Contest(ExitStack):
    """Keeps the fastest candidate that has passed loaded, to time the next one against."""

    def __init__(
        self, folder: Path, probes: Sequence[Probe], limit: float, workload: Workload
    ) -> None:
        super().__init__()
        self._folder, self._probes, self._limit, self._workload = folder, probes, limit, workload
        self._leader: _Leader | None = None

    def judge(self, deployment: Deployment) -> Candidate:
        choice = Choice(deployment.engine, deployment.precision)
        with ExitStack() as process:
            try:
                contestant = process.enter_context(
                    worker.hosting(Contestant, self._folder, deployment, self._workload)
                )
                verdict = contestant.gate(self._probes, self._limit)
                contestant.trim()  # of the probes and its answers
                speed = self._speed(contestant)
            except SlipwayError as error:
                return loser(choice, str(error))
            if not verdict.failure and (not self._leader or speed > self._leader.items_per_second):
                self.close()
                self.push(process.pop_all())
                self._leader = _Leader(contestant, speed)
        return Candidate(
            **choice._asdict(),
            items_per_second=round(speed, 2),
            verdict=verdict,
            lost_because=verdict.failure and f"failed the gate on {verdict.failure}",
        )

    def _speed(self, contestant: Contestant) -> float:
        contestant.items_per_second()  # the first round meets new shapes
        if not self._leader:
            return statistics.median(_timed(contestant) for _ in range(_MIN_ROUNDS))
        ratios: list[float] = []
        for count in range(1, _MAX_ROUNDS + 1):
            order = [contestant, self._leader.contestant][:: 1 if count % 2 else -1]
            speeds = {id(one): _timed(one) for one in order}
            ratios.append(speeds[id(contestant)] / speeds[id(self._leader.contestant)])
            ratio = statistics.median(ratios)
            if count >= _MIN_ROUNDS and max(ratio, 1 / ratio) - 1 > _CLEAR_GAP / count:
                break
        return ratio * self._leader.items_per_second


def _timed(contestant: Contestant) -> float:
    time.sleep(_PAUSE_SECONDS)
    return contestant.items_per_second()


def loser(choice: Choice, reason: str) -> Candidate:
    return Candidate(**choice._asdict(), lost_because=reason.rstrip("."))


def choose(results: Sequence[Candidate]) -> tuple[int, list[Candidate]]:
    """The fastest candidate that passed, and all of them with the reasons why the others lost."""
    passed = {
        index: result.items_per_second
        for index, result in enumerate(results)
        if result.items_per_second and not result.lost_because
    }
    if not passed:
        reasons = "".join(
            f"\n  {r.engine} {f'{r.precision} {r.detail}'.strip()}: {r.lost_because}"
            for r in results
        )
        raise SlipwayError(f"No candidate passed, so nothing was published.{reasons}")
    winner = max(passed, key=passed.__getitem__)
    explained = list(results)
    for index in passed.keys() - {winner}:
        reason = f"slower: {passed[index] / passed[winner]:.0%} of the winner's speed"
        explained[index] = results[index].model_copy(update={"lost_because": reason})
    return winner, explained
