"""The models that Triton's Python backend loads. Nothing else imports `pb_utils`."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import c_python_backend_utils as stub
import numpy as np
import triton_python_backend_utils as pb_utils

from slipway import wire
from slipway.errors import InvalidRequest, Overloaded, SlipwayError
from slipway_backend import failures, metrics, pulse
from slipway_backend.cores import SHARE_VARIABLE
from slipway_backend.intake import Intake
from slipway_backend.manifest import GRAPH_PARAMETER, Manifest, NativeGraph
from slipway_backend.meter import Meter
from slipway_backend.stand_in import StandIn
from slipway_backend.tasks import Model

# Marks the line of Triton's log that says why a model did not load.
_LOAD_FAILURE = "Slipway cannot load"
# A response is checked against the room in shared memory from this size on.
_LARGE_BYTES = 64 << 10
# Triton grows a model's shared memory in steps of this size.
_GROWTH_BYTES = 1 << 20


class TritonPythonModel:
    """Answers through response senders, so `execute` only queues work and returns.

    The next request is then tokenised while the engine runs, and joins the next batch. Only a
    model that streams is decoupled. The others give exactly one response, so unary calls work.
    """

    def initialize(self, args: dict[str, str]) -> None:
        # One thread tokenises; the tokenizer's own pool would be sized by the host, not the quota.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        name, version = args["model_name"], args["model_version"]
        folder = Path(args["model_repository"], version)
        with _loading(name):
            deployment = Manifest.read(folder).deployment
            parameters = json.loads(args["model_config"])["parameters"]
            remote = {
                role: _BlsRunner(parameters[GRAPH_PARAMETER + role]["string_value"], graph)
                for role, graph in deployment.native.items()
            }
            model = Model(folder, deployment, _core_locks(), remote)
        self._meter, self._streams = model.meter, wire.CONTRACTS[deployment.task].streams
        self._opened = opened = ExitStack()
        exported = opened.enter_context(closing(_Metrics(model.meter, name, version)))
        opened.enter_context(pulse.beating(name, exported.update))
        # Sending waits on Triton, which an engine's stream must not.
        self._responder = opened.enter_context(ThreadPoolExecutor(1))
        opened.enter_context(closing(model))
        self._intake = opened.enter_context(closing(Intake(model, deployment.task != "ocr")))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._start(request, _Reply(request.get_response_sender(), self._streams))

    def finalize(self) -> None:
        self._opened.close()

    def _start(self, request: Any, reply: "_Reply") -> None:
        def emit(piece: wire.Tensors) -> None:
            self._responder.submit(reply.send_ahead, piece)

        def respond(done: Future[wire.Tensors]) -> None:
            self._meter.end(reply.send(done))

        try:
            parsed = wire.Request(_arrays(request.inputs()), json.loads(request.parameters()))
            if wire.ACTIVITY in parsed.options:
                # As an error's words, since those need no output in the model's config.
                words = wire.ACTIVITY + json.dumps(asdict(self._meter.activity()))
                self._responder.submit(reply.send, _failed(InvalidRequest(words)))
                return
            answer = self._intake.submit(parsed, reply.is_cancelled, emit)
        except Exception as error:
            answer = _failed(error)
        answer.add_done_callback(lambda done: self._responder.submit(respond, done))


def _failed(error: Exception) -> Future[wire.Tensors]:
    answer: Future[wire.Tensors] = Future()
    answer.set_exception(error)
    return answer


class _Reply:
    """A request's responses. Triton frees the sender's state once the last has gone."""

    def __init__(self, sender: Any, streams: bool) -> None:
        self._sender, self._streams = sender, streams
        self._lock = threading.Lock()
        # Why a piece was lost. What followed it would be a wrong answer.
        self._gap: Exception | None = None

    def is_cancelled(self) -> bool:
        with self._lock:
            return self._sender is not None and bool(self._gap or self._sender.is_cancelled())

    def send_ahead(self, piece: wire.Tensors) -> None:
        try:
            if not self._gap:
                self._sender.send(_response(piece))
        except Exception as error:
            self._gap = error

    def send(self, answer: Future[wire.Tensors]) -> BaseException | None:
        """Returns the error that the caller got."""
        with self._lock:
            sender, self._sender = self._sender, None
        if not (error := self._gap or answer.exception()):
            try:
                response = _response(answer.result())
            except Exception as failure:
                error = failure
        if error:
            response = pb_utils.InferenceResponse(error=self._triton_error(error))
            # Its frames hold the request's arrays in a cycle, until a rare full collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except pb_utils.TritonModelException as failure:
            pb_utils.Logger.log_error(f"Cannot send a response: {failure}")
            return error or failure
        return error

    def _triton_error(self, error: BaseException) -> Any:
        codes = pb_utils.TritonError
        if isinstance(error, InvalidRequest):
            return pb_utils.TritonError(
                wire.INVALID * self._streams + str(error), codes.INVALID_ARG
            )
        if isinstance(error, Overloaded):
            return pb_utils.TritonError(str(error), codes.UNAVAILABLE)
        if details := failures.for_log(error):
            pb_utils.Logger.log_error(details)
        return pb_utils.TritonError(failures.for_caller(error), codes.INTERNAL)


def _response(arrays: wire.Tensors) -> Any:
    """A last response that finds no room closes its sender unsent, and the caller would hang."""
    size = sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays.values())
    if size >= _LARGE_BYTES:
        room = shutil.disk_usage("/dev/shm").free - 2 * _GROWTH_BYTES
        # This model's region never shrinks, so it may have room that the file system lacks.
        if size > room and size > stub.shared_memory.free_memory() - _LARGE_BYTES:
            raise SlipwayError(
                f"The answer has {size:,} bytes, and the server has too little shared memory left "
                "to send it. Ask for less, or give the server more, as with --shm-size."
            )
    return pb_utils.InferenceResponse(output_tensors=_tensors(arrays))


class _Metrics:
    """A meter, among Triton's Prometheus metrics. Each change is a round trip, so they are few."""

    def __init__(self, meter: Meter, model: str, version: str) -> None:
        self._meter, self._labels = meter, {"model": model, "version": version}
        self._families: dict[str, Any] = {}
        self._metrics: dict[object, Any] = {}
        # Now, so that a counter's first increase is seen as one.
        for total, series in metrics.COUNTERS.items():
            self._metrics[total] = self._make(series, pb_utils.MetricFamily.COUNTER)
        for series in metrics.levels(meter):
            self._metrics[series] = self._make(series, pb_utils.MetricFamily.GAUGE)

    def update(self) -> None:
        try:
            for total, amount in self._meter.sample().items():
                self._metrics[total].increment(amount)
            for series, level in metrics.levels(self._meter).items():
                self._metrics[series].set(level)
        except pb_utils.TritonModelException as error:
            pb_utils.Logger.log_error(f"Cannot update the metrics: {error}")

    def close(self) -> None:
        """Each metric before its family, and both while Triton still listens to this process."""
        self._metrics.clear()
        self._families.clear()

    def _make(self, series: metrics.Series, kind: Any) -> Any:
        if series.name not in self._families:
            self._families[series.name] = pb_utils.MetricFamily(series.name, series.help, kind)
        return self._families[series.name].Metric(self._labels | dict(series.labels))


class _BlsRunner:
    """Runs a graph that is a Triton model of its own, through business logic scripting."""

    def __init__(self, model: str, graph: NativeGraph) -> None:
        self._model = model
        self._inputs = [spec.name for spec in graph.inputs]
        self._outputs = [spec.name for spec in graph.outputs]

    def run(self, inputs: wire.Tensors) -> wire.Tensors:
        response = pb_utils.InferenceRequest(
            model_name=self._model,
            inputs=_tensors({name: inputs[name] for name in self._inputs}),
            requested_output_names=self._outputs,
            # A GPU model's outputs would otherwise stay on the GPU, out of numpy's reach.
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            message = response.error().message()
            raise (Overloaded if wire.QUEUE_FULL in message else failures.GraphError)(message)
        # Copied, since they are views of shared memory that goes with the response.
        return {name: array.copy() for name, array in _arrays(response.output_tensors()).items()}


class StandInModel:
    """Takes the name of one of Triton's native backends, in a server that lacks it."""

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        on_gpu = args["model_instance_kind"] == "GPU"
        gpu = int(args["model_instance_device_id"]) if on_gpu else None
        with _loading(args["model_name"]):
            self._backend = StandIn(folder, json.loads(args["model_config"]), gpu)
        self._opened = ExitStack()
        self._opened.enter_context(pulse.beating(args["model_name"]))

    def finalize(self) -> None:
        self._opened.close()

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            answers = self._backend.run([_arrays(request.inputs()) for request in requests])
        except Exception as error:
            # As the real backends do, fail the whole batch in the library's own words. Each
            # response needs an error of its own: Triton 2.51 crashes on a shared one.
            errors = (pb_utils.TritonError(str(error)) for _ in requests)
            return [pb_utils.InferenceResponse(error=own) for own in errors]
        return [pb_utils.InferenceResponse(output_tensors=_tensors(answer)) for answer in answers]


def _arrays(tensors: list[Any]) -> wire.Tensors:
    return {tensor.name(): tensor.as_numpy() for tensor in tensors}


def _tensors(arrays: wire.Tensors) -> list[Any]:
    return [pb_utils.Tensor(name, array) for name, array in arrays.items()]


@contextmanager
def _loading(model: str) -> Iterator[None]:
    try:
        _check_numpy()
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise pb_utils.TritonModelException(f"{_LOAD_FAILURE} {model}: {reason}") from error


def _check_numpy() -> None:
    """Triton before 2.52 corrupts tensors under numpy 2.

    A model is not told Triton's version. But this process is Triton's stub, and only a stub built
    for numpy 2 knows the name that numpy's core has had since then.
    """
    is_numpy_2 = int(np.__version__.partition(".")[0]) >= 2
    if is_numpy_2 and b"numpy._core" not in Path("/proc/self/exe").read_bytes():
        raise SlipwayError(
            f"this Triton corrupts tensors under numpy {np.__version__}. Run: pip install 'numpy<2'"
        )


def _core_locks() -> Path:
    # Without our launcher, the models of one server find each other by their parent process.
    default = Path(tempfile.gettempdir(), f"slipway-cores-{os.getuid()}-{os.getppid()}")
    folder = Path(os.environ.get(SHARE_VARIABLE, default))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder
