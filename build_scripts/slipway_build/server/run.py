"""One run of Triton, which ends as soon as a model's process is lost."""

import re
import secrets
import subprocess
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from slipway import Client, SlipwayError, Unavailable
from slipway_backend import pulse
from slipway_backend.cores import SHARE_VARIABLE
from slipway_build import processes
from slipway_build.server.settings import Settings
from slipway_build.triton_install import Triton

_START_SECONDS = 600
_TICK_SECONDS = 0.2
# Counted in our own ticks, so that a machine that slept has not frozen.
_FROZEN_TICKS = 300
_OURS = re.compile(r"Slipway cannot load .*?(?=\\n|$)", re.MULTILINE)
_ERROR = re.compile(r"^E\d{4} .*?\] \"?(.*?)\"?$|^error: (.*)")
# Triton looks for CUDA first, and complains if there is none.
_NOISE = re.compile(r"\S+ \S+ \d+ (server|metrics|\w+_memory_manager)\.cc.*(?i:cuda|pinned|gpu)")


class Run:
    def __init__(self, process: subprocess.Popen[bytes], on_log: Callable[[str], None]) -> None:
        self.process = process
        # The last of what Triton printed.
        self.log: deque[str] = deque(maxlen=500)
        # Why we ended it, if a model's process was lost.
        self.loss: str | None = None
        # Whether stopping took all its time, so that requests may have been cut off.
        self.outstayed = False
        self._reader = threading.Thread(target=self._read_log, args=(on_log,), daemon=True)
        self._reader.start()

    def errors(self) -> list[str]:
        matches = map(_ERROR.search, filter(is_error, list(self.log)))
        return [match[1] or match[2] for match in matches if match]

    def failure(self) -> SlipwayError:
        """Why it has ended."""
        self._reader.join(timeout=5)
        if cause := self.loss or load_failure("\n".join(list(self.log))):
            return SlipwayError(cause)
        ended = f"Triton {processes.describe_exit(self.process.returncode)}"
        return SlipwayError(f"{ended}: {errors[0]}" if (errors := self.errors()) else f"{ended}.")

    def wait_ready(self, address: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with Client(address) as client:
            while self.process.poll() is None:
                with suppress(Unavailable):
                    client.wait_ready(timeout=0.2)
                    return self.log.clear()  # or a later failure would be blamed on its lines
                if time.monotonic() > deadline:
                    raise SlipwayError(f"Triton was not ready after {_START_SECONDS} s.")
        raise self.failure()

    def watch(self, pulses: Path) -> None:
        """Only Triton's end fails the calls that a lost process had taken. They would hang."""
        ticks: Counter[tuple[int, int]] = Counter()
        while self.process.poll() is None:
            readings = pulse.read(pulses)
            ticks = Counter({(p, r.beat): ticks[p, r.beat] + 1 for p, r in readings.items()})
            for pid, (model, is_alive, beat) in readings.items():
                is_lost = not is_alive or ticks[pid, beat] > _FROZEN_TICKS
                if is_lost and self.process.poll() is None:
                    self.loss = f"The process of {model} {'froze' if is_alive else 'died'}."
                    self.process.kill()
                    return
            time.sleep(_TICK_SECONDS)

    def stop(self, drain_seconds: int) -> None:
        self.process.terminate()
        asked_at = time.monotonic()
        # Triton outstays its own timeout while a client holds a stream open.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(drain_seconds + 2)
        self.outstayed = time.monotonic() - asked_at > drain_seconds

    def _read_log(self, on_log: Callable[[str], None]) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for raw in lines:
                line = raw.decode(errors="replace").rstrip()
                self.log.append(line)
                with suppress(OSError):  # a closed terminal must not block Triton on its log
                    on_log(line)


@contextmanager
def start(
    triton: Triton, models: Path, settings: Settings, on_log: Callable[[str], None]
) -> Iterator[Run]:
    """Yield a run whose models are ready. It drains when the block ends."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=models.parent)))
        env = {**triton.env, SHARE_VARIABLE: str(scratch / "cores")}
        env[pulse.FOLDER_VARIABLE] = str(scratch)
        # A process that is killed leaves its shared memory behind.
        regions = Path("/dev/shm", f"slipway_{secrets.token_hex(8)}_")
        command = [
            *triton.command,
            f"--model-repository={models}",
            f"--backend-config=python,shm-region-prefix-name={regions.name}",
            *settings.arguments(),
        ]
        child = processes.child(command, subprocess.PIPE, env, litter=regions)
        run = Run(stack.enter_context(child), on_log)
        stack.callback(run.stop, settings.drain_seconds)
        threading.Thread(target=run.watch, args=(scratch,), daemon=True).start()
        run.wait_ready(settings.address)
        yield run


def is_error(line: str) -> bool:
    return bool(_ERROR.search(line)) and not _NOISE.search(line)


def load_failure(words: str) -> str | None:
    """The backend's own reason, out of all that Triton says around it."""
    found = _OURS.search(words)
    return found[0] if found else None
