"""The repository as Triton is shown it: each model at the version that we chose.

A build therefore changes nothing under a running server, nor under one that is started again.
Triton would also take a folder like .git for a model, and a model opens only ASCII paths.
"""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import manifest
from slipway_build import triton_config
from slipway_build.repository import PART_VERSION, Repository

# Changes whenever a model's files do.
type Stamp = list[tuple[str, int, int, int]]


@dataclass(frozen=True)
class Snapshot:
    """A model's configs at one moment. No build removes its version until `hold` closes."""

    name: str
    # None if Slipway did not build it.
    version: int | None
    # The native model of each graph, by role.
    parts: dict[str, str]
    # By Triton's name for it and for each part.
    configs: dict[str, bytes]
    stamp: Stamp
    hold: ExitStack = field(default_factory=ExitStack)


class Stage:
    def __init__(self, repository: Repository, folder: Path) -> None:
        self.repository, self.folder = Repository(repository.root.resolve()), folder
        self.served: dict[str, Snapshot] = {}
        for name in self.repository.models():
            if snapshot := self.snapshot(name):
                self.served[name] = snapshot

    def snapshot(self, name: str) -> Snapshot | None:
        """None for a part, which goes with its model."""
        root = self.repository.root
        with self.repository.reading():
            config = triton_config.read(root / name)
            if triton_config.owner(config):
                return None
            version, parts = triton_config.served_version(config), triton_config.parts(config)
            snapshot = Snapshot(name, version, parts, {}, self.stamp(name))
            for model in (*parts.values(), name):
                with suppress(FileNotFoundError):  # Triton will say what is missing
                    snapshot.configs[model] = (root / model / triton_config.FILE_NAME).read_bytes()
            with suppress(FileNotFoundError):
                snapshot.hold.enter_context(self.repository.holding(name, version))
        return snapshot

    def stamp(self, name: str) -> Stamp:
        """Of the files too, since a model that is being copied in may get its config first."""
        files = [self.repository.root / name / triton_config.FILE_NAME]
        with suppress(SlipwayError):
            folder = self.repository.require(name)
            files.append(folder / manifest.FILE_NAME)
            parts = triton_config.parts(triton_config.read(folder.parent))
            files += self.repository.files(name, int(folder.name), parts)
        stats = ((file, file.stat()) for file in files if file.is_file())
        return [(str(file), s.st_ino, s.st_size, s.st_mtime_ns) for file, s in stats]

    def reset(self) -> None:
        """Show the served versions alone, for a Triton that is about to start."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for snapshot in self.served.values():
            self.show(snapshot)

    def show(self, snapshot: Snapshot) -> None:
        """Any other version's link stays, since its process may still open files."""
        model = self.repository.root / snapshot.name
        for role, part in snapshot.parts.items():
            if part in snapshot.configs:
                files = self.repository.part_folder(snapshot.name, snapshot.version, role, part)
                self._place(part, snapshot, {PART_VERSION: files})
        entries = {
            entry.name: entry
            for entry in model.glob("*")
            if snapshot.version is None or not entry.name.isdecimal()
        }
        if snapshot.version is not None:
            entries[str(snapshot.version)] = model / str(snapshot.version)
        self._place(snapshot.name, snapshot, entries)

    def hide(self, snapshot: Snapshot, keep: list[Snapshot]) -> list[str]:
        """Take away what none of `keep` needs. Returns the parts that went."""
        needed = {part for kept in keep for part in kept.parts.values()}
        parts = [part for part in snapshot.parts.values() if part not in needed]
        for part in parts:
            shutil.rmtree(self.folder / part, ignore_errors=True)
        if (snapshot.name, snapshot.version) not in [(kept.name, kept.version) for kept in keep]:
            (self.folder / snapshot.name / str(snapshot.version)).unlink(missing_ok=True)
        snapshot.hold.close()
        return parts

    def close(self) -> None:
        for snapshot in self.served.values():
            snapshot.hold.close()

    def _place(self, model: str, snapshot: Snapshot, links: dict[str, Path]) -> None:
        folder = self.folder / model
        folder.mkdir(exist_ok=True)
        if model in snapshot.configs:
            (folder / triton_config.FILE_NAME).write_bytes(snapshot.configs[model])
        for name, target in links.items():
            if name != triton_config.FILE_NAME and (folder / name).resolve() != target.resolve():
                (folder / name).unlink(missing_ok=True)
                (folder / name).symlink_to(target)
