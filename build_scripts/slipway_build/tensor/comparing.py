"""How far an array is from the reference's."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Tensors

# The gate's limits: on made-up inputs, and with the user's samples.
EXACT_LIMIT, SAMPLED_LIMIT = 1e-4, 1e-2
# A shorter row may be near zero by chance, and any error would be large beside it.
_SHORTEST_ROW = 16


def errors(found: NDArray[Any], wanted: NDArray[Any], by_row: bool) -> NDArray[np.float64]:
    """Relative L2 for floats, else the share of elements that differ. NaN if one is NaN.

    `by_row` gives one for each row, so that a batch cannot hide a bad answer.
    """
    count = len(wanted) if by_row else 1
    size = math.prod(wanted.shape[by_row:])
    found, wanted = found.reshape(count, size), wanted.reshape(count, size)
    if wanted.dtype.kind != "f":
        return np.asarray((found != wanted).sum(axis=1) / max(size, 1), np.float64)
    # An infinity, such as a masked logit, is matched exactly or not at all.
    counted = ~(np.isinf(wanted) & (found == wanted))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(counted, np.subtract(found, wanted, dtype=np.float64), 0)
        sizes = np.linalg.norm(np.where(counted, wanted, 0).astype(np.float64), axis=1)
        if size < _SHORTEST_ROW:
            sizes = np.maximum(sizes, np.sqrt(np.mean(sizes**2)))
        return np.asarray(np.linalg.norm(gaps, axis=1) / np.maximum(sizes, 1e-30))


def worst(found: Tensors, wanted: Tensors) -> float:
    """Over all outputs, each taken whole."""
    return float(np.max([errors(found[name], wanted[name], by_row=False) for name in wanted]))
