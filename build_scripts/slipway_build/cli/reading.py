"""`slipway ocr`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from slipway.errors import InvalidRequest
from slipway.wire import MAX_FILE_BYTES
from slipway_build import image_files
from slipway_build.cli import options, texts

if TYPE_CHECKING:
    from concurrent.futures import Future

    from slipway import Page

# Files in flight, so that the server never runs dry.
_AHEAD = 4
# A long file's pages are printed so many at a time.
_PAGES_A_CALL = 9

Read = Callable[..., list["Page"]]


class _File(NamedTuple):
    name: str
    source: Path | bytes
    # Of its drawings, under --draw.
    place: Path


@click.command()
@click.argument("name")
@click.argument(
    "paths",
    metavar="[FILE|FOLDER]...",
    nargs=-1,
    type=click.Path(allow_dash=True, readable=False, path_type=Path),
)
@click.option(
    "--draw",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save a picture of each page there, with its boxes and text.",
)
@options.as_json
@options.server
def ocr(
    name: str, paths: Sequence[Path], draw: Path | None, as_json: bool, connect: options.Connect
) -> None:
    """Read the text of images and PDFs: files, the files under folders, or standard input."""
    if draw:
        with options.needs("ocr"):
            from slipway_build.ocr import drawing
    files, failed = _files(paths), 0
    with connect() as client, ExitStack() as stack:
        client.ocr(name, [])  # a wrong name or address is not each file's fault
        show = _progress(stack, len(files))
        for done, (file, pages) in enumerate(_read_ahead(partial(client.ocr, name), files)):
            try:
                for page in pages:
                    _print(file, page, as_json, is_alone=len(files) == 1)
                    if draw:
                        drawing.save(file.source, page, draw / file.place)
                    show(done, f"Page {page.number} of {page.page_count}" * (page.page_count > 1))
            except InvalidRequest as error:
                failed += 1
                reason = str(error).removeprefix("images[0]")
                click.echo(texts.printable(f"Error: {file.name}{reason}"), err=True)
            except BrokenPipeError:
                raise
            except OSError as error:
                failed += 1
                message = f"Error: {file.name} was read, but not saved: {error.strerror or error}."
                click.echo(texts.printable(message), err=True)
            show(done + 1, "")
    if failed:
        sys.exit(f"{failed:,} of {len(files):,} files failed." if len(files) > 1 else 1)


def _files(paths: Sequence[Path]) -> list[_File]:
    if not paths and sys.stdin.isatty():
        raise click.UsageError("Give files or folders as arguments, or a file on standard input.")
    files: dict[Path, _File] = {}
    for path in paths or [Path("-")]:
        if path == Path("-"):
            content = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
            files[path] = _File("standard input", content, Path("stdin"))
            continue
        for file in image_files.find(path):
            place = wanted = file.relative_to(path if path.is_dir() else path.parent)
            copy = 1
            while place in files:
                place = wanted.with_stem(f"{wanted.stem}-{(copy := copy + 1)}")
            files[place] = _File(click.format_filename(file), file, place)
    return list(files.values())


def _read_ahead(read: Read, files: Sequence[_File]) -> Iterator[tuple[_File, Iterator["Page"]]]:
    def pages(file: _File, first: "Future[list[Page]]") -> Iterator["Page"]:
        yield from (found := first.result())
        while (last := found[-1]).number < last.page_count:
            found = read([file.source], first_page=last.number + 1, max_pages=_PAGES_A_CALL)
            yield from found

    for file, first in texts.ahead(lambda file: read([file.source], max_pages=1), files, _AHEAD):
        yield file, pages(file, first)


def _progress(stack: ExitStack, total: int) -> Callable[[int, str], None]:
    # On a terminal, the pages themselves show progress.
    if sys.stdout.isatty() or not sys.stderr.isatty():
        return lambda done, detail: None
    from slipway_build import progress

    meter = stack.enter_context(progress.meter())
    bar = meter.add_task("Files", total=total)
    return lambda done, detail: meter.update(bar, completed=done, description=detail or "Files")


def _print(file: _File, page: "Page", as_json: bool, is_alone: bool) -> None:
    if as_json:
        fields = {key: value for key, value in asdict(page).items() if key != "index"}
        options.print_json({"file": file.name, **fields})
        return
    if not is_alone or page.page_count > 1:
        number = f", page {page.number}" * (page.page_count > 1)
        click.echo(f"==> {texts.printable(file.name)}{number} <==")
    for line in page.lines:
        click.echo(texts.printable(line.text))
