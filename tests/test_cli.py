"""The call commands and `status`."""

import json
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from harness import refusal, slipway
from slipway import InvalidRequest
from slipway_build import launcher
from slipway_build.cli import calling, texts

TEXTS = ["wörd one", '"two", she said', "three\u2028still three"]


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("SLIPWAY_ADDRESS", server.address)


def records(done, **options):
    return [json.loads(line, **options) for line in done.stdout.split("\n") if line]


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
    assert found["tags"].items() >= {"name": "tags", "source": "tags", **wanted}.items()


def test_no_engine_reports_usage():
    check = (
        "import os, sys; from slipway_backend import engines;"
        "[engines.get(name) for name in engines.ENGINES if engines.version(name)];"
        "assert 'openvino_telemetry' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY']"
    )
    env = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    subprocess.run([sys.executable, "-c", check], check=True, env=env)


def failures(done):
    return [line.removeprefix("Error: ") for line in done.stderr.splitlines()]


TABLE = "\r\n".join(
    ["\ufeffKey;Body", '007;"one;\r\ntwo"', ";", f"8;{'word ' * 600}", '9;"open', "10;last"]
)


@pytest.mark.parametrize(
    "command",
    [
        ["embed", "embed"],
        ["classify", "classify"],
        ["decide", "decide", "--task", "t=a,b"],
        ["rerank", "rerank", "word"],
        ["generate", "generate", "--max-tokens", 4, "--temperature", 0],
    ],
    ids=lambda command: command[0],
)
def test_good_rows_get_their_own_answers_and_bad_ones_are_named(command, tmp_path):
    (tmp_path / "a.csv").write_bytes(TABLE.encode())
    (tmp_path / "b.jsonl").write_text('"one;\\ntwo"\n"last"')
    columns = ["--column", "body", "--id-column", "key"]
    done = slipway(*command, "--json", "--file", "a.csv", *columns, check=False, cwd=tmp_path)
    too_long, open_quote, tally = failures(done)
    assert re.match(r"a.csv line 5 \(id '8'\).* tokens.*; the limit is", too_long)
    assert open_quote.startswith("a.csv line 6 has a quote that is not closed")
    assert tally == "2 answered, 2 failed."
    clean = records(
        slipway(*command, "--json", "--file", "b.jsonl", cwd=tmp_path),
        parse_float=lambda text: pytest.approx(float(text), abs=1e-5),
    )
    for found, wanted in zip(records(done), clean, strict=True):
        assert (found.pop("index"), found.pop("id")) == [(0, "007"), (3, "10")][wanted.pop("index")]
        assert found == wanted


def test_many_refusals_keep_the_order_and_cost_few_calls(capsys):
    rows, sent = [f"{'bad' if n % 7 == 3 or 900 < n < 1100 else 'ok'} {n}" for n in range(3000)], []

    def call(batch):
        sent.extend(batch)
        if bad := [place for place, text in enumerate(batch) if text.startswith("bad")]:
            raise InvalidRequest(f"texts[{bad[0]}] is bad.")
        return map(str.upper, batch)

    with pytest.raises(SystemExit, match="failed"), texts.Job(rows, [], None, None) as job:
        found = [(text.index, answer) for text, answer in job.in_batches(call)]
    assert found == [(n, row.upper()) for n, row in enumerate(rows) if row.startswith("ok")]
    bad = [f"Error: Text {n + 1} is bad." for n, row in enumerate(rows) if row.startswith("bad")]
    assert capsys.readouterr().err.splitlines() == bad
    assert len(sent) < 5 * len(rows)


def test_rows_stream_in_level_memory(tmp_path):
    def peak(rows):
        (file := tmp_path / "rows.csv").write_text("id,text\n" + '1,"some, words"\n' * rows)
        tracemalloc.start()
        with texts.Job([], [file], None, None) as job:
            ranked = calling._best_first(job.in_batches(lambda batch: [0.5] * len(batch)))
            assert sum(1 for _ in ranked) == rows
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3_000) * 1.5 > peak(30_000)


def test_a_bad_file_or_model_is_reported_once(tmp_path):
    (file := tmp_path / "rows.csv").write_text("id,body\n1,one\n2,two")
    done = slipway("embed", "embed", "--file", file, "--file", "-", input="three", check=False)
    assert "no header with the column 'text'; line 1 has 'id', 'body'" in failures(done)[0]
    assert done.stdout.endswith("three\n")
    for command in ("embed", "generate"):
        done = slipway(command, "absent", "--column", "body", input=file.read_text(), check=False)
        assert [line[:22] for line in failures(done)] == ["Unknown model 'absent'"]


def test_a_call_imports_only_what_it_needs():
    done = slipway("embed", "embed", "word", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "grpc" in imported
    assert imported.isdisjoint({"rich", "pydantic", "sqlite3", "slipway_build.cli.building"})
