"""The `gliner2` package, and stock exports of its model. Runs in the peers' environment.

Reads one JSON request a line, and answers each with the seconds that the decisions took.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path

import gliner2
import numpy as np
import torch
from gliner2.processor import SchemaTransformer

from decide_source import ROUTING, schema_of
from peers import CORES, STOCK_GRAPH, on_onnxruntime, on_openvino

MOST_LABELS = 30
# Concurrent callers. A peer may sort this many waiting requests by length, to batch them.
CALLERS = 16


@cache
def _package(source: str, precision: str, device: str = "cpu"):
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[precision]
    return gliner2.AutoExtractor.from_pretrained(source).eval().to(device, dtype)


def _every_label(tasks: dict) -> gliner2.Schema:
    """The same prompt and arithmetic, with no label left out of the result."""
    schema = schema_of(tasks)
    for task in schema.schema["classifications"]:
        activation = "sigmoid" if task["multi_label"] else "softmax"
        task.update(class_act=activation, multi_label=True, cls_threshold=0)
    return schema


class Package:
    def __init__(self, source: str, precision: str, device: str = "cpu") -> None:
        self._model = _package(source, precision, device)

    def __call__(self, requests: list) -> list:
        texts, schemas = [text for text, _ in requests], [_every_label(t) for _, t in requests]
        results = self._model.batch_extract(texts, schemas, len(texts), format_results=False)
        return [[p for task in result.values() for _, p in task] for result in results]


def export_stock(source: str, folder: Path) -> None:
    """The encoder and the classifier, as PyTorch exports them."""
    model = _package(source, "f32")

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.classifier = model.encoder, model.classifier

        def forward(self, input_ids, attention_mask, marker_positions):
            states = self.encoder(input_ids, attention_mask).last_hidden_state
            places = marker_positions[..., None].expand(-1, -1, states.shape[-1])
            return self.classifier(states.gather(1, places))[..., 0]

    batch = model.processor.collate_fn_inference(
        [(text, schema_of(ROUTING)) for text in ("one two three four", "five")]
    )
    torch.onnx.export(
        Classifier().eval(),
        (batch.input_ids, batch.attention_mask, batch.cls_marker_indices),
        folder / STOCK_GRAPH,
        dynamic_shapes=[{0: "batch", 1: axis} for axis in ("length", "length", "labels")],
        opset_version=18,
        verbose=False,
    )


class Stock:
    def __init__(self, source: str, folder: Path, library: str, precision: str, streams: int):
        self._prompts, graph = SchemaTransformer(source), str(folder / STOCK_GRAPH)
        if library == "onnxruntime":
            self._run = on_onnxruntime(graph, CORES // streams)
        else:
            self._run = on_openvino(graph, precision, streams, CORES)

    def __call__(self, requests: list) -> list:
        schemas = [(text, schema_of(tasks).build()) for text, tasks in requests]
        batch = self._prompts.collate_fn_inference(schemas)
        inputs = {
            "input_ids": batch.input_ids.numpy(),
            "attention_mask": batch.attention_mask.numpy(),
            "marker_positions": batch.cls_marker_indices.numpy(),
        }
        answers = []
        for logits, (_, schema) in zip(self._run(inputs), schemas, strict=True):
            answers.append([])
            for task in schema["classifications"]:
                odds = np.exp(logits[len(answers[-1]) :][: len(task["labels"])])
                answers[-1] += list(odds / (1 + odds if task["multi_label"] else odds.sum()))
        return answers


def as_rows(answers: list) -> np.ndarray:
    return np.array([np.pad(answer, (0, MOST_LABELS - len(answer))) for answer in answers])


def main() -> None:
    source, folder = sys.argv[1], Path(sys.argv[2])
    replies, sys.stdout = sys.stdout, sys.stderr
    package, stock, pool = cache(Package), lru_cache(3)(Stock), cache(ThreadPoolExecutor)
    prompts = SchemaTransformer(source)
    for line in sys.stdin:
        asked = json.loads(line)
        library, precision, streams = asked["library"], asked["precision"], asked["streams"]
        items, size = asked["items"], asked["batch"]
        if not (folder / STOCK_GRAPH).exists():
            export_stock(source, folder)
        if library == "gliner2":
            run = package(source, precision)
        else:
            run = stock(source, folder, library, precision, streams)
        lengths = [len(prompts.transform_record(t, schema_of(s)).input_ids) for t, s in items]
        order = sorted(range(len(items)), key=lambda index: (index // CALLERS, -lengths[index]))
        batches = [[items[i] for i in order[at : at + size]] for at in range(0, len(items), size)]
        start = time.perf_counter()
        answers = [answer for batch in pool(streams).map(run, batches) for answer in batch]
        seconds = time.perf_counter() - start
        np.save(folder / "answers.npy", as_rows(answers)[np.argsort(order)])
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main()
