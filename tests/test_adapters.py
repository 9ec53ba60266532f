"""Each adapter against `transformers`, and what the registry refuses."""

import copy
import os
import random
import re
import subprocess
import sys
from dataclasses import fields, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import decoders
from decoders import KINDS, SWITCH, VOCABULARY, config_of
from slipway import SlipwayError
from slipway_backend.decoder import on_torch
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.step import BLOCK, Chunk, Step
from slipway_backend.networks import replays
from slipway_build.decoders import Adapter, Features, delegates, mixing, registry, weights

LONG = 2 * BLOCK + 11
BLOCKS = 12


def tokens(count):
    return random.Random(count).choices(range(VOCABULARY), k=count)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp("decoder")
        return folder, decoders.save(folder, kind)

    return make


def load(folder, config=None, adapter=None):
    blueprint = delegates.read(config or config_of(folder), adapter)
    converted = dict(weights.convert([folder / "model.safetensors"], blueprint))
    # As a built model would store it.
    architecture = Architecture.model_validate_json(blueprint.architecture.model_dump_json())
    return running(architecture, converted)


def running(architecture, converted):
    runner = on_torch.DecoderRunner(architecture, converted, torch.float32)
    runner.reserve(BLOCKS)
    return lambda step: runner.run(step._asdict())["logits"], architecture.rotary


def error_of(loaded, model, length=LONG):
    (decoder, rotary), ids = loaded, tokens(length)
    chunk = Chunk(ids, 0, range(BLOCKS), length, rotary.is_long(length))
    return np.abs(decoder(Step.of([chunk], rotary)) - decoders.logits(model, ids)).max()


def test_every_adapter_has_a_checkpoint():
    own = {adapter.model_type for adapter in registry.adapters().values()}
    assert own == {"yi", *(model_type for model_type, _ in KINDS.values())}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, SWITCH, SWITCH + 1, LONG])
def test_logits_are_those_of_transformers(saved, kind, length):
    folder, model = saved(kind)
    assert error_of(load(folder), model, length) < 2e-4


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_share_steps_in_chunks_of_any_size_and_scattered_blocks(saved, kind):
    (folder, model), rng = saved(kind), random.Random(0)
    (decoder, rotary), free = load(folder), rng.sample(range(BLOCKS), BLOCKS)
    sequences = [tokens(length) for length in (LONG, SWITCH - 3, 5, 2 * BLOCK)]
    found = [[] for _ in sequences]
    while open_ones := [n for n, ids in enumerate(sequences) if len(found[n]) < len(ids)]:
        chunks = []
        for n in open_ones:
            ids = sequences[n][len(found[n]) :][: rng.choice((1, 1, 1, 2, 19))]
            chunks.append(
                Chunk(ids, len(found[n]), free[n::4], len(ids), rotary.is_long(len(sequences[n])))
            )
        rows = iter(decoder(Step.of(chunks, rotary)))
        for n, chunk in zip(open_ones, chunks, strict=True):
            found[n] += [next(rows) for _ in chunk.ids]
    for ids, rows in zip(sequences, found, strict=True):
        np.testing.assert_allclose(rows, decoders.logits(model, ids), atol=2e-4)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gemma2"])
def test_openvino_agrees_in_chunks_and_a_token_at_a_time(saved, kind):
    (folder, model), ids = saved(kind), tokens(LONG)
    runner = decoders.runner(folder, "openvino", "f32")
    np.testing.assert_allclose(stepped(runner, ids), decoders.logits(model, ids), atol=5e-4)


@pytest.mark.parametrize("kind", ["llama, biased", "deepseek_v2_lite"])
@pytest.mark.parametrize(
    "choice",
    [f"{e} {p}" for e in ("openvino", "torch") for p in ("f16", "bf16", "int8")],
)
def test_lower_precisions_are_near(saved, kind, choice):
    (folder, model), ids = saved(kind), tokens(LONG)
    found = stepped(decoders.runner(folder, *choice.split()), ids)
    assert 1e-5 < np.median(np.abs(found - decoders.logits(model, ids))) < 0.1


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3"])
def test_recorded_steps_serve_any_tokens_of_their_padded_shape(saved, kind, monkeypatch):
    monkeypatch.setattr(replays, "_recorder", decoders.traced_recorder(recorded := []))
    folder, model = saved(kind)
    decoder, rotary = load(folder)
    sequences, found = [tokens(length) for length in (LONG, 40, 30, 9)], [[], [], [], []]
    for past in range(LONG):
        chunks = [
            Chunk(ids[past : past + 1], past, range(n, BLOCKS, 4), 1, rotary.is_long(len(ids)))
            for n, ids in enumerate(sequences)
            if past < len(ids)
        ]
        for rows, row in zip(found, decoder(Step.of(chunks, rotary)), strict=False):
            rows.append(row)
    for ids, rows in zip(sequences, found, strict=True):
        np.testing.assert_allclose(rows, decoders.logits(model, ids), atol=2e-4)
    assert len(recorded) == 3


@pytest.mark.parametrize("kind", [k for k in KINDS if not re.match("gemma2|deepseek|.*moe", k)])
def test_mixing_channels_changes_the_weights_and_no_logit(saved, kind):
    folder, model = saved(kind)
    blueprint = delegates.read(config_of(folder))
    plain = dict(weights.convert([folder / "model.safetensors"], blueprint))
    architecture, named = mixing.mixed(iter(plain.items()), blueprint, 32)
    assert error_of(running(architecture, mixed := dict(named)), model) < 2e-4
    assert (mixed["embedding"] - plain["embedding"]).norm() > plain["embedding"].norm()


def stepped(runner, ids):
    rotary, found = runner.architecture.rotary, []
    for start, stop in pairwise([0, 20, 50, *range(51, len(ids) + 1)]):
        chunk = Chunk(ids[start:stop], start, [7, 2, 5], stop - start, rotary.is_long(len(ids)))
        found += [*runner.run(Step.of([chunk], rotary)._asdict())["logits"]]
    return np.array(found)


def test_only_the_wanted_tokens_get_logits(saved):
    folder, model = saved("olmoe")
    (decoder, rotary), ids = load(folder), tokens(9)
    assert decoder(Step.of([Chunk(ids[:4], 0, [0], wanted=0)], rotary)).shape == (
        0,
        VOCABULARY,
    )
    found = decoder(
        Step.of([Chunk([5], 0, [1], wanted=0), Chunk(ids[4:], 4, [0], wanted=2)], rotary)
    )
    np.testing.assert_allclose(found, decoders.logits(model, ids)[-2:], atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma2", "phi3", "olmoe", "deepseek_v2_lite"])
def test_plain_delegation_is_refused_and_would_be_wrong(saved, kind):
    folder, model = saved(kind)
    config, adapter = config_of(folder), registry.get(kind)
    plain = Adapter(kind, adapter.delegate)
    with pytest.raises(SlipwayError):
        load(folder, adapter=plain)
    # Nor is any one feature idle: without it, and told to overlook its keys, it goes wrong.
    for feature in (f.name for f in fields(Features) if getattr(adapter.features, f.name)):
        lacking = replace(
            adapter, features=replace(adapter.features, **{feature: getattr(Features(), feature)})
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delegates.Config, "refuse_unread", lambda self: None)
            try:
                assert error_of(load(folder, config, lacking), model) > 0.05, feature
            except SlipwayError as refusal:
                assert any(
                    word in str(refusal)
                    for word in ("checkpoint has", "makes it", "must each have")
                ), feature


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("phi3", {"original_max_position_embeddings": LONG}),
        ("olmoe", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v2_lite", {"rope_parameters": {"rope_type": "default"}}),
    ],
)
def test_the_checkpoints_show_each_setting(saved, kind, change):
    folder, model = saved(kind)
    assert error_of(load(folder, config_of(folder) | change), model) > 0.05


def test_experts_compute_only_their_own_tokens(saved, monkeypatch):
    (folder, model), rows, linear = saved("olmoe"), [], on_torch._Operators.linear

    def counted(self, name, x):
        rows.append(len(x) * ("expert" in name and name.endswith("down")))
        return linear(self, name, x)

    monkeypatch.setattr(on_torch._Operators, "linear", counted)
    error_of(load(folder), model)
    assert sum(rows) == LONG * 3 * 2  # layers, and experts a token


def rewritten(folder, target, change):
    save_file(change(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


def test_the_first_yi_and_older_configs(saved, tmp_path):
    def as_yi(name):
        return name.replace("input_layernorm", "ln1").replace("post_attention_layernorm", "ln2")

    folder, model = saved("llama")
    rewritten(folder, tmp_path, lambda tensors: {as_yi(name): t for name, t in tensors.items()})
    config = config_of(folder) | {"model_type": "Yi", "rope_theta": 500, "rope_scaling": None}
    del config["rope_parameters"]
    assert error_of(load(tmp_path, config), model) < 2e-4

    folder, model = saved("phi3")
    config = config_of(folder)
    factors = {
        key: value
        for key, value in config.pop("rope_parameters").items()
        if key in ("short_factor", "long_factor")
    }
    config |= {"rope_scaling": {"type": "su", **factors}, "partial_rotary_factor": 0.75}
    before = copy.deepcopy(config)
    assert error_of(load(folder, config), model) < 2e-4
    assert config == before

    folder, model = saved("gemma2")
    config = config_of(folder) | {"hidden_act": "gelu", "unsloth_version": "1"}
    del config["tie_word_embeddings"], config["layer_types"]
    assert error_of(load(folder, config), model) < 2e-4

    folder, model = saved("deepseek_v2_lite")
    config = config_of(folder) | {
        "model_type": "deepseek_v2_lite",
        "scoring_func": "softmax",
        "aux_loss_alpha": 0.1,
    }
    assert error_of(load(folder, config), model) < 2e-4


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type 'gpt2'; there are Yi, deepseek_v2, .* yi"),
        ("llama", {"sliding_window": 8}, "sets sliding_window to 8, which the llama adapter does"),
        ("llama", {"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ("llama", {"rope_interleaved": True}, "sets rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "type 'dynamic'; Slipway implements"),
        (
            "llama",
            {"rope_parameters": {"mrope_section": [2]}},
            "sets rope_parameters.mrope_section",
        ),
        ("llama", {"hidden_act": "relu"}, "hidden_act in config.json is 'relu'; it must be 'silu'"),
        ("llama", {"hidden_size": 0}, "hidden_size in config.json is 0; it must be greater"),
        ("llama", {"num_key_value_heads": 3}, "4 heads, which 3 key heads do not divide"),
        ("llama", {"num_hidden_layers": 2}, "9 weights that the llama adapter does not use"),
        ("llama", {"tie_word_embeddings": False}, "has no lm_head.weight"),
        ("llama", {"intermediate_size": 95}, r"is float32 \[96, 64\], and config.json makes it"),
        ("gemma2", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer_types in config.json is"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "sets scoring_func to 'sigmoid'"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method in config.json is"),
        ("deepseek_v2", {"norm_topk_prob": True}, "sets norm_topk_prob"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, kind, change, message):
    folder, _ = saved(kind)
    with pytest.raises(SlipwayError, match=message):
        load(folder, config_of(folder) | change)


def test_an_installed_plug_in_adds_an_adapter_but_cannot_take_a_name(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    source.mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "keel"\nversion = "1"\n'
        '[project.entry-points."slipway.adapters"]\nkeel = "keel:ADAPTER"\n'
    )
    (source / "keel").mkdir()
    (source / "keel" / "__init__.py").write_text(
        "import os\nfrom slipway_build.decoders import Adapter\nprint('loaded')\n"
        "ADAPTER = Adapter(os.environ['KEEL'], 'qwen3_moe')\n"
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", target, source], check=True
    )

    def run(name):
        code = f"from {registry.__name__} import get; print(*(get('keel').family for _ in 'ab'))"
        env = {**os.environ, "PYTHONPATH": str(target), "KEEL": name}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    assert run("keel").stdout.split() == ["loaded", "moe-transformer", "moe-transformer"]
    assert "Both Slipway and keel:ADAPTER have an adapter for phi3" in run("phi3").stderr
