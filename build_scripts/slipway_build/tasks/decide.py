"""`decide`: labels that come with the request, for a GLiNER2 or an NLI checkpoint."""

import json
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slipway import Client, Decision, InvalidRequest, SlipwayError, schema
from slipway_build import inputs
from slipway_build.source import Source
from slipway_build.tasks import SAMPLES_FOLDER, Arguments, Checkpoint, Comparison, classify
from slipway_build.text import detect, samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = classify.METRIC
LIMIT = classify.LIMIT
OPTIONS = samples.OPTIONS
BUNDLED_SAMPLES = samples.BUNDLED_TEXTS
_BUNDLED_TASKS = SAMPLES_FOLDER / "tasks.jsonl"


class Case(NamedTuple):
    text: str
    # None takes bundled ones.
    tasks: dict[str, Any] | None


def matches(source: Source) -> bool:
    return detect.is_gliner2(source) or detect.is_nli(source)


def read_samples(path: Path, column: str | None = None) -> list[Case]:
    def case(row: inputs.Row) -> Case:
        return Case(row.text(column or inputs.TEXT), _own_tasks(row))

    return samples.read(path, [column] if column else [], case)


def _own_tasks(row: inputs.Row) -> Any:
    if (tasks := row.get("tasks")) is None:
        return None
    try:
        if isinstance(tasks, str):  # as a table has them
            tasks = schema.from_json(row.text("tasks").encode())
        schema.to_json(schema.parse(tasks))
    except InvalidRequest as error:
        raise inputs.BadRow(f"{row.place}: {error}") from None
    return tasks


def bundled_tasks() -> list[dict[str, Any]]:
    """The first are the shortest. Not every model can read them all."""
    return list(map(json.loads, _BUNDLED_TASKS.read_bytes().splitlines()))


def with_tasks(cases: Iterable[Case], spare: Sequence[dict[str, Any]]) -> list[Case]:
    return [Case(text, own or other) for (text, own), other in zip(cases, cycle(spare))]


def by_tasks(cases: Iterable[Case]) -> list[Arguments]:
    """One call for each different `tasks`."""
    calls: dict[str, Arguments] = {}
    for text, tasks in cases:
        call = calls.setdefault(repr(tasks), {"texts": [], "tasks": tasks, "truncate": True})
        call["texts"].append(text)
    return list(calls.values())


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    def is_readable(tasks: dict[str, Any]) -> bool:
        try:
            return client.decide(model, [], tasks) == []
        except InvalidRequest:
            return False

    spare = list(filter(is_readable, bundled_tasks())) or bundled_tasks()
    cases = with_tasks(read_samples(path or BUNDLED_SAMPLES, column), spare)
    texts = [case.text for case in cases]
    return [
        {"texts": samples.cycled(texts, start, items), "tasks": case.tasks, "truncate": True}
        for start, case in enumerate(cases)
    ]


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    if detect.is_gliner2(source):
        from slipway_build.text.gliner import Gliner

        return Gliner(source, recipe)
    if not detect.is_nli(source):
        raise SlipwayError(
            f"decide needs a GLiNER2 checkpoint, or a sequence classifier with an 'entailment' "
            f"label in its config.json; {source.label} is neither."
        )
    from slipway_build.text.nli import Nli

    return Nli(source, recipe)


def compare(
    answer: list[dict[str, Decision]], expected: list[dict[str, dict[str, float]]], limit: float
) -> Comparison:
    """One error for each text and task."""
    if [list(found) for found in answer] != [list(wanted) for wanted in expected]:
        return Comparison(np.ones(len(expected)), "the tasks are not those that were asked")
    decisions = [decision for found in answer for decision in found.values()]
    return classify.compare(decisions, [p for wanted in expected for p in wanted.values()], limit)
