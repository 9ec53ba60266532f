"""A source's own graph, run by its own library: the reference for `tensor` and `ocr`."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from slipway.errors import SlipwayError
from slipway.shapes import Profile
from slipway.wire import DTYPES, Tensors, TensorSpec
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build import worker, workspace
from slipway_build.paddle import conversion, hpi
from slipway_build.paddle.folder import PaddleModel
from slipway_build.tensor.declared import Declared
from slipway_build.tensor.files import GraphFiles, OnnxModel

if TYPE_CHECKING:
    from slipway_backend.engines.onnxruntime import SessionRunner
    from slipway_backend.engines.paddle import PredictorRunner
    from slipway_build.graphs.tracing import Trace

_TOO_NEW = ("Unsupported model IR version", "under development", "only *guarantees* support")


class Origin(ABC):
    reference: str
    # A few words for the report.
    graph: str
    inputs: list[Declared]
    # Ranges that the source's files state.
    stated: Profile = MappingProxyType({})
    # Ranges to fall back on.
    usual: Profile = MappingProxyType({})
    paddle: PaddleModel | None = None
    metadata: Mapping[str, str] = MappingProxyType({})
    # Only if the source says how an image is prepared.
    read_image: Callable[[Path], Tensors] | None = None

    def run(self, inputs: Tensors) -> Tensors:
        """Both ways, a scalar is an array of one element. Any failure is a `SlipwayError`."""
        scalars = {i.name: inputs[i.name].reshape(()) for i in self.inputs if i.dims == ()}
        outputs = self._run({**inputs, **scalars})
        return {name: np.atleast_1d(array) for name, array in outputs.items()}

    @abstractmethod
    def _run(self, inputs: Tensors) -> Tensors: ...

    @abstractmethod
    def to_onnx(self, ranges: Profile) -> ir.Model:
        """A new copy, which the caller may change."""

    def to_trace(self, ranges: Profile) -> "Trace":
        raise SlipwayError("only a PyTorch checkpoint can be traced")


class OnnxOrigin(Origin):
    def __init__(self, model: OnnxModel, opened: ExitStack) -> None:
        self.reference, self.graph = f"onnxruntime {engines.version('onnxruntime')}", "its own ONNX"
        self.stated = hpi.shape_ranges(model.settings) if model.settings else {}
        self._file = opened.enter_context(_without_links(model))
        try:
            self._session = opened.enter_context(worker.hosting(_session, self._file))
            inputs, outputs = self._session.specs()
        except SlipwayError as error:
            is_too_new = any(words in str(error) for words in _TOO_NEW)
            remedy = " Export it for an older ONNX, or upgrade onnxruntime." if is_too_new else ""
            reason = str(error).replace(f"Load model from {self._file} failed:", "").rstrip(". ")
            raise SlipwayError(
                f"{self.reference} cannot load {model.graph}: {reason}.{remedy}"
            ) from None
        _check_types([*inputs, *outputs])
        loaded = ir.load(self._file)
        self.metadata = loaded.metadata_props
        shapes = {value.name: value.shape for value in loaded.graph.inputs}
        self.inputs = [Declared(i.name, i.datatype, _dims(shapes[i.name])) for i in inputs]

    def _run(self, inputs: Tensors) -> Tensors:
        return self._session.run(inputs)

    def to_onnx(self, ranges: Profile) -> ir.Model:
        return ir.load(self._file)


class PaddleOrigin(Origin):
    def __init__(self, model: PaddleModel, opened: ExitStack) -> None:
        engines.get("paddle")
        self.reference, self.graph = f"paddlepaddle {engines.version('paddle')}", "its own Paddle"
        self.stated = hpi.shape_ranges(model.settings) if model.settings else {}
        self.paddle = self._model = model
        self._predictor = opened.enter_context(worker.hosting(_predictor, model.program))
        specs = self._predictor.input_specs()
        _check_types(specs)
        self.inputs = list(map(Declared.of, specs))

    def _run(self, inputs: Tensors) -> Tensors:
        return self._predictor.run(inputs)

    def to_onnx(self, ranges: Profile) -> ir.Model:
        return ir.load(conversion.to_onnx(self._model, workspace.cache()))


def of(files: GraphFiles, opened: ExitStack) -> Origin:
    if isinstance(files, PaddleModel):
        return PaddleOrigin(files, opened)
    return OnnxOrigin(files, opened)


@contextmanager
def _without_links(model: OnnxModel) -> Iterator[Path]:
    """ONNX's libraries refuse weights that are links, as those in a hub's cache are."""
    if not model.data or not any(file.is_symlink() for file in model.files):
        yield model.graph
        return
    with tempfile.TemporaryDirectory(prefix="source-", dir=workspace.cache()) as folder:
        for file in model.files:
            copy = Path(folder, file.relative_to(model.graph.parent))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        yield Path(folder, model.graph.name)


def _session(graph: Path) -> "SessionRunner":
    from slipway_backend.engines import onnxruntime

    return onnxruntime.load(graph, "f32", Threads.fit(streams=1), None)


def _predictor(program: Path) -> "PredictorRunner":
    from slipway_backend.engines import paddle

    return paddle.load_reference(program, Threads.fit(streams=1))


def _dims(shape: ir.Shape | None) -> tuple[int | str, ...] | None:
    if shape is None:
        return None
    # Some exporters write -1 for a dynamic axis.
    return tuple(
        (size if size >= 0 else "") if isinstance(size, int) else size.value or "" for size in shape
    )


def _check_types(specs: Sequence[TensorSpec]) -> None:
    for spec in specs:
        if spec.datatype not in DTYPES:
            raise SlipwayError(
                f"{spec.name!r} is of type {spec.datatype}; the tensor task carries booleans, "
                "integers and IEEE floats."
            )
