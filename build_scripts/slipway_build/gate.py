"""The accuracy gate: a model's final answers against those of the source's own library."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from slipway.client import Caller
from slipway.errors import InvalidRequest, Overloaded, SlipwayError, Unavailable
from slipway_backend.manifest import Record, Verdict
from slipway_build import tasks
from slipway_build.tasks import Arguments

FILE_NAME = "gate.json"
# Beside it, with what it names as {_ARRAY: key} or {_BYTES: key}.
_ARRAYS_FILE = "gate.npz"
_ARRAY, _BYTES = "$array", "$bytes"


class Probe(Record):
    """A call, and the reference's answer to it."""

    label: str
    arguments: Arguments
    expected: list[Any]
    # The client's, if it is not the task's own.
    method: str | None = None


def run(
    caller: Caller, model: str, task_name: str, probes: Sequence[Probe], limit: float
) -> Verdict:
    task = tasks.get(task_name)
    errors, failures = [np.zeros(0)], []
    for probe in probes:
        try:
            answer = tasks.call(caller, model, probe.method or task_name, probe.arguments)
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
            json.dumps(probe.expected, allow_nan=False, default=lambda array: None)
        except ValueError:
            raise SlipwayError(
                f"The checkpoint is corrupt: its own answer for {probe.label} is not finite."
            ) from None


def write(file: Path, probes: Iterable[Probe]) -> list[Path]:
    """Returns the files that it made."""
    arrays: list[NDArray[Any]] = []

    def set_aside(value: NDArray[Any] | bytes) -> dict[str, str]:
        arrays.append(np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value)
        return {_BYTES if isinstance(value, bytes) else _ARRAY: f"arr_{len(arrays) - 1}"}

    file.write_text(
        json.dumps(
            [{k: v for k, v in probe if v is not None} for probe in probes], default=set_aside
        ),
        "utf-8",
    )
    if not arrays:
        return [file]
    np.savez(file.with_name(_ARRAYS_FILE), *arrays)
    return [file, file.with_name(_ARRAYS_FILE)]


def read(file: Path) -> list[Probe]:
    def restore(fields: dict[str, Any]) -> Any:
        if fields.keys() not in ({_ARRAY}, {_BYTES}):
            return fields
        with np.load(file.with_name(_ARRAYS_FILE)) as arrays:
            return arrays[fields[_ARRAY]] if _ARRAY in fields else arrays[fields[_BYTES]].tobytes()

    try:
        return [Probe(**probe) for probe in json.loads(file.read_bytes(), object_hook=restore)]
    except (OSError, ValueError, TypeError, KeyError, BadZipFile) as error:
        raise SlipwayError(f"Cannot read {file}: {error}. Build the model again.") from None
