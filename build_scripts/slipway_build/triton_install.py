"""Finds a Triton that can run here, or says why there is none."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend.engines import ENGINES

_STUB = "triton_python_backend_stub"
_STAND_IN = "from slipway_backend.triton import StandInModel as TritonPythonModel\n"
_MIN_GLIBC = (2, 35)


@dataclass(frozen=True)
class Triton:
    command: list[str]
    env: dict[str, str]
    # Whether it is the wheel's 2.51, which has published vulnerabilities.
    embedded: bool


def find(scratch: Path) -> Triton:
    """A `tritonserver` on the PATH, else the one in NVIDIA's wheel, set up under `scratch`."""
    if executable := shutil.which("tritonserver"):
        return Triton([executable], _environment(), embedded=False)
    root, stub, env = _embedded()
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    # The backend's library must be a copy and the stub a link, or each fails to find the other.
    for file in filter(Path.is_file, (root / "backends" / "python").iterdir()):
        shutil.copy(file, backend)
    (backend / _STUB).symlink_to(stub)
    # The wheel has no native backend, but a Python-based one may take the name of one.
    for engine in (name for name, facts in ENGINES.items() if facts.native):
        backend.with_name(engine).mkdir()
        (backend.with_name(engine) / "model.py").write_text(_STAND_IN, encoding="utf-8")
    command = [str(root / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
    return Triton(command, env, embedded=True)


def check() -> None:
    """Fail now if `find` would fail later."""
    if not shutil.which("tritonserver"):
        _embedded()


def _environment() -> dict[str, str]:
    # The stub takes its packages from the first python3 on the PATH.
    search_path = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    return {**os.environ, "PATH": os.pathsep.join(search_path)}


def _embedded() -> tuple[Path, Path, dict[str, str]]:
    """The wheel's server folder, its stub for this Python, and the environment that they need."""
    check_platform()
    root = _wheel_root()
    if int((numpy := metadata.version("numpy")).split(".")[0]) >= 2:
        raise SlipwayError(
            f"The embedded Triton silently corrupts tensors under numpy {numpy}. "
            "Run: pip install 'numpy<2'"
        )
    # LIBDIR is where this Python was built to live; a relocated one is under its base prefix.
    libraries = [sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"]
    library_path = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
    env = {**_environment(), "LD_LIBRARY_PATH": library_path}
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / _STUB
    check_libraries(stub, env)
    return root, stub, env


def check_platform() -> None:
    libc, version = platform.libc_ver()
    has_glibc = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= _MIN_GLIBC
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64") or not has_glibc:
        raise SlipwayError(
            "The embedded Triton needs Linux on x86-64 or aarch64 with glibc 2.35 or later; this "
            f"is {platform.platform()}. Build and serve in a Linux container or virtual machine."
        )


def check_libraries(stub: Path, env: dict[str, str]) -> None:
    """Triton would wait for ever on a stub that cannot start."""
    linked = subprocess.run(["ldd", stub], env=env, capture_output=True, text=True).stdout
    missing = [line.split()[0] for line in linked.splitlines() if "=> not found" in line]
    if missing:
        raise SlipwayError(
            f"Triton's Python backend needs {', '.join(missing)}, which cannot be found. On Debian "
            f"or Ubuntu, run: apt-get install libpython{sysconfig.get_python_version()}. "
            "Or use a Python that was built with --enable-shared."
        )


def _wheel_root() -> Path:
    try:
        return Path(
            str(metadata.distribution("nvidia-pytriton").locate_file("pytriton/tritonserver"))
        )
    except metadata.PackageNotFoundError:
        raise SlipwayError(
            "There is no tritonserver on the PATH, and no embedded one. "
            "Install Slipway's [serve] extra on Python 3.12, the last that it runs on."
        ) from None
