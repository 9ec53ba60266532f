"""Pages to gate, calibrate and load-test on: the user's own, or rendered ones."""

import io
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from slipway.errors import InvalidRequest, SlipwayError
from slipway_build.image_files import find
from slipway_build.tensor.samples import spread
from slipway_build.text.samples import BUNDLED_TEXTS, read_texts

if TYPE_CHECKING:
    from slipway_build.ocr.specimens import Press

# Of more files than this, an even spread is used, and of each the first few pages.
_MOST_FILES = 48
MOST_PAGES = 2
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "DejaVuSerif-Italic"),
    *("STIXGeneral", "STIXGeneralBol"),
)


def read(path: Path) -> list[bytes]:
    from slipway_backend.ocr import documents

    files = spread(find(path), _MOST_FILES)
    contents = [file.read_bytes() for file in files]
    try:
        for file, content in zip(files, contents, strict=True):
            document = documents.open_pages(str(file), content, range(1, MOST_PAGES + 1))
            for number in document.pixel_counts:
                document.page(number)
    except InvalidRequest as error:
        raise SlipwayError(str(error)) from None
    return contents


def press(alphabet: Collection[str] | None = None) -> "Press":
    """For the bundled texts that the recogniser has the characters of."""
    from slipway_build.ocr.specimens import CJK_FONT, FONT_FOLDER, Press, can_print

    texts = (" ".join(text.split()) for text in read_texts(BUNDLED_TEXTS))
    printable = [
        text for text in texts if can_print(text, CJK_FONT) and sum(map(str.isalnum, text)) > 1
    ]
    known = {*(alphabet or ()), " "}
    fitting = [text for text in printable if known.issuperset(text)]
    return Press(fitting or printable, [FONT_FOLDER / f"{name}.ttf" for name in _FONTS])


def rendered(press: "Press", seeds: Iterable[int], lines: int) -> list[bytes]:
    """For each seed, a document of so many lines, a photo and four crops."""
    return [
        specimen.file
        for seed in seeds
        for specimen in (
            press.document(seed, lines),
            press.photo(seed),
            *(press.crop(4 * seed + place) for place in range(4)),
        )
    ]


def extremes(press: "Press") -> list[bytes]:
    """The smallest image, a strip that needs several tiles and windows, and turned pages."""
    from PIL import Image

    from slipway_build.ocr.specimens import Sheet, font_of

    strip = Sheet(Image.new("RGB", (2400, 32), "white"))
    text = " ".join(text for text in press.texts if text.isascii())[:220]
    strip.write(text, 6, 3, font_of(press.fonts[0], 20), (0, 0, 0))
    page = Image.open(io.BytesIO(press.document(-1, 4).file))
    files = []
    for image in (
        Image.new("L", (1, 1)),
        strip.image,
        *(page.rotate(a, expand=True) for a in (90, 180)),
    ):
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files
