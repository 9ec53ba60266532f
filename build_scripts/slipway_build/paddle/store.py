"""A bounded cache of folders, each published whole and checked before it is used."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from slipway_build.digests import digest

_DIGESTS = "digests.json"
_UNFINISHED = ".unfinished"


def fetch(root: Path, key: str, make: Callable[[Path], None], keep: int) -> Path:
    """The entry's folder, which `make` fills if need be. The caller holds a lock on `root`."""
    entry, unfinished = root / key, root / _UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)  # a killed build's
    if not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
        unfinished.mkdir(parents=True)
        try:
            make(unfinished)
            (unfinished / _DIGESTS).write_text(json.dumps(_digests(unfinished)), encoding="utf-8")
            unfinished.rename(entry)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    entry.touch()
    others = (other for other in root.iterdir() if other != entry)
    for old in sorted(others, key=lambda other: -other.stat().st_mtime_ns)[keep - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    return entry


def _is_whole(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _DIGESTS).read_bytes()) == _digests(entry))
    except (OSError, ValueError):
        return False


def _digests(entry: Path) -> dict[str, str]:
    files = (file for file in entry.rglob("*") if file.is_file() and file != entry / _DIGESTS)
    return {file.relative_to(entry).as_posix(): digest(file) for file in files}
