"""Runs Triton on a repository, with its risky APIs locked, and keeps its models answering."""

import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from slipway import SlipwayError
from slipway_build import triton_config, triton_install
from slipway_build.repository import Repository
from slipway_build.server import run
from slipway_build.server.reloader import Reloader
from slipway_build.server.run import is_error
from slipway_build.server.settings import Settings, free_port
from slipway_build.server.stage import Stage

__all__ = ["Server", "free_port", "is_error", "serve"]

# Triton 2.51 can crash when a unary call is cancelled just as it is answered.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)

type Listener = Callable[[str], None]


class Server:
    def __init__(
        self, stage: Stage, triton: triton_install.Triton, settings: Settings, on_log: Listener
    ) -> None:
        self.address, self.embedded = settings.address, triton.embedded
        self._stage, self._triton, self.settings, self._on_log = stage, triton, settings, on_log
        self._running = ExitStack()

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self.run.process

    def start(self) -> None:
        self._running.close()
        self._stage.reset()
        started = run.start(self._triton, self._stage.folder, self.settings, self._on_log)
        self.run = self._running.enter_context(started)

    def supervise(self, say: Listener) -> None:
        """Start Triton again if it crashes or loses a model's process. Raises on any other end."""
        with closing(Reloader(self._stage, self.settings, say)) as reloader:
            if self.settings.reload:
                reloader.start()
            while True:
                has_crashed = -self.process.wait() in _CRASHES
                if not (self.run.loss or has_crashed):
                    raise self.run.failure()
                say(f"{str(self.run.failure()).rstrip('.')}. Starting Triton again.")
                with reloader.lock:
                    self.start()
                say("Serving again.")

    def close(self) -> None:
        self._running.close()


@contextmanager
def serve(
    repository: Path,
    port: int = 0,
    http_port: int | None = None,
    on_log: Listener = lambda line: None,
    **settings: Any,
) -> Iterator[Server]:
    """Yield a server whose models are ready. `settings` are the other fields of `Settings`."""
    _check_repository(Repository(repository))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-serve-")))
        triton = triton_install.find(scratch)
        wanted = Settings(port=port, http_port=http_port, **settings).checked(triton.embedded)
        stage = stack.enter_context(closing(Stage(Repository(repository), scratch / "models")))
        server = stack.enter_context(closing(Server(stage, triton, wanted, on_log)))
        server.start()
        yield server


def _check_repository(repository: Repository) -> None:
    if (repository.root / triton_config.FILE_NAME).exists():
        raise SlipwayError(f"{repository.root} is one model. Pass the folder above it as --repo.")
    if not repository.models():
        remedy = "slipway build" if repository.recipes() else "slipway build SOURCE"
        raise SlipwayError(f"{repository.root} has no built models. Run `{remedy}` first.")
