"""Writes a network's weights in one precision."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from slipway.errors import SlipwayError
from slipway_backend.engines.torch import DTYPES
from slipway_backend.manifest import Precision
from slipway_backend.networks.weights_file import DESCRIPTION_KEY, GROUP

_LEVELS = 127


def write(
    file: Path,
    weights: Iterable[tuple[str, Tensor]],
    precision: Precision,
    description: str = "",
    group: int = GROUP,
) -> None:
    tensors = {
        key: tensor for name, own in weights for key, tensor in _stored(name, own, precision, group)
    }
    save_file(tensors, file, {DESCRIPTION_KEY: description})


def _stored(
    name: str, weights: Tensor, precision: Precision, group: int
) -> Iterator[tuple[str, Tensor]]:
    if not weights.isfinite().all():
        raise SlipwayError(f"The checkpoint is corrupt: its weights for {name} are not finite.")
    # Vectors and the mixer are small, and a router's rounding would change which experts run.
    if weights.ndim != 2 or name.endswith(("router", "mixer")):
        yield name, weights.contiguous()
    elif precision == "int8":
        groups = weights.reshape(len(weights), -1, math.gcd(weights.shape[1], group))
        scales = (groups.abs().amax(-1, keepdim=True) / _LEVELS).clamp(min=1e-12)
        yield name, (groups / scales).round_().to(torch.int8)
        yield f"{name}.scales", scales
    else:
        yield name, weights.to(DTYPES[precision]).contiguous()
