"""Keeps an object in a child process, so that a crash in a native library loses only that."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from slipway.errors import SlipwayError
from slipway_build import processes

_TIMEOUT_SECONDS = 4 * 3600
_MESSAGE_CHARACTERS = 600


@contextmanager
def hosting[**P, T](make: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
    """What `make` returns, with its methods called there. Any failure is a `SlipwayError`."""
    with _start() as remote:
        remote.ask("keep", partial(make, *args, **kwargs))
        yield cast(T, remote)


def call[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    with _start() as remote:
        return cast(T, remote.ask("call", partial(function, *args, **kwargs)))


class _Remote:
    def __init__(self, channel: Connection, process: subprocess.Popen[bytes], log: Path) -> None:
        self._channel, self._process, self._log = channel, process, log

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self.ask("method", (name, args))

    def ask(self, kind: str, content: Any) -> Any:
        try:
            self._channel.send((kind, content))
            if not self._channel.poll(_TIMEOUT_SECONDS):
                raise SlipwayError(f"its process did not finish in {_TIMEOUT_SECONDS} s")
            result, error = self._channel.recv()
        except (EOFError, OSError):
            ended = processes.describe_exit(self._process.wait())
            last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
            raise SlipwayError(": ".join([f"its process {ended}", *last_words])) from None
        if error:
            raise error
        return result


@contextmanager
def _start() -> Iterator[_Remote]:
    ours, theirs = socket.socketpair()
    # Not in the user's folder, where a file could shadow a library.
    with tempfile.TemporaryDirectory(prefix="slipway-worker-") as name, ours, theirs:
        scratch = Path(name)
        env = {**os.environ, "TOKENIZERS_PARALLELISM": "false", "TMPDIR": name}
        command = [sys.executable, "-c", f"import {__name__} as worker; worker.serve()"]
        with (
            (scratch / "log").open("wb") as log,
            processes.child(command, theirs.fileno(), env, scratch, errors=log) as process,
            Connection(ours.detach()) as channel,
        ):
            theirs.close()  # so that the child's death ends the stream
            yield _Remote(channel, process, scratch / "log")


def serve() -> None:
    # The socket comes as standard output, which libraries print to.
    channel = Connection(os.dup(1))
    os.dup2(2, 1)
    kept = None
    while True:
        result, error = None, None
        try:
            kind, content = channel.recv()
            if kind == "method":
                name, args = content
                result = getattr(kept, name)(*args)
            elif kind == "keep":
                kept = content()
            else:
                result = content()
        except SlipwayError as refusal:
            error = refusal
        except Exception as failure:
            error = SlipwayError(_summary(failure))
        channel.send((result, error))


def _summary(error: Exception) -> str:
    """Native libraries put their source's paths first and the cause last."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _MESSAGE_CHARACTERS else f"...{text[-_MESSAGE_CHARACTERS:]}"
