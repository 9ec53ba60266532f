"""Runs an ONNX file on a library alone, in the peers' environment. Requests are JSON lines."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from peers import CORES, on_openvino


@cache
def _runner(graph: str, library: str, precision: str, streams: int):
    if library == "openvino":
        return on_openvino(graph, precision, streams, CORES)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(graph)
    return lambda inputs: session.run(None, inputs)[0]


def main() -> None:
    graph, folder = sys.argv[1], Path(sys.argv[2])
    replies, sys.stdout = sys.stdout, sys.stderr
    images, pools = np.load(folder / "images.npy"), cache(lambda *key: ThreadPoolExecutor(key[-1]))
    for line in sys.stdin:
        request = json.loads(line)
        setting = request["library"], request["precision"], request["streams"]
        run, size = _runner(graph, *setting), request["batch"]
        picked = images[request["items"]]
        batches = [{"x": picked[start : start + size]} for start in range(0, len(picked), size)]
        pools(*setting).submit(run, batches[0]).result()
        start = time.perf_counter()
        logits = list(pools(*setting).map(run, batches))
        seconds = time.perf_counter() - start
        np.save(folder / "answers.npy", np.concatenate(logits))
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
