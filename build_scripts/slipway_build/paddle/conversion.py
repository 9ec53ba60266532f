"""Converts a Paddle model to ONNX, once for each content."""

import hashlib
import json
from pathlib import Path

from filelock import FileLock

from slipway.errors import SlipwayError
from slipway_backend import engines, paddle_program
from slipway_build import progress
from slipway_build.digests import digest
from slipway_build.paddle import converter, store
from slipway_build.paddle.folder import PaddleModel

KEPT = 6
_GRAPH = "model.onnx"
_OPSETS = range(17, 22)
_MAX_IR_VERSION = 10


def to_onnx(model: PaddleModel, cache: Path) -> Path:
    """The ONNX file, with any external data beside it, under `cache`.

    It is the cache's: not to be changed, and removed once KEPT other models have been used.
    """
    engines.get("paddle")  # the converter needs it
    root = cache.absolute() / "paddle"
    try:
        key = _key(model)

        def convert(folder: Path) -> None:
            # The converter would take truncated weights without a word.
            paddle_program.read(model.program)
            unpacked = converter.unpack(root / "converters")
            with progress.step("Converting the Paddle model to ONNX"):
                converter.run(unpacked, model.program, model.weights, folder / _GRAPH)
                _check_versions(folder / _GRAPH, model)
            if _key(model) != key:
                raise SlipwayError(f"{model.program.parent} changed during the build. Build again.")

        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock"):
            return store.fetch(root / "onnx", key, convert, KEPT) / _GRAPH
    except OSError as error:
        raise SlipwayError(f"Cannot convert {model.program} in {root}: {error}") from None


def _key(model: PaddleModel) -> str:
    contents = [digest(file) for file in (model.program, model.weights) if file]
    parts = [*contents, converter.identity(), engines.version("paddle")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _check_versions(graph: Path, source: PaddleModel) -> None:
    import onnx

    model = onnx.load(graph, load_external_data=False)
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset not in _OPSETS or model.ir_version > _MAX_IR_VERSION:
        raise SlipwayError(
            f"paddle2onnx needs opset {opset} and IR version {model.ir_version} for "
            f"{source.program}; the limits are {_OPSETS[-1]} and {_MAX_IR_VERSION}."
        )
