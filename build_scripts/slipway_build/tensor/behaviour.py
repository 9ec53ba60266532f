"""Finds out, by running the source, what its graph does not say."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from slipway.errors import SlipwayError
from slipway.shapes import Profile
from slipway.wire import DTYPES, Tensors
from slipway_backend import rows
from slipway_build.tensor import comparing
from slipway_build.tensor.making import MadeUp, Shapes, has_nan, shapes_at, with_rows
from slipway_build.tensor.origins import Origin

Make = Callable[[Shapes, int], Tensors]
Axis = tuple[str, int]

ROWS = 4
# A neighbour's floats are scaled, so that a shared maximum or mean moves with it.
_NEIGHBOUR_SCALES = (1, 4, 1, 0.25)


def made_up(origin: Origin, index_limits: Mapping[str, int], shapes: Shapes) -> MadeUp:
    """The most varied values for which the source's answers are numbers."""
    varied = MadeUp(origin.inputs, index_limits)
    with suppress(SlipwayError):
        if not any(has_nan(origin.run(varied(shapes, seed))) for seed in range(ROWS)):
            return varied
    return MadeUp(origin.inputs, index_limits, cautious=True)


def why_rows_depend(origin: Origin, ranges: Profile, makers: Sequence[Make]) -> str | None:
    """None if each row's answer is shown to be the same alone and among any others."""
    most = next(iter(ranges.values())).max[0]
    were_distinct = False
    for make in makers:
        for end, count in (("opt", min(ROWS, most)), ("min", most)):
            shapes = with_rows(shapes_at(ranges, end), 1)
            pieces = [_scaled(make(shapes, seed), seed) for seed in range(ROWS)]
            try:
                alone = [origin.run(piece) for piece in pieces]
                # Each row comes at several places, and with several sets of neighbours.
                for order in (np.arange(count) % ROWS, [ROWS - 1, 0]):
                    together = origin.run(rows.join([pieces[index] for index in order]))
                    if reason := _difference(together, [alone[index] for index in order]):
                        return reason
            except SlipwayError:
                return "the source fails on some batch sizes"
            were_distinct |= any(_difference(other, alone[:1]) for other in alone[1:])
    return None if were_distinct else "every input that was tried gave the same answer"


def _scaled(inputs: Tensors, row: int) -> Tensors:
    scale = _NEIGHBOUR_SCALES[row]
    return {
        name: a * a.dtype.type(scale) if a.dtype.kind == "f" else a for name, a in inputs.items()
    }


def _difference(together: Tensors, alone: Sequence[Tensors]) -> str | None:
    for name, array in together.items():
        if any(one[name].shape != (1, *array.shape[1:]) for one in alone) or len(array) != len(
            alone
        ):
            return f"output {name!r} does not have one row of one shape for each row of input"
        wanted = np.concatenate([one[name] for one in alone])
        # A scaled row may be outside the model's domain.
        errors = comparing.errors(np.nan_to_num(array), np.nan_to_num(wanted), by_row=True)
        if not errors.max() <= comparing.EXACT_LIMIT:
            return f"a row of output {name!r} changes with the other rows"
    return None


def tied_axes(origin: Origin, ranges: Profile, make: Make, batched: bool) -> list[list[Axis]]:
    """Groups of axes that the source takes only at one size. Their names do not tell."""
    alike: dict[tuple[int, ...], list[Axis]] = defaultdict(list)
    for name, span in ranges.items():
        for axis, sizes in enumerate(span.axes):
            if sizes[0] < sizes[2] and not (batched and axis == 0):
                # A size of 1 comes last, since it would broadcast.
                alike[tuple(sorted(set(sizes), key=lambda n: (n == 1, n)))].append((name, axis))

    def runs_with(changed: Sequence[Axis]) -> bool:
        shapes = {name: list(span.min) for name, span in ranges.items()}
        for sizes, group in alike.items():
            for name, axis in group:
                shapes[name][axis] = sizes[(name, axis) in changed]
        return runs(origin, make({name: tuple(shape) for name, shape in shapes.items()}, 0))

    tied = [[(name, 0) for name in ranges]] if batched and len(ranges) > 1 else []
    for group in (group for group in alike.values() if len(group) > 1 and runs_with([])):
        bound = [axis for axis in group if not runs_with([axis])]
        # Two pairs may share a range. Then no pair but a true one runs.
        pairs = [[a, b] for i, a in enumerate(bound) for b in bound[i + 1 :] if runs_with([a, b])]
        is_paired = pairs and len(pairs) * 2 == len({axis for pair in pairs for axis in pair})
        tied += pairs if is_paired else [bound] if len(bound) > 2 and runs_with(bound) else []
    return tied


def takes_zeros(origin: Origin, shapes: Shapes) -> bool:
    return runs(origin, {n: np.zeros(shapes[n], DTYPES[kind]) for n, kind, _ in origin.inputs})


def runs(origin: Origin, inputs: Tensors) -> bool:
    try:
        origin.run(inputs)
    except SlipwayError:
        return False
    return True
