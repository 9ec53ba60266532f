"""Inputs of any shape that a model will take: cut from the samples, or made up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.shapes import Profile, Shape
from slipway.wire import DTYPES, Tensors
from slipway_build.tensor.declared import Declared
from slipway_build.tensor.samples import Sample

Shapes = Mapping[str, Shape]

_SMALL_INTEGERS = 10


def shapes_at(ranges: Profile, end: str) -> dict[str, Shape]:
    """`end` is min, opt or max."""
    return {name: getattr(span, end) for name, span in ranges.items()}


def with_rows(shapes: Shapes, rows: int) -> dict[str, Shape]:
    return {name: (rows, *shape[1:]) for name, shape in shapes.items()}


def shown(shapes: Shapes) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


@dataclass(frozen=True)
class MadeUp:
    inputs: Sequence[Declared]
    index_limits: Mapping[str, int]
    # Only positive floats, and zeros and ones: for roots, logarithms and short tables.
    cautious: bool = False

    def __call__(self, shapes: Shapes, seed: int) -> Tensors:
        random = np.random.default_rng(seed)
        return {
            name: self._values(name, DTYPES[datatype], shapes[name], random)
            for name, datatype, _ in self.inputs
        }

    def _values(
        self, name: str, dtype: np.dtype[Any], shape: Shape, random: np.random.Generator
    ) -> NDArray[Any]:
        if dtype.kind == "f":
            draw = random.random if self.cautious else random.standard_normal
            return (draw(shape, np.float32) + (0.1 if self.cautious else 0)).astype(dtype)
        if limit := self.index_limits.get(name, dtype == np.uint8 and 256):
            return random.integers(min(limit, np.iinfo(dtype).max + 1), size=shape, dtype=dtype)
        if dtype.kind != "b" and not self.cautious and not is_mask(name):
            return random.integers(1, _SMALL_INTEGERS, shape, dtype)
        flags = random.random(shape) < 0.75
        flags[..., 0] |= shape[-1] > 1  # no mask hides a whole row
        return flags.astype(dtype)


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def has_nan(tensors: Tensors) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in tensors.values())


@dataclass(frozen=True)
class Resized:
    """Crops a sample, or repeats it. Values stay realistic, and integers stay valid."""

    samples: Sequence[Sample]

    def __call__(self, shapes: Shapes, seed: int) -> Tensors:
        return {
            name: array[np.ix_(*map(np.mod, map(np.arange, shapes[name]), array.shape))]
            for name, array in self.samples[seed % len(self.samples)].inputs.items()
        }
