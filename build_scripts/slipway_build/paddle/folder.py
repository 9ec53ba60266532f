"""Finds the files of a Paddle inference model."""

import re
from dataclasses import dataclass
from pathlib import Path

from slipway.errors import SlipwayError

_USUAL_PREFIX = "inference"
# The preferred format comes first.
_PROGRAMS = (".json", ".pdmodel")
_WEIGHTS = ".pdiparams"
_PIR_MAGIC = re.compile(rb'"magic"\s*:\s*"pir"')
_PIR_PARAMETER = re.compile(rb'"#"\s*:\s*"p"')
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
    weights = program.with_suffix(_WEIGHTS)
    _check_content(program)
    # Paddle may write an empty weights file for a program without parameters.
    if weights.is_file() and weights.stat().st_size:
        _check_content(weights)
        return PaddleModel(program, weights, _settings(program))
    if _has_parameters(program):
        problem = "is empty" if weights.is_file() else "is missing"
        raise SlipwayError(f"{weights} {problem}. It holds the weights of {program.name}.")
    return PaddleModel(program, None, _settings(program))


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
    if not file.with_suffix(_WEIGHTS).is_file():
        return False
    return head.startswith(_LFS_POINTER) or not file.with_suffix(".pdmodel").is_file()


def _refuse_weights_alone(files: list[Path]) -> None:
    if any(file.suffix in (".safetensors", ".bin", ".onnx") for file in files):
        return  # another library's model, with a copy of its weights for Paddle
    for file in files:
        if file.suffix == _WEIGHTS and file.is_file():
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


def _check_content(file: Path) -> None:
    head = _head(file)
    if head.startswith(_LFS_POINTER):
        raise SlipwayError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if not head:
        raise SlipwayError(f"{file} is empty. Copy or export the model again.")


def _has_parameters(program: Path) -> bool:
    # Only Paddle can tell of the old format, where a model without any is all but unknown.
    return program.suffix == ".pdmodel" or bool(_PIR_PARAMETER.search(program.read_bytes()))


def _settings(program: Path) -> Path | None:
    names = (f"{stem}.{kind}" for stem in (program.stem, _USUAL_PREFIX) for kind in ("yml", "yaml"))
    return next(filter(Path.is_file, map(program.with_name, names)), None)


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(1024)
