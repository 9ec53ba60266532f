"""`slipway embed`, `rerank` and `classify`."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click

from slipway.errors import InvalidRequest
from slipway_build.cli import options

# Texts a client call: large enough to keep the server busy, small enough for steady progress.
_BATCH = 1024
_PREVIEW_CHARACTERS = 70


@dataclass(frozen=True)
class Text:
    index: int
    text: str
    # Where it came from, for error messages.
    place: str


def _call_command(function: Callable[..., None]) -> click.Command:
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


@_call_command
@click.argument("name")
@click.argument("texts", nargs=-1)
@click.option("--prompt", help="The name of one of the checkpoint's prompts.")
def embed(
    name: str,
    texts: Sequence[str],
    files: Sequence[Path],
    prompt: str | None,
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Embed TEXTS, or the lines of --file or standard input."""
    with connect() as client:
        for text, vector in _answers(
            _read(texts, files),
            lambda batch: client.embed(name, batch, truncate=truncate, prompt=prompt),
        ):
            if as_json:
                # Eight decimals keep all that fp32 holds of a typical component, in half the text.
                values = vector.astype(float).round(8).tolist()
                options.print_json({"index": text.index, "text": text.text, "embedding": values})
            else:
                start = " ".join(f"{value:+.4f}" for value in vector[:4])
                click.echo(f"[{start} ... {len(vector)} values]  {_preview(text)}")


@_call_command
@click.argument("name")
@click.argument("query")
@click.argument("documents", nargs=-1)
@click.option("--top", type=click.IntRange(1), help="Show only the best so many.")
def rerank(
    name: str,
    query: str,
    documents: Sequence[str],
    files: Sequence[Path],
    top: int | None,
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Rank DOCUMENTS, or the lines of --file or standard input, for QUERY."""
    with connect() as client:

        def scores(batch: list[str]) -> list[float]:
            ranking = client.rerank(name, query, batch, truncate=truncate)
            return [ranked.score for ranked in sorted(ranking, key=lambda ranked: ranked.index)]

        scored = sorted(_answers(_read(documents, files), scores), key=lambda pair: -pair[1])
    for text, score in scored[:top]:
        if as_json:
            options.print_json({"index": text.index, "text": text.text, "score": score})
        else:
            click.echo(f"{score:8.4f}  [{text.index}] {_preview(text)}")


@_call_command
@click.argument("name")
@click.argument("texts", nargs=-1)
def classify(
    name: str,
    texts: Sequence[str],
    files: Sequence[Path],
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Classify TEXTS, or the lines of --file or standard input."""
    with connect() as client:
        for text, decision in _answers(
            _read(texts, files), lambda batch: client.classify(name, batch, truncate=truncate)
        ):
            if as_json:
                options.print_json({"index": text.index, "text": text.text, **asdict(decision)})
            else:
                labels = [f"{label} {decision.scores[label]:.3f}" for label in decision.labels]
                click.echo(f"{', '.join(labels) or '(no label)'}  {_preview(text)}")


def _read(arguments: Sequence[str], files: Sequence[Path]) -> Iterator[Text]:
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


def _answers(
    texts: Iterator[Text], call: Callable[[list[str]], Iterable[Any]]
) -> Iterator[tuple[Text, Any]]:
    """Each text with its answer, a batch at a time, so that memory stays level."""
    batch = list(islice(texts, _BATCH))
    with ExitStack() as stack:
        advance = _progress(stack) if len(batch) == _BATCH else lambda count: None
        while True:
            try:
                answers = call([text.text for text in batch])
            except InvalidRequest as error:
                raise _in_command_terms(error, batch) from None
            yield from zip(batch, answers, strict=True)
            advance(len(batch))
            if not (batch := list(islice(texts, _BATCH))):
                return


def _progress(stack: ExitStack) -> Callable[[int], None]:
    from slipway_build import progress

    meter = progress.meter()
    if not sys.stdout.isatty():  # there, the answers themselves show progress
        stack.enter_context(meter)
    bar = meter.add_task("Texts", total=None)
    return lambda count: meter.advance(bar, count)


def _in_command_terms(error: InvalidRequest, batch: Sequence[Text]) -> InvalidRequest:
    message = re.sub(r"^\w+\[(\d+)\]", lambda item: batch[int(item[1])].place, str(error))
    return InvalidRequest(message.replace("truncate=True", "--truncate"))


def _preview(text: Text) -> str:
    """One short line, with nothing in it that a terminal would obey."""
    shown = "".join(c if c.isprintable() else " " for c in text.text[:_PREVIEW_CHARACTERS])
    return shown + ("..." if len(text.text) > _PREVIEW_CHARACTERS else "")


COMMANDS = (embed, rerank, classify)
