"""Engines run a graph: named arrays in, named arrays out. Each is a module of this package."""

from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from slipway.errors import SlipwayError
from slipway.wire import Floats, Tensors
from slipway_backend.cores import Threads
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.runner import DecoderRunner
from slipway_backend.manifest import Precision
from slipway_backend.networks.operators import Program
from slipway_backend.networks.weights_file import Weights


class Facts(NamedTuple):
    """What is known of an engine without importing its library."""

    # The packages that its library comes in; any one will do.
    distributions: tuple[str, ...]
    targets: tuple[str, ...]
    # The kinds of graph, of which a task must provide one for it.
    reads: tuple[str, ...] = ("onnx",)
    # Triton's own platform for it, and the file that this looks for.
    native: tuple[str, str] | None = None


# Each engine's name is also that of its module here, and of the extra that installs it.
ENGINES = {
    "onnxruntime": Facts(
        ("onnxruntime-gpu", "onnxruntime"),
        ("cpu", "gpu"),
        native=("onnxruntime_onnx", "model.onnx"),
    ),
    "openvino": Facts(("openvino",), ("cpu",), reads=("onnx", "decoder")),
    "paddle": Facts(("paddlepaddle", "paddlepaddle-gpu"), ("cpu",), reads=("paddle",)),
    "litert": Facts(("ai-edge-litert",), ("cpu",), reads=("windows",)),
    "tensorrt": Facts(
        ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
        ("gpu",),
        native=("tensorrt_plan", "model.plan"),
    ),
    "torch": Facts(("torch",), ("cpu", "gpu"), reads=("traced", "decoder")),
}


class Runner(Protocol):
    def run(self, inputs: Tensors) -> Tensors:
        """Run the graph; as many threads as it has streams may call at once.

        Inputs that the graph does not declare are left out. The caller owns the outputs.
        """


class Compiler(Protocol):
    """Makes networks of a file's weights, or of those under a prefix. It must outlive them."""

    weights: Weights

    def decoder(self, architecture: Architecture, prefix: str = "") -> DecoderRunner: ...

    def program(
        self, program: Program, prefix: str, *shapes: Sequence[int]
    ) -> Callable[..., Floats]:
        """For one thread at a time, on fp32 arrays. A size of -1 may have a few values."""


class Engine(Protocol):
    """`gpu` is a CUDA device's index, or None for the CPU."""

    def precisions(self, gpu: int | None) -> list[Precision]:
        """Those that the device computes natively. Empty if the engine cannot use it."""

    def load(self, graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> Runner:
        """Compile the graph, which was written for `precision`."""

    # In an engine that reads decoders.
    Compiler: Callable[[Weights, Precision, Threads, int | None], Compiler]


def version(name: str) -> str | None:
    """The installed version of the engine's library, if there is one."""
    found = (d for known in ENGINES[name].distributions for d in metadata.distributions(name=known))
    return next((distribution.version for distribution in found), None)


def get(name: str) -> Engine:
    if name not in ENGINES:
        raise SlipwayError(f"Unknown engine {name!r}; the engines are {', '.join(ENGINES)}.")
    if not version(name):
        raise SlipwayError(f"The {name} engine is not installed. Install Slipway's [{name}] extra.")
    return cast(Engine, import_module(f"{__name__}.{name}"))
