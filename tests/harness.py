"""Runs the product as users do, and watches its processes and files."""

import hashlib
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from slipway import wire

ROOT = Path(__file__).parent.parent
SLIPWAY = [str(Path(sys.executable).with_name("slipway"))]
# One candidate, where the choice is not what is tested.
QUICK = ["--engine", "onnxruntime", "--precision", "f32"]
# The tasks that have a split layout.
SPLIT_TASKS = [task for task, contract in wire.CONTRACTS.items() if not contract.streams]


def slipway(*arguments, check=True, command=SLIPWAY, **options):
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == check, f"exit {done.returncode}: {done.stdout}{done.stderr}"
    return done


def refusal(*arguments, **options):
    """The message of a command that must fail."""
    return slipway(*arguments, check=False, **options).stderr


@contextmanager
def running(*arguments, command=SLIPWAY, **options):
    """A command in the background, with both its outputs on `stdout`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen([*command, *map(str, arguments)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    seen = []
    for line in process.stdout:
        if words in line:
            return line
        seen.append(line)
    raise AssertionError(f"{words!r} never came: {''.join(seen)}")


def ready_address(process):
    return read_until(process, "Ready: ").split()[3].rstrip(".,")


def descendants(process, at_least):
    deadline = time.monotonic() + 120
    while len(found := psutil.Process(process.pid).children(recursive=True)) < at_least:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while alive := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts
    }
