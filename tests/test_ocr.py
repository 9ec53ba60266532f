"""Pages as people have them, through the real Triton, on real weights."""

import asyncio
import io
import json
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image, TiffImagePlugin
from tritonclient.utils import InferenceServerException

from harness import refusal, slipway
from ocr_pages import LINES, SANS, noise, numbered, page, saved, sheet
from slipway import AsyncClient, InvalidRequest, wire
from slipway_build.ocr import samples
from slipway_build.ocr.specimens import CJK_FONT, font_of

both_layouts = pytest.mark.parametrize("model", ["ocr", "ocr-split"])


def texts(page):
    return [line.text for line in page.lines]


@pytest.fixture
def read(client):
    def one_page(image, model="ocr"):
        (found,) = client.ocr(model, [image if isinstance(image, bytes) else saved(image)])
        return found

    return one_page


def with_exif(orientation, kind):
    undone = {3: 180, 6: 90, 8: 270}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(page().rotate(undone, expand=True), kind, exif=exif)


def deep(largest):
    return Image.fromarray(
        np.interp(page().convert("L"), (0, 255), (largest / 3, largest)).astype("u2")
    )


def clear(ink, paper=(0, 0, 0, 0)):
    return page(mode="RGBA", paper=paper, ink=ink)


FORMS = {
    **{
        kind: lambda kind=kind: saved(page(), kind)
        for kind in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
    },
    **{
        f"EXIF {n} {k}": lambda n=n, k=k: with_exif(n, k)
        for n, k in ((3, "WEBP"), (6, "JPEG"), (8, "TIFF"), (6, "PNG"))
    },
    "damaged EXIF": lambda: saved(page(), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x03\x01"),
    "progressive": lambda: saved(page(), "JPEG", progressive=True, quality=40),
    "with a preview": lambda: saved(
        page(), "MPO", save_all=True, append_images=[page(["Preview"])]
    ),
    "dark on clear": lambda: saved(clear("black")),
    "white on clear": lambda: saved(clear("white")),
    "white on clear white": lambda: saved(
        clear("white", (255, 255, 255, 0)), "WEBP", lossless=True
    ),
    "grey and alpha": lambda: saved(clear("white").convert("LA")),
    "clear palette": lambda: saved(clear("black").quantize(16)),
    "palette": lambda: saved(page().quantize(8)),
    "1-bit fax": lambda: saved(page().convert("1", dither=None), "TIFF", compression="group4"),
    "grey": lambda: saved(page().convert("L")),
    "16-bit": lambda: saved(deep(65535)),
    "12 of 16 bits": lambda: saved(deep(4095), "TIFF"),
    "float": lambda: saved(Image.fromarray(np.asarray(page().convert("F")) / 255), "TIFF"),
    "CMYK JPEG": lambda: saved(page().convert("CMYK"), "JPEG"),
    "CMYK TIFF": lambda: saved(page().convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "light on dark": lambda: saved(page(paper="#102030", ink="#f0f0e0")),
    "PDF": lambda: saved(page(), "PDF", resolution=200, quality=95),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_text_and_boxes(read, form):
    found = read(FORMS[form]())
    assert (found.text, found.rotation) == ("\n".join(LINES), 0)
    assert (found.width, found.height) == pytest.approx((900, 300), abs=1)
    for line, printed in zip(found.lines, sheet().lines, strict=True):
        assert line.score > 0.95
        np.testing.assert_allclose(line.box, printed.box, atol=12)


def test_dark_and_white_text_on_one_clear_image(read):
    image = clear("black")
    image.paste(clear("white").crop((0, 115, 900, 300)), (0, 115))
    assert texts(read(image)) == LINES


@both_layouts
@pytest.mark.parametrize("angle", [90, 180, 270])
def test_a_turned_page_gives_exactly_the_upright_one(read, model, angle):
    found, upright = read(page().rotate(-angle, expand=True), model), read(page(), model)
    assert (found.rotation, found.width, found.height) == (angle, 900, 300)
    assert found.lines == upright.lines and texts(found) == LINES


@pytest.mark.parametrize("angle", [-7, -2, 3, 12, 183])
def test_a_skewed_page(read, angle):
    skewed = page().rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    assert texts(read(skewed)) == LINES


def test_lines_that_run_another_way_than_their_page(read):
    image = page(size=(1000, 500))
    image.paste(page(["This side up"], (260, 90)).rotate(180), (30, 380))
    image.paste(page(["Along the margin"], (320, 80), at=20).rotate(90, expand=True), (900, 30))
    found = read(image)
    assert (found.rotation, {*texts(found)}) == (0, {*LINES, "This side up", "Along the margin"})


@pytest.mark.parametrize("width", [2000, 7000])
def test_a_strip(read, width):
    text = " ".join(LINES * 4)
    while font_of(SANS, 20).getlength(text) > width - 10:
        text = text.rpartition(" ")[0]
    assert read(page([text], (width, 30), 20, at=3)).text == text


def test_a_receipt_is_read_row_by_row(read):
    receipt = sheet([], (400, 8000))
    for row in range(260):
        for x, text in ((15, f"Coffee beans no {row + 1}"), (310, f"{row + 3}.45")):
            receipt.write(text, x, 60 + 30 * row, font_of(SANS, 17), "black")
    assert texts(read(receipt.image)) == [line.text for line in receipt.lines]


def test_a_12_megapixel_photo_keeps_its_small_print(read):
    photo = sheet([], (4000, 3000), paper="#b8b0a0")
    for text, x, y, size in (
        ("SLIPWAY", 500, 300, 600),
        (LINES[0], 900, 1500, 70),
        (LINES[3], 2900, 2700, 16),
    ):
        photo.write(text, x, y, font_of(SANS, size), "black")
    grainy = (photo.image + noise(photo.image.size, 5)).clip(0, 255).astype(np.uint8)
    assert texts(read(saved(Image.fromarray(grainy), "JPEG"))) == ["SLIPWAY", LINES[0], LINES[3]]


@pytest.mark.parametrize("font", [12, 20])
def test_dense_small_print_on_a_large_page(read, font):
    dense = sheet([], (2480, 3508))
    for row, text in enumerate(LINES * 3):
        dense.write(text, 200, 300 + row * font * 1.25, font_of(SANS, font), "black")
    assert texts(read(dense.image)) == LINES * 3


@both_layouts
@pytest.mark.parametrize("text", ["7", "1", "OK", "9061", "999", "699", "No. 5", "船"])
def test_a_small_crop(read, model, text):
    found = read(page([text], (round(font_of(SANS, 30).getlength(text)) + 34, 56), 30, at=8), model)
    assert read(page([text], (300, 200), 30, at=80), model).text == text
    assert (found.text, found.rotation) == (text, 0)


@pytest.mark.parametrize(
    ("ink", "x", "y"), [("black", 12, 40), ("#b0b0b0", 12, 50), ("#b0b0b0", 330, 8)]
)
def test_a_small_crop_keeps_its_second_line(read, ink, x, y):
    crop = sheet(["Harbour Road 27"], (480, 90), 30, at=8)
    crop.write("Open daily", x, y, font_of(SANS, 18), ink)
    assert texts(read(crop.image)) == ["Harbour Road 27", "Open daily"]


@pytest.mark.parametrize("pitch", [30, 36, 48])
def test_a_table_of_single_digits_is_read_by_rows(read, pitch):
    made, rng = sheet([], (1240, 800)), random.Random(pitch)
    for row in range(10):
        for place, text in enumerate([f"Harbour {row}", *rng.choices("2345678", k=5)]):
            made.write(
                text,
                100 + 110 * place + 200 * (place > 0),
                100 + pitch * row,
                font_of(SANS, 24),
                "black",
            )
    found = read(made.image)
    assert (texts(found), found.rotation) == ([line.text for line in made.lines], 0)


def test_a_grid_of_digits_stays_upright(read):
    made, rng = sheet([], (800, 560)), random.Random(1)
    for place in range(48):
        made.write(
            rng.choice("2345678"),
            60 + place % 6 * 120,
            40 + place // 6 * 56,
            font_of(SANS, 26),
            "black",
        )
    found = read(made.image)
    assert (texts(found), found.rotation) == ([line.text for line in made.lines], 0)


def test_a_narrow_gutter_parts_its_lines(read):
    made, font = sheet([], (1654, 700)), font_of(SANS, 24)
    for column in range(2):
        for row in range(16):
            made.write(
                LINES[0],
                100 + (font.getlength(LINES[0]) + 22) * column,
                60 + 32 * row,
                font,
                "black",
            )
    found = read(made.image)
    assert texts(found) == [LINES[0]] * 32
    assert [line.box[0][0] > 400 for line in found.lines] == [False] * 16 + [True] * 16


def test_a_tiffs_thumbnail_is_no_page_and_a_faxs_pixels_are_made_square(read):
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as tiff:
        page().resize((180, 60)).save(tiff, "TIFF", tiffinfo={254: 1})
        tiff.newFrame()
        page().resize((900, 150)).save(tiff, "TIFF", dpi=(200, 100))
        tiff.newFrame()
    found = read(file.getvalue())
    assert (texts(found), found.page_count, found.height) == (LINES, 1, 300)


def test_chinese_beside_english(read):
    lines = ["船台是建造和修理船舶的场地。", LINES[3], "订单Order编号2048已经发货"]
    assert texts(read(page(lines))) == lines


def test_chinese_in_columns_stays_upright_and_runs_from_the_right(read):
    columns, made = ["船台是建造船舶的场地", "今天早上港口风平浪静"], sheet([], (220, 520))
    for place, text in enumerate(columns):
        for row, character in enumerate(text):
            made.write(character, 130 - 70 * place, 30 + 42 * row, font_of(CJK_FONT, 40), "black")
    found = read(made.image)
    assert (texts(found), found.rotation) == (columns, 0)
    sideways = read(page(columns).rotate(-90, expand=True))
    assert (texts(sideways), sideways.rotation) == (columns, 90)


@pytest.mark.parametrize("angle", [0, 2])
def test_two_columns_are_read_one_after_the_other(read, angle):
    made = sheet([], (1240, 560))
    made.write("A short history of the northern shipyards", 330, 30, font_of(SANS, 30), "black")
    for column in range(2):
        for row, text in enumerate(LINES * 2):
            made.write(
                f"{column}{row} {text}",
                50 + 590 * column,
                110 + 32 * row,
                font_of(SANS, 18),
                "black",
            )
    made.write("Printed on the quay", 50, 500, font_of(SANS, 18), "black")
    skewed = made.image.rotate(angle, Image.Resampling.BICUBIC, fillcolor="white")
    assert texts(read(skewed)) == [line.text for line in made.lines]


@both_layouts
def test_blank_images_give_empty_pages(client, model):
    sizes = [(1, 1), (1, 5000), (5000, 2), (1240, 1754)]
    grain = Image.fromarray((128 + noise((600, 400), 25)[..., 0]).astype(np.uint8))
    images = [*(Image.new("RGB", size, "white") for size in sizes), clear("#0000"), grain]
    found = client.ocr(model, map(saved, images))
    assert [(p.text, p.lines, (p.width, p.height)) for p in found] == [
        ("", [], i.size) for i in images
    ]
    assert client.ocr(model, []) == []


@both_layouts
@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_files_of_many_pages_keep_their_order_in_both_clients(
    client, server, model, kind, tmp_path
):
    (tmp_path / "file").write_bytes(numbered(wire.MAX_PAGES + 3, kind))
    files = [numbered(2, kind), saved(page(["Alone"])), tmp_path / "file"]
    found = client.ocr(model, files)
    wanted = [(0, 1, 2), (0, 2, 2), (1, 1, 1), *((2, n, 67) for n in range(1, 68))]
    assert [(p.index, p.number, p.page_count) for p in found] == wanted
    assert [p.text for p in found] == [
        "Alone" if i == 1 else f"Page number {n}" for i, n, _ in wanted
    ]

    async def some():
        async with AsyncClient(server.address) as other:
            return await other.ocr(model, [str(files[2])], first_page=4, max_pages=7)

    assert asyncio.run(some()) == [type(p)(**vars(p) | {"index": 0}) for p in found[6:13]]


def test_a_line_does_not_depend_on_its_batch_and_a_bad_file_fails_alone(client):
    files = [crop.file for crop in map(samples.press().crop, range(80))]
    alone = [client.ocr("ocr", [file])[0].lines for file in files]

    def ask(file):
        with pytest.raises(InvalidRequest, match=r"images\[1\] is truncated"):
            client.ocr("ocr", [file, saved(page())[:-900]])
        return client.ocr("ocr", [file] * 3)[2].lines

    with ThreadPoolExecutor(12) as callers:
        together = list(callers.map(ask, files))
    assert sum(map(bool, alone)) > 75
    for one, other in zip(alone, together, strict=True):
        assert [(line.text, line.box) for line in one] == [(line.text, line.box) for line in other]


def claiming(width, height):
    """A PNG whose header says so, and whose pixels would be found missing."""
    file = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


BAD = {
    "empty": (lambda: b"", "is empty; it must be a JPEG"),
    "text": (lambda: b"Not an image", "is not a JPEG, PNG, WebP, TIFF, BMP, GIF or PDF file"),
    "PostScript": (lambda: saved(page(), "EPS"), "is not a JPEG"),
    "too many pixels": (
        lambda: claiming(9000, 9000),
        "has 9,000 x 9,000 pixels; the limits are 64,000,000",
    ),
    "too long": (lambda: claiming(40000, 1), "has 40,000 x 1 pixels.* 32,000 a side"),
    "too many bytes": (lambda: bytes(wire.MAX_FILE_BYTES + 1), "has 134,217,729 bytes; the limit"),
    "a missing path": (lambda: "absent.png", "cannot be read: No such file"),
    "a folder": (lambda: "/", "cannot be read: it is not a file"),
    "an array": (lambda: np.zeros((9, 9, 3), "u1"), "is of type ndarray; it must be a path"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named(client, kind):
    make, message = BAD[kind]
    with pytest.raises(InvalidRequest, match=rf"images\[5\] {message}"):
        client.ocr("ocr", [*[saved(Image.new("L", (1, 1)))] * 5, make()])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PDF", "TIFF pages"])
def test_a_file_cut_anywhere_is_refused(client, kind):
    whole = numbered(3, "TIFF") if kind == "TIFF pages" else saved(page(), kind)
    for size in random.Random(0).sample(range(1, len(whole) - 40), 25):
        with pytest.raises(InvalidRequest, match=r"images\[0\] is (truncated|not a JPEG)"):
            client.ocr("ocr", [whole[:size]])


def test_bad_arguments_are_named(client):
    for images, options, message in (
        ("page.png", {}, "images is of type str; pass a list"),
        ([], {"first_page": 0}, "first_page is 0; it must be a whole number from 1"),
        ([numbered(2, "PDF")], {"first_page": 3}, r"images\[0\] has no page 3; it has 2"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            client.ocr("ocr", images, **options)
    with pytest.raises(InvalidRequest, match="'embed' serves embed, not ocr"):
        client.ocr("embed", [saved(page())])


def test_a_stock_client_gets_every_page_or_a_refusal(server):
    def ask(file):
        images = triton.InferInput("images", [1], "BYTES")
        return stock.infer("ocr", [images.set_data_from_numpy(wire.bytes_tensor([file]))])

    with triton.InferenceServerClient(server.address) as stock:
        result = ask(numbered(2, "TIFF"))
        with pytest.raises(InferenceServerException, match="over 64 pages, the limit"):
            ask(numbered(65, "TIFF"))
    assert result.as_numpy("pages").tolist() == [[0, n, 2, 400, 100, 0, 1] for n in (1, 2)]
    assert result.as_numpy("texts").tolist() == [b"Page number 1", b"Page number 2"]


def test_the_command_reads_a_folder_past_a_bad_file_and_draws(server, tmp_path):
    (tmp_path / "scans" / "inner").mkdir(parents=True)
    files = {
        "page2.PNG": saved(page().rotate(90, expand=True)),
        "page3.jpg": saved(page(), "JPEG")[:3000],
        "page10.pdf": numbered(12, "PDF"),
        "inner/page2.PNG": saved(page(["船台"])),
        "._page2.PNG": b"resource fork",
        "notes.txt": b"not a page",
    }
    for name, content in files.items():
        (tmp_path / "scans" / name).write_bytes(content)
    command = ["ocr", "ocr", "--address", server.address]
    for _ in range(2):  # the second time, among its own drawings
        done = slipway(*command, "scans", "--json", "--draw", "scans", check=False, cwd=tmp_path)
        rows = [json.loads(line) for line in done.stdout.splitlines()]
        assert [(row["file"], row["number"], row["text"]) for row in rows] == [
            ("scans/inner/page2.PNG", 1, "船台"),
            ("scans/page2.PNG", 1, "\n".join(LINES)),
            *(("scans/page10.pdf", n, f"Page number {n}") for n in range(1, 13)),
        ]
        assert "Error: scans/page3.jpg is truncated" in done.stderr
        assert "1 of 4 files failed" in done.stderr
    drawn = tmp_path / "scans" / "page2.PNG.ocr.png"
    assert len([*tmp_path.rglob("*.ocr.png")]) == 14
    assert slipway(*command, drawn).stdout.splitlines() == LINES * 2
    with (tmp_path / "scans" / "page2.PNG").open("rb") as piped:
        assert slipway(*command, stdin=piped).stdout.splitlines() == LINES
    assert "Unknown model 'absent'" in refusal("ocr", "absent", drawn, "--address", server.address)
