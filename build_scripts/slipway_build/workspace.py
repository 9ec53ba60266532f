"""Where builds keep their scratch files and caches."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from slipway_build.progress import say

_CACHE_VARIABLE = "SLIPWAY_CACHE"


def cache() -> Path:
    folder = Path(os.environ.get(_CACHE_VARIABLE) or platformdirs.user_cache_dir("slipway"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def scratch_folder() -> Path:
    """It is there only within `scratch`."""
    return cache() / "build-in-progress"


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder held by one build at a time: two at once would spoil both's timings."""
    lock = filelock.FileLock(cache() / "build.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say("Waiting for another build to finish.")
        lock.acquire()
    work = scratch_folder()
    try:
        shutil.rmtree(work, ignore_errors=True)  # of a build that was killed
        work.mkdir(mode=0o700)
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()
