"""The project as users install it, outside the checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from harness import QUICK, ROOT, ready_address, refusal, running, slipway
from slipway_build import triton_install

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
LATEST = "python3.15"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder)
    pip(folder, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    return folder


def pip(folder, *arguments):
    return run(folder / "bin" / "python", "-m", "pip", *arguments)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def full(wheel, tmp_path_factory):
    folder = environment(tmp_path_factory.mktemp("full"), f"{wheel}[all]")
    yield folder
    shutil.rmtree(folder)  # some gigabytes


def test_the_base_install_calls_a_server(wheel, server, tmp_path):
    base = environment(tmp_path / "base", wheel)
    installed = pip(base, "freeze").lower()
    assert not any(name in installed for name in ("torch", "onnx", "openvino", "pydantic"))
    options = {"command": [base / "bin" / "slipway"], "cwd": tmp_path}
    assert (
        "24 values" in slipway("embed", "embed", "x", "--address", server.address, **options).stdout
    )
    assert "[build] extra" in refusal("build", "some/model", **options)
    assert "[serve] extra" in refusal("serve", **options)
    assert "[load] extra" in refusal("load", "embed", **options)


@pytest.mark.skipif(not shutil.which(LATEST), reason=f"{LATEST} is not installed")
def test_the_latest_python_calls_and_loads_a_server(wheel, server, tmp_path):
    run(LATEST, "-m", "venv", tmp_path, cwd=ROOT)
    pip(tmp_path, "install", f"{wheel}[all]")
    options = {"command": [tmp_path / "bin" / "slipway"], "cwd": tmp_path}
    at = ["--address", server.address]
    assert "24 values" in slipway("embed", "embed", "x", *at, **options).stdout
    assert slipway("generate", "generate", "x", "--max-tokens", 4, *at, **options).stdout
    slipway("load", "embed", "--users", 2, "--seconds", 1, *at, **options)
    assert "on Python 3.12" in refusal("build", "some/model", **options)
    assert "on Python 3.12" in refusal("serve", **options)


@pytest.mark.hub
def test_the_wheel_runs_the_readme_on_published_weights(full, tmp_path):
    section = (ROOT / "README.md").read_text().split("## Use")[1]
    build, serve, *calls = re.findall(r"^slipway (.*?)(?:\s+#.*)?$", section, re.MULTILINE)
    options = {"command": ["sh", "-c"], "cwd": tmp_path}
    program = f"exec {full / 'bin' / 'slipway'}"
    slipway(f"{program} {build}", **options)
    with running(f"{program} {serve} --port 0", **options) as server:
        address = ready_address(server)
        assert len(calls) >= 3
        for call in calls:
            slipway(f"SLIPWAY_ADDRESS={address} {program} {call}", **options)
        example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
        printed = run(full / "bin" / "python", "-c", example.replace("127.0.0.1:8001", address))
    assert printed.strip() == "A slipway launches ships."


def test_a_git_url_runs_the_main_job(full, clone, sources, tmp_path):
    pip(full, "uninstall", "--yes", "triton-slipway")
    pip(full, "install", f"triton-slipway[all] @ git+file://localhost{clone}")
    options = {"command": [full / "bin" / "slipway"], "cwd": tmp_path}
    slipway("build", sources["classify"], *QUICK, **options)
    with running("serve", "--port", 0, **options) as server:
        address = ready_address(server)
        assert "passed" in slipway("verify", "classify", "--address", address, **options).stdout


def test_numpy_2_is_refused_by_the_launcher_and_by_the_backend(full, own_repository, tmp_path):
    pip(full, "install", "--no-deps", "numpy>=2")
    serve = ["serve", "--repo", own_repository, "--port", 0]
    assert "pip install 'numpy<2'" in refusal(*serve, command=[full / "bin" / "slipway"])
    # Started by hand, Triton meets only the backend's own check.
    triton = triton_install.find(tmp_path)
    env = {**triton.env, "PATH": f"{full / 'bin'}:{triton.env['PATH']}"}
    flags = [
        "--allow-http=false",
        "--allow-metrics=false",
        "--grpc-address=127.0.0.1",
        "--grpc-port=0",
    ]
    command = [*triton.command, f"--model-repository={own_repository}", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "this Triton corrupts tensors under numpy 2" in done.stdout + done.stderr
