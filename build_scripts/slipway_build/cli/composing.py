"""`slipway music`."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import SlipwayError
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway import Song

_SUFFIXES = (".wav", ".flac")


@click.command()
@click.argument("name")
@click.option(
    "--lyrics",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A text file, or - for standard input, with headings like [Verse].",
)
@click.option("--tags", default="", show_default=False, help="The style, like piano,calm.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .wav or .flac file.",
)
@click.option("--seconds", type=float, help="The most that it may last.  [default: 120]")
@click.option("--seed", type=int, help="Makes the song repeatable.  [default: drawn, and printed]")
@click.option("--temperature", type=float, help="0 takes the likeliest code.  [default: 1]")
@click.option("--top-k", type=int, help="Draw from so many of the likeliest codes.  [default: 50]")
@click.option("--guidance", type=float, help="Towards the prompt; 1 for none.  [default: 1.5]")
@click.option("--ignore-eos", is_flag=True, help="Do not let the model end the song early.")
@click.option("--codec-steps", type=int, help="Fewer are faster and rougher.  [default: 10]")
@click.option(
    "--codec-guidance", type=float, help="Towards the codes; 1 for none.  [default: 1.25]"
)
@options.as_json
@options.server
def music(
    name: str,
    lyrics: Path | None,
    tags: str,
    output: Path,
    as_json: bool,
    connect: options.Connect,
    **given: Any,
) -> None:
    """Make a song from --lyrics and --tags. --timeout counts for each of its seconds."""
    from slipway import composing
    from slipway_build import inputs

    if output.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(f"{output} must end in {' or '.join(_SUFFIXES)}.")
    if not output.parent.is_dir():
        raise click.UsageError(f"The folder {output.parent} does not exist.")
    words, given = inputs.read_text(lyrics) if lyrics else "", composing.check(given)
    frames = composing.frames(given.get("seconds", composing.DEFAULTS["seconds"]))
    # A song that fails must not replace an earlier one.
    with (
        tempfile.TemporaryDirectory(prefix=".slipway-", dir=output.parent) as folder,
        connect() as client,
        closing(client.stream_music(name, lyrics=words, tags=tags, **given)) as pieces,
    ):
        facts = _save(pieces, Path(folder, output.name), frames, composing.FRAME_MS / 1000)
        if not facts["seconds"]:
            raise SlipwayError("The model ended the song before its first frame. Try another seed.")
        Path(folder, output.name).replace(output)
    if as_json:
        options.print_json({"file": str(output), **facts})
    else:
        ending = "" if facts["finish_reason"] == "stop" else ", cut at --seconds"
        click.echo(f"{output}: {facts['seconds']:g} s{ending}, seed {facts['seed']}")


def _save(song: Iterable["Song"], file: Path, frames: int, frame_seconds: float) -> dict[str, Any]:
    with options.needs("music"):
        import soundfile

    from slipway_build.progress import meter

    with meter() as display:
        writing, rendering = (
            display.add_task(n, total=frames) for n in ("Frames written", "Frames rendered")
        )
        pieces = iter(song)
        piece = next(pieces)
        try:
            with soundfile.SoundFile(file, "w", piece.sample_rate, 2, "PCM_24") as opened:
                for piece in chain([piece], pieces):  # noqa: B020
                    opened.write(piece.audio.T)
                    seconds = opened.frames / piece.sample_rate
                    display.advance(writing, piece.codes.shape[1])
                    display.update(rendering, completed=round(seconds / frame_seconds))
        except soundfile.LibsndfileError as error:
            raise SlipwayError(f"Cannot write {file.name}: {error.error_string}") from None
    return {"seconds": seconds, "seed": piece.seed, "finish_reason": piece.finish_reason}
