"""wide.py's text encoders. Only MiniLM on paragraphs is a load that Slipway was tuned on."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

import corpus
import decide_source
import limits
import servers
from decide_peers import as_rows
from interfaces import Way, as_file, embedding, text_way
from peers import CORES
from race import PRECISIONS, Course
from slipway_build import source, tasks
from wide_rows import ENVIRONMENTS, Bench, Load, Subject, grid

QUERY = "What happens when an exception is raised inside a generator?"
_LABELS = (
    "assertions assignment attributes booleans calls classes comparisons coroutines debugging "
    "decorators dictionaries exceptions formatting functions generators imports integers lambdas "
    "lists loops modules names operators patterns scopes sets slices strings tuples types"
)
TOPICS = {"topic": _LABELS.split()}
_PARAGRAPHS = corpus.paragraphs()
_INFINITY = ENVIRONMENTS / "infinity" / "bin"


def _by_index(pairs) -> list:
    return [[score] for _, score in sorted(pairs)]


def _scores(decisions) -> list:
    return [[*decision.scores.values()] for decision in decisions]


def _classifying(model: str) -> Way:
    return text_way("classify", model, _scores, lambda record: [*record["scores"].values()])


def _ranking(model: str) -> Way:
    return Way(
        lambda client, texts: client.rerank(model, QUERY, texts, truncate=True),
        lambda ranking: _by_index((ranked.index, ranked.score) for ranked in ranking),
        lambda texts, folder: ["rerank", model, QUERY, "--truncate", *as_file(texts, folder)],
        lambda records: _by_index((record["index"], record["score"]) for record in records),
    )


def _deciding(model: str) -> Way:
    task = f"--task=topic={','.join(TOPICS['topic'])}"
    return Way(
        lambda client, texts: client.decide(model, texts, TOPICS),
        lambda answers: as_rows(_scores(answer["topic"] for answer in answers)),
        lambda texts, folder: ["decide", model, task, *as_file(texts, folder)],
        lambda records: as_rows([[*r["tasks"]["topic"]["scores"].values()] for r in records]),
    )


def paragraphs(count: int, seed: int) -> list[str]:
    """Out of three times as many, since the reference is slow."""
    return random.Random(seed).sample(corpus.draw(min(3 * count, len(_PARAGRAPHS)), 0), count)


def phrases(count: int, seed: int) -> list[str]:
    return [" ".join(text.split()[: 1 + len(text) % 5]) for text in paragraphs(count, seed)]


def maximal(count: int, seed: int) -> list[str]:
    """Each a little past 512 tokens."""
    chosen = random.Random(seed).sample(range(2 * count), count)
    return [" ".join(" ".join(corpus.draw(80, n)).split()[:480]) for n in chosen]


def _errors(task: str, reference: Callable) -> Callable:
    def errors(texts: list, found: np.ndarray) -> np.ndarray:
        if new := sorted({*texts} - known.keys()):
            known.update(zip(new, reference(new)[0], strict=True))
        wanted, found = np.array([known[text] for text in texts], float), found.astype(float)
        if task == "embed":
            lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(found, axis=1)
            return 1 - (wanted * found).sum(1) / lengths
        if task == "rerank":  # from logits to probabilities
            wanted, found = np.tanh(wanted / 2) / 2, np.tanh(found / 2) / 2
        return abs(wanted - found).max(1)

    known: dict[str, np.ndarray] = {}
    return errors


def _least_seconds(config, lengths: Callable[[list], list[int]]) -> Callable:
    """Of the source model's dense and attention products, on real tokens alone."""

    def seconds(precision: str, texts: list) -> float:
        attention = 2 * config.num_hidden_layers * config.hidden_size
        return sum(2 * n * (weights + attention * n) for n in lengths(texts)) / limits.flops(
            precision
        )

    with torch.device("meta"):
        weights = transformers.AutoModel.from_config(config).num_parameters(exclude_embeddings=True)
    return seconds


def _encoder(hub_id: str, task: str, *rows: tuple, with_infinity: bool = False) -> Subject:
    """A row is a title, a draw, the texts of a round and of a call, and the callers."""

    def loads(bench: Bench) -> Iterator[Load]:
        folder = source.resolve(hub_id, None, bench.work).folder
        way = {"embed": embedding, "classify": _classifying, "rerank": _ranking}[task](bench.model)
        fixed = {"task": task, "query": QUERY} if task == "rerank" else {"task": task}
        library = "sentence-transformers" if task == "embed" else "transformers"
        libraries = {
            n: bench.peer("peers.py", folder) for n in (library, "onnxruntime", "openvino")
        }

        def settings(name: str, *choices) -> dict:
            return grid(libraries[name], name, *choices, **fixed)

        (reference,) = settings(library, ["f32"], [1], [8]).values()
        errors = _errors(task, reference)
        reference(["This has it export the stock graph."])
        tokenizer = Tokenizer.from_file(str(bench.work / "tokenizer.json"))

        def lengths(texts: list) -> list[int]:
            items = [(QUERY, text) for text in texts] if task == "rerank" else texts
            return list(map(len, tokenizer.encode_batch_fast(items)))

        least = _least_seconds(transformers.AutoConfig.from_pretrained(folder), lengths)
        urls = {
            f"Infinity {engine}, batch {batch}": bench.opened.enter_context(
                servers.infinity(_INFINITY, folder, bench.work, engine, batch)
            )
            for engine, batch in (("torch", 16), ("optimum", 8))
            if with_infinity and _INFINITY.exists()
        }
        for number, (title, draw, count, size, callers) in enumerate(rows):
            batches = (
                [1] if size == 1 else {maximal: [1, 2], phrases: [32, 128]}.get(draw, [1, 4, 16])
            )
            streams = [CORES] if size * callers > 1 else [1]
            peers = {
                **settings(library, PRECISIONS[-1:], [1], batches[-1:]),
                **settings("onnxruntime", ["f32"], streams, batches),
                **settings("openvino", PRECISIONS, streams, batches),
            }
            served = {name: servers.embeddings(url, size, callers) for name, url in urls.items()}
            # A library takes no requests, so it cannot stand in for a server of many callers.
            peers = served if callers > 1 and served else peers | served
            course = Course(partial(draw, count), errors, "texts", "")
            limit = tasks.get(task).LIMIT
            yield Load(
                title, way, course, size, callers, peers, limit, least, is_headline=not number
            )

    return Subject(f"`{task}`: {hub_id.partition('/')[2]}", lambda work: [hub_id], loads)


def _write_gliner(work: Path) -> list:
    if not (work / "checkpoint").exists():
        decide_source.write(work / "checkpoint")
    return [work / "checkpoint"]


def _decisions(bench: Bench) -> Iterator[Load]:
    def asking(run: Callable) -> Callable:
        return lambda texts: run([[text, TOPICS] for text in texts])

    def settings(library: str, *choices) -> dict:
        found = grid(bench.peer("decide_peers.py", folder), library, *choices)
        return {name: asking(run) for name, run in found.items()}

    def lengths(texts: list) -> list[int]:
        return [requests.tokens(text, TOPICS) for text in texts]

    requests = decide_source.Requests(folder := bench.work / "checkpoint")
    (reference,) = settings("gliner2", ["f32"], [1], [1]).values()
    config = transformers.AutoConfig.from_pretrained(folder / "encoder_config")
    course = Course(partial(paragraphs, 4), _errors("decide", reference), "texts", "")
    peers = settings("openvino", PRECISIONS, {1, CORES}, [1])
    limit, least = tasks.get("decide").LIMIT, _least_seconds(config, lengths)
    title, way = "4 paragraphs, 30 labels", _deciding(bench.model)
    yield Load(title, way, course, 4, 1, peers, limit, least, is_headline=True)


def _bulk(count: int, noun: str = "paragraphs", draw: Callable = paragraphs) -> tuple:
    return f"{count:,} {noun}", draw, count, count, 1


SUBJECTS = {
    "minilm": _encoder(
        "sentence-transformers/all-MiniLM-L6-v2",
        "embed",
        _bulk(170),
        _bulk(1700),
        ("32 callers, a paragraph each", paragraphs, 170, 1, 32),
        with_infinity=True,
    ),
    "e5": _encoder(
        "intfloat/e5-small-v2",
        "embed",
        _bulk(100),
        _bulk(500, "phrases of 1 to 5 words", phrases),
        _bulk(8, "texts of 512 tokens", maximal),
        ("One phrase at a time", phrases, 60, 1, 1),
        ("One paragraph at a time", paragraphs, 40, 1, 1),
    ),
    "multilingual": _encoder(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "embed", _bulk(100)
    ),
    "mpnet": _encoder("sentence-transformers/all-mpnet-base-v2", "embed", _bulk(32)),
    "rerank": _encoder(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "rerank",
        _bulk(100, "documents"),
        _bulk(10, "documents"),
    ),
    "classify": _encoder(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify", _bulk(64)
    ),
    "decide": Subject(
        "`decide`: GLiNER2.5-Decide's size, random weights", _write_gliner, _decisions
    ),
}
