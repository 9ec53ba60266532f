"""The method: contestants take turns on the same inputs, and ratios are taken round by round."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from slipway_backend import engines

# From inputs to their answers, and the seconds that it took.
Contestant = Callable[[list], tuple[np.ndarray, float]]

OURS = "Slipway"
SLIPWAY = [sys.executable, "-m", "slipway_build"]
# Those that a peer can compute in on this CPU, the fastest last.
PRECISIONS = [own for own in ("f32", "bf16") if own in engines.get("openvino").precisions(None)]
FIRST_SEED = 1000
_WARM_ROUNDS = 3
# Lets the last contestant's threads stop spinning.
_PAUSE_SECONDS = 0.3


@dataclass(frozen=True)
class Course:
    # A round's inputs, by seed.
    draw: Callable[[int], list]
    # Of a contestant's answers to those inputs.
    errors: Callable[[list, np.ndarray], np.ndarray]
    unit: str
    metric: str
    # The units in a round's inputs.
    size: Callable[[list], float] = len


class Result(NamedTuple):
    # Units a second, in each timed round.
    rates: list[float]
    worst_error: float


class Peer(subprocess.Popen):
    """A script of this folder, in the peers' environment. It saves answers and prints seconds."""

    def __init__(self, python: str, script: str, source: Path, work: Path) -> None:
        command = [python, Path(__file__).with_name(script), source, work]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._answers = work / "answers.npy"

    def run(self, items: list, **settings) -> tuple[np.ndarray, float]:
        print(json.dumps({**settings, "items": items}), file=self.stdin, flush=True)
        seconds = float(self.stdout.readline())
        return np.load(self._answers), seconds


def build(*arguments) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    subprocess.run([*SLIPWAY, "build", *arguments], check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def package_folder(python: str, name: str) -> Path:
    where = f"from importlib.util import find_spec; print(find_spec({name!r}).origin)"
    return Path(subprocess.check_output([python, "-c", where], text=True).strip()).parent


def megabytes(pid: int) -> float:
    """Resident memory of a process and all that it has started."""
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


async def as_callers(ask_one, items: list, callers: int) -> list:
    """Each caller sends its next item as soon as it has an answer."""
    answers, queue = [None] * len(items), iter(enumerate(items))

    async def caller():
        for index, item in queue:
            answers[index] = await ask_one(item)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return answers


def timed(call: Callable[[list], np.ndarray]) -> Contestant:
    def run(items):
        start = time.perf_counter()
        return call(items), time.perf_counter() - start

    return run


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def spread(values, digits: int = 0) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def fastest(settings: Mapping[str, Contestant], course: Course, limit: float = np.inf) -> str:
    """The name of the best setting, each timed warm, on draws that the race does not use.

    One whose error passes `limit` is chosen only if all do.
    """
    seconds, is_wrong = dict.fromkeys(settings, 0.0), dict.fromkeys(settings, False)
    for seed in range(-4, 0):
        items = course.draw(seed)
        items = items[: -(-len(items) // 2)]
        for name, run in settings.items():
            answers, taken = run(items)
            seconds[name] += taken if seed >= -2 else 0
            is_wrong[name] |= limit < np.inf and not np.max(course.errors(items, answers)) <= limit
    return min(seconds, key=lambda name: (is_wrong[name], seconds[name]))


def results(
    contestants: Mapping[str, Contestant],
    course: Course,
    rounds: int,
    warm: int = _WARM_ROUNDS,
    pause: float = _PAUSE_SECONDS,
) -> dict[str, Result]:
    rates = {name: [] for name in contestants}
    errors = dict.fromkeys(contestants, 0.0)
    for seed in range(warm + rounds):
        note(f"  round {seed + 1} of {warm + rounds}")
        items = course.draw(FIRST_SEED + seed)
        for name in list(contestants)[:: -1 if seed % 2 else 1]:
            time.sleep(pause)
            answers, seconds = contestants[name](items)
            errors[name] = np.max([errors[name], *course.errors(items, answers)])
            if seed >= warm:
                rates[name].append(course.size(items) / seconds)
    return {name: Result(rates[name], float(errors[name])) for name in contestants}


def race(contestants: Mapping[str, Contestant], course: Course, *rounds, **pause) -> str:
    """A Markdown table of speeds, of the first one's ratio to each, and of the worst error seen."""
    found = results(contestants, course, *rounds, **pause)
    header = f"| | {course.unit} a second | Slipway's ratio | Worst {course.metric} |"
    lines, ours = [header, "|---|---|---|---|"], next(iter(found.values())).rates
    for name, (own, error) in found.items():
        ratio = "" if name.startswith(OURS) else spread(np.divide(ours, own), 2)
        lines.append(f"| {name} | {spread(own, decimals(max(own)))} | {ratio} | {error:.1e} |")
    return "\n".join(lines)


def decimals(rate: float) -> int:
    return (rate < 100) + (rate < 10)
