"""A picture of a page with its boxes, beside the same boxes with the text that was read."""

import math
from pathlib import Path

from noto_cjk_sans_otc import FONT_PATH
from PIL import Image, ImageDraw, ImageFont

from slipway import Line, Page
from slipway_backend.ocr import documents
from slipway_build.image_files import DRAWING_SUFFIX

# A page is drawn no smaller or larger than this, on its longer side.
_SIDES = (640, 2400)
_SURE, _DOUBTFUL = "#0a8f3c", "#e0480b"
_SURE_SCORE = 0.9
_FONT_SHARE = 0.75


def save(file: Path | bytes, page: Page, name: Path) -> None:
    """`name` gets the page's number, and a suffix that no input is likely to have."""
    content = file if isinstance(file, bytes) else file.read_bytes()
    wanted = range(page.number, page.number + 1)
    pixels = documents.open_pages(str(name), content, wanted).page(page.number)
    upright = Image.fromarray(pixels[..., ::-1]).rotate(page.rotation, expand=True)
    longest = max(upright.size)
    scale = min(max(longest, _SIDES[0]), _SIDES[1]) / longest
    width, height = (math.ceil(side * scale) for side in upright.size)
    # A wide page has its text below it, and a tall one beside it.
    shift = (0, height) if width > 1.5 * height else (width, 0)
    picture = Image.new("RGB", (width + shift[0], height + shift[1]), "white")
    picture.paste(upright.resize((width, height)))
    for line in page.lines:
        for dx, dy in ((0, 0), shift):
            box = [(x * scale + dx, y * scale + dy) for x, y in line.box]
            colour = _SURE if line.score >= _SURE_SCORE else _DOUBTFUL
            ImageDraw.Draw(picture).polygon(box, outline=colour, width=1 + width // 1200)
        _write(picture, line, box)
    number = f".{page.number}" * (page.page_count > 1)
    name.parent.mkdir(parents=True, exist_ok=True)
    picture.save(name.with_name(f"{name.name}{number}{DRAWING_SUFFIX}"), compress_level=3)


def _write(picture: Image.Image, line: Line, box: list[tuple[float, float]]) -> None:
    length, height = (max(1, round(math.dist(box[0], box[corner]))) for corner in (1, 3))
    font = ImageFont.truetype(str(FONT_PATH), max(1, height * _FONT_SHARE))
    ink = Image.new("L", (max(length, round(font.getlength(line.text)) + height // 2), height))
    ImageDraw.Draw(ink).text((height / 4, height / 2), line.text, 255, font, anchor="lm")
    angle = math.degrees(math.atan2(box[0][1] - box[1][1], box[1][0] - box[0][0]))
    ink = ink.resize((length, height)).rotate(angle, Image.Resampling.BICUBIC, expand=True)
    x, y = ((box[0][axis] + box[2][axis] - ink.size[axis]) / 2 for axis in (0, 1))
    picture.paste("black", (round(x), round(y)), ink)
