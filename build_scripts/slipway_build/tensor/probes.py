"""The `tensor` task's questions for the gate, with the source's answers."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from slipway.errors import SlipwayError
from slipway.wire import Tensors
from slipway_backend import rows
from slipway_build.gate import Probe
from slipway_build.tensor import making
from slipway_build.tensor.behaviour import Make
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.samples import Sample
from slipway_build.tensor.survey import Survey

_SAMPLES_ALONE = 4
_STORED_BYTES = 8 << 20
# By an integer's bytes: past what a float32 holds exactly, and past an int32.
_LARGE = {4: (1 << 25) + 1, 8: (1 << 40) + 1}
_SIZES = {"min": "smallest", "opt": "usual", "max": "largest"}


@dataclass(frozen=True)
class Prober:
    origin: Origin
    survey: Survey

    def probe(self, label: str, inputs: Tensors, remedy: str = "") -> Probe:
        if making.has_nan(inputs):
            raise SlipwayError(f"There is a NaN in {label}. Leave that sample out.")
        try:
            outputs = self.origin.run(inputs)
        except SlipwayError as error:
            fault = f"fails on {label}: {str(error).rstrip('. ')}"
        else:
            if not making.has_nan(outputs):
                expected = [outputs, self.survey.batched]
                return Probe(label=label, arguments={"inputs": inputs}, expected=expected)
            fault = f"gives NaN for {label}"
        raise SlipwayError(f"The source itself {fault}. {remedy}".strip())

    def at_each_size(
        self, make: Make, kind: str, ends: Sequence[str] = tuple(_SIZES)
    ) -> list[Probe]:
        """A model with one shape is asked three times, with different values."""
        probes = []
        for seed, end in enumerate(ends):
            shapes = making.shapes_at(self.survey.ranges, end)
            label = f"{kind} of the {_SIZES[end]} shape ({making.shown(shapes)})"
            remedy = "Check its ranges, or pass --samples." if make is self.survey.made_up else ""
            probes.append(self.probe(label, self._varied(make, shapes, seed), remedy))
        return probes

    def of_samples(self, samples: Sequence[Sample]) -> list[Probe]:
        if not self.survey.batched:
            return [self.probe(*sample) for sample in samples]
        alike: dict[object, list[Sample]] = defaultdict(list)
        for sample in samples[_SAMPLES_ALONE:]:
            alike[tuple(array.shape for array in sample.inputs.values())].append(sample)
        span = next(iter(self.survey.ranges.values()))
        size = min(span.opt[0] + 1, span.max[0])
        batches = [g[i : i + size] for g in alike.values() for i in range(0, len(g), size)]
        return [
            *(self.probe(*sample) for sample in samples[:_SAMPLES_ALONE]),
            *(
                self.probe(f"a batch from {b[0].place}", rows.join([s.inputs for s in b]))
                for b in batches
            ),
        ]

    def large_integers(self, base: Probe) -> list[Probe]:
        """Some engines compute integers in 32 bits, or as floats, which small values would hide."""
        inputs, (outputs, _) = base.arguments["inputs"], base.expected
        gives_integers = any(array.dtype.kind != "f" for array in outputs.values())
        exposed = inputs.keys() if gives_integers else self.survey.computed_integers
        large = {
            name: array + array.dtype.type(_LARGE[array.itemsize])
            for name, array in inputs.items()
            if array.dtype.kind in "iu" and array.itemsize in _LARGE
            if name in exposed and name not in self.survey.index_limits and not making.is_mask(name)
        }
        if large:
            # Not where the values are sizes, and would ask the source for all the memory there is.
            doubled = {name: inputs[name] * 2 + 1 for name in large}
            with suppress(SlipwayError):
                grown = self.origin.run({**inputs, **doubled})
                if all(grown[name].shape == outputs[name].shape for name in outputs):
                    return [self.probe("large integers", {**inputs, **large})]
        return []

    def to_store(self, made_up: Sequence[Probe]) -> list[Probe]:
        """The smallest, and as many more as are cheap to keep."""
        totals = np.cumsum([_bytes(probe) for probe in made_up])
        return [*made_up[: max(1, int((totals <= _STORED_BYTES).sum()))]]

    def _varied(self, make: Make, shapes: making.Shapes, seed: int) -> Tensors:
        if not self.survey.batched or make is self.survey.made_up:
            return make(shapes, seed)
        count, row = next(iter(shapes.values()))[0], making.with_rows(shapes, 1)
        return rows.join([make(row, seed + index) for index in range(count)])


def _bytes(probe: Probe) -> int:
    arrays = [*probe.arguments["inputs"].values(), *probe.expected[0].values()]
    return sum(int(array.nbytes) for array in arrays)
