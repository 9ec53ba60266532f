"""Reads PaddleX's inference.yml, and the shape ranges under its `Hpi.backend_configs`."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from slipway.errors import SlipwayError
from slipway.shapes import Shape, ShapeRange


def _check_range(shapes: list[Shape]) -> list[Shape]:
    if len(shapes) != 3:
        raise ValueError(f"it has {len(shapes)} shapes, not the smallest, usual and largest")
    if len(set(map(len, shapes))) > 1:
        raise ValueError("its shapes differ in rank")
    for axis, (low, usual, high) in enumerate(zip(*shapes, strict=True)):
        if not low <= usual <= high:
            raise ValueError(f"the sizes of axis {axis} ({low}, {usual}, {high}) are not in order")
    return shapes


_Size = Annotated[int, Field(gt=0)]
_Ranges = dict[str, Annotated[list[tuple[_Size, ...]], AfterValidator(_check_range)]]


class Section(BaseModel, coerce_numbers_to_str=True):
    """Other keys are for PaddleX, and are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            raise ValueError("it is not a mapping")
        return {key: value for key, value in section.items() if value is not None}


class _PaddleInfer(Section):
    trt_dynamic_shapes: _Ranges = {}


class _TensorRT(Section):
    dynamic_shapes: _Ranges = {}


class _Backends(Section):
    paddle_infer: _PaddleInfer = _PaddleInfer()
    tensorrt: _TensorRT = _TensorRT()


class _Hpi(Section):
    backend_configs: _Backends = _Backends()


class _Settings(Section):
    Hpi: _Hpi = _Hpi()


def shape_ranges(settings: Path) -> dict[str, ShapeRange]:
    """By input name. Empty if the file gives none."""
    backends = read(settings, _Settings).Hpi.backend_configs
    ranges = {**backends.paddle_infer.trt_dynamic_shapes, **backends.tensorrt.dynamic_shapes}
    return {name: ShapeRange(*shapes) for name, shapes in ranges.items()}


def read[S: Section](settings: Path, layout: type[S]) -> S:
    try:
        with settings.open("rb") as stream:
            return layout.model_validate(yaml.safe_load(stream) or {})
    except OSError as error:
        raise SlipwayError(f"Cannot read {settings}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise SlipwayError(
            f"{settings} is not plain YAML: {' '.join(str(error).split())}"
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "The top level"
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = "Slipway does not implement this step"
        raise SlipwayError(f"{key} of {settings} is {first['input']!r:.80}: {problem}.") from None
