"""Engines run a graph: named arrays in, named arrays out. Each is a module of this package."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol, cast

from slipway.errors import SlipwayError
from slipway.wire import Tensors
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision

# Each engine's name is also that of its module here, its library, and the extra that installs it.
ENGINES = ("onnxruntime", "openvino")


class Runner(Protocol):
    def run(self, inputs: Tensors) -> Tensors:
        """Run the graph; as many threads as it has streams may call at once.

        Inputs that the graph does not declare are left out. The caller owns the outputs.
        """


class Engine(Protocol):
    def precisions(self) -> list[Precision]:
        """Those that this machine computes natively."""

    def load(self, graph: Path, precision: Precision, threads: Threads) -> Runner:
        """Compile the graph, which was written for `precision`."""


def installed() -> list[str]:
    return [name for name in ENGINES if find_spec(name)]


def get(name: str) -> Engine:
    if name not in ENGINES:
        raise SlipwayError(f"Unknown engine {name!r}; the engines are {', '.join(ENGINES)}.")
    if name not in installed():
        raise SlipwayError(f"The {name} engine is not installed. Install Slipway's [{name}] extra.")
    return cast(Engine, import_module(f"{__name__}.{name}"))
