"""A Triton model repository: recipes at its root, and each model's versions."""

import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import manifest
from slipway_backend.manifest import Manifest
from slipway_build import triton_config

# Triton skips hidden folders. Being inside the repository, this one is a rename away from it.
_STAGING = ".slipway-staging"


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
        config = self.root / name / triton_config.FILE_NAME
        try:
            version = config.is_file() and triton_config.served_version(config.read_bytes())
        except SlipwayError as error:
            raise SlipwayError(f"{config.parent}: {error}. Delete it and build again.") from None
        return config.parent / str(version) if version else None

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
        with self._staging() as staging:
            self.check_replaceable(name)
            model, previous = self.root / name, self.current(name)
            version = str(max((int(folder.name) for folder in _versions(model)), default=0) + 1)
            staged = staging / name
            shutil.copytree(built, staged / version, copy_function=shutil.copyfile)
            config = triton_config.render(int(version), Manifest.read(built))
            (staged / triton_config.FILE_NAME).write_text(config, encoding="utf-8")
            if model.exists():
                moves = [(staged / n, model / n) for n in (version, triton_config.FILE_NAME)]
            else:
                moves = [(staged, model)]
            if recipe is not None:
                moves.append(self._stage_recipe(staging, name, recipe))
            _commit(staging, moves)
            # The previous version stays, for the server that is still running it.
            for folder in _versions(model):
                is_ours = (folder / manifest.FILE_NAME).exists()
                if is_ours and folder not in (model / version, previous):
                    shutil.rmtree(folder, ignore_errors=True)
            return model / version

    def write_recipe(self, name: str, recipe: str) -> None:
        file = self.recipe_file(name)
        if not file.exists() or file.read_text(encoding="utf-8-sig") != recipe:
            with self._staging() as staging:
                _commit(staging, [self._stage_recipe(staging, name, recipe)])

    def _stage_recipe(self, staging: Path, name: str, recipe: str) -> tuple[Path, Path]:
        staged = staging / self.recipe_file(name).name
        staged.write_text(recipe, encoding="utf-8")
        return staged, self.recipe_file(name)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        self.root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # Locking the folder itself leaves no file behind.
            descriptor = os.open(self.root, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            staging = self.root / _STAGING
            shutil.rmtree(staging, ignore_errors=True)  # of a build that was killed
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            staging.mkdir()
            yield staging


def _versions(model: Path) -> list[Path]:
    return [folder for folder in model.glob("*") if folder.name.isdecimal()]


def _commit(staging: Path, moves: list[tuple[Path, Path]]) -> None:
    # A power cut must not leave a published name on data that never reached the disk.
    for path in staging.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    with _uninterrupted():
        for staged, target in moves:
            staged.replace(target)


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
