"""`slipway load` and the Locust users, against the real server and a relay that meddles with it."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from collections import Counter
from contextlib import ExitStack, suppress
from html.parser import HTMLParser

import grpc
import numpy as np
import pytest

from harness import ROOT, eventually, refusal, running, slipway
from relay import refuse, relaying
from slipway_build import launcher

LOCUST = [sys.executable, "-m", "locust"]
EXAMPLE = ROOT / "examples" / "locustfile.py"
TEXTS = ["word", "a longer row of words", "zzz?"]


@pytest.fixture
def relay(server, monkeypatch):
    with relaying(server.address) as running_relay:
        monkeypatch.setenv("SLIPWAY_ADDRESS", running_relay.address)
        yield running_relay


@pytest.fixture
def few(tmp_path):
    """So few samples that the warm-up is exactly one request for each."""
    (file := tmp_path / "few.jsonl").write_text("\n".join(json.dumps({"body": t}) for t in TEXTS))
    return ["--samples", file, "--column", "body"]


def load(*arguments, check=True):
    return json.loads(slipway("load", *arguments, "--json", check=check).stdout)


def is_warm(number):
    return number > len(TEXTS)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_users_are_concurrent(relay, few):
    together = threading.Barrier(8, timeout=60)
    relay.before = lambda number, _: 0 < number - len(TEXTS) <= 8 and together.wait()
    outcome = load("embed", "--users", 8, "--seconds", 1, "--items", 1, *few)
    assert (outcome["users"], outcome["failed"], outcome["passed"]) == (8, {}, True)
    assert outcome["answered"] == len(relay.requests) - len(TEXTS)
    assert 1 < outcome["mean_in_flight"] <= 8
    assert list(outcome["latency_ms"]) == ["p50", "p90", "p99"]
    assert all(
        any(text.encode() in request.raw_input_contents[0] for request in relay.requests)
        for text in TEXTS
    )


def test_a_rate_is_kept_while_the_server_answers_nothing(relay, few):
    together = threading.Barrier(20, timeout=60)
    relay.before = lambda number, _: number > 1 and together.wait()
    outcome = load("embed", "--rate", 20, "--seconds", 1, "--items", 3, *few)
    assert (outcome["rate"], outcome["answered"]) == (20, 20)
    assert outcome["items_per_second"] == pytest.approx(3 * outcome["requests_per_second"])


def test_latency_counts_from_when_a_request_was_due(relay, few):
    """The generator is stopped for most of a run. The server is quick throughout."""
    with running("load", "embed", "--rate", 30, "--seconds", 2, "--json", *few) as process:
        eventually(lambda: is_warm(len(relay.requests)))
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        lines = process.stdout.read().splitlines()
    outcome = json.loads(lines[0])
    assert outcome["latency_ms"]["p90"] > 500
    assert outcome["late_ms"]["p90"] > 500
    assert lines[1].startswith("Warning: The load generator was a bottleneck")


def test_refusals_are_counted_apart_and_never_sent_again(relay, few):
    relay.before = lambda number, context: number in (5, 6) and refuse(context)
    outcome = load("embed", "--rate", 5, "--seconds", 2, *few, check=False)
    assert len(relay.requests) == len(TEXTS) + 10
    assert (outcome["answered"], outcome["overloaded"]) == (8, 2)
    assert outcome["failed"] == {"Overloaded": 2}


def test_a_request_that_hangs_at_the_end_is_counted(relay, few):
    relay.before = lambda number, context: (
        is_warm(number) and eventually(lambda: not context.is_active())
    )
    outcome = load("embed", "--users", 2, "--seconds", 1, "--timeout", 3, *few, check=False)
    assert outcome["failed"] == {"DeadlineExceeded": 2}


def test_a_plausible_wrong_answer_fails(relay, few):
    def reverse(number, response):
        if is_warm(number):
            vector = np.frombuffer(response.raw_output_contents[0], np.float32)
            response.raw_output_contents[0] = vector[::-1].tobytes()

    relay.after = reverse
    outcome = load("embed", "--p99", "60s", "--seconds", 0.5, *few, check=False)
    assert (outcome["max_rate"], outcome["answered"], len(outcome["stages"])) == (None, 0, 1)
    assert list(outcome["failed"]) == ["WrongAnswer"]
    assert load("embed", "--seconds", 0.5, "--users", 1, "--no-compare", *few)["answered"]


def test_streams_are_timed_and_their_prompts_begin_differently(relay, few):
    def dawdle(_, response):
        if any(output.name == "finish_reason" for output in response.outputs):
            time.sleep(0.2)

    relay.after = dawdle
    outcome = load("generate", "--rate", 6, "--seconds", 1, "--max-tokens", 8, *few)
    assert 0 < outcome["first_token_ms"]["p50"] < outcome["latency_ms"]["p99"] - 100
    # Each follows its length, in four bytes.
    *prompts, replayed = (r.raw_input_contents[0][4:].decode() for r in relay.requests)
    assert len({prompt[:8] for prompt in prompts}) == len(prompts) == len(TEXTS) + 6
    assert {prompt.partition(": ")[2] for prompt in prompts} == set(TEXTS)
    assert replayed in prompts


def test_the_search_finds_where_refusals_begin(relay, few, tmp_path):
    places, serving = threading.Semaphore(4), threading.Lock()

    def queue(_, context):
        if not places.acquire(blocking=False):
            refuse(context)
        with serving:
            time.sleep(0.1)
        places.release()

    relay.before, report = queue, tmp_path / "report.html"
    found = load("embed", "--p99", "60s", "--seconds", 0.5, "--report", report, *few)
    met = [stage["rate"] for stage in found["stages"] if not stage["miss"]]
    missed = [stage for stage in found["stages"] if stage["miss"]]
    assert found["max_rate"] == found["rate"] == max(met)
    assert max(met) < min(stage["rate"] for stage in missed) <= 1.06 * max(met)
    assert any(stage["overloaded"] for stage in missed)
    assert f"{found['max_rate']:.1f} requests/s." in Page(report).text


def test_an_objective_that_no_rate_meets(relay, few):
    message = refusal("load", "embed", "--p99", "0.001ms", "--seconds", 0.2, *few)
    assert "Error: No rate kept p99 within 0.001 ms" in message


def test_the_report_is_one_file_and_keeps_text_as_text(relay, tmp_path):
    markup = "<img src=x onerror=alert(1)>{{ 7 * 7 }}"
    (samples := tmp_path / f"{markup}.txt").write_text("word")

    def fail(number, context):
        if number == 2:
            context.abort(grpc.StatusCode.INTERNAL, "<script>alert(2)</script>")

    relay.before, report = fail, tmp_path / "report.html"
    load(
        "embed", "--users", 2, "--seconds", 1, "--samples", samples, "--report", report, check=False
    )
    page = Page(report)
    assert markup in page.text
    assert "<script>alert(2)</script>" in page.text
    assert "Throughput (requests/s)" in page.text
    assert "svg" in page.tags
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert all(link.startswith("#") for link in page.links)


def test_an_interrupted_run_gives_what_it_has(relay, few):
    relay.before = lambda number, context: (
        number > 10 and eventually(lambda: not context.is_active())
    )
    with running("load", "embed", "--users", 1, "--seconds", 100, "--json", *few) as process:
        eventually(lambda: len(relay.requests) > 10)
        process.terminate()
        record, message = process.stdout.read().splitlines()
        assert process.wait() == 1
    assert (json.loads(record)["answered"], json.loads(record)["failed"]) == (10 - len(TEXTS), {})
    assert message == "Error: The test was interrupted."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "Unknown model 'absent'"),
        (["embed", "--users", 2, "--rate", 2], "only one of"),
        (["embed", "--p99", 100], "with its unit"),
        (["embed", "--rate", "nan"], "No request would be due"),
        (["embed", "--report", "absent/report.html"], "absent is not a folder"),
        (["embed", "--report", "texts.csv"], "must end in .html"),
        (["embed", "--max-tokens", 4], "embed serves embed"),
        (["generate", "--max-tokens", 9999], "before any load: The prompt has"),
    ],
)
def test_mistakes_are_named(relay, arguments, message):
    assert message in refusal("load", *arguments)


def test_the_documented_locustfile_runs(server, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "load.md").read_text(), re.S)[1]
    (file := tmp_path / "locustfile.py").write_text(
        example.replace('"minilm"', '"embed"') + "class Writer(SlipwayUser):\n"
        "    model, method, calls = 'generate', 'stream', [{'prompt': 'word', 'max_tokens': 8}]\n"
        "class Doubter(SlipwayUser):\n"
        "    model, method = 'rerank-split', 'rerank'\n"
        "    calls = [{'query': 'word', 'documents': ['word']}]\n"
        "    def check(self, method, arguments, answer):\n"
        "        raise WrongAnswer('Not so.')\n"
        "import locust\n"
        "class Ranker(SlipwayUser):\n"
        "    @locust.task\n"
        "    def rank(self):\n"
        "        self.call('rerank', 'rerank', query='word', documents=['word'])\n"
        "class Paced(SlipwayUser):\n"
        "    model, method, calls = 'embed-split', 'embed', [{'texts': ['word']}]\n"
        "    rate, wait_time = 20, locust.constant(600)\n"
    )
    options = ["--headless", "--json", "-u", "6", "-r", "6", "-t", "2", "-s", "60"]
    done = subprocess.run(
        [*LOCUST, "-f", file, *options, "-H", server.address], capture_output=True
    )
    assert b"Traceback" not in done.stderr, done.stderr
    rows = {row["name"]: row for row in json.loads(done.stdout)}
    assert rows["embed"]["num_requests"] > rows["embed"]["num_failures"] == 0
    assert 0 < rows["generate (first token)"]["num_requests"] <= rows["generate"]["num_requests"]
    assert rows["rerank-split"]["num_requests"] == rows["rerank-split"]["num_failures"] > 0
    assert rows["rerank"]["num_requests"] > rows["rerank"]["num_failures"] == 0
    assert rows["embed-split"]["num_requests"] > 1
    assert done.returncode == 1


def test_the_web_ui_drives_a_master_and_two_workers(relay):
    def ask(path, **form):
        body = urllib.parse.urlencode(form).encode() or None
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://127.0.0.1:{web}/{path}", body) as response:
            return json.load(response)
        return {}

    def failures():
        """By name. A name has a row for each method."""
        found = Counter()
        for row in ask("stats/requests")["stats"]:
            found[row["name"]] += row["num_failures"]
        return found

    relay.before = lambda number, context: number % 5 == 0 and refuse(context)
    web, port = launcher.free_port(), launcher.free_port()
    master = ["--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port]
    master += ["--web-host", "127.0.0.1", "--web-port", web, "--only-summary"]
    worker = ["--worker", "--master-host", "127.0.0.1", "--master-port", port]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running("-f", EXAMPLE, *role, command=LOCUST))
            for role in (master, worker, worker)
        ]
        eventually(lambda: ask("stats/requests").get("worker_count") == 2)
        form = {"host": relay.address, "model": "generate", "rate": 4, "samples": "/absent"}
        assert ask("swarm", user_count=2, spawn_rate=2, **form)["success"]
        eventually(lambda: {"generate (first token)", "generate (overloaded)"} <= failures().keys())
        assert [worker["user_count"] for worker in ask("stats/requests")["workers"]] == [1, 1]
        found = failures()
        assert found["Aggregated"] == found["generate (overloaded)"] > found["generate"] == 0
        processes[0].terminate()
        # A master that ends takes its workers along, unless a thread of theirs is stuck.
        assert [process.wait(60) for process in processes[1:]] == [0, 0]
