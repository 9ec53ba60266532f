"""The libraries that Slipway is measured against. Runs in their own environment, one a process.

Reads one JSON request a line, and answers each with the seconds that the work took.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

# Neither runtime may report usage from a benchmark.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None

CORES = len(os.sched_getaffinity(0))
STOCK_GRAPH = "stock.onnx"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def export_stock(source: str, task: str, folder: Path) -> None:
    """The checkpoint's whole pipeline, pooling included, as PyTorch exports it."""
    import torch

    pipeline = _pipeline(source, task, "f32")
    example = pipeline.tokenizer(
        ["one two three four", "five"], padding=True, return_token_type_ids=True
    )
    torch.onnx.export(
        pipeline,
        tuple(torch.tensor(example[name]) for name in _INPUTS),
        folder / STOCK_GRAPH,
        dynamic_shapes=[{0: "batch", 1: "length"}] * len(_INPUTS),
        opset_version=18,
        verbose=False,
    )
    tokenizer = pipeline.tokenizer.backend_tokenizer
    tokenizer.enable_truncation(pipeline.tokenizer.model_max_length)
    tokenizer.no_padding()
    tokenizer.save(str(folder / "tokenizer.json"))


@cache
def _pipeline(source: str, task: str, precision: str):
    """From padded tokens to vectors, a reranker's logits or a classifier's probabilities."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    class Pipeline(torch.nn.Module):
        def forward(self, input_ids, attention_mask, token_type_ids):
            given = dict(zip(_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True))
            given = {name: given[name] for name in self.tokenizer.model_input_names}
            if task == "embed":
                return self.model(given)["sentence_embedding"]
            logits = self.model(**given).logits.float()
            return logits if task == "rerank" else logits.softmax(-1)

    pipeline, dtype = Pipeline(), {"f32": torch.float32, "bf16": torch.bfloat16}[precision]
    if task == "embed":
        pipeline.model = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": dtype})
        pipeline.tokenizer = pipeline.model.tokenizer
    else:
        classifier = transformers.AutoModelForSequenceClassification
        pipeline.model = classifier.from_pretrained(source, dtype=dtype)
        pipeline.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return pipeline.eval()


def _eagerly(pipeline):
    import torch

    return torch.inference_mode()(lambda inputs: pipeline(*map(torch.tensor, inputs.values())))


class Stock:
    """A stock export, or an `eager` pipeline, on `streams` streams that share `cores`."""

    def __init__(self, folder: Path, library, precision, streams, cores=CORES, eager=None):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._pool = ThreadPoolExecutor(streams)
        graph = str(folder / STOCK_GRAPH)
        if eager:
            self._run = _eagerly(eager)
        elif library == "onnxruntime":
            self._run = on_onnxruntime(graph, cores // streams)
        else:
            self._run = on_openvino(graph, precision, streams, cores)

    def padded_batch(self, encodings: list) -> np.ndarray:
        ids, mask, types = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
        for row, encoding in enumerate(encodings):
            real = row, slice(len(encoding))
            ids[real], mask[real], types[real] = encoding.ids, 1, encoding.type_ids
        return self._run(dict(zip(_INPUTS, (ids, mask, types), strict=True)))

    def sorted_by_length(self, texts: list, batch: int) -> np.ndarray:
        encodings = self.tokenizer.encode_batch_fast(texts)
        order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
        batches = [
            [encodings[i] for i in order[at : at + batch]] for at in range(0, len(order), batch)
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
        task, items = request.get("task", "embed"), request["items"]
        if "query" in request:
            items = [(request["query"], text) for text in items]
        if not (folder / "tokenizer.json").exists():
            export_stock(source, task, folder)
        if library == "sentence-transformers":
            run = partial(_pipeline(source, task, precision).model.encode, batch_size=batch)
        else:
            eager = _pipeline(source, task, precision) if library == "transformers" else None
            model = stock(folder, library, precision, request["streams"], eager=eager)
            run = partial(model.sorted_by_length, batch=batch)
        start = time.perf_counter()
        answers = run(items)
        seconds = time.perf_counter() - start
        np.save(folder / "answers.npy", answers)
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
