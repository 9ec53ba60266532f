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

import numpy as np
import psutil

# From inputs to their answers, and the seconds that it took.
Contestant = Callable[[list], tuple[np.ndarray, float]]

OURS = "Slipway"
SLIPWAY = [sys.executable, "-m", "slipway_build"]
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


def fastest(settings: Mapping[str, Contestant], course: Course) -> str:
    """The name of the best setting, each timed warm, on draws that the race does not use."""
    seconds = dict.fromkeys(settings, 0.0)
    for seed in range(-4, 0):
        items = course.draw(seed)
        for name, run in settings.items():
            taken = run(items[: len(items) // 2])[1]
            seconds[name] += taken if seed >= -2 else 0
    return min(seconds, key=seconds.get)


def race(
    contestants: Mapping[str, Contestant],
    course: Course,
    rounds: int,
    warm: int = _WARM_ROUNDS,
    pause: float = _PAUSE_SECONDS,
) -> str:
    """A Markdown table of speeds, of the first one's ratio to each, and of the worst error seen."""
    rates = {name: [] for name in contestants}
    errors = dict.fromkeys(contestants, 0.0)
    for seed in range(warm + rounds):
        note(f"  round {seed + 1} of {warm + rounds}")
        items = course.draw(1000 + seed)
        for name in list(contestants)[:: -1 if seed % 2 else 1]:
            time.sleep(pause)
            answers, seconds = contestants[name](items)
            errors[name] = np.max([errors[name], *course.errors(items, answers)])
            if seed >= warm:
                rates[name].append(course.size(items) / seconds)
    header = f"| | {course.unit} a second | Slipway's ratio | Worst {course.metric} |"
    lines, ours = [header, "|---|---|---|---|"], next(iter(rates.values()))
    for name, own in rates.items():
        ratio = "" if name.startswith(OURS) else spread(np.divide(ours, own), 2)
        decimals = (max(own) < 100) + (max(own) < 10)
        lines.append(f"| {name} | {spread(own, decimals)} | {ratio} | {errors[name]:.1e} |")
    return "\n".join(lines)
