"""The libraries that Slipway is measured against. Runs in their own environment, one a process.

Reads one JSON request a line, and answers each with the seconds that the embedding took.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

# Neither runtime may report usage from a benchmark.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None

CORES = len(os.sched_getaffinity(0))
STOCK_GRAPH = "stock.onnx"


def export_stock(source: str, folder: Path) -> None:
    """The checkpoint's whole pipeline, pooling included, as PyTorch exports it."""
    import torch

    model = _sentence_transformer(source, "f32")

    class Pipeline(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            features = {"input_ids": input_ids, "attention_mask": attention_mask}
            return self.model(features)["sentence_embedding"]

    example = model.tokenizer(["one two three four", "five"], padding=True, return_tensors="pt")
    torch.onnx.export(
        Pipeline().eval(),
        (example["input_ids"], example["attention_mask"]),
        folder / STOCK_GRAPH,
        dynamic_shapes=[{0: "batch", 1: "length"}] * 2,
        opset_version=18,
        verbose=False,
    )
    tokenizer = model.tokenizer.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length)
    tokenizer.save(str(folder / "tokenizer.json"))


@cache
def _sentence_transformer(source: str, precision: str):
    import torch
    from sentence_transformers import SentenceTransformer

    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[precision]
    return SentenceTransformer(source, device="cpu", model_kwargs={"dtype": dtype})


class Stock:
    """A stock export on `streams` streams, each with an equal share of `cores`."""

    def __init__(self, folder: Path, library: str, precision: str, streams: int, cores=CORES):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._pool = ThreadPoolExecutor(streams)
        graph = str(folder / STOCK_GRAPH)
        if library == "onnxruntime":
            self._run = on_onnxruntime(graph, cores // streams)
        else:
            self._run = on_openvino(graph, precision, streams, cores)

    def padded_batch(self, sequences: list[list[int]]) -> np.ndarray:
        ids = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
        mask = np.zeros_like(ids)
        for row, sequence in enumerate(sequences):
            ids[row, : len(sequence)], mask[row, : len(sequence)] = sequence, 1
        return self._run({"input_ids": ids, "attention_mask": mask})

    def sorted_by_length(self, texts: list[str], batch: int) -> np.ndarray:
        sequences = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(sequence) for sequence in sequences], kind="stable")
        batches = [
            [sequences[i] for i in order[at : at + batch]] for at in range(0, len(order), batch)
        ]
        return np.concatenate(list(self._pool.map(self.padded_batch, batches)))[np.argsort(order)]


def on_onnxruntime(graph: str, threads: int):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options)
    return lambda inputs: session.run(None, inputs)[0]


def on_openvino(graph: str, precision: str, streams: int, cores: int):
    import threading

    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": cores,
        "ENABLE_CPU_PINNING": cores == CORES,
    }
    model, local = openvino.Core().compile_model(graph, "CPU", config), threading.local()

    def run(inputs):
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return local.request.infer(inputs)[0]

    return run


def main() -> None:
    source, folder = sys.argv[1], Path(sys.argv[2])
    replies, sys.stdout = sys.stdout, sys.stderr
    stock = cache(Stock)
    for line in sys.stdin:
        request = json.loads(line)
        library, precision, batch = request["library"], request["precision"], request["batch"]
        if library == "sentence-transformers":
            if not (folder / STOCK_GRAPH).exists():
                export_stock(source, folder)
            model = _sentence_transformer(source, precision)
            start = time.perf_counter()
            vectors = model.encode(request["items"], batch_size=batch)
        else:
            model = stock(folder, library, precision, request["streams"])
            start = time.perf_counter()
            vectors = model.sorted_by_length(request["items"], batch)
        seconds = time.perf_counter() - start
        np.save(folder / "answers.npy", vectors)
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
