"""`tensor`: named arrays through an ONNX file, a Paddle model or an image classifier."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slipway import Client, SlipwayError
from slipway.wire import Tensors
from slipway_backend import rows
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Checkpoint, Comparison, refuse_column
from slipway_build.tensor import comparing, making, samples
from slipway_build.tensor.declared import Declared

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "relative L2"
OPTIONS = ("shapes", "queue_requests")
_MADE_UP_CALLS = 8


def read_samples(path: Path, column: str | None = None) -> list[Path]:
    refuse_column(column)
    return samples.files(path)


def matches(source: Source) -> bool:
    if source.graph_files:
        return True
    return any(name.endswith("ForImageClassification") for name in source.architectures())


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    refuse_column(column)
    signature = client.signature(model)
    if items > max(1, signature.max_rows):
        most = f"up to {signature.max_rows} rows" if signature.batched else "one item"
        raise SlipwayError(f"--items is {items}; {model} takes {most} a call.")
    inputs = list(map(Declared.of, signature.inputs))
    if path:
        given = samples.read(path, inputs, read_image=None)
        own = samples.load(samples.into_rows(given) if signature.batched else given, inputs)
        calls = [sample.inputs for sample in own]
    else:
        usual = making.shapes_at(signature.ranges, "opt")
        shapes = making.with_rows(usual, 1) if signature.batched else usual
        make = making.MadeUp(inputs, signature.index_limits)
        calls = [make(shapes, seed) for seed in range(_MADE_UP_CALLS)]
    return [{"inputs": rows.join([call] * items)} for call in calls]


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.tensor.checkpoint import TensorCheckpoint

    if not matches(source):
        raise SlipwayError(
            f"{source.label} is not an ONNX file, a Paddle inference model or an image classifier."
        )
    return TensorCheckpoint(source, recipe)


def compare(answer: Tensors, expected: list[Any], limit: float) -> Comparison:
    """`expected` is the outputs, and whether each of their rows is an answer of its own."""
    outputs, by_row = expected
    errors = []
    for name, wanted in outputs.items():
        found = answer.get(name)
        if found is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            given = "missing" if found is None else f"{found.dtype} {list(found.shape)}"
            failure = f"output {name!r} is {given}, not {wanted.dtype} {list(wanted.shape)}"
            return Comparison(np.ones(1), failure)
        errors.append(comparing.errors(found, wanted, by_row))
    return Comparison(np.max(errors, axis=0))
