"""wide.py's OCR, image and language models."""

import json
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import generate
import generate_peers
import limits
import ocr
import servers
import tensor
from interfaces import Way, as_file
from peers import CORES
from race import PRECISIONS, Course
from slipway_build import source
from wide_rows import Bench, Load, Subject, grid, python

_WEIGHT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1}
# Multiply-adds of an image, as their papers give them.
_PRODUCTS = {"resnet": 4.1e9, "mobilenet": 0.219e9}


def _pages(bench: Bench) -> Iterator[Load]:
    def row(lines) -> str:
        return json.dumps([(line["text"], line["box"]) for line in lines])

    way = Way(
        lambda client, names: client.ocr(bench.model, [bench.work / name for name in names]),
        lambda pages: [row(map(vars, page.lines)) for page in pages],
        lambda names, folder: ["ocr", bench.model, *(bench.work / name for name in names)],
        lambda records: [row(record["lines"]) for record in records],
    )
    pictures = ocr.Pictures(python("peers"), bench.work, bench.opened)
    for kind, count, title in (
        ("documents", 2, "2 full pages"),
        ("photos", 6, "6 photos"),
        ("crops", 48, "48 tiny crops"),
    ):
        label, options = pictures.tuned(kind, count)
        peers = {f"RapidOCR, {label}": pictures.rapid(CORES, options)}
        yield Load(title, way, pictures.course(kind, count), count, 1, peers, is_headline=count < 9)


def _image_source(model: str, work: Path) -> list:
    if not (kept := work / "sources.json").exists():
        kept.write_text(json.dumps([*map(str, tensor.prepare(model, python("peers"), work))]))
    return [json.loads(kept.read_text())[0], "--samples", work / "samples.npy"]


def _images(model: str, count: int, bench: Bench) -> Iterator[Load]:
    def command(items: list, folder: Path) -> list:
        np.save(folder / "x.npy", images[items])
        return ["infer", bench.model, folder / "x.npy"]

    def first(outputs: dict) -> list:
        return next(iter(outputs.values()))

    def errors(items: list, found: np.ndarray) -> np.ndarray:
        wanted = exact(items)[0]
        return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)

    def draw(size: int, seed: int) -> list:
        return random.Random(seed).sample(range(len(images)), size)

    def least(precision: str, items: list) -> float:
        return 2 * _PRODUCTS[model] * len(items) / limits.flops(precision)

    images = np.load(bench.work / "images.npy")
    graph = json.loads((bench.work / "sources.json").read_text())[1]
    way = Way(
        lambda client, items: client.infer(bench.model, {"x": images[items]}),
        first,
        command,
        lambda records: first(records[0]),
    )
    peer = bench.peer("tensor_peers.py", graph)
    (exact,) = grid(peer, "onnxruntime", ["f32"], [1], [8]).values()
    for title, size, callers in (("4 callers, 8 images each", 8, 4), ("One image at a time", 1, 1)):
        batches, streams = {1, size}, {1, min(callers, CORES)}
        peers = grid(peer, "onnxruntime", ["f32"], [1], batches)
        peers |= grid(peer, "openvino", PRECISIONS, streams, batches)
        course = Course(partial(draw, count // (2 - (size > 1))), errors, "images", "")
        yield Load(title, way, course, size, callers, peers, 0.01, least, is_headline=size > 1)


def _prompts(bench: Bench) -> Iterator[Load]:
    def options(item: dict) -> dict:
        return {"max_tokens": item["count"], "temperature": 0, "ignore_eos": True}

    def command(items: list, folder: Path) -> list:
        flags = ["--raw", "--ignore-eos", "--temperature=0", f"--max-tokens={items[0]['count']}"]
        return ["generate", bench.model, *flags, *as_file([item["text"] for item in items], folder)]

    def draw(count: int, tokens: int, written: int, seed: int) -> list:
        rng = random.Random(f"{count} {tokens} {seed}")
        return [workloads.distinct(rng, tokens, written) for _ in range(count)]

    def least(precision: str, items: list) -> float:
        """Prompts at the products' limit; then each step at that or the memory's, if slower."""
        flops, attention = (
            limits.flops(precision),
            2 * config.num_hidden_layers * config.hidden_size,
        )
        prompts = sum(len(i["ids"]) * (2 * layers + attention * len(i["ids"])) for i in items)
        reading = weights * _WEIGHT_BYTES[precision] / limits.bandwidth()
        return prompts / flops + items[0]["count"] * max(reading, 2 * weights * len(items) / flops)

    folder = source.resolve(generate.MODEL, None, bench.work).folder
    workloads, config = generate.Workloads(folder), transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    weights, layers = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
    way = Way(
        lambda client, items: client.generate(bench.model, items[0]["text"], **options(items[0])),
        lambda completion: [[np.nan, np.nan, *completion.token_ids]],
        command,
        lambda records: [[np.nan, np.nan, *record["token_ids"]] for record in records],
    )
    for title, count, tokens, written in (
        ("8 prompts of 128 tokens, 32 out", 8, 128, 32),
        ("A prompt of 128 tokens, 64 out", 1, 128, 64),
        ("A prompt of 2,000 tokens, 32 out", 1, 2000, 32),
    ):
        with (step := Bench(bench.work)).opened:
            peer = step.peer("generate_peers.py", folder, "generators")
            peers = generate.peers(peer, count, shares=False)
            del peers["transformers"]  # several times slower than any of the others
            if "bf16" not in PRECISIONS:
                del peers["openvino-genai, bf16 hint"]
            peers["llama.cpp"](draw(1, 8, 2, 0))  # which writes the file that its server reads
            if program := shutil.which("llama-server"):
                file, context = bench.work / "model.gguf", generate_peers.CONTEXT
                url = step.opened.enter_context(servers.llama_server(program, file, count, context))
                peers["llama.cpp's server"] = servers.completions(url, count)
            course = Course(partial(draw, count, tokens, written), workloads.errors, "tokens", "")
            course = replace(course, size=lambda items: sum(item["count"] for item in items))
            yield Load(title, way, course, 1, count, peers, np.inf, least, True, count > 1)


SUBJECTS = {
    "ocr": Subject("`ocr`: PP-OCRv6 small", lambda work: ocr.parts(python("peers")), _pages),
    "generate": Subject("`generate`: SmolLM2-135M", lambda work: [generate.MODEL], _prompts),
    "resnet": Subject(
        "`tensor`: ResNet-50", partial(_image_source, "resnet"), partial(_images, "resnet", 32)
    ),
    "mobilenet": Subject(
        "`tensor`: MobileNetV3, random weights",
        partial(_image_source, "mobilenet"),
        partial(_images, "mobilenet", 128),
    ),
}
