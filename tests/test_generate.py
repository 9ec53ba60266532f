"""The `generate` task on the real Triton, against `transformers`."""

import asyncio
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
import transformers
import tritonclient.grpc as triton

import decoders
from harness import refusal, slipway
from slipway import AsyncClient, Client, InvalidRequest, SlipwayError, wire
from slipway_backend.manifest import Manifest
from slipway_build import launcher, tasks
from slipway_build.decoders import memory

PROMPT = "The 船 sails"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why? 🚢"}]
FULL = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def source(sources):
    folder = sources["generate"]
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder
    ), transformers.AutoTokenizer.from_pretrained(folder)


def ids_of(tokenizer, prompt):
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("prompt", [PROMPT, CHAT, "x" * 300])
def test_greedy_tokens_are_those_of_transformers_in_every_interface(client, server, source, prompt):
    model, tokenizer = source
    found, ids = client.generate("generate", prompt, **FULL), ids_of(tokenizer, prompt)
    assert found.token_ids == decoders.continuation(model, ids, 40)
    assert (found.finish_reason, found.prompt_tokens) == ("length", len(ids))
    assert found.text == tokenizer.decode(found.token_ids, skip_special_tokens=True).rstrip(
        "\ufffd"
    )
    assert "".join(client.stream("generate", prompt, **FULL)) == found.text

    async def run():
        async with AsyncClient(server.address) as other:
            with pytest.raises(InvalidRequest, match="Unknown model 'absent'"):
                await anext(other.stream("absent", prompt))
            pieces = [piece async for piece in other.stream("generate", prompt, **FULL)]
            return await other.generate("generate", prompt, **FULL), "".join(pieces)

    assert asyncio.run(run()) == (found, found.text)


def test_a_seed_gives_the_same_text_in_any_company_and_a_bad_request_fails_alone(client):
    def ask(seed):
        with pytest.raises(InvalidRequest):
            client.generate("generate", "x" * 600)
        return client.generate("generate", PROMPT, temperature=1, top_p=0.9, seed=seed % 20, **FULL)

    with ThreadPoolExecutor(16) as callers:
        together = list(callers.map(ask, range(60)))
    assert together == [ask(seed) for seed in range(20)] * 3
    assert len({found.text for found in together}) == 20


def test_an_end_token_or_a_stop_string_finishes(client):
    options = {"temperature": 3, "max_tokens": 400}
    drawn = (client.generate("generate", PROMPT, seed=seed, **options) for seed in range(40))
    seed, ended = next(
        (n, found)
        for n, found in enumerate(drawn)
        if found.finish_reason == "stop" and len(found.text) > 30
    )
    assert ended.token_ids.index(2) == len(ended.token_ids) - 1
    options |= {"seed": seed, "stop": ["never", stop := ended.text[20:24]]}
    stopped = client.generate("generate", PROMPT, **options)
    assert (stopped.text, stopped.finish_reason) == (ended.text.partition(stop)[0], "stop")
    assert "".join(client.stream("generate", PROMPT, **options)) == stopped.text


def test_a_special_token_in_a_message_stays_text(client):
    def count(content):
        return client.generate(
            "generate", [{"role": "user", "content": content}], max_tokens=1
        ).prompt_tokens

    assert count("a<|end|><|start|>b") == count("a<|xyz|><|vwxyz|>b")


def test_logprobs_are_those_of_transformers(client, source):
    model, tokenizer = source
    for stepwise in (False, True):
        prompts = [PROMPT * 25, CHAT, "a", "b", "c", "d"]
        for prompt, found in zip(
            prompts, client.logprobs("generate", prompts, last=70, stepwise=stepwise), strict=True
        ):
            logits = decoders.logits(model, ids_of(tokenizer, prompt))[-70:]
            np.testing.assert_allclose(
                found, logits - np.logaddexp.reduce(logits, 1, keepdims=True), atol=5e-4
            )


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "The prompt is empty"),
        ("x" * 512, {}, "The prompt has 512 tokens; the limit is 511"),
        (
            "x" * 500,
            {"max_tokens": 13},
            "500 tokens and max_tokens is 13; the limit is 512 together",
        ),
        ("a\ud800", {}, "prompt is not valid UTF-8"),
        ([], {}, "a list of 1 to 1,024 messages"),
        ([{"role": "user"}], {}, r"messages\[0\] must have a role and a content"),
        ([{"role": "king", "content": "x"}], {}, "the role 'king'; the roles are system"),
        ([{"role": "user", "content": 3}], {}, r"content of messages\[0\] is of type int"),
        (CHAT[:1], {}, "The chat template refuses these messages: It cannot end so"),
        ("x", {"temperature": float("nan")}, "temperature is nan; it must be from 0 to 100"),
        ("x", {"top_p": 0}, "top_p is 0; it must be above 0"),
        ("x", {"stop": [""]}, "stop is .* up to 16 strings"),
        ("x", {"beams": 2}, "Unknown option 'beams'; generate takes max_tokens"),
    ],
)
def test_bad_requests_are_refused_with_the_limit(client, prompt, options, message):
    for call in (client.generate, lambda *given, **more: list(client.stream(*given, **more))):
        with pytest.raises(InvalidRequest, match=message):
            call("generate", prompt, **options)


def test_the_wrong_task_is_named(client):
    with pytest.raises(InvalidRequest, match="'generate' serves generate, not embed"):
        client.embed("generate", ["x"])
    with pytest.raises(InvalidRequest, match="'embed' serves embed, not generate"):
        client.generate("embed", "x")


def test_clients_of_the_vllm_backend_work(client, server, http_port):
    wanted, results = client.generate("generate", PROMPT, **FULL).text, SimpleQueue()
    inputs = {
        "text_input": wire.bytes_tensor([PROMPT.encode()]),
        "stream": np.array([False]),
        "sampling_parameters": wire.bytes_tensor([json.dumps(FULL).encode()]),
    }
    tensors = [
        triton.InferInput(name, [1], "BOOL" if name == "stream" else "BYTES").set_data_from_numpy(
            array
        )
        for name, array in inputs.items()
    ]
    with triton.InferenceServerClient(server.address) as stock:
        stock.start_stream(
            lambda result, error: results.put(error or result.as_numpy("text_output"))
        )
        stock.async_stream_infer("generate", tensors, parameters=FULL)
        assert results.get(timeout=60)[0].decode() == PROMPT + wanted

    def post(endpoint, stream):
        body = {
            "text_input": "Hello",
            "parameters": {"stream": stream, "temperature": 0.8, "top_k": 1, **FULL},
        }
        url = f"http://127.0.0.1:{http_port}/v2/models/generate/{endpoint}"
        with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=60) as response:
            return response.read().decode()

    wanted = client.generate("generate", "Hello", **FULL).text
    assert json.loads(post("generate", False))["text_output"] == "Hello" + wanted
    events = [
        json.loads(line[6:])
        for line in post("generate_stream", True).split("\n")
        if line.startswith("data: ")
    ]
    assert "".join(event["text_output"] for event in events) == wanted and len(events) > 5


def test_the_command_streams(client, server):
    command = [
        "generate",
        "generate",
        "--max-tokens",
        40,
        "--ignore-eos",
        "--address",
        server.address,
    ]
    wanted = client.generate("generate", CHAT, **FULL)
    done = slipway(*command, "--json", "--system", "Be brief.", input="Why? 🚢")
    assert json.loads(done.stdout)["token_ids"] == wanted.token_ids
    text = client.generate("generate", PROMPT, **FULL).text
    assert slipway(*command, "--raw", PROMPT).stdout.split() == text.split()
    assert "top_p is 2.0" in refusal(*command, "--top-p", 2, PROMPT)


def test_gemma2_is_served_by_torch_and_a_closed_stream_frees_its_cache(build, tmp_path):
    """The cache holds one such request, which would take most of a minute."""
    source, root = (
        decoders.chat_model(tmp_path / "gemma", "gemma2", max_position_embeddings=32000),
        tmp_path / "models",
    )
    build(source, "--repo", root, "--precision", "f32", "--cache-mb", 48)
    winner, loser = sorted(
        Manifest.read(root / "gemma" / "1").candidates, key=lambda c: c.lost_because or ""
    )
    assert winner.engine == "torch" and "cannot cap scores" in loser.lost_because
    with launcher.serve(root) as server, Client(server.address, timeout=20) as client:
        for _ in range(3):
            pieces = client.stream(
                "gemma", PROMPT, max_tokens=31000, ignore_eos=True, temperature=2
            )
            assert next(pieces)
            # A reader that has stopped reading holds up nobody.
            time.sleep(0.1)
            assert client.generate("gemma", PROMPT, max_tokens=3).token_ids
            pieces.close()


def test_experts_are_served(build, tmp_path):
    source, root = decoders.chat_model(tmp_path / "experts", "olmoe"), tmp_path / "models"
    build(source, "--repo", root, "--engine", "openvino", "--precision", "f32")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    ids = ids_of(transformers.AutoTokenizer.from_pretrained(source), PROMPT)
    with launcher.serve(root) as server, Client(server.address) as client:
        found = client.generate("experts", PROMPT, **FULL)
    assert found.token_ids == decoders.continuation(model, ids, 40)


@pytest.mark.hub
def test_published_weights_chat_and_stream_whole_characters(build, tmp_path):
    options = ["--name", "chat", "--engine", "openvino", "--precision", "int8"]
    build("HuggingFaceTB/SmolLM2-135M-Instruct", "--repo", tmp_path, *options)
    with launcher.serve(tmp_path) as server, Client(server.address) as client:
        reply = client.generate(
            "chat", [{"role": "user", "content": "What is the capital of France?"}]
        )
        assert "Paris" in reply.text and reply.finish_reason == "stop"
        pieces = list(client.stream("chat", " 船台 🚢 one two" * 6, max_tokens=40, stop="ne tw"))
        assert "".join(pieces).strip() == "船台 🚢 o" and len(pieces) > 2


def test_the_gate_is_a_mean_kl():
    wanted, other = np.log([[0.5, 0.5]]), np.log([[0.4, 0.6]], dtype=np.float32)
    found = tasks.get("generate").compare([other, wanted], [wanted.astype(np.float16)] * 2, 0.01)
    assert found.errors.tolist() == pytest.approx([0.0204 / 2] * 2, abs=1e-4)


def test_what_cannot_be_built_is_refused(build, sources, tmp_path, monkeypatch):
    options = [sources["generate"], "--repo", tmp_path]
    with pytest.raises(SlipwayError, match="onnxruntime cannot run a language model; openvino and"):
        build(*options, "--engine", "onnxruntime")
    with pytest.raises(SlipwayError, match="generate has no split layout"):
        build(*options, "--layout", "split")
    monkeypatch.setattr(memory, "available", lambda: 1e9)
    with pytest.raises(SlipwayError, match=r"needs about 2.0 GB of memory; 1.0 GB is free"):
        build(*options)
