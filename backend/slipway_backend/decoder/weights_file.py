"""A built decoder is one safetensors file, with its architecture in the metadata.

A matrix is f32, f16 or bf16 [out, in]; or int8 [out, groups, in / groups], with f32 `NAME.scales`
of [out, groups, 1].
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Architecture

SUFFIX = ".safetensors"
ARCHITECTURE_KEY = "architecture"
# So many int8 weights share a scale.
GROUP = 32
# numpy has no bf16, so such a matrix comes as its bits.
BF16_BITS = np.dtype(np.uint16)
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": BF16_BITS, "I8": np.int8}


class Weights(NamedTuple):
    architecture: Architecture
    arrays: dict[str, NDArray[Any]]


def read(file: Path) -> Weights:
    """The arrays are mapped, where the safetensors library would copy them."""
    try:
        content = np.memmap(file, np.uint8, "c")
        start = 8 + int(content[:8].view("<u8")[0])
        header = json.loads(content[8:start].tobytes())
        architecture = Architecture.model_validate_json(
            header.pop("__metadata__")[ARCHITECTURE_KEY]
        )
        data = np.asarray(content[start:])
        arrays = {
            name: data[slice(*entry["data_offsets"])]
            .view(_DTYPES[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in header.items()
        }
    except (ValueError, KeyError) as error:
        raise SlipwayError(f"{file.name} is damaged: {error}. Build the model again.") from None
    return Weights(architecture, arrays)
