"""Each task at build time: a module of this package, named as in the contract.

A module imports PyTorch only inside `load`, so candidates, `verify` and `load` run without it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from slipway.client import Caller, Client
from slipway.errors import SlipwayError
from slipway.shapes import Profile
from slipway.wire import CONTRACTS, method
from slipway_build.source import Source

if TYPE_CHECKING:
    from slipway_backend.manifest import Precision, Verdict
    from slipway_build.gate import Probe
    from slipway_build.recipe import Recipe

# Keyword arguments of the task's client method.
Arguments = dict[str, Any]
# One realistic input, in the form that the task's `read_samples` gives.
Sample = Any

SAMPLES_FOLDER = Path(__file__).parent.parent / "samples"
# The tasks that are pipelines: each part's role, and whether it is needed.
PARTS = {
    "ocr": {"det": True, "rec": True, "orient": False},
    "music": {"generator": True, "codec": True, "tokenizer": True},
}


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
    def split(
        cls, samples: Sequence[Sample], identity: Callable[[Sample], object] = repr
    ) -> "Samples":
        """Alternate samples, without repeats, so that calibration never sees what is gated."""
        distinct = list({identity(sample): sample for sample in samples}.values())
        return cls(calibration=distinct[1::2], gate=distinct[::2])


class Choice(NamedTuple):
    engine: str
    precision: "Precision"

    def __str__(self) -> str:
        return f"{self.engine} {self.precision}"


@dataclass(frozen=True)
class Limits:
    """The inputs that a graph will be given, for engines and backends that must know in advance."""

    # Together they hold every shape. Each is one of TensorRT's optimisation profiles.
    profiles: list[Profile]
    # How many rows of different requests Triton may batch; 0 for none.
    max_rows: int = 0
    takes_zeros: bool = True


@dataclass(frozen=True)
class Variant:
    """A candidate's graphs by role, as files of the export folder."""

    graphs: dict[str, str]
    f32_graphs: dict[str, str]
    # The task's other files.
    assets: list[str]
    limits: dict[str, Limits]
    # Whether a lone item would be answered sooner on several cores.
    gains_from_width: bool = False
    # The fewest threads that a stream should have.
    narrowest_stream: int = 1
    # Sets it apart from the choice's other variants.
    detail: str = ""
    # Writes a slower one, to be tried if this one fails the gate.
    safer: "Callable[[Verdict], Variant | None] | None" = None
    # The roles of the graphs that would not gain from width, where others do.
    narrow_graphs: tuple[str, ...] = ()
    # If it may differ from the choice's.
    precision: "Precision | None" = None
    # Those in which it differs from the checkpoint's.
    settings: dict[str, Any] = field(default_factory=dict)


class Evidence(NamedTuple):
    # What a candidate must pass.
    gate: list["Probe"]
    # What `verify` may ask later. The user's samples may be private, so none is made from them.
    stored: list["Probe"]

    def is_gated(self, probe: "Probe") -> bool:
        return any(probe is other for other in self.gate)


class Workload(NamedTuple):
    """Calls to time the candidates on, up to about a second's worth, and their items in all."""

    calls: list[Arguments]
    items: int


class Checkpoint(Protocol):
    """A source, loaded by its makers' library, with the recipe's samples."""

    @property
    def reference(self) -> str:
        """That library and its version."""

    @property
    def graph(self) -> str:
        """A few words on which graph is exported."""

    @property
    def limit(self) -> float:
        """The gate's."""

    def evidence(self) -> Evidence: ...

    def sample_probes(self) -> list["Probe"]:
        """On all of the recipe's samples, with none held back for calibration."""

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        """Write each choice's graphs, or say why it cannot have any.

        A GPU's half precision is not the task's concern: for that, it gives its fp32 graphs.
        """

    def settings(self) -> dict[str, Any]:
        """For the backend's task."""

    def notes(self) -> dict[str, str]:
        """For the report."""

    def workload(self) -> Workload: ...

    def close(self) -> None: ...


class BuildTask(Protocol):
    METRIC: str
    # The recipe's keys that only some tasks read.
    OPTIONS: tuple[str, ...]

    def matches(self, source: Source) -> bool:
        """Whether the checkpoint was made for this task."""

    def read_samples(self, path: Path, column: str | None = None) -> list[Sample]:
        """`column` names the column or key that has the texts."""

    def load_test_calls(
        self, client: Client, model: str, path: Path | None, items: int, column: str | None = None
    ) -> list[Arguments]:
        """Calls of `items` items each, from the samples at `path` or from the task's own."""

    def load(self, source: Source, recipe: "Recipe") -> Checkpoint:
        """The recipe's `samples`, if any, is an absolute path."""

    def compare(self, answer: Any, expected: list[Any], limit: float) -> Comparison:
        """Judge a client method's result against the reference's."""


def get(name: str) -> BuildTask:
    if name not in CONTRACTS:
        raise SlipwayError(f"Unknown task {name!r}; the tasks are {', '.join(CONTRACTS)}.")
    return cast(BuildTask, import_module(f"{__name__}.{name}"))


def refuse_column(column: str | None) -> None:
    if column is not None:
        raise SlipwayError("--column picks texts out of a table, and this model takes none.")


def for_parts(roles: Collection[str], task: str | None) -> str | None:
    """The task that was named, or the one that has these parts, if they are all that it needs."""
    if roles and not task:
        task = next((name for name in PARTS if not PARTS[name].keys().isdisjoint(roles)), None)
    known = PARTS.get(task or "", {})
    if unknown := [role for role in roles if role not in known]:
        listed = "; ".join(f"{name} has {', '.join(PARTS[name])}" for name in PARTS)
        raise SlipwayError(
            f"{task or 'No task'} has {'no' if task else 'a'} part {unknown[0]!r}; {listed}."
        )
    missing = [role for role in known if known[role] and role not in roles]
    if missing and (roles or task != "music"):  # whose parts may lie in one folder
        flags = " ".join(f"--part {role}=SOURCE" for role in missing)
        raise SlipwayError(f"{task} is built from parts, and lacks some. Pass {flags}.")
    return task


def detect(source: Source) -> str:
    # The first two may have no config for the other tasks to read.
    for name in dict.fromkeys(["music", "tensor", *CONTRACTS]):
        if get(name).matches(source):
            return name
    architectures = ", ".join(source.architectures()) or "of no stated architecture"
    raise SlipwayError(
        f"{source.label} is {architectures}, which fits none of the tasks {', '.join(CONTRACTS)}. "
        "To embed with its encoder all the same, pass --task embed."
    )


def call(caller: Caller, model: str, task: str, arguments: Arguments) -> Any:
    return getattr(caller, method(task))(model, **arguments)
