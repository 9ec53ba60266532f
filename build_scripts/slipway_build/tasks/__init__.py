"""Each task at build time: a module of this package, named as in the contract.

A module imports PyTorch only inside `load`, so candidates, `verify` and `load` run without it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from slipway.client import Caller
from slipway.errors import SlipwayError
from slipway.wire import CONTRACTS
from slipway_build.source import Source

if TYPE_CHECKING:
    from slipway_backend.manifest import Precision
    from slipway_build.gate import Probe
    from slipway_build.recipe import Recipe

# Keyword arguments of the client method that has the task's name.
Arguments = dict[str, Any]
# One realistic input, in the form that the task's `read_samples` gives.
Sample = Any

SAMPLES_FOLDER = Path(__file__).parent.parent / "samples"


class Comparison(NamedTuple):
    # One error an answer, in the task's metric.
    errors: NDArray[np.float64]
    # A disagreement that the metric does not show.
    failure: str | None = None


@dataclass(frozen=True)
class Samples:
    calibration: list[Sample]
    gate: list[Sample]

    @classmethod
    def split(cls, samples: Sequence[Sample]) -> "Samples":
        """Alternate samples, without repeats, so that calibration never sees what is gated."""
        distinct = list({repr(sample): sample for sample in samples}.values())
        return cls(calibration=distinct[1::2], gate=distinct[::2])


@dataclass(frozen=True)
class Variant:
    """The graphs for one precision, by role, and every file that serving them needs."""

    graphs: dict[str, str]
    f32_graphs: dict[str, str]
    files: list[str]


class Checkpoint(Protocol):
    """A source, loaded by its makers' library."""

    @property
    def reference(self) -> str:
        """That library and its version."""

    @property
    def graph(self) -> str:
        """A few words on which graph is exported."""

    def probes(self, samples: Sequence[Sample], origin: str) -> list["Probe"]: ...

    def export(
        self, folder: Path, precisions: Collection["Precision"], samples: Sequence[Sample]
    ) -> dict["Precision", Variant]:
        """Write the graphs, calibrated on `samples`. A precision that cannot work is left out."""

    def settings(self) -> dict[str, Any]:
        """For the backend's task."""

    def workload(self, samples: Sequence[Sample]) -> list[Arguments]:
        """Calls to time the candidates on: about a second's worth."""


class BuildTask(Protocol):
    METRIC: str
    LIMIT: float
    BUNDLED_SAMPLES: Path

    def matches(self, source: Source) -> bool:
        """Whether the checkpoint was made for this task."""

    def read_samples(self, path: Path) -> list[Sample]: ...

    def calls(self, samples: Sequence[Sample], items: int) -> list[Arguments]:
        """The samples as calls of about `items` items each."""

    def load(self, source: Source, recipe: "Recipe") -> Checkpoint: ...

    def compare(self, answer: Any, expected: list[Any], limit: float) -> Comparison:
        """Judge a client method's result against the reference's."""


def get(name: str) -> BuildTask:
    if name not in CONTRACTS:
        raise SlipwayError(f"Unknown task {name!r}; the tasks are {', '.join(CONTRACTS)}.")
    return cast(BuildTask, import_module(f"{__name__}.{name}"))


def detect(source: Source) -> str:
    for name in CONTRACTS:
        if get(name).matches(source):
            return name
    architectures = ", ".join(source.architectures()) or "of no stated architecture"
    raise SlipwayError(
        f"{source.label} is {architectures}, which fits none of the tasks {', '.join(CONTRACTS)}. "
        "To embed with its encoder all the same, pass --task embed."
    )


def call(caller: Caller, model: str, task: str, arguments: Arguments) -> Any:
    return getattr(caller, task)(model, **arguments)
