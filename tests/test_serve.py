"""`slipway serve`: starting, refusing, overload and stopping."""

import os
import platform
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from harness import assert_all_end, descendants, edit_manifest, ready_address, refusal, running
from slipway import Client, Overloaded, SlipwayError
from slipway_build import launcher, triton_install


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left(own_repository, stop):
    with running("serve", "--repo", own_repository, "--port", 0) as serve:
        with Client(ready_address(serve)) as client:
            assert [model.name for model in client.status()] == ["embed"]
        children = descendants(serve, at_least=3)
        shared = {m.path for c in children for m in c.memory_maps() if "/dev/shm/" in m.path}
        serve.send_signal(stop)
        assert serve.wait() == (-stop if stop == signal.SIGKILL else 0)
        assert_all_end(children)
    assert shared
    assert not any(Path(region).exists() for region in shared)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_if_stopped_while_loading(own_repository, stop):
    with running("serve", "--repo", own_repository, "--port", 0) as serve:
        while not any("stub" in child.name() for child in descendants(serve, at_least=2)):
            pass
        children = descendants(serve, at_least=2)
        serve.send_signal(stop)
        assert_all_end(children)


def test_only_grpc_listens_and_only_on_loopback(own_repository):
    with launcher.serve(own_repository) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
        listening = {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}
        assert {f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in listening} == {
            server.address
        }


def test_a_dying_triton_is_reported(own_repository):
    with running("serve", "--repo", own_repository, "--port", 0) as serve:
        ready_address(serve)
        psutil.Process(serve.pid).children()[0].kill()
        assert serve.wait() == 1
        assert "Error: Triton was killed by SIGKILL." in serve.stdout.read()


def test_a_repository_can_move_and_needs_no_source(own_repository, tmp_path, client):
    moved = tmp_path / "dépôt 模型"
    shutil.copytree(own_repository / "embed", moved / "renamed")
    (moved / ".git").mkdir()
    (moved / "lost+found").mkdir()
    with launcher.serve(moved) as server, Client(server.address) as there:
        assert (there.embed("renamed", ["wörd"]) == client.embed("embed", ["wörd"])).all()


def test_a_taken_port(own_repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("serve", "--repo", own_repository, "--port", port)
    assert f"Cannot listen on port {port}: Address already in use" in message


def test_the_embedded_triton_takes_only_loopback(own_repository):
    message = refusal("serve", "--repo", own_repository, "--host", "192.0.2.1")
    assert "published vulnerabilities, so it listens on loopback only" in message


def test_two_services_cannot_share_a_port(own_repository):
    port = launcher.free_port()
    message = refusal("serve", "--repo", own_repository, "--port", port, "--metrics-port", port)
    assert f"--port and --metrics-port are both {port}" in message


def test_a_models_folder_is_no_repository(own_repository):
    assert "is one model" in refusal("serve", "--repo", own_repository / "embed")


def test_an_empty_repository(tmp_path):
    assert "has no built models. Run `slipway build SOURCE`" in refusal("serve", "--repo", tmp_path)


def test_a_damaged_model_is_named(own_repository):
    (own_repository / "embed" / "1" / "encoder.onnx").write_bytes(b"junk")
    assert "Error: Slipway cannot load embed: " in refusal(
        "serve", "--repo", own_repository, "--port", 0
    )


def test_a_newer_format_is_refused(own_repository):
    edit_manifest(own_repository / "embed", lambda manifest: manifest.update(format_version=2))
    assert "has format version 2" in refusal("serve", "--repo", own_repository, "--port", 0)


def test_an_unsupported_platform(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    with pytest.raises(SlipwayError, match=r"glibc 2\.35 or later"):
        triton_install.check()


def test_a_missing_libpython(tmp_path):
    # A real stub, made to ask for a library that no system has.
    stub = next(triton_install._wheel_root().glob("python_backend_stubs/3.12/*"))
    orphan = tmp_path / "stub"
    orphan.write_bytes(stub.read_bytes().replace(b"libpython3.12", b"libpython1.12"))
    with pytest.raises(SlipwayError, match=r"needs .*libpython1\.12.*apt-get install libpython3"):
        triton_install.check_libraries(orphan, dict(os.environ))


def test_a_tritonserver_on_the_path_is_preferred(own_repository, tmp_path):
    embedded = triton_install.find(tmp_path / "scratch")
    wrapper = tmp_path / "tritonserver"
    library_path = embedded.env["LD_LIBRARY_PATH"]
    command = subprocess.list2cmdline(embedded.command)
    wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={library_path} exec {command} "$@"\n')
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        with launcher.serve(own_repository) as server:
            assert not server.embedded


def test_overload_is_refused_and_retries_ride_it_out(own_repository):
    edit_manifest(
        own_repository / "embed", lambda m: m["deployment"]["settings"].update(queue_tokens=1)
    )

    def ask(client):
        try:
            return len(client.embed("embed", ["q" * 90] * 180))
        except Overloaded as error:
            return str(error)

    with launcher.serve(own_repository) as server, ThreadPoolExecutor(4) as callers:
        with Client(server.address, retries=0) as client:
            outcomes = list(callers.map(ask, [client] * 40))
        assert 180 in outcomes
        assert any("tokens are waiting; the limit is 1." in str(outcome) for outcome in outcomes)
        with Client(server.address, retries=4) as client:
            assert list(callers.map(ask, [client] * 4)) == [180] * 4
