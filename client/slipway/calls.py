"""Turns a call's arguments into requests, and their responses into its result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slipway import schema, wire
from slipway.errors import InvalidRequest
from slipway.quoting import shown
from slipway.results import Decision, Ranked
from slipway.wire import Floats, Option, Request, Tensors

Arrays = dict[str, NDArray[Any]]

# A request is about 4,000 tokens: enough for the server to pack well, and little enough that one
# caller's requests in flight take a small share of its queue.
_ITEMS_PER_REQUEST = 256
_BYTES_PER_REQUEST = 16 << 10
# Past this size a text is truncated or refused, so it is no more work than one of this size.
_LONG_TEXT_BYTES = 2 << 10
# An NLI model reads each text once for every label, beside a hypothesis of about this size.
_HYPOTHESIS_BYTES = 32
IN_FLIGHT = 4


@dataclass(frozen=True)
class Call[T]:
    model: str
    task: str
    requests: Sequence[Request]
    merge: Callable[[Sequence[Tensors]], T]
    # The requests that those responses show to be needed too. `merge` gets all responses.
    follow_up: Callable[[Sequence[Tensors]], Sequence[Request]] = lambda responses: ()
    # How many times the client's timeout a stream may take.
    patience: float = 1

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model or not self.model.isprintable():
            raise InvalidRequest(f"model is {shown(self.model)}; it must be a model's name.")
        for request in self.requests[:1]:
            if wire.ACTIVITY not in request.options:
                wire.check_options(self.task, request.options)


def embed(model: str, texts: Iterable[str], truncate: bool, prompt: str | None) -> Call[Floats]:
    options: dict[str, Option] = {"truncate": truncate}
    if prompt is not None:
        wire.encode_text("prompt", prompt)
        options["prompt"] = prompt

    def merge(responses: Sequence[Tensors]) -> Floats:
        return np.concatenate([response["embeddings"] for response in responses])

    return Call(model, "embed", _requests("texts", texts, options), merge)


def rerank(model: str, query: str, documents: Iterable[str], truncate: bool) -> Call[list[Ranked]]:
    def merge(responses: Sequence[Tensors]) -> list[Ranked]:
        scores = np.concatenate([response["scores"] for response in responses])
        return [Ranked(int(i), float(scores[i])) for i in np.argsort(-scores, kind="stable")]

    def work(size: int) -> int:
        return min(size + len(shared["query"]), _LONG_TEXT_BYTES)

    shared = {"query": wire.encode_text("query", query)}
    requests = _requests("documents", documents, {"truncate": truncate}, shared, work)
    return Call(model, "rerank", requests, merge)


def classify(model: str, texts: Iterable[str], truncate: bool) -> Call[list[Decision]]:
    def merge(responses: Sequence[Tensors]) -> list[Decision]:
        return [decision for response in responses for decision in _decisions(response)]

    return Call(model, "classify", _requests("texts", texts, {"truncate": truncate}), merge)


def decide(
    model: str, texts: Iterable[str], tasks: schema.Tasks, truncate: bool
) -> Call[list[dict[str, Decision]]]:
    def merge(responses: Sequence[Tensors]) -> list[dict[str, Decision]]:
        return [
            dict(_answers(questions, row.tolist(), chosen.tolist()))
            for response in responses
            for row, chosen in zip(response["probabilities"], response["chosen"], strict=True)
        ]

    def work(size: int) -> int:
        """At most, for either kind of model: GLiNER2 reads all the tasks beside each text."""
        return labels * (size + _HYPOTHESIS_BYTES) + len(shared["tasks"])

    questions = schema.parse(tasks)
    shared, labels = {"tasks": schema.to_json(questions)}, schema.label_count(questions)
    requests = _requests("texts", texts, {"truncate": truncate}, shared, work)
    return Call(model, "decide", requests, merge)


def infer(model: str, inputs: Mapping[str, ArrayLike]) -> Call[Arrays]:
    def merge(responses: Sequence[Tensors]) -> Arrays:
        return {name: array.copy() for name, array in responses[0].items()}  # to be writable

    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise InvalidRequest(
            f"inputs is of type {type(inputs).__name__}; pass a dict of arrays by input name."
        )
    arrays = {name: _array(name, value) for name, value in inputs.items()}
    if (size := sum(array.nbytes for array in arrays.values())) > wire.MAX_TENSOR_BYTES:
        raise InvalidRequest(
            f"inputs come to {size:,} bytes; the limit is {wire.MAX_TENSOR_BYTES:,} a request."
        )
    return Call(model, "tensor", [Request(arrays)], merge)


def _array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.atleast_1d(np.asarray(value))  # Triton has no scalars
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidRequest(f"Input {name!r} is not an array: {error}") from None
    native = array.dtype.newbyteorder("=")
    if native not in wire.DTYPES.values():
        raise InvalidRequest(f"Input {name!r} is {array.dtype}; it must hold numbers or booleans.")
    return np.asarray(array, native)


def _decisions(response: Tensors) -> Iterator[Decision]:
    labels = [label.decode() for label in response["labels"]]
    for row, chosen in zip(response["probabilities"], response["chosen"], strict=True):
        order = np.argsort(-row, kind="stable")
        yield Decision(
            label=labels[order[0]],
            labels=[labels[i] for i in order if chosen[i]],
            scores=dict(zip(labels, row.tolist(), strict=True)),
        )


def _answers(
    questions: Sequence[schema.Question], row: list[float], chosen: list[bool]
) -> Iterator[tuple[str, Decision]]:
    probabilities, applies = iter(row), iter(chosen)
    for question in questions:
        scores = {label: next(probabilities) for label in question.labels}
        labels = [label for label in question.labels if next(applies)]
        if question.top_k:
            labels.sort(key=lambda label: -scores[label])
        yield question.name, Decision(max(scores, key=scores.__getitem__), labels, scores)


def check_list(name: str, items: object, of: str) -> None:
    if isinstance(items, str | bytes | Set | Mapping) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{name} is of type {type(items).__name__}; pass a list of {of}.")


def _requests(
    name: str,
    texts: Iterable[str],
    options: Mapping[str, Option],
    shared: Mapping[str, bytes] = {},
    work: Callable[[int], int] = lambda size: size,
) -> list[Request]:
    """Split `texts` over requests, at least one. Each carries `shared` too.

    `work` is how many bytes the model reads for a text of so many.
    """
    check_list(name, texts, "strings")
    items = [wire.encode_text(f"{name}[{index}]", text) for index, text in enumerate(texts)]
    shared_inputs = {key: wire.bytes_tensor([text]) for key, text in shared.items()}
    shared_bytes = sum(map(len, shared.values()))
    return [
        Request(
            {**shared_inputs, name: wire.bytes_tensor(items[start:stop])},
            {**options, "first_index": start} if start else options,
        )
        for start, stop in _spans([len(item) for item in items], shared_bytes, work)
    ]


def _spans(
    sizes: Sequence[int], shared_bytes: int, work: Callable[[int], int]
) -> Iterator[tuple[int, int]]:
    start = load = total = 0
    for index, size in enumerate(sizes):
        if (
            index - start == _ITEMS_PER_REQUEST
            or load >= _BYTES_PER_REQUEST
            or total + size + shared_bytes > wire.MAX_REQUEST_BYTES
        ):
            yield start, index
            start, load, total = index, 0, 0
        load += work(min(size, _LONG_TEXT_BYTES))
        total += size + shared_bytes
    yield start, len(sizes)
