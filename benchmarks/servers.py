"""Ready-made servers as peers: Infinity for embeddings, and llama.cpp's for generation."""

import base64
import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

import numpy as np
import urllib3

from peers import CORES
from race import Contestant, timed
from slipway_build.launcher import free_port

_pool = urllib3.PoolManager(maxsize=64, retries=False, timeout=300)
# Infinity takes no more in a request.
_MOST_TEXTS = 2048


@contextmanager
def _serving(command: list) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    listening = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(listening, env=os.environ | {"DO_NOT_TRACK": "1"}, stdout=2) as server:
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended with {server.returncode}.")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_ready(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return _pool.request("GET", f"{url}/health").status == 200
    return False


def _post(url: str, **body: object) -> dict:
    response = _pool.request("POST", url, json=body)
    if response.status != 200:
        raise RuntimeError(response.data.decode())
    return response.json()


@contextmanager
def infinity(programs: Path, source: Path, work: Path, engine: str, batch: int) -> Iterator[str]:
    """Of a mean-pooled model, on torch or optimum. `programs` is its environment's bin folder."""
    if engine == "optimum":
        if not (exported := work / "optimum").exists():
            export = [programs / "optimum-cli", "export", "onnx", "--library-name", "transformers"]
            options = ["--task", "feature-extraction", "--model", source, exported]
            subprocess.run([*export, *options], check=True, stdout=2)
        # This engine reads neither the checkpoint's length limit nor its pooling.
        limit = json.loads((source / "sentence_bert_config.json").read_text())["max_seq_length"]
        config = json.loads((exported / "config.json").read_text())
        config["max_position_embeddings"] = limit
        (exported / "config.json").write_text(json.dumps(config))
        source = exported
    options = ["--engine", engine, "--batch-size", str(batch), "--pooling-method", "mean"]
    options += [
        "--served-model-name=m",
        "--no-model-warmup",
        "--no-trust-remote-code",
        "--log-level=error",
    ]
    with _serving([programs / "infinity_emb", "v2", "--model-id", source, *options]) as url:
        yield url


def embeddings(url: str, size: int, callers: int) -> Contestant:
    def call(texts: tuple) -> list[np.ndarray]:
        found = _post(f"{url}/embeddings", model="m", input=texts, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(row["embedding"]), "f") for row in found["data"]]

    pool, size = ThreadPoolExecutor(callers), min(size, _MOST_TEXTS)
    return timed(lambda texts: np.vstack(list(pool.map(call, batched(texts, size)))))


@contextmanager
def llama_server(program: str, model: Path, slots: int, context: int) -> Iterator[str]:
    sizes = {"--threads": CORES, "--parallel": slots, "--ctx-size": slots * context}
    options = [str(word) for pair in sizes.items() for word in pair]
    with _serving([program, "--model", model, "--log-disable", *options]) as url:
        yield url


def completions(url: str, streams: int) -> Contestant:
    """Rows as generate_peers.py gives them, with no times."""

    def call(item: dict) -> list:
        options = {"temperature": 0, "ignore_eos": True, "return_tokens": True}
        found = _post(f"{url}/completion", prompt=item["ids"], n_predict=item["count"], **options)
        return [np.nan, np.nan, *found["tokens"]]

    pool = ThreadPoolExecutor(streams)
    return timed(lambda items: np.array(list(pool.map(call, items))))
