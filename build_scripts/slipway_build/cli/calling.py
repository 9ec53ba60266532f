"""`slipway embed`, `rerank` and `classify`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from slipway_build.cli import options, texts


@texts.command
@click.argument("name")
@click.argument("given", metavar="[TEXTS]...", nargs=-1)
@click.option("--prompt", help="The name of one of the checkpoint's prompts.")
def embed(
    name: str,
    given: Sequence[str],
    files: Sequence[Path],
    prompt: str | None,
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Embed TEXTS, or the lines of --file or standard input."""
    with connect() as client:
        for text, vector in texts.answers(
            texts.read(given, files),
            lambda batch: client.embed(name, batch, truncate=truncate, prompt=prompt),
        ):
            if as_json:
                # Eight decimals keep all that fp32 holds of a typical component, in half the text.
                values = vector.astype(float).round(8).tolist()
                options.print_json({"index": text.index, "text": text.text, "embedding": values})
            else:
                start = " ".join(f"{value:+.4f}" for value in vector[:4])
                click.echo(f"[{start} ... {len(vector)} values]  {texts.preview(text)}")


@texts.command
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

        scored = sorted(
            texts.answers(texts.read(documents, files), scores), key=lambda pair: -pair[1]
        )
    for text, score in scored[:top]:
        if as_json:
            options.print_json({"index": text.index, "text": text.text, "score": score})
        else:
            click.echo(f"{score:8.4f}  [{text.index}] {texts.preview(text)}")


@texts.command
@click.argument("name")
@click.argument("given", metavar="[TEXTS]...", nargs=-1)
def classify(
    name: str,
    given: Sequence[str],
    files: Sequence[Path],
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Classify TEXTS, or the lines of --file or standard input."""
    with connect() as client:
        for text, decision in texts.answers(
            texts.read(given, files), lambda batch: client.classify(name, batch, truncate=truncate)
        ):
            if as_json:
                options.print_json({"index": text.index, "text": text.text, **asdict(decision)})
            else:
                click.echo(f"{texts.printable(texts.describe(decision))}  {texts.preview(text)}")


COMMANDS = (embed, rerank, classify)
