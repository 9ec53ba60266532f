"""What this machine's processor is, and what it can compute."""

import platform
import re
from pathlib import Path

_CPUINFO = Path("/proc/cpuinfo")
# Without one of these, 8-bit products go through 16-bit sums, which can saturate.
_INT8_FEATURES = {"avx512_vnni", "avx_vnni", "asimddp"}


def name() -> str:
    found = re.search(r"^(?:model name|CPU part)\s*: (.*)", _CPUINFO.read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def features() -> set[str]:
    """Vector and matrix extensions alone: the other flags change with the kernel."""
    pattern = r"\b(?:avx|amx|sse|sve|asimd|fma|f16c|bf16|i8mm)\w*"
    return set(re.findall(pattern, _CPUINFO.read_text()))


def has_int8() -> bool:
    return not features().isdisjoint(_INT8_FEATURES)
