"""The wire contract: each task's tensors, options and limits. See docs/wire.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.errors import InvalidRequest
from slipway.quoting import shown

Floats = NDArray[np.float32]
# A BYTES tensor is an object array of `bytes`, as in Triton's own libraries.
Tensors = Mapping[str, NDArray[Any]]
Option = bool | int | str

MAX_ITEMS = 1024
MAX_TEXT_BYTES = 1 << 20
MAX_REQUEST_BYTES = 4 << 20
# Of a `tensor` request. gRPC itself stops at twice this.
MAX_TENSOR_BYTES = 1 << 30
# Of an `ocr` request.
MAX_FILE_BYTES = 128 << 20
MAX_PAGES = 64
MAX_PAGES_IN_A_FILE = 5000
MAX_PAGE_PIXELS = 64_000_000
# OpenCV's warps count in 16 bits.
MAX_PAGE_SIDE = 32_000

# Triton's names for the types that a `tensor` model may use.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

# Triton uses UNAVAILABLE both for a full queue and for a server that is not ready. These are its
# own words for the first; the backend's queue uses them too, so callers look for one phrase.
QUEUE_FULL = "Exceeds maximum queue size"
# Begins a refusal by a model that streams, since an error in a stream has no status.
INVALID = "Invalid request: "
# A request with this option does no work. It is refused with this word, and then the model's
# `Activity` as JSON.
ACTIVITY = "slipway_activity"
# Keys of `parameters` in config.pbtxt.
DESCRIPTION_KEYS = ("task", "engine", "precision", "source")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Contract:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # None if the task checks them itself.
    options: Mapping[str, type[Option]] | None
    # Whether a request may have several responses. Every tensor is then optional.
    streams: bool = False


@dataclass(frozen=True)
class Request:
    inputs: Tensors
    options: Mapping[str, Option] = field(default_factory=dict)


@dataclass(frozen=True)
class Activity:
    """What a model has done in the last ten seconds. A mean of nothing is None."""

    answered_per_second: float
    overloaded_per_second: float
    # Of sound requests.
    failed_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    # The mean wait before a request's first run.
    queue_seconds: float | None
    # The share of the queue in use now. Requests are refused at 1.
    queue_fill: float
    # The mean share of its budget that a run used.
    batch_fill: float | None
    # The share of the key-value cache in use now, if the model has one.
    cache_fill: float | None


_TEXTS = TensorSpec("texts", "BYTES", (-1,))
_TEXT_OPTIONS: dict[str, type[Option]] = {"truncate": bool, "first_index": int}

CONTRACTS = {
    "embed": Contract(
        inputs=(_TEXTS,),
        outputs=(TensorSpec("embeddings", "FP32", (-1, -1)),),
        options={**_TEXT_OPTIONS, "prompt": str},
    ),
    "rerank": Contract(
        inputs=(TensorSpec("query", "BYTES", (1,)), TensorSpec("documents", "BYTES", (-1,))),
        outputs=(TensorSpec("scores", "FP32", (-1,)),),
        options=_TEXT_OPTIONS,
    ),
    "classify": Contract(
        inputs=(_TEXTS,),
        outputs=(
            TensorSpec("labels", "BYTES", (-1,)),
            TensorSpec("probabilities", "FP32", (-1, -1)),
            TensorSpec("chosen", "BOOL", (-1, -1)),
        ),
        options=_TEXT_OPTIONS,
    ),
    "decide": Contract(
        inputs=(_TEXTS, TensorSpec("tasks", "BYTES", (1,))),
        outputs=(
            TensorSpec("probabilities", "FP32", (-1, -1)),
            TensorSpec("chosen", "BOOL", (-1, -1)),
        ),
        options=_TEXT_OPTIONS,
    ),
    "ocr": Contract(
        inputs=(TensorSpec("images", "BYTES", (-1,)),),
        outputs=(
            # The file's index, the page's number, the file's pages, width, height, rotation, lines.
            TensorSpec("pages", "INT32", (-1, 7)),
            TensorSpec("texts", "BYTES", (-1,)),
            TensorSpec("scores", "FP32", (-1,)),
            TensorSpec("boxes", "INT32", (-1, 4, 2)),
        ),
        options={"first_index": int, "first_page": int, "max_pages": int},
    ),
    # The first four inputs and outputs are those of Triton's vLLM backend.
    "generate": Contract(
        inputs=(
            TensorSpec("text_input", "BYTES", (1,)),
            TensorSpec("stream", "BOOL", (1,)),
            TensorSpec("sampling_parameters", "BYTES", (1,)),
            TensorSpec("exclude_input_in_output", "BOOL", (1,)),
            TensorSpec("messages", "BYTES", (1,)),
            TensorSpec("logprobs_of_last", "INT32", (1,)),
        ),
        outputs=(
            TensorSpec("text_output", "BYTES", (-1,)),
            TensorSpec("finish_reason", "BYTES", (-1,)),
            TensorSpec("num_input_tokens", "UINT32", (1,)),
            TensorSpec("num_output_tokens", "UINT32", (-1,)),
            TensorSpec("token_ids", "INT32", (-1,)),
            TensorSpec("logprobs", "FP32", (-1, -1)),
        ),
        options=None,
        streams=True,
    ),
    "music": Contract(
        inputs=(
            TensorSpec("lyrics", "BYTES", (1,)),
            TensorSpec("tags", "BYTES", (1,)),
            TensorSpec("options", "BYTES", (1,)),
            TensorSpec("stream", "BOOL", (1,)),
            TensorSpec("codes", "INT32", (-1, -1)),
        ),
        outputs=(
            TensorSpec("audio", "FP32", (2, -1)),
            TensorSpec("codes", "INT32", (-1, -1)),
            TensorSpec("sample_rate", "INT32", (1,)),
            TensorSpec("seed", "UINT32", (1,)),
            TensorSpec("finish_reason", "BYTES", (1,)),
            TensorSpec("trace", "FP32", (-1, -1, -1)),
        ),
        options={},
        streams=True,
    ),
    # Its tensors are the model's own (see signature).
    "tensor": Contract(inputs=(), outputs=(), options={}),
}


def method(task: str) -> str:
    """The name of the client's method for a task."""
    return "infer" if task == "tensor" else task


def bytes_tensor(items: list[bytes]) -> NDArray[np.object_]:
    # Not numpy's own bytes type, which drops trailing NULs.
    return np.array(items, dtype=object)


def check_options(task: str, options: Mapping[str, object]) -> None:
    if (known := CONTRACTS[task].options) is None:
        return
    for name, value in options.items():
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise InvalidRequest(f"Unknown option {shown(name)}; {task} takes {takes}.")
        if type(value) is not known[name]:
            raise InvalidRequest(
                f"Option {name} is {shown(value)}; it must be of type {known[name].__name__}."
            )


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if type(value) is not int or not 1 <= value < 1 << 31:
            raise InvalidRequest(f"{name} is {shown(value)}; it must be a whole number from 1.")


def check_text_size(subject: str, text: bytes) -> None:
    if len(text) > MAX_TEXT_BYTES:
        raise InvalidRequest(
            f"{subject} has {len(text):,} bytes; the limit is {MAX_TEXT_BYTES:,}, "
            "even with truncation. Shorten it."
        )


def decode_text(subject: str, content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InvalidRequest(f"{subject} is not valid UTF-8.") from None


def encode_text(subject: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise InvalidRequest(f"{subject} is of type {type(text).__name__}; it must be a string.")
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{subject} is not valid UTF-8: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}."
        ) from None
    check_text_size(subject, encoded)
    return encoded
