"""Real PP-OCR weights, from the rapidocr package, and pages with known text."""

import io
from importlib import util
from pathlib import Path

import numpy as np
from PIL import Image

from slipway_build.ocr.specimens import CJK_FONT, FONT_FOLDER, Sheet, font_of

_MODELS = Path(util.find_spec("rapidocr").origin).parent / "models"
PARTS = {
    "det": _MODELS / "PP-OCRv6_det_small.onnx",
    "rec": _MODELS / "PP-OCRv6_rec_small.onnx",
    "orient": _MODELS / "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
}
SANS = FONT_FOLDER / "DejaVuSans.ttf"
LINES = [
    "The harbour master counted 27 boats before noon.",
    "Each hull rests on a cradle that rolls down the rails.",
    "Invoice 4096 is due on 12 March, and comes to $318.50",
    "Nobody launches a ship at low tide.",
]


def flags(parts):
    return [flag for role, source in parts.items() for flag in ("--part", f"{role}={source}")]


def sheet(lines=LINES, size=(900, 300), font=26, paper="white", ink="black", mode="RGB", at=30):
    made = Sheet(Image.new(mode, size, paper))
    for row, text in enumerate(lines):
        face = font_of(SANS if text.isascii() else CJK_FONT, font)
        made.write(text, at, at + row * font * 1.8, face, ink)
    return made


def page(*arguments, **options):
    return sheet(*arguments, **options).image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def numbered(count, kind):
    """One file whose pages each say their number."""
    first, *rest = (page([f"Page number {n}"], (400, 100)) for n in range(1, count + 1))
    return saved(first, kind, save_all=True, append_images=rest, resolution=200)


def noise(size, spread, seed=0):
    return np.random.default_rng(seed).normal(0, spread, (*size[::-1], 1))
