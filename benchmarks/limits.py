"""What this machine can do at best, measured on OpenVINO with every core busy."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from peers import CORES
from slipway_backend.engines import openvino as engine

_TOKENS, _WIDTH, _PRODUCTS = 512, 1024, 4
# Far more than any cache holds.
_MEMORY_BYTES = 1 << 30


@cache
def flops(precision: str) -> float:
    """A second, in large matrix products. A precision that the CPU lacks is computed in f32."""
    ops, rng = engine.opset, np.random.default_rng(0)
    precision = precision if precision in engine.precisions(None) else "f32"
    x = given = ops.parameter([_TOKENS, _WIDTH], np.float32)

    def rounded(value, low, high, levels):
        return ops.fake_quantize(value, *np.float32([low, high, low, high]), levels)

    for _ in range(_PRODUCTS):
        weights = ops.constant(rng.uniform(-0.05, 0.05, (_WIDTH, _WIDTH)).astype("f"))
        if precision == "int8":
            x, weights = rounded(x, 0, 1, 256), rounded(weights, -0.05, 0.05, 255)
        x = ops.matmul(x, weights, False, True)
    config = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    model = engine.openvino.compile_model(
        engine.openvino.Model([x], [given]), "CPU", config | {"NUM_STREAMS": CORES}
    )
    requests = [model.create_infer_request() for _ in range(CORES)]
    inputs = [rng.random((_TOKENS, _WIDTH), np.float32)]
    seconds = _best(lambda request: request.infer(inputs, share_inputs=True), requests)
    return CORES * _PRODUCTS * 2 * _TOKENS * _WIDTH**2 / seconds


@cache
def bandwidth() -> float:
    """Bytes read from memory in a second."""
    shares = np.split(np.ones(_MEMORY_BYTES // 4 // CORES * CORES, np.int32), CORES)
    return _MEMORY_BYTES / _best(np.max, shares)


def _best(work, shares: list) -> float:
    times = []
    with ThreadPoolExecutor(len(shares)) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(work, shares))
            times.append(time.perf_counter() - start)
    return min(times)
