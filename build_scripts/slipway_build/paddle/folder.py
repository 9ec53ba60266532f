"""Finds the files of a Paddle inference model."""

import re
from dataclasses import dataclass
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import paddle_program
from slipway_backend.paddle_program import WEIGHTS_SUFFIX

_USUAL_PREFIX = "inference"
# The preferred format comes first.
_PROGRAMS = (".json", ".pdmodel")
_PIR_MAGIC = re.compile(rb'"magic"\s*:\s*"pir"')
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class PaddleModel:
    program: Path
    # None if the program has no parameters.
    weights: Path | None
    # PaddleX's inference.yml.
    settings: Path | None

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.program, self.weights, self.settings) if file]


def find(path: Path) -> PaddleModel | None:
    """The model in a folder, or the one whose program is `path`. None if it is not Paddle's."""
    program = _choose_program(path) if path.is_dir() else path
    if program is None or not _is_program(program):
        _refuse_weights_alone(sorted(path.iterdir()) if path.is_dir() else [path])
        return None
    for file in (program, program.with_suffix(WEIGHTS_SUFFIX)):
        refuse_lfs_pointer(file)
    return PaddleModel(program, paddle_program.read(program).weights, settings_of(program))


def refuse_lfs_pointer(file: Path) -> None:
    if file.is_file() and _head(file).startswith(_LFS_POINTER):
        raise SlipwayError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def _choose_program(folder: Path) -> Path | None:
    by_prefix: dict[str, Path] = {}
    for suffix in _PROGRAMS:
        for file in filter(_is_program, sorted(folder.glob(f"*{suffix}"))):
            by_prefix.setdefault(file.stem, file)
    if _USUAL_PREFIX in by_prefix:
        return by_prefix[_USUAL_PREFIX]
    if len(by_prefix) > 1:
        names = ", ".join(sorted(file.name for file in by_prefix.values()))
        raise SlipwayError(f"{folder} has several Paddle models: {names}. Pass one of these files.")
    return next(iter(by_prefix.values()), None)


def _is_program(file: Path) -> bool:
    # macOS leaves a "._" twin of each file in the archives that it makes.
    if file.suffix not in _PROGRAMS or file.name.startswith("._") or not file.is_file():
        return False
    if file.suffix == ".pdmodel" or _PIR_MAGIC.search(head := _head(file)):
        return True
    # A damaged program is known by its weights, unless they are another program's.
    if not file.with_suffix(WEIGHTS_SUFFIX).is_file():
        return False
    return head.startswith(_LFS_POINTER) or not file.with_suffix(".pdmodel").is_file()


def _refuse_weights_alone(files: list[Path]) -> None:
    if any(file.suffix in (".safetensors", ".bin", ".onnx") for file in files):
        return  # another library's model, with a copy of its weights for Paddle
    for file in files:
        if file.suffix == WEIGHTS_SUFFIX and file.is_file():
            program = " or ".join(file.stem + suffix for suffix in _PROGRAMS)
            raise SlipwayError(
                f"{file} holds only weights. Pass a folder that also has their program, {program}."
            )
    for file in files:
        if file.suffix == ".pdparams" and file.is_file():
            raise SlipwayError(
                f"{file} is a training checkpoint, which has no program. Export an inference "
                "model with paddle.jit.save or your toolkit's export command."
            )


def settings_of(program: Path) -> Path | None:
    names = (f"{stem}.{kind}" for stem in (program.stem, _USUAL_PREFIX) for kind in ("yml", "yaml"))
    return next(filter(Path.is_file, map(program.with_name, names)), None)


def _head(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(1024)
    except OSError as error:
        raise SlipwayError(f"Cannot read {file}: {error.strerror}.") from None
