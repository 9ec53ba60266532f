"""`slipway embed`, `rerank` and `classify`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing

import click

from slipway.errors import SlipwayError
from slipway_build.cli import options, texts
from slipway_build.cli.texts import Job, Text


@texts.command
@click.argument("name")
@click.argument("given", metavar="[TEXTS]...", nargs=-1)
@click.option("--prompt", help="The name of one of the checkpoint's prompts.")
def embed(
    name: str, job: Job, prompt: str | None, truncate: bool, as_json: bool, connect: options.Connect
) -> None:
    """Embed TEXTS, or the rows of --file or standard input."""
    with connect() as client:
        for text, vector in job.in_batches(
            lambda batch: client.embed(name, batch, truncate=truncate, prompt=prompt)
        ):
            if as_json:
                # Eight decimals keep all that fp32 holds of a typical component, in half the text.
                options.print_json(text.record(embedding=vector.astype(float).round(8).tolist()))
            else:
                start = " ".join(f"{value:+.4f}" for value in vector[:4])
                click.echo(f"[{start} ... {len(vector)} values]  {texts.preview(text)}")


@texts.command
@click.argument("name")
@click.argument("query")
@click.argument("given", metavar="[DOCUMENTS]...", nargs=-1)
@click.option("--top", type=click.IntRange(1), help="Show only the best so many.")
def rerank(
    name: str,
    query: str,
    job: Job,
    top: int | None,
    truncate: bool,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Rank DOCUMENTS, or the rows of --file or standard input, for QUERY."""
    with connect() as client:

        def scores(batch: list[str]) -> list[float]:
            ranking = client.rerank(name, query, batch, truncate=truncate)
            return [ranked.score for ranked in sorted(ranking, key=lambda ranked: ranked.index)]

        for rank, (text, score) in enumerate(_best_first(job.in_batches(scores)), 1):
            if as_json:
                options.print_json(text.record(score=score))
            else:
                click.echo(f"{score:8.4f}  [{text.index}] {texts.preview(text)}")
            if rank == top:
                break


def _best_first(scored: Iterable[tuple[Text, float]]) -> Iterator[tuple[Text, float]]:
    """SQLite sorts in level memory: past 2 MB, it spills to a temporary file with no name."""
    import sqlite3

    rows = ((text.index, text.text, json.dumps(text.id), score) for text, score in scored)
    try:
        with closing(sqlite3.connect("")) as spill:
            spill.execute("CREATE TABLE scored (place, text, id, score)")
            spill.executemany("INSERT INTO scored VALUES (?, ?, ?, ?)", rows)
            ranked = spill.execute("SELECT * FROM scored ORDER BY score DESC, place")
            for index, text, written_id, score in ranked:
                yield Text(index, text, id=json.loads(written_id)), score
    except sqlite3.OperationalError as error:
        raise SlipwayError(
            f"Cannot sort the documents: {error}. Set TMPDIR to more room."
        ) from None


@texts.command
@click.argument("name")
@click.argument("given", metavar="[TEXTS]...", nargs=-1)
def classify(name: str, job: Job, truncate: bool, as_json: bool, connect: options.Connect) -> None:
    """Classify TEXTS, or the rows of --file or standard input."""
    with connect() as client:
        for text, decision in job.in_batches(
            lambda batch: client.classify(name, batch, truncate=truncate)
        ):
            if as_json:
                options.print_json(text.record(**vars(decision)))
            else:
                click.echo(f"{texts.printable(texts.describe(decision))}  {texts.preview(text)}")
