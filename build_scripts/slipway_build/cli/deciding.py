"""`slipway decide`."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from slipway.errors import InvalidRequest, SlipwayError
from slipway_build.cli import options, texts

# These models are slow, and answers should come every few seconds.
_BATCH = 64


@texts.command
@click.argument("name")
@click.argument("given", metavar="[TEXTS]...", nargs=-1)
@click.option(
    "--task",
    "single",
    multiple=True,
    metavar="NAME=LABEL,LABEL",
    help="A task with one answer. May be repeated.",
)
@click.option(
    "--multi",
    multiple=True,
    metavar="NAME=LABEL,LABEL",
    help="A task with any number of answers. May be repeated.",
)
@click.option("--threshold", type=float, help="For each --multi task.  [default: 0.5]")
@click.option("--top-k", type=int, help="The most answers of each --multi task.")
@click.option(
    "--tasks",
    "tasks_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON file of tasks, which may have descriptions, prompts and examples.",
)
def decide(
    name: str,
    job: texts.Job,
    single: Sequence[str],
    multi: Sequence[str],
    threshold: float | None,
    top_k: int | None,
    tasks_file: Path | None,
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Answer the tasks for TEXTS, or for the rows of --file or standard input."""
    if not multi and (threshold, top_k) != (None, None):
        raise click.UsageError("--threshold and --top-k apply to --multi tasks, and there is none.")
    tasks = _read_tasks(tasks_file) if tasks_file else {}
    several = {"multi_label": True, "threshold": threshold, "top_k": top_k}
    for flags, settings in ((single, {}), (multi, several)):
        for task, labels in map(_split, flags):
            if task in tasks:
                raise click.UsageError(f"Two tasks are named {task!r}.")
            if len(labels) == 1 and not settings:
                raise click.UsageError(
                    f"--task {task} has one label, so there is nothing to choose. Put commas "
                    "between labels, or score one alone with --multi."
                )
            tasks[task] = {"labels": labels, **settings}
    if not tasks:
        raise click.UsageError("Give tasks, like --task team=billing,support, or --tasks FILE.")
    with connect() as client:
        for text, decisions in job.in_batches(
            lambda batch: client.decide(name, batch, tasks, truncate=truncate), _BATCH
        ):
            if as_json:
                by_task = {task: vars(decision) for task, decision in decisions.items()}
                options.print_json(text.record(tasks=by_task))
            else:
                shown = (f"{task}: {texts.describe(d)}" for task, d in decisions.items())
                click.echo(f"{texts.printable('; '.join(shown))}  {texts.preview(text)}")


def _split(flag: str) -> tuple[str, list[str]]:
    task, equals, labels = flag.partition("=")
    try:
        (row,) = csv.reader([labels], skipinitialspace=True, strict=True)
    except csv.Error:
        equals = ""
    if not equals:
        raise click.UsageError(
            f'{flag!r}: write a task as NAME=LABEL,LABEL, with "quotes" around a label that has '
            "a comma. For a file, use --tasks."
        )
    return task.strip(), [label.strip() for label in row]


def _read_tasks(file: Path) -> dict[str, Any]:
    from slipway import schema

    with file.open("rb") as stream:
        raw = stream.read(schema.MAX_BYTES + 1)
    try:
        tasks = schema.from_json(raw)
        schema.parse(tasks)
    except InvalidRequest as error:
        raise SlipwayError(f"{file}: {error}") from None
    return dict(tasks)
