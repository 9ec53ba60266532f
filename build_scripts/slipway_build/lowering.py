"""Turns a task's graphs into what one engine, device and layout need."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from slipway.errors import SlipwayError
from slipway.wire import TensorSpec
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.manifest import Deployment, NativeGraph
from slipway_backend.paddle_program import WEIGHTS_SUFFIX
from slipway_backend.plan_origin import origin_file
from slipway_build import worker, workspace
from slipway_build.gpu import plans
from slipway_build.graphs import half
from slipway_build.recipe import DEFAULT_QUEUE_REQUESTS, Recipe
from slipway_build.tasks import Choice, Limits, Variant
from slipway_build.tensor.files import read_onnx

_MOST_COPIED_BYTES = 1 << 30

Specs = tuple[list[TensorSpec], list[TensorSpec]]


@dataclass(frozen=True)
class Lowering:
    # The export folder.
    folder: Path
    task: str
    settings: dict[str, Any]
    recipe: Recipe

    def deployment(self, choice: Choice, variant: Variant) -> Deployment:
        """Its graphs are files of the export folder."""
        graphs, native = {}, {}
        for role, file in variant.graphs.items():
            graph, limits = self._in_precision(self.folder / file, choice), variant.limits[role]
            if self.recipe.is_split:
                native[role] = self._native(graph, choice, limits)
            if choice.engine == "tensorrt":
                graph = self._plan(graph, choice, limits)
            graphs[role] = graph.name
        is_fused_on_cpu = self.recipe.gpu is None and not native
        weights = (w for file in variant.graphs.values() for w in _weights(self.folder / file))
        is_small = sum(file.stat().st_size for file in weights) <= _MOST_COPIED_BYTES
        return Deployment(
            task=self.task,
            engine=choice.engine,
            precision=choice.precision,
            graphs=graphs,
            f32_graphs=variant.f32_graphs if is_fused_on_cpu else {},
            settings=self.settings | variant.settings,
            streams=self.recipe.streams,
            narrowest_stream=variant.narrowest_stream,
            has_wide_copy=variant.gains_from_width and is_fused_on_cpu and is_small,
            narrow_graphs=variant.narrow_graphs,
            gpu=self.recipe.gpu,
            native=native,
        )

    def collect(self, deployment: Deployment, assets: list[str], built: Path) -> Deployment:
        """Link the winner's files into `built`. A graph that Triton runs gets the usual name."""
        places = {built / file: self.folder / file for file in assets}
        graphs = dict(deployment.graphs)
        for role, file in [*deployment.graphs.items(), *deployment.f32_graphs.items()]:
            graph, target = self.folder / file, built / file
            if native := deployment.native and engines.ENGINES[deployment.engine].native:
                graphs[role] = native[1]
                target = built / (role if deployment.has_front else "") / native[1]
            places[target] = graph
            if graph.suffix == ".plan":
                places[Path(origin_file(str(target)))] = Path(origin_file(str(graph)))
            else:
                places |= {target.with_name(weights.name): weights for weights in _weights(graph)}
        for target, origin in places.items():
            target.parent.mkdir(exist_ok=True)
            target.hardlink_to(origin)
        return deployment.model_copy(update={"graphs": graphs})

    def _in_precision(self, graph: Path, choice: Choice) -> Path:
        """On a GPU, the graph's own types are the only say in its precision."""
        if self.recipe.gpu is None or choice.precision == "f32" or graph.suffix != ".onnx":
            return graph
        # What int8 leaves in floating point goes to f16.
        kind: half.Half = "bf16" if choice.precision == "bf16" else "f16"
        lowered = graph.with_suffix(f".{kind}.onnx")
        if not lowered.exists():
            worker.call(half.convert, graph, kind, lowered)
        return lowered

    def _plan(self, graph: Path, choice: Choice, limits: Limits) -> Path:
        plan, gpu = graph.with_suffix(".plan"), self.recipe.gpu
        assert gpu is not None
        if not plan.exists():
            timings = workspace.cache() / "tensorrt"
            worker.call(plans.write, graph, choice.precision, limits.profiles, gpu, plan, timings)
        return plan

    def _native(self, graph: Path, choice: Choice, limits: Limits) -> NativeGraph:
        # A native backend refuses a config that differs from its own library's view of the graph.
        describe = _tensorrt_specs if choice.engine == "tensorrt" else _onnxruntime_specs
        inputs, outputs = worker.call(describe, graph, self.recipe.gpu)
        if vague := [spec.name for spec in inputs + outputs if not spec.dims]:
            raise SlipwayError(f"the rank of {vague[0]!r} varies, so it needs --layout fused")
        # Triton's config cannot describe a tensor that has only a batch axis.
        can_batch = all(len(spec.dims) > 1 and spec.dims[0] < 0 for spec in inputs + outputs)
        return NativeGraph(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            profiles=[{s.name: profile[s.name] for s in inputs} for profile in limits.profiles],
            max_rows=limits.max_rows if can_batch else 0,
            takes_zeros=limits.takes_zeros,
            queue_requests=self.recipe.queue_requests or DEFAULT_QUEUE_REQUESTS,
        )


def _weights(graph: Path) -> list[Path]:
    """The files that it reads. An int8 graph shares one with the graph that it was made from."""
    if graph.suffix == ".onnx":
        return read_onnx(graph).data
    return list(filter(Path.exists, [graph.with_suffix(WEIGHTS_SUFFIX)]))


def _onnxruntime_specs(graph: Path, gpu: int | None) -> Specs:
    from slipway_backend.engines import onnxruntime

    return onnxruntime.load(graph, "f32", Threads.fit(streams=1), gpu).specs()


def _tensorrt_specs(graph: Path, gpu: int | None) -> Specs:
    from slipway_backend import cuda

    with cuda.using(gpu or 0):
        return plans.describe(import_module("tensorrt"), graph)
