"""The `ocr` call: files into requests, and responses into pages."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from slipway import wire
from slipway.calls import Call, check_list
from slipway.errors import InvalidRequest
from slipway.results import Line, Page
from slipway.wire import Request, Tensors

File = str | os.PathLike[str] | bytes | bytearray | memoryview

# A request is a second or two of work, so that the deadline suits a file of any length.
_FILES_PER_REQUEST = 4
_BYTES_PER_REQUEST = 4 << 20
_PAGES_PER_REQUEST = 4


def ocr(
    model: str, images: Iterable[File], first_page: int, max_pages: int | None
) -> Call[list[Page]]:
    """The first responses hold one page of each file, and say how many more there are."""
    most = wire.MAX_PAGES_IN_A_FILE if max_pages is None else max_pages
    wire.check_counts(first_page=first_page, max_pages=most)
    check_list("images", images, "paths or of files' bytes")
    files = list(images)

    def request(start: int, stop: int, page: int, pages: int) -> Request:
        options = {"first_index": start, "first_page": page, "max_pages": pages}
        return Request(_Contents(files, range(start, stop)), options)

    def follow_up(responses: Sequence[Tensors]) -> list[Request]:
        return [
            request(index, index + 1, page, min(_PAGES_PER_REQUEST, first_page + most - page))
            for response in responses
            for index, _, count, *_ in response["pages"].tolist()
            for page in range(first_page + 1, min(first_page + most, count + 1), _PAGES_PER_REQUEST)
        ]

    def merge(responses: Sequence[Tensors]) -> list[Page]:
        pages = (page for response in responses for page in _pages(response))
        return sorted(pages, key=lambda page: (page.index, page.number))

    spans = _spans([_size(index, file) for index, file in enumerate(files)])
    return Call(model, "ocr", [request(*span, first_page, 1) for span in spans], merge, follow_up)


class _Contents(Mapping[str, NDArray[Any]]):
    """A request's inputs. Files are read as it is sent, so a long list takes little memory."""

    def __init__(self, files: Sequence[File], indices: range) -> None:
        self._files, self._indices = files, indices

    def __getitem__(self, name: str) -> NDArray[Any]:
        return wire.bytes_tensor([_read(index, self._files[index]) for index in self._indices])

    def __iter__(self) -> Iterator[str]:
        return iter(["images"])

    def __len__(self) -> int:
        return 1


def _size(index: int, file: File) -> int:
    if isinstance(file, bytes | bytearray | memoryview):
        size = memoryview(file).nbytes
    elif isinstance(file, str | os.PathLike):
        with _opening(index):
            found = Path(file).stat()
            if not stat.S_ISREG(found.st_mode):
                raise ValueError("it is not a file")
        size = found.st_size
    else:
        raise InvalidRequest(
            f"images[{index}] is of type {type(file).__name__}; it must be a path, or the bytes "
            "of an image or PDF file."
        )
    if size > wire.MAX_FILE_BYTES:
        raise InvalidRequest(
            f"images[{index}] has {size:,} bytes; the limit is {wire.MAX_FILE_BYTES:,}."
        )
    return size


def _read(index: int, file: File) -> bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    with _opening(index):
        return Path(file).read_bytes()


@contextmanager
def _opening(index: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"images[{index}] cannot be read: {reason}.") from error


def _spans(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = total = 0
    for index, size in enumerate(sizes):
        if index - start == _FILES_PER_REQUEST or (total and total + size > _BYTES_PER_REQUEST):
            yield start, index
            start, total = index, 0
        total += size
    yield start, len(sizes)


def _pages(response: Tensors) -> Iterator[Page]:
    columns = (response[name].tolist() for name in ("texts", "scores", "boxes"))
    lines = (
        Line(text.decode(), score, tuple(map(tuple, box)))
        for text, score, box in zip(*columns, strict=True)
    )
    for *facts, count in response["pages"].tolist():
        own = list(islice(lines, count))
        yield Page("\n".join(line.text for line in own), own, *facts)
