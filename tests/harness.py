"""Runs the product as users do, and watches its processes and files."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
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


def eventually(find, seconds=60):
    """The first true value that it gives."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def model_process(parent, model):
    """Triton's stub for a model."""
    found = psutil.Process(parent.pid).children(recursive=True)
    return next(p for p in found if "stub" in p.name() and f"/{model}/" in " ".join(p.cmdline()))


@contextmanager
def traffic(*calls):
    """A thread repeats each call. Yields their results so far, and then raises any failure."""
    results, ending = [], threading.Event()

    def repeat(call):
        while not ending.wait(0.005):
            results.append(call())

    with ThreadPoolExecutor(len(calls)) as pool:
        callers = [pool.submit(repeat, call) for call in calls]
        try:
            yield results
        finally:
            ending.set()
            for caller in callers:
                caller.result()


def go_on(results, count=20):
    """Wait for so many more."""
    enough = len(results) + count
    eventually(lambda: len(results) >= enough)


def copy_models(repository, root, *names):
    """With their parts."""
    for name in names:
        for folder in [repository / name, *repository.glob(f"{name}.*.v1")]:
            shutil.copytree(folder, root / folder.name)
    return root


def edit_manifest(model, change):
    file = model / "1" / "manifest.json"
    manifest = json.loads(file.read_text())
    change(manifest)
    file.write_text(json.dumps(manifest))


def metric(port, name, **labels):
    """The sum of the series that have those labels."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        series = re.findall(rf"^{name}{{(.*)}} (\S+)$", response.read().decode(), re.MULTILINE)
    wanted = {f'{key}="{value}"' for key, value in labels.items()}
    values = [float(value) for found, value in series if wanted <= {*found.split(",")}]
    assert values, f"no {name} with {labels}"
    return sum(values)


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts
    }
