"""The accuracy gate: a model's final answers against those of the source's own library."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slipway.client import Caller
from slipway.errors import InvalidRequest, Overloaded, SlipwayError, Unavailable
from slipway_backend.manifest import Record, Verdict
from slipway_build import tasks
from slipway_build.tasks import Arguments

FILE_NAME = "gate.json"


class Probe(Record):
    """A call, and the reference's answer to it."""

    label: str
    arguments: Arguments
    expected: list[Any]


def run(
    caller: Caller, model: str, task_name: str, probes: Sequence[Probe], tolerance: float | None
) -> Verdict:
    task = tasks.get(task_name)
    limit = tolerance or task.LIMIT
    errors, failures = [np.zeros(0)], []
    for probe in probes:
        try:
            answer = tasks.call(caller, model, task_name, probe.arguments)
        except (InvalidRequest, Overloaded, Unavailable):
            raise  # these say nothing of the model's answers
        except SlipwayError as error:
            errors.append(np.array([np.nan]))
            failures.append(f"{probe.label}: {error}")
            continue
        comparison = task.compare(answer, probe.expected, limit)
        errors.append(comparison.errors)
        if comparison.failure:
            failures.append(f"{probe.label}: {comparison.failure}")
    every = np.concatenate(errors)
    worst = float(every.max()) if np.isfinite(every).all() else None
    if worst is not None and worst > limit:
        label = probes[int(np.argmax([e.max() for e in errors[1:]]))].label
        failures.insert(0, f"{label}: {task.METRIC} is {worst:.2g}; the limit is {limit:g}")
    elif worst is None and not failures:
        failures.append("an answer is not finite")
    failure = failures[0] if failures else None
    return Verdict(
        metric=task.METRIC, error=worst, limit=limit, answers=len(every), failure=failure
    )


def check_reference(probes: Iterable[Probe]) -> None:
    for probe in probes:
        try:
            json.dumps(probe.expected, allow_nan=False)
        except ValueError:
            raise SlipwayError(
                f"The checkpoint is corrupt: its own answer for {probe.label} is not finite."
            ) from None


def write(file: Path, probes: Iterable[Probe]) -> None:
    file.write_text(json.dumps([probe.model_dump() for probe in probes]), encoding="utf-8")


def read(file: Path) -> list[Probe]:
    try:
        return [Probe(**probe) for probe in json.loads(file.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise SlipwayError(f"Cannot read {file}: {error}. Build the model again.") from None
