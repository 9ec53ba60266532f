"""The documented tensors, through stock clients."""

import json
import urllib.error
import urllib.request

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from slipway import wire


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def tensor(name, array):
    datatype = np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def texts(*items):
    return tensor("texts", np.array(items, object))


def post(port, path, body):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def test_tritonclient_gets_the_same_answer(stock, client):
    result = stock.infer("embed", [texts(b"word " * 200)], parameters={"truncate": True})
    wanted = client.embed("embed", ["word " * 200], truncate=True)
    np.testing.assert_array_equal(result.as_numpy("embeddings"), wanted)


def test_http_gets_the_same_answer(client, http_port):
    inputs = [{"name": "texts", "datatype": "BYTES", "shape": [1], "data": ["wörd"]}]
    response = post(http_port, "/v2/models/classify/infer", {"inputs": inputs})
    outputs = {output["name"]: output["data"] for output in response["outputs"]}
    scores = dict(zip(outputs["labels"], outputs["probabilities"], strict=True))
    assert scores == pytest.approx(client.classify("classify", ["wörd"])[0].scores)


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ([texts(b"ok", b"caf\xe9")], {}, r"texts\[1\] is not valid UTF-8: byte 3 is 0xE9"),
        ([texts(b"ok")], {"truncation": True}, "Unknown option 'truncation'; embed takes"),
        ([texts(b"ok")], {"truncate": "no"}, "Option truncate is 'no'; it must be of type bool"),
        ([texts(*[b""] * 1025)], {}, "texts has 1,025 items; the limit is 1,024"),
        ([texts(*[b"x" * wire.MAX_TEXT_BYTES] * 5)], {}, "5,242,880 bytes; the limit is 4,194,304"),
        ([texts(b"x" * (wire.MAX_TEXT_BYTES + 1))], {}, r"texts\[0\] has 1,048,577 bytes"),
        ([tensor("text", np.array([b"ok"], object))], {}, "'text'"),
        ([tensor("texts", np.zeros(2, np.int32))], {}, "'texts'.*INT32.*BYTES"),
        ([tensor("texts", np.array([[b"ok"]], object))], {}, r"'texts'.*\[-1\].*\[1,1\]"),
    ],
)
def test_bad_requests_are_refused_by_name(stock, inputs, parameters, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        stock.infer("embed", inputs, parameters=parameters)
    assert stock.infer("embed", [texts(b"ok")]).as_numpy("embeddings").shape == (1, 24)


def test_risky_apis_are_locked(stock, http_port):
    for attempt in (
        lambda: stock.unload_model("embed"),
        stock.get_system_shared_memory_status,
        stock.get_trace_settings,
        stock.get_log_settings,
    ):
        with pytest.raises(InferenceServerException, match="restricted"):
            attempt()
    with pytest.raises(urllib.error.HTTPError, match="403"):
        post(http_port, "/v2/repository/index", {})
