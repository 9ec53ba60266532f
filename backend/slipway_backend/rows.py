"""Runs several requests as one, by joining their arrays along axis 0."""

from collections.abc import Callable, Sequence

import numpy as np

from slipway.wire import Tensors


def count(arrays: Tensors) -> int:
    return len(next(iter(arrays.values())))


def cut(arrays: Tensors, start: int, stop: int) -> Tensors:
    return {name: array[start:stop] for name, array in arrays.items()}


def join(pieces: Sequence[Tensors]) -> Tensors:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def run_together(run: Callable[[Tensors], Tensors], pieces: Sequence[Tensors]) -> list[Tensors]:
    """Each piece's outputs. A lone piece is passed as it is, so it need not have rows."""
    outputs = run(join(pieces))
    if len(pieces) == 1:
        return [outputs]
    stops = np.cumsum([count(piece) for piece in pieces])
    if any(len(array) != stops[-1] for array in outputs.values()):
        raise ValueError("An output does not have one row for each row of the inputs.")
    return [cut(outputs, stop - count(p), stop) for p, stop in zip(pieces, stops, strict=True)]
