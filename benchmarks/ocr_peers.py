"""Runs RapidOCR on files' bytes, in the peers' environment. Requests are JSON lines."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from peers import CORES


@cache
def _copies(engine: str, count: int, options: str) -> SimpleQueue:
    """One serves one call at a time, so concurrent callers share several, with the cores split."""
    from rapidocr import EngineType, RapidOCR

    settings = {f"{part}.engine_type": EngineType(engine) for part in ("Det", "Cls", "Rec")}
    if count > 1:
        settings["EngineConfig.openvino.inference_num_threads"] = CORES // count
        settings["EngineConfig.openvino.enable_cpu_pinning"] = False
    copies = SimpleQueue()
    for _ in range(count):
        copies.put(
            RapidOCR(params={"Global.log_level": "critical", **settings, **json.loads(options)})
        )
    return copies


def main() -> None:
    folder, work = map(Path, sys.argv[1:])
    replies, sys.stdout = sys.stdout, sys.stderr
    pools = cache(ThreadPoolExecutor)
    for line in sys.stdin:
        request = json.loads(line)
        copies = _copies(request["engine"], request["copies"], json.dumps(request["options"]))

        def read(content, copies=copies):
            rapid = copies.get()
            found = rapid(content)
            copies.put(rapid)
            texts = getattr(found, "txts", None)
            return list(zip(texts, found.boxes.tolist(), strict=True)) if texts else []

        contents = [(folder / name).read_bytes() for name in request["items"]]
        start = time.perf_counter()
        pages = list(pools(request["copies"]).map(read, contents))
        seconds = time.perf_counter() - start
        np.save(work / "answers.npy", np.array([json.dumps(page) for page in pages]))
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
