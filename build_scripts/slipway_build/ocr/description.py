"""How a part's input is prepared and its output read: from inference.yml, or by default."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from slipway.errors import SlipwayError
from slipway_backend.ocr.steps import DET, ORIENT, REC
from slipway_build.paddle.hpi import Section, read

_POST_PROCESS = {DET: "DBPostProcess", REC: "CTCLabelDecode", ORIENT: "ClsPostProcess"}
# Training's leftovers, and steps that our own pipeline or graphs replace.
_REPLACED = {"DetResizeForTest", "ToCHWImage", "KeepKeys"}


def _fraction(value: Any) -> Any:
    """PaddleX writes `1./255.`, and evaluates it as Python."""
    above, _, below = str(value).partition("/")
    try:
        return float(Fraction(float(above)) / Fraction(float(below or 1)))
    except (ValueError, ArithmeticError):
        raise ValueError("it is not a number or a fraction") from None


def _by_name(steps: Any) -> Any:
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise ValueError("it is not a list of steps")
    named = {name: options or {} for step in steps for name, options in step.items()}
    return {k: v for k, v in named.items() if k not in _REPLACED and "LabelEncode" not in str(k)}


_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Share = Annotated[float, Field(gt=0, lt=1)]
_Side = Annotated[int, Field(gt=0, le=4096)]


class Normalisation(Section):
    """Of each channel, in the graph's own order."""

    scale: Annotated[_Positive, BeforeValidator(_fraction)] = 1 / 255
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] = (0.229, 0.224, 0.225)


_CENTRED = Normalisation(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


class _Decoding(Section):
    img_mode: Literal["BGR", "RGB"] = "BGR"


class _LineShape(Section):
    image_shape: tuple[Literal[3], _Side, _Side]


class _Resizing(Section):
    # Width and height. A classifier of whole pages gives `resize_short` instead.
    size: tuple[_Side, _Side]


class _Steps(Section, extra="forbid"):
    """A step that we do not know would change the answers, so it is refused."""

    DecodeImage: _Decoding | None = None
    NormalizeImage: Normalisation | None = None
    RecResizeImg: _LineShape | None = None
    ClsResizeImg: _LineShape | None = None
    ResizeImage: _Resizing | None = None


class _PreProcess(Section):
    transform_ops: Annotated[_Steps, BeforeValidator(_by_name)] = _Steps()


class _PostProcess(Section):
    name: str | None = None
    thresh: _Share = 0.3
    box_thresh: _Share = 0.5
    unclip_ratio: Annotated[float, Field(gt=0, le=10)] = 1.5
    box_type: Literal["quad"] = "quad"
    character_dict: list[str] | None = None


class Description(Section):
    PreProcess: _PreProcess = _PreProcess()
    PostProcess: _PostProcess = _PostProcess()

    @classmethod
    def of(cls, role: str, settings: Path | None) -> "Description":
        description = read(settings, cls) if settings else cls()
        if (name := description.PostProcess.name) not in (None, _POST_PROCESS[role]):
            raise SlipwayError(
                f"{settings} describes a model for {name}, and the {role} part needs "
                f"{_POST_PROCESS[role]}. Are the parts swapped, or in one folder?"
            )
        return description

    def normalisation(self, role: str) -> Normalisation:
        default = Normalisation() if role == DET else _CENTRED
        return self.PreProcess.transform_ops.NormalizeImage or default

    @property
    def is_rgb(self) -> bool:
        steps = self.PreProcess.transform_ops
        if steps.DecodeImage:
            return steps.DecodeImage.img_mode == "RGB"
        return steps.ResizeImage is not None  # PaddleX's classifiers

    @property
    def size(self) -> tuple[int, int] | None:
        """Height and width, if they are given."""
        steps = self.PreProcess.transform_ops
        if steps.ResizeImage:
            return steps.ResizeImage.size[::-1]
        shaping = steps.RecResizeImg or steps.ClsResizeImg
        return shaping.image_shape[1:] if shaping else None
