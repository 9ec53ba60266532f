"""Child processes that cannot outlive this one."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# The shell becomes the command, and leaves a watcher on a pipe that only our death closes. The
# watcher then ends the command, lets its children clean up, and ends the rest of the group:
# a model's process that is still starting would otherwise wait for Triton for ever.
_WATCHED = """
exec 3<&0 </dev/null
litter=$1; shift
tidy() { rm -f -- ${litter:+"$litter"*}; }
(read -r _ <&3; kill -KILL $$; sleep 3; tidy; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


@contextmanager
def child(
    command: Sequence[str | Path],
    output: int | IO[bytes],
    env: Mapping[str, str],
    cwd: Path | None = None,
    errors: int | IO[bytes] = subprocess.STDOUT,
    litter: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command where Ctrl-C does not reach it. It and its children end with the block.

    Files whose paths begin with `litter` then go too, however it ended.
    """
    process = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "slipway-watcher", litter or "", *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=errors,
        env=env,
        cwd=cwd,
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for file in litter.parent.glob(f"{litter.name}*") if litter else ():
                file.unlink(missing_ok=True)


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
