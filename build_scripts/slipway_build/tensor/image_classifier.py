"""A `transformers` image classifier, from `pixel_values` to `logits`."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import transformers
from PIL import Image, ImageOps

from slipway.errors import SlipwayError
from slipway.shapes import Profile, ShapeRange
from slipway.wire import Tensors
from slipway_build.graphs.export import export
from slipway_build.graphs.tracing import Trace
from slipway_build.loading import MODEL_OPTIONS, check_weights, loading
from slipway_build.source import Source
from slipway_build.tensor.declared import Declared
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.ranges import MOST_ROWS, USUAL_ROWS

_INPUT, _OUTPUT = "pixel_values", "logits"
_AXES = ("batch", "channels", "height", "width")


class Pixels(NamedTuple):
    pixel_values: torch.Tensor


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Pixels) -> Any:
        return self.model(pixels.pixel_values).logits


class ImageClassifier(Origin):
    reference = f"transformers {transformers.__version__}"

    def __init__(self, source: Source) -> None:
        with loading(source):
            model = transformers.AutoModelForImageClassification.from_pretrained(
                source.folder, trust_remote_code=False, **MODEL_OPTIONS
            )
        check_weights(source, model, unused=())
        self._module = Logits(model).eval()
        self.graph = f"stock {model.config.model_type}"
        channels = getattr(model.config, "num_channels", 3)
        self._mode = "L" if channels == 1 else "RGB"
        self.inputs = [Declared(_INPUT, "FP32", ("batch", channels, "height", "width"))]
        if source.has("preprocessor_config.json"):
            with loading(source):
                self._processor = transformers.AutoImageProcessor.from_pretrained(
                    source.folder, trust_remote_code=False
                )
                row = self._prepare(Image.new(self._mode, (256, 256)))[_INPUT].shape[1:]
            self.read_image = self._read_image
        elif isinstance(side := getattr(model.config, "image_size", None), int):
            row = (channels, side, side)
        else:
            return
        self.usual = {_INPUT: ShapeRange((1, *row), (USUAL_ROWS, *row), (MOST_ROWS, *row))}

    def _run(self, inputs: Tensors) -> Tensors:
        try:
            with torch.inference_mode():
                return {_OUTPUT: self._module(Pixels(torch.tensor(inputs[_INPUT]))).numpy()}
        except (RuntimeError, ValueError) as error:
            raise SlipwayError(str(error)) from None

    def to_onnx(self, ranges: Profile) -> ir.Model:
        return export(self._module, *self._example(ranges), _OUTPUT)

    def to_trace(self, ranges: Profile) -> Trace:
        return Trace(self._module, *self._example(ranges), _OUTPUT)

    def _example(self, ranges: Profile) -> tuple[Pixels, dict[str, dict[int, str]]]:
        span = ranges[_INPUT]
        axes = {axis: name for axis, name in enumerate(_AXES) if span.min[axis] < span.max[axis]}
        # The exporter takes an axis of size 1 for a fixed one.
        shape = [max(size, 2) if axis in axes else size for axis, size in enumerate(span.opt)]
        shape[0] = 2 if 0 in axes else shape[0]
        return Pixels(torch.zeros(shape)), {_INPUT: axes}

    def _read_image(self, file: Path) -> Tensors:
        try:
            with Image.open(file) as image:
                return self._prepare(ImageOps.exif_transpose(image).convert(self._mode))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise SlipwayError(f"Cannot read the image {file}: {error}") from None

    def _prepare(self, image: Image.Image) -> Tensors:
        return {_INPUT: self._processor(image, return_tensors="np")[_INPUT]}
