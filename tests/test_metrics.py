"""What a server tells of its work, and what it keeps to itself."""

import asyncio
import json
import time
from functools import partial

import pytest

import onnx_graphs
from harness import copy_models, eventually, metric, slipway
from slipway import AsyncClient, Client, InvalidRequest, SlipwayError
from slipway_build import launcher

SECRET = "hunter2"


def test_every_model_with_a_process_of_ours_tells_its_activity(client, server):
    async def ask(model):
        async with AsyncClient(server.address) as other:
            return await other.activity(model)

    for model in client.status():
        is_native = not model.task or model.name == "tensor-split"
        assert (client.activity(model.name) is None) == is_native, model
    assert asyncio.run(ask("generate")).cache_fill is not None
    assert asyncio.run(ask("tensor")).cache_fill is None


def test_metrics_and_status_count_what_was_done(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "embed", "generate", "tensor")
    port, began = launcher.free_port(), time.time()
    with launcher.serve(root, metrics_port=port) as server, Client(server.address) as client:
        for _ in range(3):
            client.embed("embed", ["word word", "word"])
        with pytest.raises(InvalidRequest):
            client.embed("embed", ["word " * 500])
        client.infer("tensor", onnx_graphs.words_inputs(2, 4))
        replies = [
            client.generate("generate", "x" * 99, max_tokens=7, ignore_eos=True) for _ in "ab"
        ]
        rates = [client.activity(name) for name in ("embed", "generate")]
        assert rates[0].answered_per_second > 0 and rates[1].output_tokens_per_second > 0

        value = partial(metric, port)
        for model, count in {"generate": 2, "embed": 3, "tensor": 1}.items():
            requests = partial(value, "slipway_requests_total", model=model, outcome="answered")
            eventually(lambda: requests() == count)  # noqa: B023
            runs = partial(value, "slipway_batch_fill_ratio_count", model=model)
            eventually(lambda: runs() >= count)  # noqa: B023
            assert value("slipway_queue_seconds_count", model=model) == count
            assert 0 < value("slipway_batch_fill_ratio_sum", model=model) <= runs()
        assert value("slipway_requests_total", model="embed", outcome="invalid") == 1
        tokens = partial(value, "slipway_tokens_total")
        assert tokens(model="embed", kind="input") == 3 * (4 + 3)
        assert tokens(model="generate", kind="input") == 2 * replies[0].prompt_tokens
        assert tokens(model="generate", kind="output") == 14
        assert 0 < tokens(model="generate", kind="cached") < replies[0].prompt_tokens
        assert value("slipway_cache_fill_ratio", model="generate") < 1
        assert began < value("slipway_start_time_seconds", model="embed") < time.time()
        assert value("nv_inference_request_success", model="tensor") >= 1

        listed = slipway("status", "--json", "--address", server.address).stdout.splitlines()
        assert [json.loads(line)["activity"]["queue_fill"] for line in listed] == [0] * 3
        assert "answered/s" in slipway("status", "--address", server.address).stdout


def test_a_failure_shows_callers_no_path_and_the_log_no_text(repository, tmp_path):
    root, log = copy_models(repository, tmp_path / "models", "embed", "generate"), []
    with (root / "embed" / "1" / "model.py").open("a") as model:
        model.write(
            "from slipway_backend.tasks import Model\n"
            "submit = Model.submit\n"
            "def fail(self, request, *rest):\n"
            "    if len(texts := request.inputs['texts']) == 2:\n"
            "        raise KeyError(f'{texts} in {__file__}')\n"
            "    return submit(self, request, *rest)\n"
            "Model.submit = fail\n"
        )
    with launcher.serve(root, on_log=log.append) as server, Client(server.address) as client:
        for call in (
            partial(client.embed, "embed", [f"{SECRET} " * 50]),
            partial(client.embed, "embed", ["a"], prompt=SECRET),
            partial(client.generate, "generate", SECRET * 500),
            partial(client.generate, "embed", SECRET),
            partial(client.embed, "embed", [SECRET] * 2),
        ):
            with pytest.raises(SlipwayError) as failure:
                call()
            assert "/" not in str(failure.value)
        assert "failed with KeyError" in str(failure.value)
        assert client.embed("embed", [SECRET]).any()
        eventually(lambda: "KeyError" in "".join(log))
    assert SECRET not in "".join(log)
