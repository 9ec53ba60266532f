"""Paddle Inference on the CPU."""

import ctypes
import functools
import os
import re
import signal
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from slipway.errors import SlipwayError
from slipway.wire import Tensors, TensorSpec
from slipway_backend import cpu, paddle_program
from slipway_backend.cores import Threads
from slipway_backend.manifest import Precision

# oneDNN keeps kernels for this many input shapes.
_CACHED_SHAPES = 10
_SOURCE_DETAIL = re.compile(r"\[Hint: .*\]|\(at \S+:\d+\)")

Mode = Literal["reference", "plain", "onednn", "onednn-bf16"]


def precisions(gpu: int | None) -> list[Precision]:
    if gpu is not None:
        return []
    return ["f32", "bf16"] if "avx512_bf16" in cpu.features() else ["f32"]


def load(graph: Path, precision: Precision, threads: Threads, gpu: int | None) -> "PredictorRunner":
    is_bf16 = precision == "bf16" and precision in precisions(None)
    return PredictorRunner(graph, "onednn-bf16" if is_bf16 else "onednn", threads)


def load_reference(graph: Path, threads: Threads) -> "PredictorRunner":
    """The source's own answers: Paddle's plain kernels on the program as it was saved."""
    return PredictorRunner(graph, "reference", threads)


class PredictorRunner:
    """Paddle holds the GIL as it runs, so a predictor for each stream would only take turns.

    One predictor has all the streams' threads instead. It stays on a thread of its own, because
    oneDNN's cache and OpenMP's pool belong to the thread that calls them.
    """

    def __init__(self, graph: Path, mode: Mode, threads: Threads) -> None:
        self._graph = graph
        self._program = paddle_program.read(graph)
        self._threads = threads.streams * threads.per_stream
        self._predictors: dict[Mode, Any] = {}
        self.mode = mode
        _inference()  # before the thread starts, which needs Paddle's OpenMP
        self._thread = ThreadPoolExecutor(1, "paddle", _limit_spinning)
        self._thread.submit(self._attempt, None).result()

    def input_specs(self) -> list[TensorSpec]:
        return list(self._program.inputs)

    def run(self, inputs: Tensors) -> Tensors:
        feeds = {}
        for spec in self._program.inputs:
            array = np.asarray(inputs[spec.name], order="C")
            feeds[spec.name] = array if spec.dims else array.reshape(())
        return self._thread.submit(self._attempt, feeds).result()

    def _attempt(self, feeds: Tensors | None) -> Tensors:
        try:
            return self._predict(self.mode, feeds)
        except SlipwayError:
            if self.mode != "onednn":
                raise
        # oneDNN finds that it lacks an operator only as it runs: in Paddle 3.3, any that resizes.
        # If the inputs are at fault then this fails too, and oneDNN stays.
        outputs = self._predict("plain", feeds)
        print(f"oneDNN cannot run {self._graph.name!a}; using plain Paddle.", file=sys.stderr)
        self._predictors.pop(self.mode, None)
        self.mode = "plain"
        return outputs

    def _predict(self, mode: Mode, feeds: Tensors | None) -> Tensors:
        """Without feeds, only load."""
        try:
            if mode not in self._predictors:
                self._predictors[mode] = _inference().create_predictor(self._config(mode))
            predictor = self._predictors[mode]
            if feeds is None:
                return {}
            for name, array in feeds.items():
                predictor.get_input_handle(name).copy_from_cpu(array)
            predictor.run()
            names = predictor.get_output_names()
            return {name: predictor.get_output_handle(name).copy_to_cpu() for name in names}
        except Exception as error:  # Paddle's own errors come as many of the built-in types
            action = "run" if mode in self._predictors else "load"
            message = f"Paddle cannot {action} {self._graph.name}: {_summary(str(error))}"
            raise SlipwayError(message) from None

    def _config(self, mode: Mode) -> Any:
        # As bytes, since Triton's Python decodes paths as ASCII.
        config = _inference().Config(*map(os.fsencode, (self._graph, self._program.weights or "")))
        config.disable_glog_info()
        config.disable_gpu()
        config.set_cpu_math_library_num_threads(self._threads)
        if mode in ("reference", "plain"):
            config.disable_mkldnn()
        else:
            config.enable_mkldnn()
            config.set_mkldnn_cache_capacity(_CACHED_SHAPES)
        if mode == "onednn-bf16":
            config.enable_mkldnn_bfloat16()
        if mode == "reference":
            config.switch_ir_optim(False)
            config.set_optimization_level(0)
        return config


def _summary(message: str) -> str:
    """One of Paddle's errors, less its tracebacks and the places in its source."""
    message = message.rpartition("Error Message Summary:")[2].lstrip("\n-")
    # The old format records the Python stack that made each operator.
    message = re.sub(r"(?s)^In user code:.*?\n\s*(?=\w+Error: )", "", message)
    return " ".join(_SOURCE_DETAIL.sub("", message).split())[:600]


def _limit_spinning() -> None:
    """This thread's OpenMP helpers would spin for 200 ms after a run, on other models' cores."""
    with suppress(OSError):  # only the x86 wheels have Intel's OpenMP
        ctypes.CDLL("libiomp5.so", os.RTLD_NOLOAD).kmp_set_blocktime(1)


@functools.cache
def _inference() -> Any:
    """Import Paddle, and undo what that does to the process."""
    libc, on_sigterm = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    # Triton's handler lets requests finish. It is not Python's, so `signal` could not put it back.
    libc.sigaction(signal.SIGTERM, None, on_sigterm)
    before = dict(os.environ)
    # Paddle makes a folder for data sets in the home folder, and warns that ccache is missing.
    with tempfile.TemporaryDirectory() as home, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        os.environ.update({"GLOG_minloglevel": "2", **before, "HOME": home, "OMP_NUM_THREADS": "1"})
        try:
            import paddle.inference
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
    # Its handlers bury a crash's cause under a C++ traceback.
    paddle.disable_signal_handler()
    libc.sigaction(signal.SIGTERM, on_sigterm, None)
    return paddle.inference
