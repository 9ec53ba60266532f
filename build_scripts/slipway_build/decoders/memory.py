"""Refuses a checkpoint that this machine could not build."""

import math
from pathlib import Path

import psutil

from slipway.errors import SlipwayError

# In bytes: libraries, and reference answers.
BESIDES = 2e9
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require(label: str, needed: float) -> None:
    if needed > (free := available()):
        raise SlipwayError(
            f"Building {label} needs about {needed / 1e9:.1f} GB of memory; "
            f"{free / 1e9:.1f} GB is free."
        )


def available() -> float:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.is_file() else "max"
    return float(min(psutil.virtual_memory().available, math.inf if limit == "max" else int(limit)))
