"""Gives memory back: weights that an engine has copied into a layout of its own, and garbage."""

import ctypes
import gc
import mmap
from pathlib import Path

_libc = ctypes.CDLL(None)


def trim() -> None:
    """glibc would keep what was freed."""
    gc.collect()
    _libc.malloc_trim(0)


def release(folder: Path) -> None:
    """The folder's files stay mapped, and a page that is needed again comes back by itself."""
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, _, _, _, *file = line.split(maxsplit=5)
        # A writable mapping may hold changes, which this would undo.
        if file and "w" not in permissions and Path(file[0]).is_relative_to(folder):
            start, end = (int(address, 16) for address in span.split("-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
