"""What the commands that take texts share: options, input, batches, and rows that fail."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import InvalidRequest, SlipwayError
from slipway.quoting import shown
from slipway_build.cli import options

if TYPE_CHECKING:
    from concurrent.futures import Future

    from slipway import Decision
    from slipway_build.inputs import Row

# Texts a client call: large enough to keep the server busy, small enough for steady progress.
_BATCH = 1024
_BATCH_CHARACTERS = 8 << 20
_PREVIEW_CHARACTERS = 70
# How the client and the server begin a refusal of one item.
_ITEM = re.compile(r"(?:texts|documents)\[(\d+)\]")


@dataclass(slots=True)
class Text:
    # Among all the rows, bad ones too.
    index: int
    text: str
    # Where it came from, for error messages.
    place: str = ""
    id: Any = None
    # Why it has no answer, from its place on.
    fault: str | None = None

    def record(self, **answer: Any) -> dict[str, Any]:
        """What --json prints."""
        own = {} if self.id is None else {"id": self.id}
        return {"index": self.index, **own, "text": self.text, **answer}


class Job:
    """A command's texts. A bad one is reported in its turn, and fails the command at its end."""

    def __init__(
        self,
        arguments: Sequence[str],
        files: Sequence[Path],
        column: str | None,
        id_column: str | None,
    ) -> None:
        self._columns = [column or "text", *filter(None, [id_column])]
        self._names_columns = bool(column or id_column)
        if arguments and not files and self._names_columns:
            raise click.UsageError("--column and --id-column need --file or standard input.")
        if not arguments and not files and sys.stdin.isatty():
            raise click.UsageError("Give texts as arguments, with --file, or on standard input.")
        self._arguments, self._files = arguments, files or [Path("-")] * (not arguments)
        self._answered = self._failed = 0

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._failed and not kind:
            tally = f"{self._answered:,} answered, {self._failed:,} failed."
            sys.exit(tally if self._answered + self._failed > 1 else 1)

    def in_batches[T](
        self, call: Callable[[list[str]], Iterable[T]], size: int = _BATCH
    ) -> Iterator[tuple[Text, T]]:
        """Each good text with its answer, a batch at a time, so that memory stays level."""
        return self._reported(_batched(self._texts(), call, size))

    def side_by_side[T](self, call: Callable[[str], T], width: int) -> Iterator[tuple[Text, T]]:
        """The same, for a call that takes one text. Whatever it refuses is that text's fault."""

        def answer(text: Text) -> T | None:
            try:
                return None if text.fault else call(text.text)
            except InvalidRequest as error:
                text.fault = f"{text.place}: {error}"
                return None

        started = ahead(answer, self._texts(), width)
        return self._reported((text, future.result()) for text, future in started)

    def _texts(self) -> Iterator[Text]:
        indexes = count()
        for text in self._arguments:
            yield Text(index := next(indexes), text, f"Text {index + 1}")
        for file in self._files:
            from slipway_build import inputs

            row = None
            try:
                for row in inputs.read_rows(file, self._columns * self._names_columns):
                    yield self._text(next(indexes), row)
            except SlipwayError as error:
                yield Text(-1, "", fault=str(error))
                continue
            if row is None:
                click.echo(f"Warning: {inputs.name_of(file)} has no rows.", err=True)

    def _text(self, index: int, row: "Row") -> Text:
        column, id_column, *_ = *self._columns, "id"
        text = Text(index, "", row.place)
        try:
            text.id = row.id(id_column)
            if text.id is not None:
                text.place += f" (id {shown(text.id)})"
            text.text = row.text(column)
        except SlipwayError as error:
            text.fault = str(error).replace(row.place, text.place, 1)
        return text

    def _reported(self, outcomes: Iterator[tuple[Text, Any]]) -> Iterator[tuple[Text, Any]]:
        with _progress() as advance:
            for text, answer in outcomes:
                if text.fault:
                    self._failed += 1
                    # Not click.echo, which would write over the progress display.
                    print(printable(f"Error: {text.fault}"), file=sys.stderr)
                else:
                    self._answered += 1
                    yield text, answer
                advance()


def file_options(function: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option(
            "--id-column", metavar="NAME", help="The one that has their ids.  [default: id, if any]"
        ),
        options.column,
        click.option(
            "--file",
            "files",
            multiple=True,
            type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
            help="One text a line, or a .csv, .tsv or .jsonl file. May be repeated.",
        ),
    ):
        function = decorate(function)
    return function


def command(function: Callable[..., None]) -> click.Command:
    """A command whose argument `given` and whose files reach it as `job`."""

    @click.command()
    @file_options
    @click.option("--truncate", is_flag=True, help="Cut texts to the model's length limit.")
    @options.as_json
    @options.server
    @wraps(function)
    def run(
        given: Sequence[str],
        files: Sequence[Path],
        column: str | None,
        id_column: str | None,
        **rest: Any,
    ) -> None:
        with Job(given, files, column, id_column) as job:
            function(job=job, **rest)

    return run


def _batched[T](
    texts: Iterator[Text], call: Callable[[list[str]], Iterable[T]], most: int
) -> Iterator[tuple[Text, T | None]]:
    """A refusal names one text and loses the call's work, so calls shrink after each."""
    waiting, size, is_first = deque[Text](), most, True
    while True:
        batch = _take(chain((waiting.popleft() for _ in range(len(waiting))), texts), size)
        sound = [text for text in batch if not text.fault]
        try:
            # An empty input still makes one call, which checks the model and the options.
            answers = iter(call([text.text for text in sound]) if sound or is_first else ())
        except InvalidRequest as error:
            message = str(error).replace("truncate=True", "--truncate")
            if not (item := _ITEM.match(message)):
                raise InvalidRequest(message) from None
            refused = sound[int(item[1])]
            refused.fault = refused.place + message[item.end() :]
            size = batch.index(refused) + 1
            waiting.extendleft(reversed(batch))
            continue
        for text in batch:
            yield text, None if text.fault else next(answers)
        if not waiting:
            if not (following := next(texts, None)):
                return
            waiting.append(following)
        size, is_first = min(2 * size + 2, most), False


def _take(texts: Iterable[Text], size: int) -> list[Text]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if len(batch) == size or (characters := characters + len(text.text)) > _BATCH_CHARACTERS:
            break
    return batch


def ahead[I, T](
    work: Callable[[I], T], items: Iterable[I], width: int
) -> Iterator[tuple[I, "Future[T]"]]:
    """Each item in order, with so many later ones under way that the server never runs dry."""
    from concurrent.futures import ThreadPoolExecutor

    pool, started = ThreadPoolExecutor(width), deque[tuple[I, "Future[T]"]]()
    try:
        for item in items:
            started.append((item, pool.submit(work, item)))
            if len(started) > 2 * width:
                yield started.popleft()
        yield from started
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _progress() -> Iterator[Callable[[], None]]:
    # On a terminal, the answers themselves show progress.
    if sys.stdout.isatty() or not sys.stderr.isatty():
        yield lambda: None
        return
    from slipway_build import progress

    with progress.meter() as meter:
        yield partial(meter.advance, meter.add_task("Texts", total=None))


def describe(decision: "Decision") -> str:
    labels = (f"{label} {decision.scores[label]:.3f}" for label in decision.labels)
    return ", ".join(labels) or "(no label)"


def preview(text: Text) -> str:
    own = "" if text.id is None else f"{text.id}: "
    is_cut = len(text.text) > _PREVIEW_CHARACTERS
    return printable(own + text.text[:_PREVIEW_CHARACTERS]) + "..." * is_cut


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
