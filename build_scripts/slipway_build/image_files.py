"""Finds the images and PDFs in a folder."""

import re
from pathlib import Path

from slipway.errors import SlipwayError

IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
# The last three are not read. They are listed so that each is reported, and not passed over.
_PAGES = (*IMAGES, ".pdf", ".heic", ".heif", ".avif")
# Of what `slipway ocr --draw` writes. A folder's own drawings are not read again.
DRAWING_SUFFIX = ".ocr.png"


def find(path: Path) -> list[Path]:
    """A file itself, or those in and under a folder, less hidden ones: page2 before page10."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _PAGES
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not file.name.endswith(DRAWING_SUFFIX)
        and not file.is_dir()
    ]
    if not files:
        raise SlipwayError(f"{path} has no images or PDFs.")
    return sorted(files, key=lambda file: [_as_counted(part) for part in file.parts])


def _as_counted(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.lower()), name
