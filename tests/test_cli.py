"""The call commands, `status` and `load`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from harness import refusal, slipway
from slipway import SlipwayError
from slipway_build import inputs, launcher

TEXTS = ["wörd one", '"two", she said', "three\u2028still three"]


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("SLIPWAY_ADDRESS", server.address)


def records(done):
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def test_arguments_files_and_standard_input_agree(client, tmp_path):
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    latin_locale = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    for done in (
        slipway("embed", "embed", "--json", *TEXTS),
        slipway("embed", "embed", "--json", "--file", file),
        slipway("embed", "embed", "--json", input="\n".join(TEXTS), env=latin_locale),
    ):
        assert [(r["index"], r["text"]) for r in records(done)] == list(enumerate(TEXTS))
        vectors = [record["embedding"] for record in records(done)]
        np.testing.assert_allclose(vectors, client.embed("embed", TEXTS), atol=1e-6)


def test_rerank_orders_across_batches(client):
    documents = [f"{number * 7919:x}" for number in range(2500)]
    done = slipway("rerank", "rerank", "word", "--top", 3, "--json", input="\n".join(documents))
    best = [ranked.score for ranked in client.rerank("rerank", "word", documents)[:3]]
    assert [record["score"] for record in records(done)] == pytest.approx(best, abs=1e-5)
    assert all(documents[record["index"]] == record["text"] for record in records(done))


def test_output_for_people_cannot_steer_the_terminal(client):
    text = "\x1b[2Jword\nword"
    label = client.classify("classify", [text])[0].label
    (line,) = slipway("classify", "classify", text).stdout.splitlines()
    assert line.startswith(f"{label} 0.")
    assert line.isprintable()


def test_an_error_names_the_line_and_the_flag():
    lines = "word\n\n" * 1500 + "word " * 200
    message = refusal("embed", "embed", input=lines)
    assert "standard input line 3001 has 202 tokens; the limit is 96" in message
    assert "pass --truncate" in message


def test_a_server_that_is_down():
    assert "Is `slipway serve` running?" in refusal(
        "status", "--address", f"127.0.0.1:{launcher.free_port()}"
    )


def test_status():
    found = {record["name"]: record for record in records(slipway("status", "--json"))}
    wanted = {"version": 1, "task": "classify", "engine": "openvino", "precision": "f32"}
    assert found["tags"] == {"name": "tags", "source": "tags", **wanted}


def test_load_users_are_concurrent():
    (outcome,) = records(
        slipway("load", "embed", "--users", 8, "--seconds", 2, "--items", 64, "--json")
    )
    assert outcome["mean_in_flight"] > 4  # users that took turns would give 1
    assert outcome["items_per_second"] == pytest.approx(64 * outcome["requests_per_second"])
    assert "Unknown model 'absent'" in refusal("load", "absent")


def test_the_user_class_works_in_a_locustfile(server, tmp_path):
    (file := tmp_path / "locustfile.py").write_text(
        "from slipway.locust import SlipwayUser\n"
        "class Searcher(SlipwayUser):\n"
        "    model, method, calls = 'embed', 'embed', [{'texts': ['word']}]\n"
    )
    options = ["--headless", "--json", "-u", "2", "-r", "2", "-t", "2", "-H", server.address]
    command = [sys.executable, "-m", "locust", "-f", file, *options]
    (statistics,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert statistics["num_requests"] > statistics["num_failures"] == 0


def test_no_engine_reports_usage():
    check = (
        "import os, sys; from slipway_backend import engines;"
        "[engines.get(name) for name in engines.ENGINES if engines.version(name)];"
        "assert 'openvino_telemetry' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY']"
    )
    env = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    subprocess.run([sys.executable, "-c", check], check=True, env=env)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", b"\xef\xbb\xbfone\r\n\r\ncaf\xc3\xa9\r\n"),
        ("mac.TXT", b"one\rcaf\xc3\xa9"),
        ("rows.JSONL", b'\xef\xbb\xbf{"id": 1, "text": "one"}\r\n  \n"caf\\u00e9"'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row.text() for row in inputs.read_rows(tmp_path / name)] == ["one", "café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", b"one\ncaf\xe9", "line 2 is not valid UTF-8"),
        ("wide.txt", "one".encode("utf-16"), "line 1 is not valid UTF-8"),
        ("unmarked.txt", "one".encode("utf-16-le"), "line 1 looks like UTF-16"),
        ("table.csv", b"text\none", r"\.csv files are not read"),
        ("rows.jsonl", b'{"text": "one"}\n{"text', "line 2 is not JSON"),
        ("rows.jsonl", b'{"body": "one"}', 'string under "text"; it has body'),
        ("rows.jsonl", b'{"text": null}', 'string under "text"; it has null'),
        ("rows.jsonl", b"[" * 100_000, "line 1 is not JSON"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SlipwayError, match=message):
        [row.text() for row in inputs.read_rows(tmp_path / name)]
