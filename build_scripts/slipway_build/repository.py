"""A Triton model repository: recipes at its root, and each model's versions."""

import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import manifest
from slipway_backend.manifest import Manifest
from slipway_build import triton_config

# Staged files wait in the repository's root, a rename away from their places. Triton ignores files
# there, but would try to load any folder, hidden or not.
_STAGED = ".slipway-staged-"
_PART_VERSION = "1"


@dataclass(frozen=True)
class Repository:
    root: Path

    def recipe_file(self, name: str) -> Path:
        return self.root / f"{name}.toml"

    def recipes(self) -> list[str]:
        return sorted(file.stem for file in self.root.glob("[!.]*.toml"))

    def models(self) -> list[str]:
        return sorted(folder.name for folder in self.root.glob("[!.]*") if folder.is_dir())

    def current(self, name: str) -> Path | None:
        """The folder of the version that is served, if Slipway has built this model."""
        version = triton_config.served_version(triton_config.read(self.root / name))
        return self.root / name / str(version) if version else None

    def file(self, name: str, key: str) -> Path:
        """One of the current version's files, by its key in the manifest."""
        role, _, file = key.rpartition("/")
        if part := triton_config.parts(triton_config.read(self.root / name)).get(role):
            return self.root / part / _PART_VERSION / file
        return self.require(name) / key

    def require(self, name: str) -> Path:
        if folder := self.current(name):
            return folder
        built = ", ".join(self.models()) or "no models"
        raise SlipwayError(f"Slipway has built no {name!r} in {self.root}, which has {built}.")

    def check_replaceable(self, name: str) -> None:
        folder = self.root / name
        if not folder.exists() or self.current(name):
            return
        # Ours too, if only its config is gone.
        has_no_config = folder.is_dir() and not (folder / triton_config.FILE_NAME).exists()
        if has_no_config and all(
            (entry / manifest.FILE_NAME).exists() for entry in folder.iterdir()
        ):
            return
        raise SlipwayError(f"{folder} exists and Slipway did not build it. Pass another --name.")

    def publish(self, name: str, built: Path, recipe: str | None = None) -> Path:
        """Copy `built` in as the model's next version, and switch to it.

        The config names the one version that is served, so replacing that file is the commit.
        Everything that needs disk space happens before it, out of Triton's sight.
        """
        with self._transaction() as transaction:
            self.check_replaceable(name)
            model, previous = self.root / name, self.current(name)
            version = str(self._next_version(name, Manifest.read(built)))
            for target, content in placement(name, int(version), built).items():
                if isinstance(content, Path):
                    shutil.copyfile(content, transaction.stage(self.root / target))
                else:
                    transaction.stage(self.root / target).write_text(content, "utf-8")
            if recipe is not None:
                transaction.stage(self.recipe_file(name)).write_text(recipe, "utf-8")
            transaction.commit(decisive=model / triton_config.FILE_NAME)
            self._remove_unused_parts(name)
            # The previous version stays, for the server that is still running it.
            for folder in _versions(model):
                is_ours = (folder / manifest.FILE_NAME).exists()
                if is_ours and folder not in (model / version, previous):
                    shutil.rmtree(folder, ignore_errors=True)
            return model / version

    def write_recipe(self, name: str, recipe: str) -> None:
        file = self.recipe_file(name)
        if not file.exists() or file.read_text(encoding="utf-8-sig") != recipe:
            with self._transaction() as transaction:
                transaction.stage(file).write_text(recipe, "utf-8")
                transaction.commit(decisive=file)

    def _next_version(self, name: str, built: Manifest) -> int:
        last = max((int(folder.name) for folder in _versions(self.root / name)), default=0)
        # A renamed model keeps its parts, and so may hold the names that this one's would take.
        return next(
            version
            for version in count(last + 1)
            if not any((self.root / p).exists() for p in _parts(name, version, built).values())
        )

    def _remove_unused_parts(self, name: str) -> None:
        configs = {}
        for model in self.models():
            with suppress(SlipwayError, OSError):
                configs[model] = triton_config.read(self.root / model)
        used = {
            part for config in configs.values() for part in triton_config.parts(config).values()
        }
        for model, config in configs.items():
            owner = triton_config.owner(config)
            is_orphan = owner is not None and (owner == name or not (self.root / owner).exists())
            if is_orphan and model not in used:
                shutil.rmtree(self.root / model, ignore_errors=True)

    @contextmanager
    def _transaction(self) -> Iterator["_Transaction"]:
        self.root.mkdir(parents=True, exist_ok=True)
        # Locking the folder itself leaves no file behind.
        with _opened(self.root) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield _Transaction(self.root)
            finally:
                # Those of a build that was killed, too.
                for leftover in self.root.glob(f"{_STAGED}*"):
                    leftover.unlink()


class _Transaction:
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
        with _uninterrupted(), ExitStack() as undo:
            folders = {folder for target in self._staged for folder in target.parents}
            for folder in sorted(folder for folder in folders if not folder.exists()):
                folder.mkdir()
                undo.callback(shutil.rmtree, folder)
            for target, staged in self._staged.items():
                staged.replace(target)
                if target == decisive:
                    undo.pop_all()  # from here on the new version is the served one


def placement(name: str, version: int, built: Path) -> dict[Path, Path | str]:
    """A version's files in a repository, each with its source or its text. The config is last."""
    described = Manifest.read(built)
    parts = _parts(name, version, described)
    placed: dict[Path, Path | str] = {}
    for role, part in parts.items():
        config = triton_config.render_part(name, described.deployment, role)
        placed[Path(part, triton_config.FILE_NAME)] = config
    # The manifest first, since it marks the folder as ours.
    for key in (manifest.FILE_NAME, *described.files):
        role, _, file = key.rpartition("/")
        folder = Path(parts[role], _PART_VERSION) if role else Path(name, str(version))
        placed[folder / file] = built / key
    placed[Path(name, triton_config.FILE_NAME)] = triton_config.render(version, described, parts)
    return placed


def _parts(name: str, version: int, built: Manifest) -> dict[str, str]:
    """Each version has native models of its own, so that one config switches them all."""
    roles = built.deployment.native if built.deployment.has_front else {}
    return {role: f"{name}.{role}.v{version}" for role in roles}


def _versions(model: Path) -> list[Path]:
    return [folder for folder in model.glob("*") if folder.name.isdecimal()]


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block ends."""
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: held.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for held_number in held:
            signal.raise_signal(held_number)
