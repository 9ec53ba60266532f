"""Everything that could change a build's result. If none of it has, the build is skipped."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import slipway
import slipway_backend
import slipway_build
from slipway_backend import cpu, engines, gpu
from slipway_backend.cores import Threads
from slipway_build.digests import digest
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Choice

_LIBRARIES = (
    "gliner2",
    "numpy",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "opencv-python-headless",
    "pillow",
    "sentence-transformers",
    "tokenizers",
    "torch",
    "transformers",
)


def compute(
    recipe: Recipe, source: Source, samples: Path | None, choices: Sequence[Choice]
) -> dict[str, str]:
    # The samples count by their content, not by where they lie.
    options = recipe.model_dump(exclude={"samples", "shapes"}, exclude_none=True)
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    # ONNX Runtime or Paddle gives the reference answers, even where it is no candidate.
    versions |= {name: version for name in engines.ENGINES if (version := engines.version(name))}
    return {
        "checkpoint": _digest_source(source),
        "options": json.dumps(options, sort_keys=True),
        "shapes": json.dumps(recipe.shapes, sort_keys=True),
        "samples": _digest_samples(samples) if samples else "bundled",
        "code": _code(),
        "libraries": ", ".join(f"{name} {versions[name]}" for name in sorted(versions)),
        "device": _device(recipe.gpu, choices),
    }


def _digest_source(source: Source) -> str:
    parts = (f"{role} {_digest_source(source.parts[role])}" for role in sorted(source.parts))
    return ", ".join(parts) or _digest_tree(source.folder, source.files())


def _digest_samples(path: Path) -> str:
    if path.is_file():
        return digest(path)
    return _digest_tree(path, filter(Path.is_file, path.rglob("*")))


def _device(index: int | None, choices: Sequence[Choice]) -> str:
    if index is not None:
        card = gpu.devices()[index]
        return f"{card.name}, compute capability {'.'.join(map(str, card.capability))}"
    # The choices show an instruction set that is capped.
    abilities = " ".join([*sorted(cpu.features()), *map(str, choices)])
    features = hashlib.sha256(abilities.encode()).hexdigest()[:8]
    return f"{cpu.name()}, {Threads.fit().cores} cores, features {features}"


def _code() -> str:
    packages = [Path(package.__path__[0]) for package in (slipway, slipway_backend, slipway_build)]
    digests = (_digest_tree(p, [*p.rglob("*.py"), *p.rglob("*.jsonl")]) for p in packages)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _digest_tree(root: Path, files: Iterable[Path]) -> str:
    listing = {file.relative_to(root).as_posix(): digest(file) for file in files}
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()
