"""Writes the graph that each candidate of the `tensor` task runs, once for all that share it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from slipway.errors import SlipwayError
from slipway.signature import Signature
from slipway_backend.engines import ENGINES
from slipway_backend.paddle_program import WEIGHTS_SUFFIX
from slipway_backend.tasks.tensor import GRAPH
from slipway_build import worker
from slipway_build.graphs.files import save
from slipway_build.progress import step
from slipway_build.recipe import Recipe
from slipway_build.tasks import Choice, Limits, Variant
from slipway_build.tensor import interface, precisions, range_guard, samples
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.precisions import Mix
from slipway_build.tensor.samples import Sample

if TYPE_CHECKING:
    from slipway_build.graphs.tracing import Trace

_CALIBRATION_SAMPLES = 48


@dataclass
class Exporter:
    folder: Path
    recipe: Recipe
    origin: Origin
    # Or why there is none.
    model: ir.Model | str
    signature: Signature
    limits: Limits
    is_heavy: bool
    calibration: Sequence[Sample]
    # The gate's.
    limit: float

    def variant(self, choice: Choice) -> Variant:
        """Raises the reason if the choice can have none."""
        if choice.precision != "f32" and not self.recipe.samples:
            raise SlipwayError("without --samples only f32 is tried")
        if "traced" in ENGINES[choice.engine].reads:
            file = self._trace.write(self.folder, GRAPH, choice.precision)
            return Variant({GRAPH: file}, {}, [], {GRAPH: self.limits})
        is_paddle = "paddle" in ENGINES[choice.engine].reads
        plain = self._program if is_paddle else self._f32
        graph = self._int8 if choice.precision == "int8" else plain
        if self.recipe.is_split and choice.engine == "onnxruntime":
            graph = range_guard.write(graph, self.signature)
        # Paddle's one predictor has every core already.
        gains_from_width = self.is_heavy and not is_paddle
        own, f32, limits = {GRAPH: graph.name}, {GRAPH: plain.name}, {GRAPH: self.limits}
        variant = Variant(own, f32, [], limits, gains_from_width)
        if choice == Choice("openvino", "bf16") and self.calibration:
            return _mixed(variant, plain, self._bf16())
        return variant

    @cached_property
    def _trace(self) -> "Trace":
        with step("Tracing the graph"):
            return self.origin.to_trace(self.signature.ranges)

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

    def _bf16(self) -> list[Mix]:
        with step("Calibrating bf16"):
            cases = [(inputs, self.origin.run(inputs)) for _, inputs in self._spread]
            return worker.call(precisions.fit_bf16, self._f32, cases, self.limit)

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


def _mixed(plain: Variant, graph: Path, mixes: Sequence[Mix]) -> Variant:
    mix, *safer = mixes
    return replace(
        plain,
        graphs={GRAPH: worker.call(mix.write, graph).name},
        detail="" if mix.exact is None else f"({mix.share:.0%} in fp32)",
        safer=(lambda _: _mixed(plain, graph, safer)) if safer else None,
    )
