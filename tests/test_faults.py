"""Lost processes, overload, stopping, cancelling and scarce memory, on the real Triton."""

import asyncio
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import onnx_graphs
from harness import (
    QUICK,
    SLIPWAY,
    copy_models,
    edit_manifest,
    eventually,
    go_on,
    metric,
    model_process,
    read_until,
    ready_address,
    refusal,
    running,
    slipway,
    traffic,
)
from slipway import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    SlipwayError,
    Unavailable,
)
from slipway_build import launcher
from slipway_build.repository import Repository
from slipway_build.server import run

# A few seconds of work each, so they are under way when the fault comes.
LONG = {"max_tokens": 480, "ignore_eos": True}
SONG = {"tags": "piano", "ignore_eos": True, "codec_steps": 1, "seconds": 60}


def regions(process):
    found = psutil.Process(process.pid).children(recursive=True)
    return {m.path for child in found for m in child.memory_maps() if "/dev/shm/" in m.path}


def test_a_dead_model_fails_its_calls_and_comes_back_as_it_was(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "music", "embed-split")
    with (
        running("serve", "--repo", root, "--port", 0) as serve,
        Client(address := ready_address(serve), retries=0) as client,
        ThreadPoolExecutor(1) as caller,
    ):
        wanted, shared = client.embed("embed-split", ["word"]), regions(serve)
        for _ in range(2):  # without --reload, these must change nothing
            Repository(root).publish("embed-split", stored_copy(root, "embed-split", tmp_path))
        whole = caller.submit(client.music, "music", **SONG)
        pieces = client.stream_music("music", **SONG)
        next(pieces)
        model_process(serve, "music").kill()
        for open_call in (whole.result, partial(list, pieces)):
            with pytest.raises(Unavailable) as failure:
                open_call()
            assert not isinstance(failure.value, DeadlineExceeded)
        read_until(serve, "The process of music died. Starting Triton again.")
        with Client(address, retries=30) as patient:
            assert (patient.embed("embed-split", ["word"]) == wanted).all()
            assert {model.version for model in patient.status()} == {1}
        assert "music" in slipway("probe", "--address", address).stdout
        assert shared and not any(Path(region).exists() for region in shared)
        # A graph that is a model of its own has a process too.
        model_process(serve, "embed-split.encoder.v1").kill()
        read_until(serve, "The process of embed-split.encoder.v1 died.")
        serve.terminate()


def stored_copy(root, name, scratch):
    """The current version as a build leaves it, with its parts inside."""
    current = Repository(root).current(name)
    shutil.rmtree(built := scratch / "built", ignore_errors=True)
    shutil.copytree(current, built)
    for part in root.glob(f"{name}.*.v{current.name}"):
        shutil.copytree(part / "1", built / part.name.split(".")[1])
    return built


def test_a_crashed_triton_is_started_again(own_repository):
    with (
        running("serve", "--repo", own_repository, "--port", 0) as serve,
        Client(ready_address(serve), retries=60) as client,
    ):
        wanted = client.embed("embed", ["word"])
        triton = psutil.Process(serve.pid).children()[0]
        triton.rlimit(psutil.RLIMIT_CORE, (0, 0))
        triton.send_signal(signal.SIGSEGV)
        read_until(serve, "Starting Triton again.")
        assert (client.embed("embed", ["word"]) == wanted).all()


def test_a_frozen_model_counts_as_dead(own_repository, monkeypatch):
    with launcher.serve(own_repository) as server, Client(server.address, retries=0) as client:
        monkeypatch.setattr(run, "_FROZEN_TICKS", 15)
        model_process(server.process, "embed").suspend()
        with pytest.raises(Unavailable):
            client.embed("embed", ["word"])
        server.process.wait(60)
        assert server.run.loss == "The process of embed froze."


def test_the_probe_finds_what_triton_does_not(own_repository, monkeypatch):
    monkeypatch.setattr(run.Run, "watch", lambda *_: None)  # as a Triton started by hand
    with launcher.serve(own_repository, drain_seconds=1) as server:
        slipway("probe", "--address", server.address)
        model_process(server.process, "embed").kill()
        with Client(server.address) as client:
            client.wait_ready(5)
        assert "embed does not answer" in refusal("probe", "--address", server.address)
    assert "is not available" in refusal("probe", "--address", server.address)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_no_call_fails_when_one_of_two_servers_goes(repository, tmp_path, stop):
    root = copy_models(repository, tmp_path / "models", "embed", "generate")
    with ExitStack() as stack:
        first, second = (stack.enter_context(launcher.serve(root)) for _ in range(2))
        both = f"ipv4:{first.address},{second.address}"
        client, texts = stack.enter_context(Client(both)), ["word " * 20] * 600
        vectors, reply = client.embed("embed", texts), client.generate("generate", "Hi", **LONG)

        async def embed_async():
            async with AsyncClient(both) as other:
                return await other.embed("embed", texts)

        with traffic(
            lambda: np.allclose(client.embed("embed", texts), vectors, atol=1e-5),
            lambda: np.allclose(client.embed("embed", texts[:1]), vectors[:1], atol=1e-5),
            lambda: np.allclose(asyncio.run(embed_async()), vectors, atol=1e-5),
            lambda: client.generate("generate", "Hi", **LONG) == reply,
        ) as agreed:
            go_on(agreed, 50)
            for server in (first, second):
                with Client(server.address) as one:
                    assert one.activity("embed").answered_per_second > 0
            first.process.send_signal(stop)
            first.process.wait()
            go_on(agreed, 50)
    assert all(agreed)


def test_sigterm_finishes_open_work_and_turns_new_work_away(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "music", "embed")
    with (
        running("serve", "--repo", root, "--port", 0, "--drain", 300) as serve,
        Client(ready_address(serve), retries=0) as client,
    ):
        pieces = client.stream_music("music", **SONG)
        next(pieces)
        serve.terminate()
        with pytest.raises(Unavailable, match="The server is stopping"):
            eventually(lambda: client.embed("embed", ["word"]) is None)
        assert [*pieces][-1].finish_reason == "length"
        assert serve.wait() == 0 and "cut off" not in serve.stdout.read()


def test_work_that_outlasts_the_drain_is_cut_off_and_says_so(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "music")
    with (
        running("serve", "--repo", root, "--port", 0, "--drain", 1) as serve,
        Client(ready_address(serve), retries=0) as client,
    ):
        songs = [client.stream_music("music", **SONG | {"seconds": 200}) for _ in range(3)]
        list(map(next, songs))
        serve.terminate()
        with pytest.raises(Unavailable):
            list(songs[-1])
        read_until(serve, "after 1 s was cut off")


def test_overload_is_refused_for_streams_too_and_the_server_recovers(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "generate")
    edit_manifest(root / "generate", lambda m: m["deployment"]["settings"].update(queue_requests=1))

    async def ask(client):
        try:
            return "".join([piece async for piece in client.stream("generate", "Hi", **LONG)])
        except Overloaded:
            return None

    async def burst(count, retries):
        async with AsyncClient(server.address, retries=retries, timeout=300) as client:
            return await asyncio.gather(*(ask(client) for _ in range(count)))

    port = launcher.free_port()
    with launcher.serve(root, metrics_port=port) as server:
        (wanted,) = asyncio.run(burst(1, 0))
        outcomes = asyncio.run(burst(120, 0))
        assert {*outcomes} == {wanted, None}
        refused = partial(metric, port, "slipway_requests_total", outcome="overloaded")
        eventually(lambda: refused() == outcomes.count(None))
        assert {*asyncio.run(burst(40, 200))} == {wanted}


def test_expired_work_is_dropped(repository, tmp_path):
    root, port = copy_models(repository, tmp_path / "models", "music"), launcher.free_port()
    with launcher.serve(root, metrics_port=port) as server:
        # A song's deadline is 90 times this.
        with Client(server.address, timeout=0.004) as client, pytest.raises(DeadlineExceeded):
            client.music("music", **SONG)
        eventually(lambda: metric(port, "slipway_requests_total", outcome="cancelled") == 1)
        assert metric(port, "slipway_tokens_total", kind="output") < 750


def test_a_thousand_cancelled_streams_leave_nothing(repository, tmp_path):
    def cancel(count):
        def one(index):
            pieces = client.stream("generate", f"Number {index:03}", **LONG, temperature=2)
            next(pieces)
            pieces.close()

        with ThreadPoolExecutor(8) as callers:
            list(callers.map(one, range(count)))
        eventually(lambda: client.activity("generate").cache_fill == 0)
        owned = [psutil.Process(server.process.pid), model_process(server.process, "generate")]
        shared = sum(Path(region).stat().st_size for region in regions(server.process))
        return np.array([sum(p.memory_info().rss for p in owned), shared, owned[1].num_fds()])

    root = copy_models(repository, tmp_path / "models", "generate")
    # OpenVINO keeps kernels for each size of step, and a busy machine would make more sizes.
    with (root / "generate" / "1" / "model.py").open("a") as model:
        model.write("from slipway_backend.generate import scheduler; scheduler.MOST_RUNNING = 2\n")
    with launcher.serve(root) as server, Client(server.address) as client:
        wanted, before = client.generate("generate", "Hi", **LONG), cancel(200)
        grown = cancel(1000) - before
        assert (grown <= [20 << 20, 1 << 20, 0]).all(), grown
        assert client.generate("generate", "Hi", **LONG) == wanted


COUNTING_SEQUENCES = """
import gc, os, threading, time
from slipway_backend.generate.scheduler import Sequence
def count():
    while True:
        with open({file!r} + ".new", "w") as file:
            print(sum(type(one) is Sequence for one in gc.get_objects()), file=file)
        os.replace(file.name, {file!r})
        time.sleep(0.1)
gc.disable()
threading.Thread(target=count, daemon=True).start()
"""


def test_a_dropped_stream_is_freed_without_a_collection(repository, tmp_path):
    root, count = copy_models(repository, tmp_path / "models", "generate"), tmp_path / "count"
    with (root / "generate" / "1" / "model.py").open("a") as model:
        model.write(COUNTING_SEQUENCES.format(file=str(count)))
    with launcher.serve(root) as server, Client(server.address) as client:
        for _ in range(20):
            with closing(client.stream("generate", "a", max_tokens=500, ignore_eos=True)) as pieces:
                next(pieces)
        eventually(lambda: client.activity("generate").cache_fill == 0)
        count.unlink(missing_ok=True)
        eventually(lambda: count.exists() and int(count.read_text()) < 5)


def test_a_refused_request_is_freed_without_a_collection(own_repository):
    def refuse(count):
        for _ in range(count):
            with pytest.raises(InvalidRequest):
                client.embed("embed", ["a b c " * 20_000])
        return model_process(server.process, "embed").memory_info().rss

    with (own_repository / "embed" / "1" / "model.py").open("a") as model:
        model.write("import gc; gc.disable()\n")
    with launcher.serve(own_repository) as server, Client(server.address) as client:
        before = refuse(10)
        assert refuse(60) - before < 80 << 20


def test_a_small_dev_shm_fails_large_requests_alone(build, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are off")
    text = "(float[N,T] x) => (float[N,U] y) { y = Concat<axis=1>(x, x, x, x, x, x, x, x) }"
    graph = onnx_graphs.write(tmp_path / "repeat.onnx", text)
    build(graph, "--repo", tmp_path / "models", *QUICK, "--shape", "x=1x1:1x64:2x3000000")
    small = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", small, "sh", *SLIPWAY]
    with (
        running("serve", "--repo", tmp_path / "models", "--port", 0, command=command) as serve,
        Client(ready_address(serve), retries=0) as client,
    ):
        # The request does not fit; then only its answer does not.
        for size in (3_000_000, 300_000):
            with pytest.raises(SlipwayError, match=r"shared memory"):
                client.infer("repeat", {"x": np.ones((1, size), np.float32)})
            x = onnx_graphs.normal(1, 20_000)
            assert (client.infer("repeat", {"x": x})["y"] == np.tile(x, 8)).all()
