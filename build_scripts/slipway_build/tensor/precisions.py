"""Lower-precision graphs for the `tensor` task, fitted to calibration samples."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from slipway.errors import SlipwayError
from slipway.wire import Tensors
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build.graphs import half
from slipway_build.graphs.files import weights_file
from slipway_build.tensor import comparing, sensitivity

# Inputs, and the reference's outputs.
Case = tuple[Tensors, Tensors]

# Errors have a long tail, so their logarithms' mean must be this many deviations under the limit.
_MARGIN = 3
# Shares of the products' work to keep in fp32. Past the last, little speed is left to gain.
_SHARES = (0.01, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3)
_SENSITIVE_SAMPLES = 3
_PER_CHANNEL_OPSET = 13


class Mix(NamedTuple):
    """A form of a graph in bf16, with norms and sums in fp32."""

    # The products that stay in fp32 too. None leaves the whole choice to OpenVINO.
    exact: frozenset[str] | None = None
    # Of the work of all products.
    share: float = 0

    def write(self, graph: Path) -> Path:
        if self.exact is None:
            return graph
        target = graph.with_suffix(f".bf16-{len(self.exact)}.onnx")
        if not target.exists():
            half.convert(graph, "bf16", target, self.exact)
        return target


def fit_bf16(graph: Path, cases: Sequence[Case], limit: float) -> list[Mix]:
    """For OpenVINO: the fastest mix that is safely within the limit, then ever safer ones.

    Each keeps in fp32 the products that lose most accuracy for the time that they save.
    """
    errors = _errors(graph, cases)
    if _is_safe(errors, limit / 2):
        return [Mix()]
    worst = [cases[index][0] for index in np.argsort(errors)[-_SENSITIVE_SAMPLES:]]
    names = half.convert(graph, "bf16", graph.with_suffix(".bf16-0.onnx"))
    products = sensitivity.measure(graph, names, worst)
    products.sort(key=lambda product: -product.squared_error / product.cost)
    costs = np.cumsum([0, *(product.cost for product in products)])
    shares = costs / max(costs[-1], 1)
    counts = sorted({int(np.searchsorted(shares, share, "right")) - 1 for share in _SHARES})
    mixes = [Mix(frozenset(p.name for p in products[:n]), float(shares[n])) for n in counts]
    if _is_safe(errors, limit):
        return [Mix(), *mixes]
    while len(mixes) > 1 and not _is_safe(_errors(file := mixes[0].write(graph), cases), limit):
        file.with_name(weights_file(file.name)).unlink()
        del mixes[0]
    return mixes


def _errors(graph: Path, cases: Sequence[Case]) -> list[float]:
    threads = Threads.fit()
    runner = engines.get("openvino").load(graph, "bf16", threads, None)

    def error(case: Case) -> float:
        return comparing.worst(runner.run(case[0]), case[1])

    first = error(cases[0])  # alone: see TextTask
    with ThreadPoolExecutor(threads.streams) as pool:
        return [first, *pool.map(error, cases[1:])]


def _is_safe(errors: Sequence[float], limit: float) -> bool:
    # Those far under the limit say nothing of the tail.
    logarithms = np.log(np.maximum(errors, limit / 10))
    return bool(
        max(logarithms.max(), logarithms.mean() + _MARGIN * logarithms.std()) <= np.log(limit)
    )


def write_int8(graph: Path, target: Path, inputs: Sequence[Tensors], on_gpu: bool) -> None:
    engines.get("onnxruntime")  # turns its telemetry off
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(inputs)

        def get_next(self) -> Tensors | None:
            return next(self.remaining, None)

    logging.disable(logging.WARNING)
    signed, unsigned = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    # TensorRT takes only symmetric int8 and float biases. VNNI wants unsigned activations.
    options = {"ActivationSymmetric": on_gpu, "QuantizeBias": not on_gpu}
    products, model = ["Conv", "Gemm", "MatMul"], ir.load(graph)
    has_weights = any(
        value.dtype == ir.DataType.FLOAT for value in model.graph.initializers.values()
    )
    if not has_weights or not any(node.op_type in products for node in model.graph):
        raise SlipwayError("it has no fp32 products to quantise")
    quantization.quantize_static(
        graph,
        target,
        Reader(),
        op_types_to_quantize=products,
        per_channel=model.opset_imports.get("", 0) >= _PER_CHANNEL_OPSET,
        activation_type=signed if on_gpu else unsigned,
        weight_type=signed,
        use_external_data_format=True,
        extra_options={**options, "OpTypesToExcludeOutputQuantization": products if on_gpu else []},
    )
