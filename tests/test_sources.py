"""Hub refusals, from a stand-in hub on loopback; and recipes."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import refusal
from slipway import SlipwayError
from slipway_build.recipe import Recipe
from slipway_build.source import local_path, recipe_path


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("hub_id", "message"),
    [
        ("maker/gated", "is gated. Accept its terms"),
        ("maker/absent", "neither a folder nor a model"),
    ],
)
def test_hub_refusals(tmp_path, hub_id, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        try:
            assert message in refusal("build", hub_id, cwd=tmp_path, env=os.environ | env)
        finally:
            hub.shutdown()
    assert not (tmp_path / "model_repository").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('source = "a/b"\nprecison = "f32"', r"unknown key 'precison' \(the keys are .*precision"),
        ('task = "embed"', "source is missing"),
        ('source = "a/b"\nstreams = "2"', "streams is '2'; it must be a valid integer"),
        ('format_version = 2\nsource = "a/b"\nnew = 1', "has format version 2"),
        ("source = a/b", "is not TOML"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (file := tmp_path / "model.toml").write_text(text)
    with pytest.raises(SlipwayError, match=message):
        Recipe.read(file)


def test_a_recipe_saved_on_windows(tmp_path):
    (file := tmp_path / "model.toml").write_bytes(b'\xef\xbb\xbfsource = "a/b"\r\nstreams = 2\r\n')
    assert Recipe.read(file) == Recipe(source="a/b", streams=2)


def test_a_nearby_folder_moves_with_the_repository(tmp_path):
    written = recipe_path(tmp_path / "project" / 'wei"ghts', tmp_path / "project" / "models")
    assert local_path(written, tmp_path / "moved" / "models") == tmp_path / "moved" / 'wei"ghts'
    (file := tmp_path / "model.toml").write_text(
        Recipe(source=written).render(over=tmp_path / "no")
    )
    assert Recipe.read(file).source == written
