"""Changes several of a repository's files at once, or none of them."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from slipway_build import interruptions

# Staged files wait in the repository's root, a rename away from their places. Triton ignores files
# there, but would try to load any folder, hidden or not.
_STAGED = ".slipway-staged-"


class Transaction:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._staged: dict[Path, Path] = {}

    def stage(self, target: Path) -> Path:
        """Where to write the file that `commit` will move to `target`."""
        self._staged[target] = self._root / f"{_STAGED}{len(self._staged)}"
        return self._staged[target]

    def commit(self, decisive: Path) -> None:
        """A failure before `decisive` is in place undoes it all."""
        # A power cut must not leave a published name on data that never reached the disk.
        for staged in self._staged.values():
            with _opened(staged) as descriptor:
                os.fsync(descriptor)
        with interruptions.noted(raise_after=True), ExitStack() as undo:
            folders = {folder for target in self._staged for folder in target.parents}
            for folder in sorted(folder for folder in folders if not folder.exists()):
                folder.mkdir()
                undo.callback(shutil.rmtree, folder)
            for target, staged in self._staged.items():
                staged.replace(target)
                if target == decisive:
                    undo.pop_all()  # from here on the new version is the served one


@contextmanager
def begin(root: Path) -> Iterator[Transaction]:
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, fcntl.LOCK_EX):
        try:
            yield Transaction(root)
        finally:
            # Those of a build that was killed, too.
            for leftover in root.glob(f"{_STAGED}*"):
                leftover.unlink()


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[None]:
    """Locking the folder itself leaves no file behind."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, operation)
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
