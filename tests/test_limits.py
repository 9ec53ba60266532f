"""Each limit of docs/wire.md, through a stock client on a real server."""

import io
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image
from tritonclient.utils import np_to_triton_dtype

MIB = 1 << 20
DEEP, TOO_DEEP = [b"[" * 60_000], "nests over 32 levels deep"
A = [b"a"]


def written(value):
    return [json.dumps(value).encode()]


def blank_image():
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def refusal(address, model, inputs):
    tensors, errors = [], queue.Queue()
    for name, value in inputs.items():
        array = np.array(value, object) if isinstance(value, list) else value
        tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        tensors.append(tensor.set_data_from_numpy(array))
    with triton.InferenceServerClient(address) as stock:
        stock.start_stream(lambda result, error: errors.put(error))
        stock.async_stream_infer(model, tensors)
        return str(errors.get(timeout=120))


CASES = [
    ("classify", {"texts": A * 1025}, "1,025 items; the limit is 1,024"),
    ("classify", {"texts": [b"a" * 9 * MIB]}, "The texts come to 9,437,184 bytes"),
    ("rerank", {"query": [b"a" * (MIB + 1)], "documents": A}, "query has 1,048,577 bytes"),
    ("rerank", {"query": [b"a" * MIB], "documents": A * 4}, "the limit is 4,194,304"),
    ("decide", {"texts": A, "tasks": DEEP}, f"tasks {TOO_DEEP}"),
    ("decide", {"texts": A, "tasks": [b" " * MIB]}, "over 262,144 bytes of JSON"),
    ("decide", {"texts": A, "tasks": written({n: ["a"] for n in range(257)})}, "257 tasks"),
    ("generate", {"text_input": [b"a" * (MIB + 1)]}, "text_input has 1,048,577 bytes"),
    ("generate", {"messages": DEEP}, f"messages {TOO_DEEP}"),
    ("generate", {"messages": written([{}] * 1025)}, "1 to 1,024 messages"),
    ("generate", {"text_input": A, "sampling_parameters": DEEP}, TOO_DEEP),
    ("generate", {"text_input": A, "sampling_parameters": [b" " * MIB]}, "over 65,536 bytes"),
    (
        "generate",
        {"text_input": A, "sampling_parameters": written({"max_tokens": 10**400})},
        "it must be a whole number",
    ),
    ("ocr", {"images": [blank_image()] * 65}, "over 64 pages, the limit"),
    ("ocr", {"images": [bytes(MIB)] * 129}, "135,266,304 bytes; the limit is 134,217,728"),
    ("music", {"lyrics": [b"a" * (MIB + 1)]}, "lyrics has 1,048,577 bytes"),
    ("music", {"tags": A, "options": DEEP}, f"options {TOO_DEEP}"),
    ("music", {"tags": A, "options": [b" " * MIB]}, "over 65,536 bytes"),
    ("music", {"codes": np.zeros((8, 8193), np.int32)}, "8,193 frames; the limit is 8,192"),
]


@pytest.mark.parametrize(
    ("model", "inputs", "message"), CASES, ids=[f"{case[0]}-{case[2]}" for case in CASES]
)
def test_a_request_past_a_limit_is_refused_by_name(server, model, inputs, message):
    assert message in refusal(server.address, model, inputs)
