"""A built network's weights are one safetensors file, with any description in its metadata.

A matrix is f32, f16 or bf16 [out, in]; or int8 [out, groups, in / groups], with f32 `NAME.scales`
of [out, groups, 1]. All else is f32, or a traced graph's indices and masks.
"""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slipway.errors import SlipwayError
from slipway.wire import Floats
from slipway_backend.manifest import Precision

SUFFIX = ".safetensors"
DESCRIPTION_KEY = "architecture"
# So many int8 weights share a scale, unless a file has wider groups.
GROUP = 32
# numpy has no bf16, so such a matrix comes as its bits.
BF16_BITS = np.dtype(np.uint16)
_TYPES: dict[str, tuple[Any, Precision]] = {
    "I8": (np.int8, "int8"),
    "BF16": (BF16_BITS, "bf16"),
    "F16": (np.float16, "f16"),
    "F32": (np.float32, "f32"),
    "I32": (np.int32, "f32"),
    "I64": (np.int64, "f32"),
    "BOOL": (np.bool_, "f32"),
}

Arrays = dict[str, NDArray[Any]]


class Weights:
    """The arrays are mapped, where the safetensors library would copy them."""

    def __init__(self, file: Path) -> None:
        try:
            with file.open("rb") as opened:  # engines insist on arrays that could be written
                self._mapping = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
            start = 8 + int.from_bytes(self._mapping[:8], "little")
            header = json.loads(self._mapping[8:start])
            self.description: str = header.pop("__metadata__")[DESCRIPTION_KEY]
            data = np.frombuffer(self._mapping, np.uint8, offset=start)
            self.arrays: Arrays = {
                name: data[slice(*entry["data_offsets"])]
                .view(_TYPES[entry["dtype"]][0])
                .reshape(entry["shape"])
                for name, entry in header.items()
            }
        except (ValueError, KeyError) as error:
            raise SlipwayError(f"{file.name} is damaged: {error}. Build the model again.") from None
        held = {entry["dtype"] for entry in header.values()}
        self.precision = next(own for kind, (_, own) in _TYPES.items() if kind in held)

    @property
    def group(self) -> int:
        return max([GROUP, *(a.shape[2] for a in self.arrays.values() if a.dtype == np.int8)])

    def under(self, prefix: str) -> Arrays:
        """By the rest of their names."""
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def rows(self, name: str, indices: ArrayLike) -> Floats:
        """Of a table in floating point."""
        rows = self.arrays[name][np.asarray(indices)]
        if rows.dtype == BF16_BITS:
            rows = (rows.astype(np.uint32) << 16).view(np.float32)
        return np.asarray(rows, np.float32)

    def release(self) -> None:
        """Give up the pages read so far. One that is needed again comes back by itself."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
