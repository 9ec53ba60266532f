"""Refuses a checkpoint that this machine could not build."""

import math
from collections.abc import Sequence
from pathlib import Path

import psutil
from safetensors import SafetensorError, safe_open

from slipway.errors import SlipwayError

# Two candidates are loaded at once. The rest is libraries and reference answers.
_COPIES, _BESIDES = 2, 4e9
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check(label: str, files: Sequence[Path]) -> None:
    weights = 4 * sum(map(_parameters, files))
    needed, free = _COPIES * weights + _BESIDES, available()
    if needed > free:
        raise SlipwayError(
            f"{label} has {weights / 1e9:.1f} GB of weights in fp32, so its build needs about "
            f"{needed / 1e9:.1f} GB of memory; {free / 1e9:.1f} GB is free."
        )


def available() -> float:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.is_file() else "max"
    return float(min(psutil.virtual_memory().available, math.inf if limit == "max" else int(limit)))


def _parameters(file: Path) -> int:
    try:
        with safe_open(file, "pt") as opened:
            return sum(
                math.prod(opened.get_slice(name).get_shape()) for name in opened.offset_keys()
            )
    except SafetensorError as error:
        raise SlipwayError(f"{file} is truncated or corrupt: {error}.") from None
