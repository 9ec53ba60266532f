"""The models that Triton's Python backend loads. Nothing else imports `pb_utils`."""

import json
import os
import tempfile
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from slipway import wire
from slipway.errors import InvalidRequest, Overloaded, SlipwayError
from slipway_backend.cores import SHARE_VARIABLE
from slipway_backend.manifest import GRAPH_PARAMETER, Manifest, NativeGraph
from slipway_backend.stand_in import StandIn
from slipway_backend.tasks import Model

# Marks the line of Triton's log that says why a model did not load.
_LOAD_FAILURE = "Slipway cannot load"


class TritonPythonModel:
    """Answers through response senders, so `execute` only queues work and returns.

    The next request is then tokenised while the engine runs, and joins the next batch. Only a
    model that streams is decoupled. The others give exactly one response, so unary calls work.
    """

    def initialize(self, args: dict[str, str]) -> None:
        # One thread tokenises; the tokenizer's own pool would be sized by the host, not the quota.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        folder = Path(args["model_repository"], args["model_version"])
        with _loading(args["model_name"]):
            deployment = Manifest.read(folder).deployment
            parameters = json.loads(args["model_config"])["parameters"]
            remote = {
                role: _BlsRunner(parameters[GRAPH_PARAMETER + role]["string_value"], graph)
                for role, graph in deployment.native.items()
            }
            self._model = Model(folder, deployment, _core_locks(), remote)
        self._streams = wire.CONTRACTS[deployment.task].streams
        # Sending waits on Triton, which an engine's stream must not.
        self._responder = ThreadPoolExecutor(1)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._start(request, _Reply(request.get_response_sender()))

    def finalize(self) -> None:
        self._model.close()
        self._responder.shutdown()

    def _start(self, request: Any, reply: "_Reply") -> None:
        def emit(piece: wire.Tensors) -> None:
            self._responder.submit(reply.send_ahead, piece)

        try:
            parsed = wire.Request(_arrays(request.inputs()), json.loads(request.parameters()))
            answer = self._model.submit(parsed, reply.is_cancelled, emit)
        except Exception as error:
            is_marked = self._streams and isinstance(error, InvalidRequest)
            answer = Future()
            answer.set_exception(InvalidRequest(f"{wire.INVALID}{error}") if is_marked else error)
        answer.add_done_callback(lambda done: self._responder.submit(reply.send, done))


class _Reply:
    """A request's responses. Triton frees the sender's state once the last has gone."""

    def __init__(self, sender: Any) -> None:
        self._sender = sender
        self._lock = threading.Lock()

    def is_cancelled(self) -> bool:
        with self._lock:
            return self._sender is not None and bool(self._sender.is_cancelled())

    def send_ahead(self, piece: wire.Tensors) -> None:
        self._sender.send(pb_utils.InferenceResponse(output_tensors=_tensors(piece)))

    def send(self, answer: Future[wire.Tensors]) -> None:
        with self._lock:
            sender, self._sender = self._sender, None
        try:
            response = pb_utils.InferenceResponse(output_tensors=_tensors(answer.result()))
        except Exception as error:
            response = pb_utils.InferenceResponse(error=_triton_error(error))
        try:
            sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except pb_utils.TritonModelException as error:
            pb_utils.Logger.log_error(f"Cannot send a response: {error}")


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
            raise Overloaded(message) if wire.QUEUE_FULL in message else RuntimeError(message)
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

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            answers = self._backend.run([_arrays(request.inputs()) for request in requests])
        except Exception as error:
            # As the real backends do, fail the whole batch in the library's own words. Each
            # response needs an error of its own: Triton 2.51 crashes on a shared one.
            failures = (pb_utils.TritonError(str(error)) for _ in requests)
            return [pb_utils.InferenceResponse(error=failure) for failure in failures]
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


def _triton_error(error: BaseException) -> Any:
    codes = pb_utils.TritonError
    if isinstance(error, InvalidRequest):
        return pb_utils.TritonError(str(error), codes.INVALID_ARG)
    if isinstance(error, Overloaded):
        return pb_utils.TritonError(str(error), codes.UNAVAILABLE)
    # A library's message may hold the server's paths, so it goes to the log alone.
    is_ours = isinstance(error, SlipwayError)
    if error.__cause__ or not is_ours:
        pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
    vague = f"The model failed with {type(error).__name__}; the server's log has the details."
    message = str(error) if is_ours else vague
    return pb_utils.TritonError(message, codes.INTERNAL)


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
