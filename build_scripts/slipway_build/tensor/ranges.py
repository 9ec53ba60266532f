"""Decides the range of every axis of every input."""

import math
import shlex
import statistics
from collections.abc import Mapping, Sequence

from slipway.errors import SlipwayError
from slipway.shapes import Profile, ShapeRange
from slipway.wire import DTYPES, MAX_TENSOR_BYTES
from slipway_build.tensor.declared import Declared
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.samples import Sample

# A batch's range where nothing states one.
USUAL_ROWS, MOST_ROWS = 8, 32
_MOST_BATCH_BYTES = 32 << 20

# An axis's smallest, usual and largest size.
Sizes = tuple[int, int, int]


def from_axes(sizes: Sequence[Sizes]) -> ShapeRange:
    return ShapeRange(*map(tuple, zip(*sizes, strict=True)))


def stated(origin: Origin, written: Mapping[str, str]) -> dict[str, ShapeRange]:
    """From the recipe, else the source's files; and what those imply for the other inputs."""
    by_name = {declared.name: declared for declared in origin.inputs}
    if unknown := [name for name in written if name not in by_name]:
        raise SlipwayError(
            f"--shape names {unknown[0]!r}; the model's inputs are {', '.join(by_name)}."
        )
    # PaddleX lists some tensors from inside a graph too.
    ranges = {name: span for name, span in origin.stated.items() if name in by_name}
    ranges |= {name: ShapeRange.parse(text) for name, text in written.items()}
    named: dict[str, Sizes] = {}
    for name, span in ranges.items():
        _check_fits(by_name[name], span, "--shape" if name in written else "inference.yml")
        for dim, sizes in zip(by_name[name].wire_dims or (), span.axes, strict=False):
            if isinstance(dim, str) and dim.isidentifier():
                named.setdefault(dim, sizes)
    for declared in origin.inputs:
        dims = declared.wire_dims
        if dims and all(isinstance(dim, int) or dim in named for dim in dims):
            implied = [(dim, dim, dim) if isinstance(dim, int) else named[dim] for dim in dims]
            ranges.setdefault(declared.name, from_axes(implied))
    return ranges


def complete(origin: Origin, known: Profile, samples: Sequence[Sample]) -> dict[str, ShapeRange]:
    """For all inputs, in their order."""
    ranges = {**origin.usual, **(_seen(samples) if samples else {}), **known}
    if lacking := [declared for declared in origin.inputs if declared.name not in ranges]:
        flags = " ".join(f"--shape {shlex.quote(_example(declared))}" for declared in lacking)
        raise SlipwayError(
            f"Input {lacking[0].name!r} has dynamic axes with no range: {_shown(lacking[0])}. Add "
            f"{flags} with your own smallest, usual and largest shape, or pass --samples."
        )
    return {declared.name: ranges[declared.name] for declared in origin.inputs}


def check_size(inputs: Sequence[Declared], ranges: Profile) -> None:
    if (size := _bytes(inputs, ranges)) > MAX_TENSOR_BYTES:
        raise SlipwayError(
            f"The largest inputs come to {size:,} bytes; the limit is {MAX_TENSOR_BYTES:,} a "
            "request. Lower MAX with --shape."
        )


def as_batches(inputs: Sequence[Declared], ranges: Profile, known: Profile) -> Profile | None:
    """The ranges if axis 0 were a batch, or None if it cannot be one."""
    firsts = {span.axes[0] for span in known.values()}
    is_dynamic = all(not i.wire_dims or isinstance(i.wire_dims[0], str) for i in inputs)
    if not is_dynamic or len(firsts) > 1:
        return None

    def with_rows(rows: Sizes) -> Profile:
        return {name: from_axes([rows, *span.axes[1:]]) for name, span in ranges.items()}

    if firsts:
        rows = firsts.pop()
    else:
        most = min(MOST_ROWS, _MOST_BATCH_BYTES // _bytes(inputs, with_rows((1, 1, 1))))
        rows = (1, min(USUAL_ROWS, max(2, most)), max(2, most))
    return with_rows(rows) if rows[0] == 1 < rows[2] else None


def check_samples(samples: Sequence[Sample], ranges: Profile) -> None:
    for place, inputs in samples:
        for name, array in inputs.items():
            if not ranges[name].holds(array.shape):
                raise SlipwayError(
                    f"{name!r} in {place} has shape {list(array.shape)}, outside its range "
                    f"{ranges[name]}. Widen that with --shape, or leave the sample out."
                )


def _seen(samples: Sequence[Sample]) -> Profile:
    ranges = {}
    for name in samples[0].inputs:
        shapes = [sample.inputs[name].shape for sample in samples]
        if len(set(map(len, shapes))) > 1:
            raise SlipwayError(f"The samples of {name!r} differ in rank.")
        sizes = zip(*shapes, strict=True)
        ranges[name] = from_axes([(min(n), statistics.median_low(n), max(n)) for n in sizes])
    return ranges


def _bytes(inputs: Sequence[Declared], ranges: Profile) -> int:
    return sum(math.prod(ranges[i.name].max) * DTYPES[i.datatype].itemsize for i in inputs)


def _check_fits(declared: Declared, span: ShapeRange, origin: str) -> None:
    dims = declared.wire_dims
    if dims is not None and not (
        len(dims) == len(span.min)
        and all(
            isinstance(dim, str) or sizes == (dim, dim, dim)
            for dim, sizes in zip(dims, span.axes, strict=True)
        )
    ):
        raise SlipwayError(
            f"{origin} gives {declared.name!r} the range {span}, but the model takes "
            f"{_shown(declared)}. Pass one that fits: --shape {shlex.quote(_example(declared))}"
        )


def _shown(declared: Declared) -> str:
    dims = declared.wire_dims
    return "any shape" if dims is None else f"[{', '.join(str(dim or '?') for dim in dims)}]"


def _example(declared: Declared) -> str:
    sizes = [
        (dim, dim, dim) if isinstance(dim, int) else (32, 128, 512) if axis else (1, 4, 8)
        for axis, dim in enumerate(declared.wire_dims or ("",))
    ]
    return f"{declared.name}={from_axes(sizes)}"
