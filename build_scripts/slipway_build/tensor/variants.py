"""Writes the graph that each candidate of the `tensor` task runs, once for all that share it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from slipway.errors import SlipwayError
from slipway.signature import Signature
from slipway_backend.engines import ENGINES
from slipway_backend.paddle_program import WEIGHTS_SUFFIX
from slipway_build import worker
from slipway_build.graphs.files import save
from slipway_build.progress import step
from slipway_build.recipe import Recipe
from slipway_build.tasks import Choice
from slipway_build.tensor import interface, precisions, range_guard, samples
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.samples import Sample

_CALIBRATION_SAMPLES = 32


@dataclass
class Exporter:
    folder: Path
    recipe: Recipe
    origin: Origin
    # Or why there is none.
    model: ir.Model | str
    signature: Signature
    calibration: Sequence[Sample]
    limit: float

    def graphs(self, choice: Choice) -> tuple[Path, Path]:
        """The choice's own, and the one in fp32. Raises the reason if it can have none."""
        if choice.precision != "f32" and not self.recipe.samples:
            raise SlipwayError("without --samples only f32 is tried")
        if ENGINES[choice.engine].reads == "paddle":
            return self._program, self._program
        graph = self._f32
        if choice.precision == "int8":
            graph = self._int8
        elif choice.precision == "bf16" and choice.engine == "openvino" and self.calibration:
            graph = self._bf16
        if self.recipe.is_split and choice.engine == "onnxruntime":
            graph = range_guard.write(graph, self.signature)
        return graph, self._f32

    @cached_property
    def _program(self) -> Path:
        paddle = self.origin.paddle
        assert paddle
        program = self.folder / f"model{paddle.program.suffix}"
        if paddle.weights:
            shutil.copyfile(paddle.weights, program.with_suffix(WEIGHTS_SUFFIX))
        return shutil.copyfile(paddle.program, program)

    @cached_property
    def _f32(self) -> Path:
        if isinstance(self.model, str):
            raise SlipwayError(self.model)
        with step("Writing the graph"):
            interface.conform(self.model, self.signature)
            save(self.model, self.folder / "model.onnx")
        return self.folder / "model.onnx"

    @cached_property
    def _bf16(self) -> Path:
        with step("Calibrating bf16"):
            cases = [(inputs, self.origin.run(inputs)) for _, inputs in self._spread]
            target = self.folder / "model.bf16.onnx"
            return worker.call(precisions.fit_bf16, self._f32, target, cases, self.limit)

    @cached_property
    def _int8(self) -> Path:
        if not self.calibration:
            raise SlipwayError("calibration needs at least two different samples")
        target, inputs = self.folder / "model.int8.onnx", [s.inputs for s in self._spread]
        with step("Calibrating int8"):
            on_gpu = self.recipe.gpu is not None
            worker.call(precisions.write_int8, self._f32, target, inputs, on_gpu)
        return target

    @property
    def _spread(self) -> list[Sample]:
        return samples.spread(self.calibration, _CALIBRATION_SAMPLES)
