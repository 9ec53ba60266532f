"""A Triton model repository: recipes at its root, and each model's versions."""

import fcntl
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import manifest
from slipway_backend.manifest import Manifest
from slipway_build import transaction, triton_config
from slipway_build.digests import digest
from slipway_build.transaction import Transaction

PART_VERSION = "1"


class Damaged(SlipwayError):
    """A file is not the one that its manifest lists."""


@dataclass(frozen=True)
class Repository:
    root: Path

    def recipe_file(self, name: str) -> Path:
        return self.root / f"{name}.toml"

    def recipes(self) -> list[str]:
        return sorted(file.stem for file in self.root.glob("[!.]*.toml"))

    def models(self) -> list[str]:
        folders = {folder.name for folder in self.root.glob("[!.]*") if folder.is_dir()}
        return sorted(folders - {"lost+found"})  # which the root of a volume has

    def current(self, name: str) -> Path | None:
        """The folder of the version that is served, if Slipway has built this model."""
        version = triton_config.served_version(triton_config.read(self.root / name))
        return self.root / name / str(version) if version else None

    def part_folder(self, name: str, version: int | None, role: str, part: str | None) -> Path:
        """A graph is a model of its own while it is served, and then moves in with its version."""
        if part and (self.root / part).exists():
            return self.root / part / PART_VERSION
        return self.root / name / str(version) / role

    def files(self, name: str, version: int, parts: Mapping[str, str]) -> dict[Path, str]:
        """Where the files in a version's manifest are, with their digests."""
        found = {}
        for key, expected in Manifest.read(self.root / name / str(version)).files.items():
            role, _, file = key.rpartition("/")
            found[self.part_folder(name, version, role, parts.get(role)) / file] = expected
        return found

    def check_whole(self, name: str, version: int, parts: Mapping[str, str]) -> None:
        for file, expected in self.files(name, version, parts).items():
            if not file.is_file() or digest(file) != expected:
                raise Damaged(f"its {file.name} is damaged")

    def reading(self) -> AbstractContextManager[None]:
        """Keeps builds from publishing."""
        return transaction.locked(self.root, fcntl.LOCK_SH)

    def holding(self, name: str, version: int | None) -> AbstractContextManager[None]:
        """Keeps builds from removing a version."""
        return transaction.locked(self.root / name / str(version), fcntl.LOCK_SH)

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
        """Copy `built` in as the model's next version, and switch to it."""
        with transaction.begin(self.root) as changes:
            self.check_replaceable(name)
            model, previous = self.root / name, self.current(name)
            version = self._next_version(name, Manifest.read(built))
            self._switch(changes, name, version, built, recipe)
            # The previous version stays for a rollback, and any other while a server has it.
            for folder in _versions(model):
                is_ours = (folder / manifest.FILE_NAME).exists()
                if is_ours and folder not in (model / str(version), previous):
                    unheld = transaction.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    with suppress(BlockingIOError), unheld:
                        shutil.rmtree(folder, ignore_errors=True)
            return model / str(version)

    def roll_back(self, name: str, version: int | None = None) -> int:
        """Switch to a stored version: by default, the last before the current one."""
        self.require(name)
        with transaction.begin(self.root) as changes:
            current = int(self.require(name).name)
            stored = sorted(int(folder.name) for folder in _versions(self.root / name))
            version = version or max((v for v in stored if v < current), default=None)
            if version == current:
                return current
            if version not in stored:
                others = ", ".join(str(v) for v in stored if v != current) or "none"
                raise SlipwayError(
                    f"{name} has no such version to go back to. It is at version {current}; the "
                    f"others that are stored: {others}."
                )
            folder = self.root / name / str(version)
            try:
                self.check_whole(name, version, {})
            except Damaged as error:
                raise SlipwayError(f"Cannot go back to version {version}: {error}.") from None
            for part in _parts(name, version, Manifest.read(folder)).values():
                if (self.root / part).exists():
                    raise SlipwayError(f"Cannot go back to version {version}: {part} is taken.")
            self._switch(changes, name, version, folder)
            return version

    def _switch(
        self, changes: Transaction, name: str, version: int, built: Path, recipe: str | None = None
    ) -> None:
        """The config names the one version that is served, so replacing that file is the commit.

        Everything that needs disk space happens before it, out of Triton's sight.
        """
        previous = self.current(name)
        parts = triton_config.parts(triton_config.read(self.root / name))
        for target, content in placement(name, version, built).items():
            if isinstance(content, str):
                changes.stage(self.root / target).write_text(content, "utf-8")
            elif content != self.root / target:
                shutil.copyfile(content, changes.stage(self.root / target))
        if recipe is not None:
            changes.stage(self.recipe_file(name)).write_text(recipe, "utf-8")
        changes.commit(decisive=self.root / name / triton_config.FILE_NAME)
        homes = {part: previous / role for role, part in parts.items()} if previous else {}
        self._remove_unused_parts(name, homes)

    def write_recipe(self, name: str, recipe: str) -> None:
        file = self.recipe_file(name)
        if not file.exists() or file.read_text(encoding="utf-8-sig") != recipe:
            with transaction.begin(self.root) as changes:
                changes.stage(file).write_text(recipe, "utf-8")
                changes.commit(decisive=file)

    def _next_version(self, name: str, built: Manifest) -> int:
        last = max((int(folder.name) for folder in _versions(self.root / name)), default=0)
        # A renamed model keeps its parts, and so may hold the names that this one's would take.
        return next(
            version
            for version in count(last + 1)
            if not any((self.root / p).exists() for p in _parts(name, version, built).values())
        )

    def _remove_unused_parts(self, name: str, homes: Mapping[str, Path]) -> None:
        """Triton would load them. The files of those in `homes` are kept there."""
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
                with suppress(KeyError, OSError):  # they are there already after a rollback
                    (self.root / model / PART_VERSION).rename(homes[model])
                shutil.rmtree(self.root / model, ignore_errors=True)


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
        folder = Path(parts[role], PART_VERSION) if role else Path(name, str(version))
        placed[folder / file] = built / key
    placed[Path(name, triton_config.FILE_NAME)] = triton_config.render(version, described, parts)
    return placed


def _parts(name: str, version: int, built: Manifest) -> dict[str, str]:
    """Each version has native models of its own, so that one config switches them all."""
    roles = built.deployment.native if built.deployment.has_front else {}
    return {role: f"{name}.{role}.v{version}" for role in roles}


def _versions(model: Path) -> list[Path]:
    return [folder for folder in model.glob("*") if folder.name.isdecimal()]
