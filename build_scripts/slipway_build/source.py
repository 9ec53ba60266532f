"""Finds a checkpoint's files, on this machine or on the Hugging Face Hub."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slipway.errors import SlipwayError

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe
    from slipway_build.tensor.files import GraphFiles

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
_PADDLE = ["*.pdiparams", "*.pdmodel", "inference.yml", "inference.onnx"]
_SAFETENSORS = "model*.safetensors"
_PICKLES = "pytorch_model*.bin"
# Other runtimes' copies of the weights, and their settings.
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*"]


@dataclass(frozen=True)
class Source:
    label: str
    folder: Path
    revision: str | None
    # If the source is one file of the folder.
    file: Path | None = None
    # If it is a pipeline, by role. It then has no files of its own.
    parts: Mapping[str, "Source"] = field(default_factory=dict)

    @cached_property
    def graph_files(self) -> "GraphFiles | None":
        """The ready-made graph that this source is, unless it is a `transformers` checkpoint."""
        from slipway_build.tensor import files

        has_weights = any(self.folder.glob(_SAFETENSORS)) or any(self.folder.glob(_PICKLES))
        if self.parts or (not self.file and (has_weights or self.has("modules.json"))):
            return None
        return files.find(self.file or self.folder)

    @property
    def public_name(self) -> str:
        """For every caller to read, so without the folders of a path."""
        own = self.label if self.revision else Path(self.label).name
        return " + ".join(part.public_name for part in self.parts.values()) or own

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise SlipwayError(f"{self.label} has no {name}, so it is not a checkpoint.") from None
        except ValueError as error:
            raise SlipwayError(f"{name} of {self.label} is corrupt: {error}") from None

    def config(self) -> dict[str, Any]:
        """The `transformers` configuration."""
        name = os.path.normpath(Path(self.module_folders()[0], "config.json"))
        config = self.json(name)
        if not isinstance(config, dict):
            raise SlipwayError(f"{name} of {self.label} is corrupt: it is not a JSON object.")
        return config

    def architectures(self) -> list[str]:
        return [str(name) for name in self.config().get("architectures") or []]

    def module_folders(self) -> list[str]:
        """Where a sentence-transformers checkpoint keeps its modules, the encoder first."""
        if not self.has("modules.json"):
            return [""]
        try:
            folders = [os.path.normpath(module["path"]) for module in self.json("modules.json")]
        except (KeyError, TypeError):
            folders = []
        if not folders or any(folder.startswith(("/", "..")) for folder in folders):
            raise SlipwayError(
                f"modules.json of {self.label} is corrupt: it must list modules with paths inside "
                "the checkpoint."
            )
        return folders

    def files(self) -> list[Path]:
        """Those that decide the model's answers."""
        if self.graph_files:
            return self.graph_files.files
        files: set[Path] = set()
        folders = [self.folder / name for name in {"", "encoder_config", *self.module_folders()}]
        if self.has("gen_config.json"):  # HeartMuLa's parts
            folders += [config.parent for config in self.folder.glob("*/config.json")]
        for folder in folders:
            weights = _SAFETENSORS if any(folder.glob(_SAFETENSORS)) else _PICKLES
            files.update(file for kind in (*_DESCRIPTIONS, weights) for file in folder.glob(kind))
        return sorted(file for file in files if file.is_file())


def is_path(source: str) -> bool:
    return source.startswith(("/", "./", "../"))


def recipe_path(path: Path, repository: Path) -> str:
    """How a recipe names a local file: from the repository, if the two could move together."""
    # A link to a file stays one: what lies beside the link belongs to it, as in a hub's cache.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    repository = repository.resolve()
    if not path.is_relative_to(repository.parent):
        return str(path)
    relative = os.path.relpath(path, repository)
    return relative if is_path(relative) else f"./{relative}"


def local_path(written: str, repository: Path) -> Path:
    # Not joined and left to the kernel, since the repository need not exist yet.
    return Path(os.path.normpath(repository.resolve() / written))


def of_recipe(recipe: "Recipe", repository: Path) -> Source:
    if recipe.source:
        return resolve(recipe.source, recipe.revision, repository)
    revisions = recipe.revisions or {}
    parts = {
        role: resolve(part, revisions.get(role), repository)
        for role, part in (recipe.parts or {}).items()
    }
    label = " + ".join(part.label for part in parts.values())
    return Source(label, repository, revision=None, parts=parts)


def resolve(source: str, revision: str | None, repository: Path) -> Source:
    if not is_path(source):
        folder = _download(source, revision)
        return Source(source, folder, revision=folder.name)
    path = local_path(source, repository)
    if not path.exists():
        raise SlipwayError(f"{path} does not exist. The source is a file, a folder or a hub id.")
    if revision:
        raise SlipwayError(f"A revision applies to a hub id, and {path} is on this machine.")
    if path.is_dir():
        return Source(str(path), path, revision=None)
    return Source(str(path), path.parent, revision=None, file=path)


def _download(hub_id: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(patterns: list[str], revision: str | None) -> Path:
        return Path(
            snapshot_download(
                hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS
            )
        )

    try:
        is_cached = isinstance(
            try_to_load_from_cache(hub_id, "config.json", revision=revision), str
        )
        if is_cached or not sys.stderr.isatty():
            disable_progress_bars()
        modules = [f"*/{_SAFETENSORS}", f"*/{_PICKLES}"]
        folder = fetch([*_DESCRIPTIONS, _SAFETENSORS, *modules, *_PADDLE], revision)
        return folder if any(folder.glob(_SAFETENSORS)) else fetch([_PICKLES], folder.name)
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model on the hub. If it is private, `hf auth login`."
    except OSError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        problem = f"is not a folder, and could not be downloaded from the hub: {cause}"
    raise SlipwayError(f"{hub_id} {problem}")
