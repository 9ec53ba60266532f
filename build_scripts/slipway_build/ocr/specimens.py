"""Seeded pictures of known text: scanned documents, photographed signs and small crops."""

import io
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from noto_cjk_sans_otc import FONT_PATH
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

CJK_FONT = Path(str(FONT_PATH))
FONT_FOLDER = Path(matplotlib.get_data_path(), "fonts", "ttf")
_A4_INCHES = (8.27, 11.69)
# A line may break after a space, or after any character of a script that has no spaces.
_WORD = re.compile(r"[^\s\u2e80-\uffff]+\s*|\S\s*")

Colour = tuple[int, ...]


class Printed(NamedTuple):
    text: str
    # [4, 2]: x and y, clockwise from the top left.
    box: NDArray[Any]


class Specimen(NamedTuple):
    file: bytes
    # In reading order.
    lines: list[Printed]


@dataclass
class Sheet:
    image: Image.Image
    lines: list[Printed] = field(default_factory=list)

    def write(
        self, text: str, x: float, y: float, font: ImageFont.FreeTypeFont, ink: Colour
    ) -> None:
        draw = ImageDraw.Draw(self.image)
        draw.text((x, y), text, ink, font)
        left, top, right, bottom = draw.textbbox((x, y), text, font)
        self.lines.append(Printed(text, _corners(left, top, right, bottom)))

    def photographed(self, rng: random.Random, wear: float) -> Specimen:
        """`wear` is 0 for a clean PNG, and 1 for a tilted, shaded, soft and noisy JPEG."""
        file = io.BytesIO()
        if not wear:
            self.image.save(file, "PNG", compress_level=3)
            return Specimen(file.getvalue(), self.lines)
        size, noise = self.image.size, np.random.default_rng(rng.getrandbits(32))
        frame = _corners(0, 0, *size)
        moved = frame + (noise.uniform(-0.03, 0.03, (4, 2)) * wear * min(size)).astype(np.float32)
        warp = cv2.getPerspectiveTransform(frame, moved)
        pixels: NDArray[Any] = cv2.warpPerspective(
            np.asarray(self.image), warp, size, borderMode=cv2.BORDER_REPLICATE
        )
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.3 + rng.uniform(0, 0.6) * wear)
        light = cv2.resize(noise.uniform(1 - 0.35 * wear, 1, (3, 3)).astype(np.float32), size)
        grain = noise.standard_normal(light.shape, np.float32) * rng.uniform(2, 10) * wear
        pixels = (pixels * light[..., None] + grain[..., None]).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file, "JPEG", quality=round(92 - rng.uniform(0, 45) * wear))
        lines = [Printed(t, cv2.perspectiveTransform(box[None], warp)[0]) for t, box in self.lines]
        return Specimen(file.getvalue(), lines)


@dataclass(frozen=True)
class Press:
    """Sets `texts` in `fonts`, or in the CJK font where those lack a character."""

    texts: Sequence[str]
    fonts: Sequence[Path]

    def document(self, seed: int, most_lines: int = 80) -> Specimen:
        """An A4 page in one or two columns, at 100 to 200 dpi."""
        rng = random.Random(f"document {seed}")
        dpi, face = rng.choice((100, 150, 150, 200)), rng.choice(self.fonts)
        width, height = (round(inches * dpi) for inches in _A4_INCHES)
        size, columns = round(rng.uniform(9, 13) * dpi / 72), rng.choice((1, 1, 2))
        pitch, column = size * rng.uniform(1.25, 1.9), (width - 1.3 * dpi) / columns
        rows = min(int((height - 2 * dpi) / pitch), most_lines // columns)
        sheet = Sheet(Image.new("RGB", (width, height), "white"))
        lines = self._wrapped(rng, face, size, column - 0.3 * dpi)
        for place in range(rows * columns):
            text, font = next(lines)
            x, y = 0.8 * dpi + place // rows * column, dpi + place % rows * pitch
            sheet.write(text, x, y, font, (0, 0, 0))
        return sheet.photographed(rng, rng.choice((0, 0.4, 1)))

    def photo(self, seed: int, scene: Image.Image | None = None) -> Specimen:
        """A few signs, of very different sizes, in a scene."""
        rng = random.Random(f"photo {seed}")
        sheet = Sheet(scene.copy() if scene else _scene(rng))
        (width, height), count = sheet.image.size, rng.randint(2, 5)
        band = height * 0.9 / count
        for place in range(count):
            size = round(max(14, band / 2.2 * 6 ** -rng.random()))
            measure = min(width * 0.85, size * rng.uniform(5, 16))
            text, font = next(self._wrapped(rng, rng.choice(self.fonts), size, measure))
            length, (ink, board) = font.getlength(text), _colours(rng)
            x = 0.05 * width + rng.uniform(0, 0.9 * width - length)
            y = 0.05 * height + place * band + rng.uniform(0.4 * size, band - 1.7 * size)
            outline = (x - size / 2, y - 0.4 * size, x + length + size / 2, y + 1.7 * size)
            ImageDraw.Draw(sheet.image).rectangle(outline, board)
            sheet.write(text, x, y, font, ink)
        return sheet.photographed(rng, rng.uniform(0.3, 1))

    def crop(self, seed: int) -> Specimen:
        """A word or a few, with little around them."""
        rng = random.Random(f"crop {seed}")
        size = rng.randint(14, 44)
        lines = self._wrapped(rng, rng.choice(self.fonts), size, size * rng.uniform(4, 14))
        (text, font), (ink, paper) = next(lines), _colours(rng)
        margin = round(size * rng.uniform(0.15, 0.6))
        left, top, right, bottom = map(round, font.getbbox(text))
        shape = (right - left + 2 * margin, bottom - top + 2 * margin)
        sheet = Sheet(Image.new("RGB", shape, paper))
        sheet.write(text, margin - left, margin - top, font, ink)
        return sheet.photographed(rng, rng.choice((0, 0.5)))

    def _wrapped(
        self, rng: random.Random, face: Path, size: int, measure: float
    ) -> Iterator[tuple[str, ImageFont.FreeTypeFont]]:
        while True:
            text = " ".join(rng.choice(self.texts).split())
            font, line = font_of(face if can_print(text, face) else CJK_FONT, size), ""
            for word in [*_WORD.findall(text), None]:
                if word is None or font.getlength(line + word.strip()) > measure:
                    # Punctuation alone is no line, and a word that is too long fits on none.
                    if sum(map(str.isalnum, line)) > 1 and font.getlength(line.strip()) <= measure:
                        yield line.strip(), font
                    line = ""
                line += word or ""


def can_print(text: str, face: Path) -> bool:
    return _characters(face).issuperset(text)


@cache
def font_of(face: Path, size: int) -> ImageFont.FreeTypeFont:
    # The basic layout is the same on every machine.
    return ImageFont.truetype(face, size, layout_engine=ImageFont.Layout.BASIC)


@cache
def _characters(face: Path) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(str(face)).get_charmap()))


def _corners(left: float, top: float, right: float, bottom: float) -> NDArray[np.float32]:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float32)


def _colours(rng: random.Random) -> list[Colour]:
    """A dark one and a light one, in either order."""
    pair = [tuple(rng.randint(low, low + 90) for _ in range(3)) for low in (0, 165)]
    return rng.sample(pair, 2)


def _scene(rng: random.Random) -> Image.Image:
    """Noise at several scales, the finer the fainter, as in photographs."""
    size = rng.choice(((800, 600), (1280, 960), (1200, 1600), (2048, 1536)))
    noise = np.random.default_rng(rng.getrandbits(32))
    layers = (
        cv2.resize(noise.standard_normal((cells, cells, 3), np.float32) * 70 / cells**0.4, size)
        for cells in (3, 12, 48, 200)
    )
    return Image.fromarray(np.clip(128 + sum(layers), 0, 255).astype(np.uint8))
