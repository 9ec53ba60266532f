"""Deadlines, retries, TLS and metadata."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import running
from slipway import AsyncClient, Client, DeadlineExceeded, Tls, Unavailable, calls, wire
from slipway.errors import TurnedAway
from slipway.resending import Attempts
from slipway_build import launcher, triton_install


def test_a_server_that_is_down_is_named():
    address = f"127.0.0.1:{launcher.free_port()}"
    with Client(address, retries=0) as client:
        with pytest.raises(Unavailable, match=f"{address} is not available"):
            client.embed("model", ["text"])
        with pytest.raises(Unavailable, match=r"not ready within 0\.2 s"):
            client.wait_ready(0.2)

    made_outside_the_loop = AsyncClient(address, retries=0)

    async def run():
        async with made_outside_the_loop as client:
            await client.embed("model", ["text"] * 2000)

    with pytest.raises(Unavailable, match=f"{address} is not available"):
        asyncio.run(run())


def test_deadlines_end_calls_and_leave_the_server_sound(own_repository):
    def hurried(timeout):
        with Client(server.address, timeout=timeout) as client:
            for _ in range(20):
                with pytest.raises(DeadlineExceeded, match="did not answer within"):
                    client.embed("embed", ["word " * 90] * 2000)

    with launcher.serve(own_repository) as server, Client(server.address) as patient:
        with ThreadPoolExecutor(4) as callers:
            list(callers.map(hurried, [0.0005, 0.001, 0.002, 0.003]))
        assert patient.embed("embed", ["word"]).shape == (1, 24)


def test_a_replica_that_is_stopping_costs_no_retry():
    attempts, stopping = Attempts(retries=1, timeout=60), TurnedAway()
    assert [attempts.pause_after(stopping) > 0 for _ in range(21)] == [False] * 20 + [True]
    for spent in (attempts, Attempts(retries=0, timeout=60)):
        with pytest.raises(Unavailable):
            spent.pause_after(stopping)


def test_tls_and_metadata(own_repository, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(command, check=True, capture_output=True)
    triton, port = triton_install.find(tmp_path), launcher.free_port()
    arguments = [
        f"--model-repository={own_repository}",
        *("--allow-http=false", "--allow-metrics=false"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--grpc-use-ssl=true"),
        *(f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}"),
        "--grpc-restricted-protocol=inference:key=sesame",
    ]
    address, tls = f"127.0.0.1:{port}", Tls(certificate)
    with running(*arguments, command=triton.command, env=triton.env):
        with Client(address, tls=tls, metadata={"Triton-gRPC-Protocol-Key": "sesame"}) as c:
            c.wait_ready()
            assert c.embed("embed", ["word"]).shape == (1, 24)
        with (
            Client(address, tls=tls, retries=0) as c,
            pytest.raises(Unavailable, match="restricted"),
        ):
            c.embed("embed", ["word"])
        with Client(address, retries=0) as c, pytest.raises(Unavailable):
            c.status()


@given(
    st.lists(st.sampled_from([0, 1, 500, 20_000, wire.MAX_TEXT_BYTES]), max_size=12),
    st.sampled_from([0, wire.MAX_TEXT_BYTES]),
)
def test_requests_cover_the_items_within_the_limits(sizes, query_size):
    documents = ["x" * size for size in sizes]
    sent = []
    for request in calls.rerank("model", "q" * query_size, documents, True).requests:
        items = request.inputs["documents"]
        assert request.options.get("first_index", 0) == len(sent)
        assert sum(len(item) + query_size for item in items) <= wire.MAX_REQUEST_BYTES
        sent += [item.decode() for item in items]
    assert sent == documents
