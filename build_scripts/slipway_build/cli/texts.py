"""What the commands that take texts share: options, input, and batches with progress."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import InvalidRequest
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway import Decision

# Texts a client call: large enough to keep the server busy, small enough for steady progress.
_BATCH = 1024
_PREVIEW_CHARACTERS = 70


@dataclass(frozen=True)
class Text:
    index: int
    text: str
    # Where it came from, for error messages.
    place: str


def command(function: Callable[..., None]) -> click.Command:
    for decorate in (
        options.server,
        options.as_json,
        click.option("--truncate", is_flag=True, help="Cut texts to the model's length limit."),
        click.option(
            "--file",
            "files",
            multiple=True,
            type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
            help='One text a line, or .jsonl with a "text" key. May be repeated.',
        ),
    ):
        function = decorate(function)
    return click.command()(function)


def read(arguments: Sequence[str], files: Sequence[Path]) -> Iterator[Text]:
    from slipway_build import inputs

    if not arguments and not files:
        if sys.stdin.isatty():
            raise click.UsageError("Give texts as arguments, with --file, or on standard input.")
        files = [inputs.STDIN]
    for index, text in enumerate(arguments):
        yield Text(index, text, f"Text {index + 1}")
    rows = (row for file in files for row in inputs.read_rows(file))
    for index, row in enumerate(rows, len(arguments)):
        yield Text(index, row.text(), row.place)


def answers(
    texts: Iterator[Text], call: Callable[[list[str]], Iterable[Any]], batch_size: int = _BATCH
) -> Iterator[tuple[Text, Any]]:
    """Each text with its answer, a batch at a time, so that memory stays level."""
    batch = list(islice(texts, batch_size))
    with ExitStack() as stack:
        advance = _progress(stack) if len(batch) == batch_size else lambda count: None
        while True:
            try:
                answers = call([text.text for text in batch])
            except InvalidRequest as error:
                raise _in_command_terms(error, batch) from None
            yield from zip(batch, answers, strict=True)
            advance(len(batch))
            if not (batch := list(islice(texts, batch_size))):
                return


def _progress(stack: ExitStack) -> Callable[[int], None]:
    from slipway_build import progress

    meter = progress.meter()
    if not sys.stdout.isatty():  # there, the answers themselves show progress
        stack.enter_context(meter)
    bar = meter.add_task("Texts", total=None)
    return lambda count: meter.advance(bar, count)


def _in_command_terms(error: InvalidRequest, batch: Sequence[Text]) -> InvalidRequest:
    message = re.sub(
        r"^(?:texts|documents)\[(\d+)\]", lambda item: batch[int(item[1])].place, str(error)
    )
    return InvalidRequest(message.replace("truncate=True", "--truncate"))


def describe(decision: "Decision") -> str:
    labels = (f"{label} {decision.scores[label]:.3f}" for label in decision.labels)
    return ", ".join(labels) or "(no label)"


def preview(text: Text) -> str:
    is_cut = len(text.text) > _PREVIEW_CHARACTERS
    return printable(text.text[:_PREVIEW_CHARACTERS]) + "..." * is_cut


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in text)
