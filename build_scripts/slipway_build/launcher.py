"""Runs Triton on a repository, on loopback, with its risky APIs locked."""

import re
import secrets
import socket
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from slipway import Client, SlipwayError, Unavailable
from slipway_backend.cores import SHARE_VARIABLE
from slipway_build import processes, triton_install
from slipway_build.repository import Repository

HOST = "127.0.0.1"
_START_SECONDS = 600
_DRAIN_SECONDS = 15
# Each of these can make the server read or write files or memory at a caller's word.
_LOCKED_APIS = "shared-memory,model-repository,trace,logging"
_CAUSES = re.compile(r"(Slipway cannot load .*)|^E\d{4} .*?\] \"?(.*?)\"?$|^error: (.*)")
# Triton looks for CUDA first, and complains if there is none.
_NOISE = re.compile("cuda|pinned|gpu", re.IGNORECASE)


@dataclass(frozen=True)
class Server:
    address: str
    embedded: bool
    process: subprocess.Popen[bytes]
    # The last of what Triton printed.
    log: deque[str]

    def failure(self) -> SlipwayError:
        """Why the server has ended."""
        matches = [match for line in list(self.log) if (match := _CAUSES.search(line))]
        ours = [match[1].split("\\n")[0] for match in matches if match[1]]
        if ours:
            return SlipwayError(ours[0])
        causes = [match[2] or match[3] for match in matches if not _NOISE.search(match[0])]
        ended = f"Triton {processes.describe_exit(self.process.returncode)}"
        return SlipwayError(f"{ended}: {causes[0]}" if causes else f"{ended}.")


@contextmanager
def serve(
    repository: Path,
    port: int = 0,
    http_port: int | None = None,
    on_log: Callable[[str], None] = lambda line: None,
) -> Iterator[Server]:
    """Yield a server whose models are ready. Port 0 takes any free port."""
    _check_repository(Repository(repository))
    with tempfile.TemporaryDirectory(prefix="slipway-serve-") as scratch_name:
        scratch = Path(scratch_name)
        triton = triton_install.find(scratch)
        port = free_port(port, "--port")
        if http_port is not None and free_port(http_port, "--http-port") == port:
            raise SlipwayError(f"gRPC and HTTP cannot share port {port}. Pass another --http-port.")
        _link_models(Repository(repository), scratch / "models")
        command = [*triton.command, *_arguments(scratch / "models", port, http_port)]
        env = {**triton.env, SHARE_VARIABLE: str(scratch / "cores")}
        with processes.child(command, subprocess.PIPE, env) as process:
            server = Server(f"{HOST}:{port}", triton.embedded, process, deque(maxlen=500))
            reader = threading.Thread(target=_read_log, args=(server, on_log), daemon=True)
            reader.start()
            try:
                _wait_ready(server, reader)
                yield server
            finally:
                _stop(process)
                # The log ends when the last model's process has freed its shared memory.
                reader.join(timeout=5)


def free_port(port: int = 0, flag: str = "--port") -> int:
    """Triton would find a taken port only after it had loaded every model."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise SlipwayError(
                f"Cannot listen on port {port}: {error.strerror}. Pass another {flag}."
            ) from None
        return int(probe.getsockname()[1])


def _check_repository(repository: Repository) -> None:
    if not repository.models():
        remedy = "slipway build" if repository.recipes() else "slipway build SOURCE"
        raise SlipwayError(f"{repository.root} has no built models. Run `{remedy}` first.")


def _link_models(repository: Repository, links: Path) -> None:
    """Triton would take a folder like .git for a model, and a model opens only ASCII paths."""
    links.mkdir()
    for name in repository.models():
        (links / name).symlink_to(repository.root.resolve() / name)


def _arguments(repository: Path, port: int, http_port: int | None) -> list[str]:
    # Nobody is told the key.
    lock = f"{_LOCKED_APIS}:slipway={secrets.token_hex(16)}"
    http = [f"--http-address={HOST}", f"--http-port={http_port}", f"--http-restricted-api={lock}"]
    return [
        f"--model-repository={repository}",
        "--model-control-mode=none",
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={_DRAIN_SECONDS}",
        f"--grpc-address={HOST}",
        f"--grpc-port={port}",
        f"--grpc-restricted-protocol={lock}",
        "--allow-metrics=false",
        *(["--allow-http=false"] if http_port is None else http),
    ]


def _read_log(server: Server, on_log: Callable[[str], None]) -> None:
    assert server.process.stdout
    with server.process.stdout as lines:
        for raw in lines:
            line = raw.decode(errors="replace").rstrip()
            server.log.append(line)
            with suppress(OSError):  # a closed terminal must not leave Triton blocked on its log
                on_log(line)


def _wait_ready(server: Server, reader: threading.Thread) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with Client(server.address) as client:
        while server.process.poll() is None:
            with suppress(Unavailable):
                return client.wait_ready(timeout=0.2)
            if time.monotonic() > deadline:
                raise SlipwayError(f"Triton was not ready after {_START_SECONDS} s.")
    reader.join(timeout=5)
    raise server.failure()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    # Triton outstays its own timeout while a client holds a stream open.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_DRAIN_SECONDS + 2)
    process.kill()
    process.wait()
