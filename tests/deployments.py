"""Reads what is in docker/ with its own tools, and follows the Dockerfile outside a container."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatch

import pytest
import yaml

from harness import ROOT
from slipway_build import triton_install

DOCKER = ROOT / "docker"
OVERLAYS = ["cpu", "gpu", "kserve"]
_OWN_FOLDERS = re.compile(r"(?<![\w./:])/(opt/slipway|models|recipes|cache|tmp)\b")


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    reason = f"{', '.join(missing)} not installed; .ci/run shows how to get them"
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=reason)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(device, **variables):
    """The services, as Compose resolves them."""
    files = ["compose.yaml", *["compose.gpu.yaml"] * (device == "gpu")]
    flags = [*(f"--file={DOCKER / name}" for name in files), "--profile=load"]
    env = {"PATH": os.environ["PATH"], **variables}
    printed = run("docker-compose", *flags, "config", "--format=json", env=env)
    return json.loads(printed)["services"]


def manifests(overlay):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DOCKER / "kubernetes" / overlay)))


def only(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def pods(objects):
    """The pod that each workload would start, by its component."""
    templates = [each["spec"]["template"] for each in objects if "template" in each.get("spec", {})]
    # KServe's predictor is a pod's spec with a few fields more.
    for service in (each for each in objects if each["kind"] == "InferenceService"):
        own = {"labels", "minReplicas", "maxReplicas", "scaleMetric", "scaleTarget"}
        predictor = service["spec"]["predictor"]
        spec = {key: value for key, value in predictor.items() if key not in own}
        templates.append({"metadata": {"labels": predictor["labels"]}, "spec": spec})
    found = {}
    for template in templates:
        name = template["metadata"]["labels"]["app.kubernetes.io/component"]
        metadata = {**template["metadata"], "name": name, "namespace": "slipway"}
        found[name] = {**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    return found


def instructions(device):
    """The Dockerfile's keywords and their arguments, for the stages that make this image."""
    text = re.sub(r"(?m)^#.*\n", "", (DOCKER / "Dockerfile").read_text()).replace("\\\n", "")
    header, *stages = re.split(r"(?m)^(?=FROM )", text)
    arguments = {**dict(re.findall(r"ARG (\w+)=(.*)", header)), "DEVICE": device}
    made = {}
    for stage in stages:
        (_, origin), *steps = re.findall(r"(?m)^(\w+) (.*)", stage)
        parent, _, name = re.sub(r"\$\{(\w+)\}", lambda m: arguments[m[1]], origin).partition(
            " AS "
        )
        made[name] = [*made.get(parent, [("FROM", parent)]), *steps]
    return made[""]


def setting(device, keyword):
    return dict(instructions(device))[keyword]


def listed(device, keyword):
    """The command of an ENTRYPOINT, CMD or HEALTHCHECK."""
    return json.loads("[" + setting(device, keyword).partition("[")[2])


class Image:
    """An image's own folders under `root`. This machine stands in for NVIDIA's base image."""

    def __init__(self, device, root, **variables):
        self.device, self.root, self.workdir = device, root, root
        programs = root / "bin"
        for folder in (programs, root / "tmp"):
            folder.mkdir(parents=True)
        triton = triton_install.find(root / "triton")
        libraries = f"LD_LIBRARY_PATH={triton.env.get('LD_LIBRARY_PATH', '')}"
        for name, command in {
            "tritonserver": ["env", libraries, *triton.command],
            "python3.12": [sys.executable],
            "pip": [sys.executable, "-m", "pip"],
            # Only root may give a file away.
            "chown": ["true"],
        }.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (programs / name).chmod(0o755)
        self._given = variables
        self.env = {**os.environ, "PATH": f"{programs}:{os.defpath}", **variables}
        del self.env["SLIPWAY_CACHE"]

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def local(self, words):
        """With the image's folders moved under `root`, and loopback for every address."""
        moved = (_OWN_FOLDERS.sub(lambda m: str(self.path(m[0])), str(word)) for word in words)
        return [word.replace("0.0.0.0", "127.0.0.1") for word in moved]

    def build(self, context):
        """Follow the Dockerfile, and return what its commands printed."""
        printed = ""
        for keyword, arguments in instructions(self.device):
            (line,) = self.local([arguments])
            match keyword:
                case "RUN":
                    printed += run("sh", "-c", line, **self.options)
                case "ENV" | "ARG":
                    for name, value in (pair.split("=", 1) for pair in line.split()):
                        value = self._given.get(name, value)
                        self.env[name] = value.replace("$PATH", self.env["PATH"])
                case "WORKDIR":
                    self.workdir = self.path(arguments)
                    self.workdir.mkdir(parents=True, exist_ok=True)
                case "COPY":
                    self._copy(context, *line.split())
                case _:
                    assert keyword in ("FROM", "USER", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")
        return printed

    def _copy(self, context, *names):
        *sources, target = names
        for source in sources:
            assert not _is_ignored(source), f".dockerignore leaves out {source}"
            copy = shutil.copytree if (context / source).is_dir() else shutil.copy
            copy(context / source, self.workdir / target)

    @property
    def options(self):
        return {"cwd": self.workdir, "env": self.env}

    def command(self, entrypoint=None, arguments=None):
        """As a container engine joins them."""
        if arguments is None:
            arguments = [] if entrypoint else listed(self.device, "CMD")
        return self.local([*(entrypoint or listed(self.device, "ENTRYPOINT")), *arguments])

    def command_of(self, container):
        return self.command(container.get("command"), container.get("args"))


def _is_ignored(name):
    rules = re.findall(r"(?m)^(!?)([^#\n].*)", (ROOT / ".dockerignore").read_text())
    return not ["!", *(mark for mark, pattern in rules if fnmatch(name, pattern))][-1]
