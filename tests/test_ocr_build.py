"""Building `ocr`: its parts and their settings, its graphs, and its gate."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw
from rapidocr import RapidOCR

import ocr_paddle
from harness import QUICK, ROOT, refusal, slipway
from ocr_pages import LINES, PARTS, flags, page, saved
from slipway import Client, SlipwayError
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.ocr import steps
from slipway_build import launcher, tasks
from slipway_build.graphs.files import save
from slipway_build.ocr import graphs
from slipway_build.ocr.description import Description
from slipway_build.ocr.parts import Part
from slipway_build.recipe import Recipe
from slipway_build.source import resolve


@pytest.fixture
def part(tmp_path):
    with ExitStack() as opened:
        yield lambda role, source: Part(role, resolve(str(source), None, tmp_path), opened)


@pytest.fixture(scope="module")
def paddle_parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    env = {**os.environ, "HOME": str(folder)}
    subprocess.run([sys.executable, ocr_paddle.__file__, folder], env=env, check=True)
    return {role: folder / role for role in ("det", "rec")}


def assert_serves_as_its_source(part, size, tmp_path):
    save(graphs.served(part), tmp_path / "served.onnx")
    line = np.asarray(page(ink="#a01020").crop((20, 22, 420, 70)).resize(size[::-1]))
    inputs = {steps.PIXELS: np.stack([line, line[::-1, ::-1]])[: 1 if part.role == "det" else 2]}
    wanted = part.run(inputs)
    for engine in ("onnxruntime", "openvino"):
        found = (
            engines.get(engine)
            .load(tmp_path / "served.onnx", "f32", Threads.fit(), None)
            .run(inputs)
        )
        for name, array in wanted.items():
            np.testing.assert_allclose(
                found[name], array, atol=0.02 if part.role == "rec" else 1e-3
            )
    assert all(np.ptp(array) > 0.1 for array in wanted.values())


@pytest.mark.parametrize(
    ("role", "size"), [("det", (64, 512)), ("rec", (48, 432)), ("orient", (48, 192))]
)
def test_a_served_graph_gives_its_source_answers(part, role, size, tmp_path):
    assert_serves_as_its_source(part(role, PARTS[role]), size, tmp_path)


def test_the_served_model_agrees_with_rapidocr(client):
    file = saved(page([*LINES, "船台是建造和修理船舶的场地。"], (1200, 800), 34))
    wanted = RapidOCR(params={"Global.use_cls": False})(file)
    (found,) = client.ocr("ocr", [file])
    assert [line.text for line in found.lines] == list(wanted.txts)
    np.testing.assert_allclose([line.box for line in found.lines], wanted.boxes, atol=9)
    np.testing.assert_allclose([line.score for line in found.lines], wanted.scores, atol=0.03)


def test_paddle_folders_are_served_as_their_settings_say(
    paddle_parts, part, build, tmp_path, capsys
):
    assert_serves_as_its_source(part("det", paddle_parts["det"]), (64, 512), tmp_path)
    parts = {
        role: shutil.copytree(folder, tmp_path / role) for role, folder in paddle_parts.items()
    }
    options = ["--repo", tmp_path / "models", *QUICK]
    build(*flags(parts), *options)
    assert "Reference: paddlepaddle" in capsys.readouterr().out
    assert Recipe.read(tmp_path / "models" / "ocr.toml").parts == {"det": "../det", "rec": "../rec"}
    image = Image.new("RGB", (300, 80), "white")
    for place, ink in enumerate(("red", "black", "blue", "black")):
        ImageDraw.Draw(image).rectangle((60 + 40 * place, 30, 99 + 40 * place, 49), ink)
    with launcher.serve(tmp_path / "models") as server, Client(server.address) as client:
        assert client.ocr("ocr", [saved(image)])[0].text == "红k0k"
    build(*options, "--name", "ocr")
    assert "ocr is up to date" in capsys.readouterr().err
    (parts["rec"] / "inference.yml").write_text(
        ocr_paddle.REC.replace("'0', k", "a, b, c, d"), "utf-8"
    )
    with pytest.raises(
        SlipwayError, match=r"has 5 classes, so its dictionary must have 3 .* it has 5"
    ):
        build(*options, "--name", "ocr")


@pytest.mark.parametrize(
    ("role", "source", "message"),
    [
        ("det", "rec", r"takes only the shape \[\?, 3, 48, \?\]. Check its role"),
        ("rec", "det", r"must be a text recogniser.* it gives \[1, 1, 48, 320\]|fails on 320 x 48"),
        ("orient", "rec", r"must be a classifier.* it gives \[1, 24, 18710\]"),
        ("rec", "orient", r"must be a text recogniser.* it gives \[1, 2\]"),
    ],
)
def test_a_part_in_the_wrong_role_is_refused(part, role, source, message):
    with pytest.raises(SlipwayError, match=message):
        part(role, PARTS[source])


def test_a_recogniser_with_no_dictionary_is_refused(part, tmp_path):
    model = onnx.load(PARTS["rec"])
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "rec.onnx")
    with pytest.raises(SlipwayError, match=r"has no dictionary. List its characters"):
        part("rec", tmp_path / "rec.onnx").alphabet()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1./255.", "\"__import__('os')\"", "scale of .* it is not a number or a fraction"),
        ("1./255.", "1/0", "it is not a number or a fraction"),
        ("ToCHWImage", "GrayImage", "GrayImage of .* Slipway does not implement this step"),
        ("thresh: 0.4", "thresh: 4", "thresh of .* is 4"),
        ("DBPostProcess", "CTCLabelDecode", "Are the parts swapped"),
    ],
)
def test_bad_settings_are_named(tmp_path, old, new, message):
    (tmp_path / "inference.yml").write_text(ocr_paddle.DET.replace(old, new))
    with pytest.raises(SlipwayError, match=message):
        Description.of("det", tmp_path / "inference.yml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--part", "det=a/b"], "lacks some. Pass --part rec=SOURCE"),
        (["a/b", "--task", "ocr"], "Pass --part det=SOURCE --part rec=SOURCE"),
        (["--part", "cls=a/b"], "No task has a part 'cls'; ocr has det, rec, orient"),
        (["--part", "det=a/b", "--task", "embed"], "embed has no part 'det'"),
        (["--part", "det"], "give each role once, as ROLE=SOURCE"),
        (["a/b", "--part", "det=a/b", "--part", "rec=a/b"], "parts take the place of source"),
    ],
)
def test_parts_are_checked_before_any_download(arguments, message, tmp_path):
    assert message in refusal("build", *arguments, cwd=tmp_path)


def test_the_tracked_recipe_names_the_makers_models():
    parts = Recipe.read(ROOT / "model_repository" / "ocr.toml").parts
    assert {role: part.partition("/")[0] for role, part in parts.items()} == dict.fromkeys(
        ("det", "rec"), "PaddlePaddle"
    )


def test_the_gate_sees_wrong_characters_and_a_lost_line(client):
    task, (found,) = tasks.get("ocr"), client.ocr("ocr", [saved(page())])
    expected = task.expected([found] * 4)

    def judge(*changed):
        return task.compare([*changed, *[found] * (4 - len(changed))], expected, task.LIMIT)

    typo = replace(found, text=found.text.replace("27", "21"))
    assert judge(typo).errors.max() <= task.LIMIT < judge(typo, typo).errors.max()
    assert judge(found, replace(found, lines=found.lines[1:])).failure == "a line of page 2 is lost"


def test_verify_takes_the_users_own_pages(server, repository, tmp_path):
    (tmp_path / "page.png").write_bytes(saved(page()))
    options = ["--repo", repository, "--address", server.address, "--samples", tmp_path]
    assert "ocr passed" in slipway("verify", "ocr", *options).stdout
    (tmp_path / "cut.png").write_bytes(saved(page())[:900])
    assert "cut.png is truncated" in refusal("verify", "ocr", *options)
