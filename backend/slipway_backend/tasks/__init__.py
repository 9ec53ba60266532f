"""Tasks know what a request means. Each is a module of this package, named as in the contract."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from slipway import wire
from slipway.errors import SlipwayError
from slipway_backend import engines, unused_memory
from slipway_backend.cores import Threads
from slipway_backend.manifest import Deployment
from slipway_backend.meter import Meter
from slipway_backend.networks.weights_file import SUFFIX, Weights

# Whether the caller has stopped waiting.
Cancelled = Callable[[], bool]
# Sends a response ahead of a request's last.
Emit = Callable[[wire.Tensors], None]


@dataclass(frozen=True)
class Resources:
    """What a task is given to serve with."""

    folder: Path
    settings: Mapping[str, Any]
    runners: Mapping[str, engines.Runner]
    threads: Threads
    core_locks: Path
    on_gpu: bool = False
    # False when the graphs are other Triton models, which cannot be called while this one loads.
    needs_warm_up: bool = True
    # The same graphs on `threads.wide`, if the deployment has them and they would be wider.
    wide_runners: Mapping[str, engines.Runner] = field(default_factory=dict)
    # In place of a runner, for a graph that is only weights.
    compilers: Mapping[str, engines.Compiler] = field(default_factory=dict)


class Task(Protocol):
    meter: Meter

    def submit(self, request: wire.Request, cancelled: Cancelled) -> Future[wire.Tensors]:
        """Queue a request without waiting for its answer. Called by one thread at a time.

        A task whose contract streams takes an `Emit` too.
        """

    def close(self) -> None:
        """Answer what is queued, then stop."""


class Model:
    """A task on its engine: all of serving that is not Triton."""

    def __init__(
        self,
        folder: Path,
        deployment: Deployment,
        core_locks: Path,
        remote: Mapping[str, engines.Runner] | None = None,
    ) -> None:
        """`remote` runs the graphs elsewhere. Without it, the engine loads them here."""
        if deployment.task not in wire.CONTRACTS:
            raise SlipwayError(f"This Slipway has no {deployment.task!r} task. Upgrade it.")
        on_gpu = deployment.gpu is not None
        threads = deployment.threads
        runners = remote or _load(folder, deployment, threads)
        is_wider = deployment.has_wide_copy and threads.wide.per_stream > threads.per_stream
        wide = _load(folder, deployment, threads.wide, deployment.narrow_graphs) if is_wider else {}
        compilers = _compilers(folder, deployment)
        resources = Resources(
            folder,
            deployment.settings,
            runners,
            threads,
            core_locks,
            on_gpu,
            not remote,
            wide,
            compilers,
        )
        self._name = deployment.task
        self._task: Task = import_module(f"{__name__}.{deployment.task}").load(resources)
        self.meter = self._task.meter
        self.meter.reset()  # of the warm-up
        if not remote:
            unused_memory.release(folder.resolve())  # the task has warmed its graphs up

    def submit(
        self,
        request: wire.Request,
        cancelled: Cancelled = lambda: False,
        emit: Emit = lambda piece: None,
    ) -> Future[wire.Tensors]:
        wire.check_options(self._name, request.options)
        more = [emit] * wire.CONTRACTS[self._name].streams
        return self._task.submit(request, cancelled, *more)

    def close(self) -> None:
        self._task.close()


def _load(
    folder: Path, deployment: Deployment, threads: Threads, spared: Collection[str] = ()
) -> dict[str, engines.Runner]:
    engine, gpu = engines.get(deployment.engine), deployment.gpu
    precision, graphs = deployment.precision, deployment.graphs
    if not (precisions := engine.precisions(gpu)):
        raise SlipwayError(
            f"it was built for GPU {gpu}, which {deployment.engine} cannot use on this machine. "
            "Build it again here."
        )
    if precision not in precisions and deployment.f32_graphs:
        precision, graphs = "f32", deployment.f32_graphs
    return {
        role: engine.load(folder / file, precision, threads, gpu)
        for role, file in graphs.items()
        if role not in spared and not file.endswith(SUFFIX)
    }


def _compilers(folder: Path, deployment: Deployment) -> dict[str, engines.Compiler]:
    """Each computes as its weights are stored, unless the whole deployment is in fp32."""
    compilers = {}
    for role, file in deployment.graphs.items():
        if file.endswith(SUFFIX):
            weights, make = Weights(folder / file), engines.get(deployment.engine).Compiler
            precision = "f32" if deployment.precision == "f32" else weights.precision
            compilers[role] = make(weights, precision, deployment.threads, deployment.gpu)
    return compilers
