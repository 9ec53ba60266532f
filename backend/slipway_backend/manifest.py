"""manifest.json: how a model version is served, and the measurements that decided it."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from slipway.errors import SlipwayError
from slipway.shapes import ShapeRange
from slipway.wire import TensorSpec
from slipway_backend.cores import Threads

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
# With a role after it, the key in config.pbtxt of the native model that runs that graph.
GRAPH_PARAMETER = "graph."

Precision = Literal["f32", "f16", "bf16", "int8"]
LayoutName = Literal["fused", "split"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NativeGraph(Record):
    """What Triton must be told of a graph that one of its own backends runs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # TensorRT's optimisation profiles. For another engine, the shapes to warm up on.
    profiles: list[dict[str, ShapeRange]]
    # How many rows Triton may batch, along axis 0; 0 for no batching.
    max_rows: int
    # Whether zeros are valid inputs, which a warm-up can then use.
    takes_zeros: bool
    queue_requests: int


class Deployment(Record):
    """All that the backend needs to serve a folder."""

    task: str
    engine: str
    precision: Precision
    # The task's name for each graph, and its file in the folder.
    graphs: dict[str, str]
    # What runs instead on a machine that lacks the precision.
    f32_graphs: dict[str, str]
    # Read by the task alone.
    settings: dict[str, Any]
    # How many graph runs go on at once; None fits it to the machine that serves.
    streams: int | None = None
    # The fewest threads that a fitted stream gets.
    narrowest_stream: int = 1
    # Whether a second copy of each graph is loaded, to give a lone item several streams' cores.
    has_wide_copy: bool = False
    # The roles of the graphs that are spared that copy.
    narrow_graphs: tuple[str, ...] = ()
    # A CUDA device's index; None for the CPU.
    gpu: int | None = None
    # In the split layout, each graph's Triton model.
    native: dict[str, NativeGraph] = {}

    @property
    def threads(self) -> Threads:
        """On this machine."""
        return Threads.fit(self.streams, None, self.gpu is not None, self.narrowest_stream)

    @property
    def layout(self) -> LayoutName:
        return "split" if self.native else "fused"

    @property
    def has_front(self) -> bool:
        """Whether callers reach a Python-backend model. A split `tensor` model needs none."""
        return not self.native or self.task != "tensor"


class Verdict(Record):
    """The gate's finding. `error` is the worst over all answers, and None if one is not finite."""

    metric: str
    error: float | None
    limit: float
    answers: int
    failure: str | None = None


class Candidate(Record):
    engine: str
    precision: Precision
    # Sets it apart from others of its engine and precision.
    detail: str = ""
    items_per_second: float | None = None
    verdict: Verdict | None = None
    # None for the winner.
    lost_because: str | None = None


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    deployment: Deployment
    source: str
    revision: str | None
    # The library that gave the reference answers.
    reference: str
    graph: str
    tolerance: float | None
    # Facts about this task's model, for the report.
    notes: dict[str, str] = {}
    candidates: list[Candidate]
    served_verdict: Verdict | None = None
    # Each part is kept readable, so that a rebuild can say what changed.
    cache_key: dict[str, str]
    # SHA-256 of every other file of the version; `ROLE/FILE` for those of a graph's own model.
    files: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            document = json.loads(path.read_bytes())
            check_format_version(path, document["format_version"], FORMAT_VERSION)
            return cls.model_validate(document)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise SlipwayError(f"Cannot read {path}: {error}. Build the model again.") from error

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


class NewerFormat(SlipwayError):
    """A later release wrote the file, so this one must neither read nor replace it."""


def check_format_version(path: Path, found: object, newest: int) -> None:
    if isinstance(found, int) and found > newest:
        raise NewerFormat(
            f"{path} has format version {found}; this Slipway reads up to {newest}. Upgrade it."
        )
