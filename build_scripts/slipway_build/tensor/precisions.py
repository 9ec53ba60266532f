"""Lower-precision graphs for the `tensor` task, fitted to calibration samples."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slipway.wire import Tensors
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build.graphs import half
from slipway_build.tensor import comparing

# Inputs, and the reference's outputs.
Case = tuple[Tensors, Tensors]

# How many standard deviations of calibration's errors must fit between their mean and the limit.
_MARGIN = 4


def fit_bf16(graph: Path, target: Path, cases: Sequence[Case], limit: float) -> Path:
    """The graph for OpenVINO in bf16 that keeps the least in fp32, and is safely within the limit.

    That is `graph` itself, with the choice left to OpenVINO; or `target`, in which norms and sums
    stay in fp32, and so do the first products. Those see the raw input, and their errors grow most.
    """

    def is_safe(file: Path) -> bool:
        runner = engines.get("openvino").load(file, "bf16", Threads.fit(streams=1), None)
        errors = [comparing.worst(runner.run(inputs), wanted) for inputs, wanted in cases]
        return bool(max(np.max(errors), np.mean(errors) + _MARGIN * np.std(errors)) <= limit)

    if is_safe(graph):
        return graph
    products = half.convert(graph, "bf16", target)
    exact = 0
    # Past a third of them, little speed is left to gain.
    while not is_safe(target) and exact < products // 3:
        exact += 1 + exact // 3
        half.convert(graph, "bf16", target, exact)
    return target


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
    products = ["Conv", "Gemm", "MatMul"]
    quantization.quantize_static(
        graph,
        target,
        Reader(),
        op_types_to_quantize=products,
        per_channel=True,
        activation_type=signed if on_gpu else unsigned,
        weight_type=signed,
        use_external_data_format=True,
        extra_options={**options, "OpTypesToExcludeOutputQuantization": products if on_gpu else []},
    )
