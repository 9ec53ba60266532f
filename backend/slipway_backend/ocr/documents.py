"""Opens images and PDFs. A header is checked at once; a page is decoded only when it is read."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cv2
import numpy as np
import pypdfium2
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from slipway.errors import InvalidRequest
from slipway.wire import MAX_PAGE_PIXELS, MAX_PAGE_SIDE, MAX_PAGES_IN_A_FILE
from slipway_backend.ocr.steps import Pixels

# Pillow knows many more, and runs other programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_KINDS = "a JPEG, PNG, WebP, TIFF, BMP, GIF or PDF file"
_PDF_DPI = 200
_PDF_PIXELS = 25_000_000
# PDF readers look this far for the marks at a file's start and end.
_PDF_MARK_BYTES = 1024
# Ink of this share or less, beside ink of the other kind, does not decide the paper.
_STRAY_INK = 0.02
_BAND_ROWS = 256
# Ratios of a pixel's sides that are worth mending, and can be meant.
_UNSQUARE = (1.2, 4.5)
# PDFium is not safe across threads, even on different documents.
_pdfium = threading.Lock()

# Ours is the limit, and its message gives the size.
Image.MAX_IMAGE_PIXELS = None


@dataclass(frozen=True)
class Document:
    # What errors call it.
    subject: str
    content: bytes
    is_pdf: bool
    page_count: int
    # Of the pages that were asked for, by their number from 1.
    pixel_counts: dict[int, int]

    def page(self, number: int) -> Pixels:
        with _reading(self.subject):
            if self.is_pdf:
                return _render(self.content, number)
            with Image.open(io.BytesIO(self.content), formats=_FORMATS) as image:
                next(islice(_frames(image), number - 1, None))
                stretch = _stretch(image)
                ImageOps.exif_transpose(image, in_place=True)
                pixels = _as_bgr(image)
        return (
            pixels if stretch == (1, 1) else cv2.resize(pixels, None, fx=stretch[0], fy=stretch[1])
        )


def open_pages(subject: str, content: bytes, wanted: range) -> Document:
    if not content:
        raise InvalidRequest(f"{subject} is empty; it must be {_KINDS}.")
    is_pdf = content[:_PDF_MARK_BYTES].lstrip().startswith((b"%PDF-", b"\xef\xbb\xbf%PDF-"))
    with _reading(subject):
        count, sizes = (_pdf_sizes if is_pdf else _image_sizes)(content, wanted)
    if count > MAX_PAGES_IN_A_FILE:
        raise InvalidRequest(
            f"{subject} has over {MAX_PAGES_IN_A_FILE:,} pages, the limit. Split it."
        )
    if not sizes:
        raise InvalidRequest(f"{subject} has no page {wanted.start:,}; it has {count:,}.")
    for number, (width, height) in sizes.items():
        if width * height > MAX_PAGE_PIXELS or max(width, height) > MAX_PAGE_SIDE:
            page = f", page {number}," if count > 1 else ""
            raise InvalidRequest(
                f"{subject}{page} has {width:,} x {height:,} pixels; the limits are "
                f"{MAX_PAGE_PIXELS:,} in all and {MAX_PAGE_SIDE:,} a side. Scale it down."
            )
    return Document(subject, content, is_pdf, count, {n: w * h for n, (w, h) in sizes.items()})


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InvalidRequest(f"{subject} is not {_KINDS}, or its header is damaged.") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all kinds
        if getattr(error, "err_code", None) == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise InvalidRequest(f"{subject} needs a password. Save it without one.") from None
        raise InvalidRequest(f"{subject} is truncated or damaged. Copy or save it again.") from None


def _image_sizes(content: bytes, wanted: range) -> tuple[int, dict[int, tuple[int, int]]]:
    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        frames = islice(_frames(image), MAX_PAGES_IN_A_FILE + 1)
        sizes = [
            tuple(np.multiply(image.size, _stretch(image)).astype(int).tolist()) for _ in frames
        ]
    return len(sizes), {n: size for n, size in enumerate(sizes, 1) if n in wanted}


def _frames(image: Image.Image) -> Iterator[None]:
    """Stops at each page. In other formats, further frames are an animation or previews."""
    if not isinstance(image, TiffImageFile):
        yield
        return
    for _ in ImageSequence.Iterator(image):
        is_thumbnail = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
        if not (is_thumbnail and image.is_animated):
            yield


def _stretch(image: Image.Image) -> tuple[float, float]:
    """Across and down the upright page, to make a fax's pixels square."""
    across, down = map(float, image.info.get("dpi", (1, 1)) if image.format == "TIFF" else (1, 1))
    if not (
        across > 0 and down > 0 and _UNSQUARE[0] < max(across / down, down / across) < _UNSQUARE[1]
    ):
        return 1, 1
    stretch = max(1, down / across), max(1, across / down)
    is_on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    return stretch[::-1] if is_on_its_side else stretch


def _pdf_sizes(content: bytes, wanted: range) -> tuple[int, dict[int, tuple[int, int]]]:
    # PDFium would mend what is left, and give blank pages for the rest.
    if b"%%EOF" not in content.rstrip(b"\0 \r\n")[-_PDF_MARK_BYTES:]:
        raise ValueError("the PDF has no end mark")
    with _pdfium, closing(pypdfium2.PdfDocument(content)) as pdf:
        sizes = {}
        for number in range(wanted.start, min(wanted.stop, len(pdf) + 1)):
            width, height = pdf.get_page_size(number - 1)
            scale = _pdf_scale(width, height)
            sizes[number] = math.ceil(width * scale), math.ceil(height * scale)
        return len(pdf), sizes


def _pdf_scale(width: float, height: float) -> float:
    """Pixels a point. Scanners and converters often give a page one point for each pixel."""
    largest = math.sqrt(_PDF_PIXELS / (width * height)), (MAX_PAGE_SIDE - 1) / max(width, height)
    return min(_PDF_DPI / 72, *largest)


def _render(content: bytes, number: int) -> Pixels:
    with _pdfium, closing(pypdfium2.PdfDocument(content)) as pdf:
        pdf.init_forms()  # or what was typed into a form would not be drawn
        page = pdf[number - 1]
        with closing(page.render(_pdf_scale(*page.get_size()))) as bitmap:
            return np.array(bitmap.to_numpy()[..., :3])


def _as_bgr(image: Image.Image) -> Pixels:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255. Scanners often fill only 10 or 12 of the 16 bits.
        values = np.nan_to_num(np.asarray(image, np.float32))
        values *= 255 / max(float(values.max()), 1e-30)
        image = Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
    paper = _paper(image) if image.has_transparency_data else None
    # In bands, which stay in the cache and spare two copies of the whole.
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(image.height, top + _BAND_ROWS)))
        if paper:
            band = Image.alpha_composite(Image.new("RGBA", band.size, paper), band.convert("RGBA"))
        band = band if band.mode == "RGB" else band.convert("RGB")
        pixels[top : top + _BAND_ROWS].data.cast("B")[:] = band.tobytes("raw", "BGR")
    return pixels


def _paper(image: Image.Image) -> Any:
    """The colour to show through: one that the opaque parts stand out from."""
    grey, alpha = image.convert("RGBA").convert("LA").split()
    counts = grey.histogram(alpha.point(lambda opacity: 255 * (opacity >= 64)))
    light = sum(counts[128:]) / max(1, sum(counts))
    return "white" if light <= _STRAY_INK else "black" if light >= 1 - _STRAY_INK else "grey"
