"""Keeps a private copy of paddle2onnx, and runs it.

Installed, it would hold onnx at 1.17 and run pip as it converts. So its wheel is only unpacked,
without its dependencies, and borrows this environment's Paddle in a process that cannot run pip.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from importlib import metadata, util
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_build import processes, progress
from slipway_build.digests import digest
from slipway_build.paddle import export_script, store

WHEEL_VARIABLE = "SLIPWAY_PADDLE2ONNX_WHEEL"
_REQUIREMENT = "paddle2onnx==2.1.0"
_TIMEOUT_SECONDS = 1800
# One for each Python that shares the cache.
_KEPT = 3
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_DECORATION = re.compile(r"\x1b\[[\d;]*m|\[Paddle2ONNX\]|\[Hint: .*\]|\(at \S+:\d+\)")
_CHATTER = re.compile(r"^(  |Traceback|[IW]\d{4} |WARNING: )|\[(INFO|WARNING)\]|Start parsing")


def identity() -> str:
    """Changes whenever the converter or the way that we call it does."""
    return f"{_release()}, script {digest(Path(export_script.__file__))}"


def unpack(root: Path) -> Path:
    """The converter's folder under `root`, on which the caller holds a lock."""
    return store.fetch(root, f"{_release()}-{sysconfig.get_config_var('SOABI')}", _unpack, _KEPT)


def run(converter: Path, program: Path, weights: Path | None, output: Path) -> None:
    paddle = util.find_spec("paddle")
    assert paddle and paddle.origin
    # -I hides the user's site folder, where Paddle may be.
    libraries = Path(paddle.origin).parents[1]
    python = [sys.executable, "-I", "-B", "-u", "-W", "ignore", export_script.__file__]
    files = [program.absolute(), weights.absolute() if weights else "", output]
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=output.parent) as scratch:
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        env.update(HOME=scratch, TMPDIR=scratch)
        subject = f"paddle2onnx cannot convert {program}"
        said = _call([*python, converter, libraries, *files], env, Path(scratch), subject)
    if not output.is_file() or not output.stat().st_size:
        raise SlipwayError(f"{subject}: it wrote no model. {said}".strip())


def _release() -> str:
    wheel = _own_wheel()
    return digest(wheel)[:32] if wheel else _REQUIREMENT.replace("==", "-")


def _own_wheel() -> Path | None:
    name = os.environ.get(WHEEL_VARIABLE)
    if name and not Path(name).is_file():
        raise SlipwayError(f"{WHEEL_VARIABLE} is {name}, which is not a file.")
    return Path(name) if name else None


def _unpack(folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="slipway-pip-") as scratch:
        wheel = _own_wheel() or _download(Path(scratch))
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except zipfile.BadZipFile as error:
            raise SlipwayError(f"{wheel} is not a whole wheel: {error}.") from None


def _download(scratch: Path) -> Path:
    """`pip download` obeys the user's index settings, and has none for where to install."""
    subject = f"Cannot download {_REQUIREMENT}"
    env = {**os.environ, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_NO_INPUT": "1"}
    python = sys.executable
    try:
        with progress.step(f"Downloading {_REQUIREMENT}"):
            if not _has_pip():  # uv makes environments without it
                _call([python, "-I", "-m", "venv", scratch / "pip"], env, scratch, subject)
                python = str(scratch / "pip" / "bin" / "python")
            options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={scratch}"]
            pip = [python, "-E", "-B", "-m", "pip", "--disable-pip-version-check", "download"]
            _call([*pip, *options, _REQUIREMENT], env, scratch, subject)
    except SlipwayError as error:
        raise SlipwayError(
            f"{error} Run `pip download --no-deps {_REQUIREMENT}` where that works, with the same "
            f"Python and platform, and set {WHEEL_VARIABLE} to the file."
        ) from None
    return next(scratch.glob("*.whl"))


def _has_pip() -> bool:
    # Not by looking for the module, which makes setuptools unhook the distutils that Paddle needs.
    return any(metadata.distributions(name="pip"))


def _call(command: Sequence[str | Path], env: Mapping[str, str], cwd: Path, subject: str) -> str:
    """Return the gist of what the command printed, or fail with it."""
    with tempfile.TemporaryFile() as log:
        with processes.child(command, log, env, cwd) as child:
            try:
                ended = processes.describe_exit(child.wait(_TIMEOUT_SECONDS))
            except subprocess.TimeoutExpired:
                ended = f"did not finish in {_TIMEOUT_SECONDS} s"
        log.seek(0)
        said = _gist(log.read().decode(errors="replace"))
    if child.returncode:
        raise SlipwayError(f"{subject}: {said} (It {ended}.)")
    return said


def _gist(log: str) -> str:
    """Less tracebacks, whose lines are indented, and reports of progress."""
    lines = (_DECORATION.sub("", line) for line in log.splitlines() if not _CHATTER.search(line))
    return " ".join(" ".join(lines).split())[-1000:]
