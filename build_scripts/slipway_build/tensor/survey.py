"""Works out what a source takes: its ranges, its samples, and whether its rows are independent."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from slipway.errors import SlipwayError
from slipway.shapes import Profile
from slipway_build.recipe import Recipe
from slipway_build.tensor import analysis, behaviour, making, ranges, samples
from slipway_build.tensor.behaviour import Make
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.samples import Sample


@dataclass(frozen=True)
class Survey:
    ranges: Profile
    # Each is one row, if rows are independent.
    samples: list[Sample]
    # None if requests may share a run.
    why_not_batched: str | None
    index_limits: dict[str, int]
    made_up: Make
    # The graph in ONNX, or why there is none.
    model: ir.Model | str

    @property
    def batched(self) -> bool:
        return self.why_not_batched is None

    @property
    def computed_integers(self) -> set[str]:
        return set() if isinstance(self.model, str) else analysis.computed_integers(self.model)


def survey(origin: Origin, recipe: Recipe, needs_onnx: bool) -> Survey:
    if not origin.inputs:
        raise SlipwayError("The model has no inputs, so there is nothing to serve.")
    inputs = origin.inputs
    known = ranges.stated(origin, recipe.shapes or {})
    given = samples.read(Path(recipe.samples), inputs, origin.read_image) if recipe.samples else []
    plain = ranges.complete(origin, known, given)
    batches = ranges.as_batches(inputs, plain, known)
    ranges.check_size(inputs, batches or plain)
    try:
        model = origin.to_onnx(batches or plain) if needs_onnx else "it was not converted"
    except SlipwayError as error:
        if not origin.paddle:
            raise
        model = str(error)  # Paddle itself can still serve it
    limits = {} if isinstance(model, str) else analysis.index_limits(model)
    made_up = behaviour.made_up(origin, limits, making.shapes_at(batches or plain, "min"))

    reason: str | None = "axis 0 is not a batch of 1 to several rows in every input"
    if batches and not isinstance(model, str) and (operator := analysis.sized_by_values(model)):
        reason = f"its {operator} could drop rows, for values that no test would meet"
    elif batches and all(len({len(a) for a in sample.inputs.values()}) == 1 for sample in given):
        in_rows = samples.load(samples.into_rows(given), inputs) if given else []
        reason = behaviour.why_rows_depend(
            origin, batches, _makers(origin, in_rows, made_up, batches)
        )
        if reason is None:
            ranges.check_samples(in_rows, batches)
            return Survey(batches, in_rows, None, limits, made_up, model)
    ranges.check_size(inputs, plain)
    ranges.check_samples(given, plain)
    return Survey(
        plain, samples.load(given, inputs) if given else [], reason, limits, made_up, model
    )


def _makers(origin: Origin, given: list[Sample], made_up: Make, batches: Profile) -> list[Make]:
    """Samples may be too alike to show anything, so made-up rows are tried too if they run."""
    if not given:
        return [made_up]
    smallest = made_up(making.shapes_at(batches, "min"), 0)
    spread = making.Resized(samples.spread(given, behaviour.ROWS))
    return [spread, made_up] if behaviour.runs(origin, smallest) else [spread]
