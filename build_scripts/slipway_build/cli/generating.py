"""`slipway generate`."""

import sys
from contextlib import closing
from dataclasses import asdict
from typing import Any

import click

from slipway.errors import InvalidRequest
from slipway.wire import MAX_TEXT_BYTES
from slipway_build.cli import options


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
@options.as_json
@options.server
def generate(
    name: str,
    prompt: str | None,
    system: str | None,
    raw: bool,
    as_json: bool,
    connect: options.Connect,
    **sampling: Any,
) -> None:
    """Answer PROMPT, or standard input, printing the text as it is written."""
    if prompt is None and sys.stdin.isatty():
        raise click.UsageError("Give a prompt as an argument, or on standard input.")
    if raw and system:
        raise click.UsageError("--system needs the chat template, which --raw leaves out.")
    if prompt is None:
        prompt = sys.stdin.buffer.read(MAX_TEXT_BYTES + 4).decode("utf-8-sig", "surrogateescape")
    if not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    turns = {"system": system, "user": prompt}
    given = (
        prompt if raw else [{"role": role, "content": text} for role, text in turns.items() if text]
    )
    try:
        with connect() as client:
            if as_json:
                options.print_json(asdict(client.generate(name, given, **sampling)))
                return
            with closing(client.stream(name, given, **sampling)) as pieces:
                for piece in pieces:
                    click.echo(
                        _harmless(piece) if sys.stdout.isatty() else piece, nl=False, color=True
                    )
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("the prompt as a string", "--raw")) from None
    click.echo()


def _harmless(text: str) -> str:
    """Less the controls that a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
