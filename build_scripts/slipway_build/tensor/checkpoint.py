"""What a `tensor` source does in a build."""

import hashlib
import timeit
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from slipway.errors import SlipwayError
from slipway.signature import Signature
from slipway.wire import DTYPES, Tensors, TensorSpec
from slipway_backend import rows
from slipway_backend.cores import Threads
from slipway_backend.tasks.tensor import Settings
from slipway_build.gate import Probe
from slipway_build.gpu import profiles
from slipway_build.recipe import DEFAULT_QUEUE_REQUESTS, Recipe
from slipway_build.source import Source
from slipway_build.tasks import Choice, Evidence, Limits, Samples, Variant, Workload
from slipway_build.tensor import behaviour, comparing, interface, making, origins, samples
from slipway_build.tensor.origins import Origin
from slipway_build.tensor.probes import Prober
from slipway_build.tensor.samples import Sample
from slipway_build.tensor.survey import survey
from slipway_build.tensor.variants import Exporter

_WORKLOAD_SECONDS = 0.25
_MOST_CALLS = 128
# For a lighter item, waking more threads would cost about as much as it saved.
_HEAVY_SECONDS = 0.002


class TensorCheckpoint:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        if recipe.precision not in (None, "f32") and not recipe.samples:
            raise SlipwayError(
                f"{recipe.precision} needs --samples: made-up inputs cannot show what rounding "
                "does to real ones."
            )
        self._recipe = recipe
        default = comparing.SAMPLED_LIMIT if recipe.samples else comparing.EXACT_LIMIT
        self.limit = recipe.tolerance or default
        with ExitStack() as opened:
            self._origin = _origin(source, opened)
            self._survey = survey(self._origin, recipe, needs_onnx=recipe.engine != "paddle")
            self._opened = opened.pop_all()
        self.reference, self.graph = self._origin.reference, self._origin.graph
        self._prober = Prober(self._origin, self._survey)
        self._samples = Samples.split(self._survey.samples, identity=_content)
        gated = self._samples.gate
        self._make = making.Resized(gated) if gated else self._survey.made_up

    def evidence(self) -> Evidence:
        return self._evidence

    @cached_property
    def _evidence(self) -> Evidence:
        prober, made_up = self._prober, self._survey.made_up
        if not self._samples.gate:
            probes = prober.at_each_size(made_up, "made-up inputs")
            return Evidence(probes + prober.large_integers(probes[0]), prober.to_store(probes))
        probes = prober.of_samples(self._samples.gate)
        ranges, stored = self._survey.ranges, []
        if any(span.min != span.max for span in ranges.values()):
            probes += prober.at_each_size(self._make, "samples", ("min", "max"))
        with suppress(SlipwayError):
            stored = prober.to_store(prober.at_each_size(made_up, "made-up inputs", ("min", "opt")))
        return Evidence(probes + prober.large_integers(probes[0]), stored)

    def sample_probes(self) -> list[Probe]:
        return self._prober.of_samples(self._survey.samples)

    @cached_property
    def _signature(self) -> Signature:
        found, seen = self._survey, [probe.expected[0] for probe in self._evidence.gate]
        names = {dtype: datatype for datatype, dtype in DTYPES.items()}
        if odd := [name for name, array in seen[0].items() if array.dtype not in names]:
            raise SlipwayError(f"Output {odd[0]!r} is {seen[0][odd[0]].dtype}, which Triton lacks.")
        datatypes = {name: names[array.dtype] for name, array in seen[0].items()}
        model = None if isinstance(found.model, str) else found.model
        tied = behaviour.tied_axes(self._origin, found.ranges, self._make, found.batched)
        inputs = (
            TensorSpec(
                name, datatype, tuple(a if a == b else -1 for a, _, b in found.ranges[name].axes)
            )
            for name, datatype, _ in self._origin.inputs
        )
        return Signature(
            inputs=tuple(inputs),
            outputs=interface.output_specs(model, datatypes, seen, found.batched),
            ranges=found.ranges,
            batched=found.batched,
            tied_axes=tuple(map(tuple, tied)),
            index_limits=found.index_limits,
        )

    @cached_property
    def _takes_zeros(self) -> bool:
        return behaviour.takes_zeros(self._origin, making.shapes_at(self._survey.ranges, "min"))

    def settings(self) -> dict[str, Any]:
        queue = self._recipe.queue_requests or DEFAULT_QUEUE_REQUESTS
        settings = Settings(
            signature=self._signature, takes_zeros=self._takes_zeros, queue_requests=queue
        )
        return settings.model_dump(mode="json")

    def notes(self) -> dict[str, str]:
        signature, reason = self._signature, self._survey.why_not_batched

        def listed(specs: Collection[TensorSpec]) -> str:
            return "; ".join(f"{spec.name}: {signature.describe(spec)}" for spec in specs)

        return {
            "Inputs": listed(signature.inputs),
            "Outputs": listed(signature.outputs),
            "Batching": f"off, since {reason}" if reason else "on, since rows are independent",
        }

    @cached_property
    def _items(self) -> list[Tensors]:
        """The samples as they came, or made-up inputs of the usual shape; a row each if batched."""
        usual = making.shapes_at(self._survey.ranges, "opt")
        shapes = making.with_rows(usual, 1) if self._survey.batched else usual
        return [sample.inputs for sample in self._samples.gate] or [self._make(shapes, 0)]

    @cached_property
    def _item_seconds(self) -> float:
        item = self._items[len(self._items) // 2]
        return min(timeit.repeat(lambda: self._origin.run(item), number=1, repeat=2))

    def workload(self) -> Workload:
        affordable = int(_WORKLOAD_SECONDS / self._item_seconds)
        streams = Threads.fit(self._recipe.streams).streams
        count = min(_MOST_CALLS, max(2, affordable // streams) * streams)
        # A light model's rows come in batches, or the timing would be of little but Python.
        is_light = self._survey.batched and affordable > _MOST_CALLS
        each = next(iter(self._survey.ranges.values())).opt[0] if is_light else 1
        picked = islice(cycle(samples.spread(self._items, count)), count)
        return Workload([{"inputs": rows.join([item] * each)} for item in picked], count * each)

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        signature = self._signature
        spans = profiles.split(signature.ranges, signature.batched)
        exporter = Exporter(
            folder=folder,
            recipe=self._recipe,
            origin=self._origin,
            model=self._survey.model,
            signature=signature,
            limits=Limits(spans, signature.max_rows, self._takes_zeros),
            is_heavy=self._item_seconds > _HEAVY_SECONDS,
            calibration=self._samples.calibration,
            limit=self.limit,
        )
        variants: dict[Choice, Variant | str] = {}
        for choice in choices:
            try:
                variants[choice] = exporter.variant(choice)
            except SlipwayError as error:
                variants[choice] = str(error)
        return variants

    def close(self) -> None:
        self._opened.close()


def _origin(source: Source, opened: ExitStack) -> Origin:
    if source.graph_files:
        return origins.of(source.graph_files, opened)
    from slipway_build.tensor.image_classifier import ImageClassifier  # loads PyTorch

    return ImageClassifier(source)


def _content(sample: Sample) -> bytes:
    sha = hashlib.sha256()
    for array in sample.inputs.values():
        sha.update(repr(array.shape).encode() + array.tobytes())
    return sha.digest()
