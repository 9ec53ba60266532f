"""`slipway generate`."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import InvalidRequest
from slipway_build.cli import options, texts

if TYPE_CHECKING:
    from slipway import Completion

# Rows in flight, which the server decodes together.
_ROWS_AT_ONCE = 16


@click.command()
@click.argument("name")
@click.argument("prompt", required=False)
@click.option("--system", help="A system message, before the prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--max-tokens", type=int, help="The most tokens to write.  [default: 256]")
@click.option("--temperature", type=float, help="0 takes the likeliest token.")
@click.option("--top-k", type=int, help="Draw from so many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Draw from the likeliest that make up this share.")
@click.option("--repetition-penalty", type=float, help="Above 1, tokens recur less.")
@click.option("--seed", type=int, help="Makes the draws repeatable.")
@click.option("--stop", multiple=True, help="End before this text. May be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Write on past the model's own end.")
@texts.file_options
@options.as_json
@options.server
def generate(
    name: str,
    prompt: str | None,
    system: str | None,
    raw: bool,
    files: Sequence[Path],
    column: str | None,
    id_column: str | None,
    as_json: bool,
    connect: options.Connect,
    **sampling: Any,
) -> None:
    """Answer PROMPT, or standard input, printing the text as it is written.

    With --file or --column, answer each row as a prompt of its own.
    """

    def asked(text: str) -> Any:
        turns = {"system": system, "user": text}
        return text if raw else [{"role": role, "content": t} for role, t in turns.items() if t]

    def answer(text: str, **changes: Any) -> "Completion":
        if not text.strip():
            raise InvalidRequest("The prompt is empty.")
        return client.generate(name, asked(text), **sampling | changes)

    if raw and system:
        raise click.UsageError("--system needs the chat template, which --raw leaves out.")
    try:
        with connect() as client:
            if files or column or id_column:
                with texts.Job([prompt] if prompt else [], files, column, id_column) as job:
                    # A wrong model or option is not each row's fault.
                    answer("a", max_tokens=1)
                    _print_rows(job, answer, as_json)
            elif as_json:
                options.print_json(asdict(answer(_whole(prompt))))
            else:
                with closing(client.stream(name, asked(_whole(prompt)), **sampling)) as pieces:
                    piece = ""
                    try:
                        for piece in pieces:
                            _print_text(piece)
                    finally:
                        click.echo(nl=bool(piece))  # so that an error begins its own line
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("the prompt as a string", "--raw")) from None


def _whole(prompt: str | None) -> str:
    from slipway.wire import MAX_TEXT_BYTES

    if prompt is None and sys.stdin.isatty():
        raise click.UsageError("Give a prompt as an argument, with --file, or on standard input.")
    if prompt is None:
        prompt = sys.stdin.buffer.read(MAX_TEXT_BYTES + 4).decode("utf-8-sig", "surrogateescape")
    if not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    return prompt


def _print_rows(job: texts.Job, answer: Callable[[str], "Completion"], as_json: bool) -> None:
    for row, completion in job.side_by_side(answer, _ROWS_AT_ONCE):
        if as_json:
            options.print_json(row.record(prompt=row.text, **asdict(completion)))
        else:
            click.echo(f"==> {texts.preview(row)} <==")
            _print_text(f"{completion.text}\n")


def _print_text(text: str) -> None:
    click.echo(_harmless(text) if sys.stdout.isatty() else text, nl=False, color=True)


def _harmless(text: str) -> str:
    """Less the controls that a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
