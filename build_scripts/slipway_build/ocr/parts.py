"""One of the pipeline's models. It runs as its source does, to give the reference answers."""

from contextlib import ExitStack

import numpy as np

from slipway.errors import SlipwayError
from slipway.wire import Floats, Tensors
from slipway_backend.ocr import steps
from slipway_backend.ocr.steps import DET, ORIENT, PIXELS, REC
from slipway_build.ocr.description import Description
from slipway_build.source import Source
from slipway_build.tensor import origins

# Height and width, where neither the graph nor its description gives them.
_SIZES = {DET: (64, 96), REC: (48, 320), ORIENT: (48, 192)}
_PURPOSES = {
    DET: "a text detector, which gives a map of probabilities as large as its input",
    REC: "a text recogniser, which gives probabilities by step and class",
    ORIENT: "a classifier of lines as upright or upside down, which gives two probabilities",
}
# Windows of a long line are joined by their steps, so these must divide its overlap evenly.
_STEP_PIXELS = (2, 4, 8, 16)


class Part:
    def __init__(self, role: str, source: Source, opened: ExitStack) -> None:
        self.role, self.label = role, source.label
        if not (files := source.graph_files):
            raise SlipwayError(
                f"The {role} part, {source.label}, is not a Paddle inference model or an ONNX "
                "file. On the hub, take the model whose name lacks _safetensors."
            )
        self.description = Description.of(role, files.settings)
        self.origin = origins.of(files, opened)
        normalisation = self.description.normalisation(role)
        self.gain = np.divide(normalisation.scale, normalisation.std).astype(np.float32)
        self.shift = -np.divide(normalisation.mean, normalisation.std).astype(np.float32)
        self.size = self._size()
        self._output_shape = self._check_output()

    def run(self, inputs: Tensors) -> Tensors:
        """What the served graph must give, by way of numpy and the source's own graph."""
        output = self._run_source(inputs[PIXELS])
        if self.role == REC:
            return {
                steps.CLASSES: output.argmax(2),
                steps.SCORES: output.max(2),
                steps.SPACES: output[..., -1],
            }
        return (
            {steps.TEXT_MAP: output[:, 0]} if self.role == DET else {steps.INVERTED: output[:, 1]}
        )

    @property
    def classes(self) -> int:
        return self._output_shape[-1]

    def alphabet(self) -> list[str]:
        """CTC's blank, the dictionary, and the space that most models add to it."""
        characters = self.description.PostProcess.character_dict
        if characters is None and (listed := self.origin.metadata.get("character")):
            characters = listed.replace("\r\n", "\n").removesuffix("\n").split("\n")
        if characters is None:
            raise SlipwayError(
                f"{self.label} has no dictionary. List its characters under "
                "PostProcess.character_dict in an inference.yml beside it, or one a line under "
                "the ONNX metadata key `character`."
            )
        if self.classes - len(characters) not in (1, 2):
            raise SlipwayError(
                f"{self.label} has {self.classes:,} classes, so its dictionary must have "
                f"{self.classes - 2:,} characters, or a space more; it has {len(characters):,}."
            )
        return ["", *characters, " "][: self.classes]

    def _run_source(self, pixels: steps.Pixels) -> Floats:
        channels = pixels[..., ::-1] if self.description.is_rgb else pixels
        prepared = np.ascontiguousarray((channels * self.gain + self.shift).transpose(0, 3, 1, 2))
        return next(iter(self.origin.run({self.origin.inputs[0].name: prepared}).values()))

    def _size(self) -> tuple[int, int]:
        first, *others = self.origin.inputs
        dims = first.dims or ("",) * 4
        if others or first.datatype != "FP32" or len(dims) != 4 or dims[1] in (1, 2, 4):
            raise self._not_its_role("it does not take one float32 image of 3 channels")
        free = {DET: dims[2:], REC: (dims[0], dims[3]), ORIENT: dims[:1]}[self.role]
        if any(isinstance(size, int) for size in free):
            shape = ", ".join(str(size) if isinstance(size, int) else "?" for size in dims)
            raise SlipwayError(
                f"The {self.role} part, {self.label}, takes only the shape [{shape}]. Check its "
                "role, or export it with a dynamic batch size and image size."
            )
        sizes = zip(dims[2:], self.description.size or _SIZES[self.role], strict=True)
        height, width = (fixed if isinstance(fixed, int) else usual for fixed, usual in sizes)
        return height, width

    def _check_output(self) -> tuple[int, ...]:
        height, width = self.size[0], _SIZES[REC][1] if self.role == REC else self.size[1]
        try:
            output = self._run_source(np.full((1, height, width, 3), 255, np.uint8))
        except SlipwayError as error:
            raise self._not_its_role(f"it fails on {width} x {height} pixels: {error}") from None
        fits = {
            DET: output.shape == (1, 1, height, width),
            REC: output.ndim == 3 and width / output.shape[1] in _STEP_PIXELS,
            ORIENT: output.shape == (1, 2),
        }
        if not fits[self.role]:
            raise self._not_its_role(f"it gives {list(output.shape)} for {width} x {height} pixels")
        sums_to_one = self.role == DET or np.allclose(output.sum(-1), 1, atol=0.01)
        if not (sums_to_one and output.min() >= 0 and output.max() <= 1.01):
            raise self._not_its_role("its output is not probabilities")
        return output.shape

    def _not_its_role(self, reason: str) -> SlipwayError:
        return SlipwayError(
            f"The {self.role} part must be {_PURPOSES[self.role]}. {self.label} is not: "
            f"{reason.rstrip('.')}."
        )
