"""The project as users install it, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata
from urllib.request import urlopen

import pytest
from packaging.utils import canonicalize_name

from deployments import Image, compose, listed, manifests, needs, pods, run
from harness import (
    QUICK,
    ROOT,
    eventually,
    metric,
    read_until,
    ready_address,
    refusal,
    running,
    slipway,
)
from slipway_build import launcher, triton_install

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
LATEST = "python3.15"
# NVIDIA's images name theirs in TRT_VERSION.
TENSORRT = "11.4.0.106"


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
    pip(tmp_path, "install", "--constraint", ROOT / "constraints.txt", f"{wheel}[load,music]")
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


def install_image(device, folder, full, clone, **variables):
    """The image's install commands, on links to `full`'s libraries, which saves gigabytes."""
    image = Image(device, folder, **variables)
    venv, packages = image.path("/opt/slipway/venv"), "lib/python3.12/site-packages"
    own = shutil.ignore_patterns("pip", "pip-*", "slipway*", "triton_slipway*")
    shutil.copytree(full / packages, venv / packages, copy_function=os.link, ignore=own)
    (venv / "bin").mkdir()
    locust = venv / "bin" / "locust"
    shutil.copy(full / "bin" / "locust", locust)
    locust.write_text(locust.read_text().replace(str(full), str(venv)))
    lent = [found.name for found in metadata.distributions(path=[str(venv / packages)])]
    asked = re.findall(r"Requirement already satisfied: ([\w.-]+)", image.build(clone))
    # Or the image would work here on a library that it does not install.
    assert set(map(canonicalize_name, lent)) <= set(map(canonicalize_name, asked))
    assert "pytriton" not in pip(venv, "freeze")
    return image


@pytest.fixture(scope="module")
def cpu_image(full, clone, sources, tmp_path_factory):
    """With the model that Compose's `build` service makes."""
    folder = tmp_path_factory.mktemp("cpu-image")
    image = install_image("cpu", folder, full, clone, TORCH_INDEX=folder.as_uri())
    build = compose("cpu", SLIPWAY_SOURCE="SOURCE")["build"]["command"]
    command = [
        sources["embed"] if word == "SOURCE" else word for word in image.command(None, build)
    ]
    slipway(*QUICK, command=command, **image.options)
    yield image
    shutil.rmtree(folder)


@contextmanager
def serving(image, command, probe):
    """A healthy server that must then stop in good order. Yields its address."""
    port, metrics_port = launcher.free_port(), launcher.free_port()
    address = f"127.0.0.1:{port}"
    options = {**image.options, "env": {**image.env, "SLIPWAY_ADDRESS": address}}
    refusal("--timeout", 1, command=probe, **options)
    ports = ["--port", port, "--metrics-port", metrics_port]
    with running(*ports, command=command, **options) as server:
        assert ready_address(server) == address
        slipway(command=probe, **options)
        assert "passed" in slipway("verify", "minilm", command=["slipway"], **options).stdout
        eventually(lambda: metric(metrics_port, "slipway_requests_total", model="minilm"))
        yield address
        server.terminate()
        assert server.wait() == 0


@needs("docker-compose")
def test_the_cpu_image_runs_the_compose_services(cpu_image):
    service, port = compose("cpu")["locust"], launcher.free_port()
    command = cpu_image.command(service["entrypoint"], service["command"])
    web = ["--web-host=127.0.0.1", f"--web-port={port}", "--autostart", "--run-time=120"]
    with (
        serving(cpu_image, cpu_image.command(), listed("cpu", "HEALTHCHECK")) as address,
        running("--host", address, *web, command=command, **cpu_image.options) as locust,
    ):
        read_until(locust, "All users spawned")
        eventually(lambda: locust_totals(port)["num_requests"] >= 10)
        assert locust_totals(port)["num_failures"] == 0


def locust_totals(port):
    with urlopen(f"http://127.0.0.1:{port}/stats/requests") as page:
        return json.load(page)["stats"][-1]


@needs("docker-compose", "kubectl")
def test_the_cpu_image_runs_the_kubernetes_pods(cpu_image):
    # The job is given the recipe of the model that is there, so it has nothing to build.
    cpu_image.path("/recipes").mkdir()
    cpu_image.path("/models/minilm.toml").rename(cpu_image.path("/recipes/minilm.toml"))
    build, serve = (pods(manifests("cpu"))[name]["spec"] for name in ("build", "serve"))
    for container in build["initContainers"] + build["containers"] + serve["initContainers"]:
        done = slipway(command=cpu_image.command_of(container), **cpu_image.options, timeout=600)
        assert container["name"] != "build" or "minilm is up to date" in done.stderr
    (server,) = serve["containers"]
    (predictor,) = pods(manifests("kserve"))["serve"]["spec"]["containers"]
    assert cpu_image.command_of(predictor) == cpu_image.command_of(server)
    with serving(
        cpu_image, cpu_image.command_of(server), server["readinessProbe"]["exec"]["command"]
    ):
        pass


@needs("docker-compose")
def test_the_gpu_image_has_its_engines_and_serves(cpu_image, full, clone, tmp_path):
    image = install_image("gpu", tmp_path, full, clone, TRT_VERSION=TENSORRT)
    engines = """
import onnxruntime
from slipway_backend import cuda, engines
print(engines.version("tensorrt"), *onnxruntime.get_available_providers())
"""
    tensorrt, *providers = run("python3", "-c", engines, **image.options).split()
    assert tensorrt == TENSORRT and "CUDAExecutionProvider" in providers
    shutil.copytree(cpu_image.path("/models"), image.path("/models"), dirs_exist_ok=True)
    with serving(image, image.command(), listed("gpu", "HEALTHCHECK")):
        pass
    shutil.rmtree(tmp_path)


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
