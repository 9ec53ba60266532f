"""Everything that could change a build's result. If none of it has, the build is skipped."""

import hashlib
import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import slipway
import slipway_backend
import slipway_build
from slipway_backend import cpu, engines
from slipway_backend.cores import Threads
from slipway_build.recipe import Recipe
from slipway_build.source import Source

_LIBRARIES = (
    "numpy",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "sentence-transformers",
    "tokenizers",
    "torch",
    "transformers",
)


def compute(recipe: Recipe, source: Source, samples: Path | None) -> dict[str, str]:
    # The samples count by their content, not by where they lie.
    options = recipe.model_dump(exclude={"samples"}, exclude_none=True)
    libraries = sorted([*_LIBRARIES, *["onnxruntime", "openvino"]])
    return {
        "checkpoint": _digest_tree(source.folder, source.files()),
        "options": json.dumps(options, sort_keys=True),
        "samples": digest(samples) if samples else "bundled",
        "code": _code(),
        "libraries": ", ".join(f"{name} {metadata.version(name)}" for name in libraries),
        "device": device(),
    }


def digest(file: Path) -> str:
    sha = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            sha.update(block)
    return sha.hexdigest()


def device() -> str:
    features = hashlib.sha256(
        " ".join([*sorted(cpu.features()), *_precisions()]).encode()
    ).hexdigest()[:8]
    return f"{cpu.name()}, {Threads.fit().cores} cores, features {features}"


def _precisions() -> list[str]:
    return [
        precision
        for name in ["onnxruntime", "openvino"]
        for precision in engines.get(name).precisions(None)
    ]


def _code() -> str:
    packages = [Path(package.__path__[0]) for package in (slipway, slipway_backend, slipway_build)]
    digests = (_digest_tree(p, [*p.rglob("*.py"), *p.rglob("*.jsonl")]) for p in packages)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _digest_tree(root: Path, files: Iterable[Path]) -> str:
    listing = {file.relative_to(root).as_posix(): digest(file) for file in files}
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()
