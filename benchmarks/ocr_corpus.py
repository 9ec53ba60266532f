"""Seeded pictures of known text, and how many characters a reading of one gets wrong.

The pipeline's constants were chosen on the tuning half. Published figures come from the other.
"""

import random
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

import corpus
import tensor_sources
from slipway_build.ocr import samples
from slipway_build.ocr.specimens import FONT_FOLDER, Press, Specimen

HALVES = {"tuning": 10_000, "reporting": 1_000_000}
_PHOTO_SIZES = ((1024, 768), (1600, 1200), (1920, 1080), (1536, 2048), (3264, 2448), (4000, 3000))
_TEXTURES = ("grass.png", "gravel.png", "brick.png")


def make(kind: str, half: str, number: int, photos: Path) -> Specimen:
    """`kind` is documents, photos or crops. `photos` is scikit-image's folder of them."""
    press, seed = _press(half), HALVES[half] + number
    if kind == "photos":
        return press.photo(seed, _scene(seed, photos))
    return press.document(seed) if kind == "documents" else press.crop(seed)


def mistakes(specimen: Specimen, lines: list) -> tuple[int, int]:
    """Characters wrong, and characters printed. `lines` holds each found line's text and box.

    Found lines go to the printed line that they lie on, so reading order and split lines cost
    nothing. Text that lies on none counts as inserted.
    """
    pieces, wrong = [[] for _ in specimen.lines], 0
    for text, box in lines:
        x, y = map(float, np.mean(box, axis=0))
        depths = [cv2.pointPolygonTest(line.box, (x, y), True) for line in specimen.lines]
        if max(depths) > -np.linalg.norm(np.subtract(box[3], box[0])) / 2:
            pieces[np.argmax(depths)].append((x, text))
        else:
            wrong += len(text)
    for line, found in zip(specimen.lines, pieces, strict=True):
        words = " ".join(text for _, text in sorted(found)).split()
        wrong += Levenshtein.distance(" ".join(words), line.text)
    return wrong, sum(len(line.text) for line in specimen.lines)


@cache
def _press(half: str) -> Press:
    """Python's reference, and some Chinese and Japanese, in 16 faces of DejaVu and STIX."""
    english = [text for text in corpus.paragraphs() if _is_prose(text)]
    eastern = [text for text in samples.press().texts if any("一" <= c <= "鿿" for c in text)]
    own = slice(list(HALVES).index(half), None, 2)
    faces = (*FONT_FOLDER.glob("DejaVu*.ttf"), *FONT_FOLDER.glob("STIXGeneral*.ttf"))
    texts = english[own] + eastern[own] * (len(english) // len(eastern) // 5)
    return Press(texts, sorted(face for face in faces if "Display" not in face.name))


def _is_prose(text: str) -> bool:
    return text.isascii() and sum(c.isalnum() or c == " " for c in text) > 0.85 * len(text)


def _scene(seed: int, photos: Path) -> Image.Image:
    """The photographs are small, so enlarged they lack fine detail. Half get a patch of it."""
    rng = random.Random(seed)
    width, height = _PHOTO_SIZES[seed % len(_PHOTO_SIZES)]
    (scene,) = tensor_sources.crops(photos, 1, seed)
    scene = scene.resize((width, height), Image.Resampling.BICUBIC)
    if rng.random() < 0.5:
        texture = np.tile(Image.open(photos / rng.choice(_TEXTURES)), (8, 8))
        scene.paste(Image.fromarray(texture[: height // 4, :width]), (0, height * 3 // 4))
    return scene
