"""Reads --samples: arrays as the model takes them, or images if it says how to prepare them."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway.errors import SlipwayError
from slipway.wire import MAX_TENSOR_BYTES, Tensors
from slipway_backend import rows
from slipway_build.image_files import IMAGES
from slipway_build.tensor import arrays
from slipway_build.tensor.declared import Declared

# Of more than this, an even spread is used.
MOST_SAMPLES = 256


class Sample(NamedTuple):
    # Where it came from, for error messages.
    place: str
    inputs: Tensors


def files(path: Path) -> list[Path]:
    if not path.exists():
        raise SlipwayError(f"{path} does not exist.")
    found = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    usable = [f for f in found if f.suffix.lower() in (*arrays.SUFFIXES, *IMAGES) and f.is_file()]
    if not usable:
        raise SlipwayError(
            f"{path} has no samples. They are .npy or .npz files, or a classifier's images."
        )
    return spread(usable, MOST_SAMPLES)


def read(
    path: Path, inputs: Sequence[Declared], read_image: Callable[[Path], Tensors] | None
) -> list[Sample]:
    """Each has its inputs' ranks. One with a dynamic first axis may yet be many rows."""
    samples: list[Sample] = []
    datatypes = {declared.name: declared.datatype for declared in inputs}
    for file in files(path):
        place = str(file.relative_to(path.parent))  # a loser's report keeps it
        if file.suffix.lower() in arrays.SUFFIXES:
            samples += _unstack(place, arrays.read(file, datatypes), inputs)
        elif read_image:
            samples.append(Sample(place, read_image(file)))
        else:
            raise SlipwayError(
                f"{file} is an image, and this model does not say how to prepare one. "
                "Save the prepared arrays as .npy."
            )
    return samples


def into_rows(samples: Sequence[Sample]) -> list[Sample]:
    places = [(sample, row) for sample in samples for row in range(rows.count(sample.inputs))]
    return [
        Sample(f"row {row} of {sample.place}", rows.cut(sample.inputs, row, row + 1))
        if rows.count(sample.inputs) > 1
        else sample
        for sample, row in spread(places, MOST_SAMPLES)
    ]


def load(samples: Sequence[Sample], inputs: Sequence[Declared]) -> list[Sample]:
    """Into memory, in the inputs' types: as many as are of use, and fit."""
    largest = max(sum(array.nbytes for array in sample.inputs.values()) for sample in samples)
    count = min(MOST_SAMPLES, max(2, MAX_TENSOR_BYTES // max(largest, 1)))
    return [
        Sample(
            place,
            {
                name: arrays.as_type(given[name], datatype, f"{name!r} in {place}")
                for name, datatype, _ in inputs
            },
        )
        for place, given in spread(samples, count)
    ]


def spread[T](items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _unstack(place: str, given: Tensors, inputs: Sequence[Declared]) -> Iterator[Sample]:
    stacks = {i.name: _as_stack(given[i.name], i, f"{i.name!r} in {place}") for i in inputs}
    count = max(map(len, stacks.values()))
    if not count or any(len(stack) not in (1, count) for stack in stacks.values()):
        counts = ", ".join(f"{len(stack)} of {name!r}" for name, stack in stacks.items())
        raise SlipwayError(f"{place} must have as many samples of each input; it has {counts}.")
    for index in spread(range(count), MOST_SAMPLES):
        label = f"item {index} of {place}" if count > 1 else place
        yield Sample(label, {name: stack[index % len(stack)] for name, stack in stacks.items()})


def _as_stack(array: NDArray[Any], declared: Declared, subject: str) -> NDArray[Any]:
    """[samples, *the input's shape]."""
    dims = declared.wire_dims
    if dims is None:
        return np.expand_dims(np.atleast_1d(array), 0)
    forms = [array, array[np.newaxis], array[np.newaxis, np.newaxis]]
    if isinstance(dims[0], int) and array.ndim and dims[0] and len(array) % dims[0] == 0:
        forms.append(array.reshape(-1, dims[0], *array.shape[1:]))  # several fixed batches
    for stack in forms:
        if stack.ndim == len(dims) + 1 and all(
            size == dim if isinstance(dim, int) else size > 0
            for size, dim in zip(stack.shape[1:], dims, strict=True)
        ):
            return stack
    takes = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in dims)
    raise SlipwayError(f"{subject} has shape {list(array.shape)}; the model takes [{takes}].")
