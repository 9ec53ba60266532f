"""NAME.toml: everything that a build needs to be repeated."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator
from tomlkit.exceptions import TOMLKitError

from slipway.errors import SlipwayError
from slipway.quoting import shown
from slipway.sampling import is_whole
from slipway.shapes import ShapeRange
from slipway.wire import CONTRACTS
from slipway_backend.engines import ENGINES
from slipway_backend.manifest import LayoutName, Precision, Record, check_format_version

FORMAT_VERSION = 1
DEFAULT_QUEUE_REQUESTS = 128
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MAX_BYTES = 64 << 10


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not hold a NUL")
    return text


Count = Annotated[int, Field(strict=True, gt=0, lt=1 << 31)]
Name = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_without_nul)]
Storage = Literal["native", "f32", "f16", "bf16", "q8_0"]


class Recipe(Record):
    format_version: Literal[1] = 1
    # A hub id or a path. Relative paths start with ./ or ../ and count from the repository.
    source: Name | None = None
    revision: str | None = None
    # In place of those two, for a pipeline: by each part's role.
    parts: dict[str, Name] | None = None
    revisions: dict[str, str] | None = None
    task: str | None = None
    engine: str | None = None
    precision: Precision | None = None
    target: Literal["cpu", "gpu"] | None = None
    # Which of the machine's GPUs.
    device: Annotated[int, Field(strict=True, ge=0, lt=1 << 31)] | None = None
    layout: LayoutName | None = None
    # MIN:OPT:MAX by input name.
    shapes: dict[str, str] | None = None
    samples: Name | None = None
    # The column or key of the samples that has their texts.
    column: Name | None = None
    tolerance: Annotated[float, Field(strict=True, gt=0, lt=1)] | None = None
    max_tokens: Count | None = None
    streams: Count | None = None
    cache_mb: Count | None = None
    weights: Storage | None = None
    generator_weights: Storage | None = None
    codec_weights: Storage | None = None
    generator_mb: Count | None = None
    codec_mb: Count | None = None
    memory_saver: Annotated[bool, Field(strict=True)] | None = None
    queue_tokens: Count | None = None
    queue_requests: Count | None = None

    @property
    def gpu(self) -> int | None:
        return (self.device or 0) if self.target == "gpu" else None

    @property
    def is_split(self) -> bool:
        if self.layout:
            return self.layout == "split"
        return self.target == "gpu" and self.engine != "torch"

    @model_validator(mode="after")
    def _has_one_origin(self) -> "Recipe":
        if not self.source and not self.parts:
            raise ValueError("source is missing")
        if self.parts and (self.source or self.revision):
            raise ValueError(
                "parts take the place of source and revision, so give one or the other"
            )
        if stray := sorted({*(self.revisions or ())} - {*(self.parts or ())}):
            raise ValueError(f"revisions has {stray[0]}, which is not among the parts")
        if self.column and not self.samples:
            raise ValueError("column names a column of the samples, so it needs samples")
        if self.weights and self.precision:
            raise ValueError("weights takes the place of precision, so give one or the other")
        return self

    @field_validator("shapes")
    @classmethod
    def _ranges(cls, shapes: dict[str, str] | None) -> dict[str, str] | None:
        return shapes and {name: str(ShapeRange.parse(text)) for name, text in shapes.items()}

    @field_validator("device")
    @classmethod
    def _needs_gpu(cls, device: int | None, field: Any) -> int | None:
        if device is not None and field.data.get("target") != "gpu":
            raise ValueError("it picks a GPU, so it needs target gpu")
        return device

    @field_validator("task", "engine")
    @classmethod
    def _known(cls, value: str | None, field: Any) -> str | None:
        choices = CONTRACTS if field.field_name == "task" else ENGINES
        if value is not None and value not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return value

    @classmethod
    def parse(cls, fields: dict[str, Any], origin: str) -> "Recipe":
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise SlipwayError(f"{origin}: {'; '.join(map(_problem, error.errors()))}.") from None

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        fields = _document(path).unwrap()
        if is_whole(version := fields.get("format_version"), 1):
            check_format_version(path, version, FORMAT_VERSION)
        return cls.parse(fields, str(path))

    def render(self, over: Path) -> str:
        """The recipe's text, keeping the comments and order of the file that it replaces."""
        document = _document(over) if over.exists() else tomlkit.document()
        for key, value in self.model_dump().items():
            if value is None:
                document.pop(key, None)
            elif document.get(key) != value:
                document[key] = value
        return tomlkit.dumps(document)


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name) or name.endswith(".toml"):
        raise SlipwayError(
            f"{name!r} cannot name a model. Pass --name with up to 100 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit and not ending in '.toml'."
        )
    return name


def _document(path: Path) -> tomlkit.TOMLDocument:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise SlipwayError(f"{path} has {size:,} bytes; the limit for a recipe is {_MAX_BYTES:,}.")
    try:
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
        document.unwrap()  # some faults show only now
    except RecursionError:
        raise SlipwayError(f"{path} nests too deeply; a recipe has two levels.") from None
    except (TOMLKitError, ValueError) as error:
        raise SlipwayError(f"{path} is not TOML in UTF-8: {error!s:.200}") from None
    return document


def _problem(error: Any) -> str:
    reason = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "it must")
    if not error["loc"]:
        return reason
    key = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"unknown key {shown(key)} (the keys are {', '.join(Recipe.model_fields)})"
    return f"{key} is {shown(error['input'])}; {reason}"
