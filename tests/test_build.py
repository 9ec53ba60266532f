"""`slipway build`: recipes, the cache, publishing, and everything that can go wrong."""

import json
import os
import pickle
import resource
import shutil
import signal
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer

import checkpoints
from harness import (
    QUICK,
    assert_all_end,
    descendants,
    read_until,
    refusal,
    running,
    slipway,
    snapshot,
)
from slipway import Client, SlipwayError
from slipway_backend import engines
from slipway_backend.manifest import Manifest
from slipway_build import cache_key, launcher, processes
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import resolve


@pytest.fixture
def source(sources, tmp_path):
    return shutil.copytree(sources["embed"], tmp_path / "checkpoint")


def manifest(repository, name="embed"):
    return Manifest.read(Repository(repository).require(name))


def entries(folder):
    return sorted(entry.name for entry in folder.iterdir())


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_fastest_passing_candidate_wins_and_a_crash_loses_one(
    build, source, tmp_path, monkeypatch
):
    child, prefixes = processes.child, [["sh", "-c", "kill -SEGV $$"]]

    def crash_the_first(command, *rest, **options):
        return child([*(prefixes.pop() if prefixes else []), *command], *rest, **options)

    monkeypatch.setattr(processes, "child", crash_the_first)
    build(source, "--repo", tmp_path / "models")
    built = manifest(tmp_path / "models", "checkpoint")
    crashed, *others = built.candidates
    assert crashed.lost_because == "its process was killed by SIGSEGV"
    offered = [(e, p) for e in ("onnxruntime", "openvino") for p in engines.get(e).precisions(None)]
    assert [(c.engine, c.precision) for c in built.candidates] == offered
    (winner,) = [candidate for candidate in others if not candidate.lost_because]
    passing = [c.items_per_second for c in others if c.verdict and not c.verdict.failure]
    assert winner.items_per_second == max(passing)
    assert (winner.engine, winner.precision) == (
        built.deployment.engine,
        built.deployment.precision,
    )
    report = slipway("report", "checkpoint", "--repo", tmp_path / "models").stdout
    assert all(words in report for words in ("chosen", "SIGSEGV", "1 - cosine"))
    assert ("slower: " in report) == (len(passing) > 1)  # a CPU with only fp32 leaves one


def test_an_unchanged_build_does_nothing_and_imports_no_torch(own_repository):
    before = snapshot(own_repository)
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = slipway("build", "--repo", own_repository, env=env)
    assert "embed is up to date" in done.stderr
    assert " torch\n" not in done.stderr
    assert snapshot(own_repository) == before


def test_new_weights_of_the_same_size_and_age_give_new_answers(build, source, own_repository):
    arguments = [source, "--name", "embed", "--repo", own_repository, *QUICK]
    build(*arguments)
    file = source / "model.safetensors"
    stat, weights = file.stat(), safetensors.torch.load(file.read_bytes())
    weights["embeddings.LayerNorm.bias"] += 0.5
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size
    build(*arguments)
    assert entries(own_repository / "embed") == ["2", "3", "config.pbtxt"]
    with launcher.serve(own_repository) as server, Client(server.address) as client:
        wanted = SentenceTransformer(str(source)).encode(["word"])
        np.testing.assert_allclose(client.embed("embed", ["word"]), wanted, atol=2e-5)


def test_each_part_of_the_cache_key_counts(source, tmp_path, monkeypatch):
    samples = tmp_path / "samples.txt"
    samples.write_text("one")

    def key(**options):
        recipe = Recipe(source=str(source), **options)
        return cache_key.compute(recipe, resolve(str(source), None, tmp_path), samples, [])

    def changed(**options):
        nonlocal last
        before, last = last, key(**options)
        return [part for part in last if last[part] != before[part]]

    last = key()
    (source / "README.md").write_text("Notes do not change answers.")
    assert changed() == []
    edit_json(source / "1_Pooling" / "config.json", pooling_mode="max")
    assert changed() == ["checkpoint"]
    samples.write_text("two")
    assert changed() == ["samples"]
    monkeypatch.setattr(cache_key.metadata, "version", lambda name: "0")
    assert changed() == ["libraries"]
    monkeypatch.setattr(cache_key.cpu, "features", set)
    assert changed() == ["device"]
    edited = shutil.copytree(cache_key.slipway_build.__path__[0], tmp_path / "package")
    monkeypatch.setattr(cache_key.slipway_build, "__path__", [str(edited)])
    assert changed() == []
    (edited / "graphs" / "encoder.py").write_text("")
    assert changed() == ["code"]
    assert changed(precision="bf16") == ["options"]


def test_a_damaged_model_is_rebuilt_and_its_recipe_keeps_comments(build, own_repository, capsys):
    recipe = own_repository / "embed.toml"
    recipe.write_text(text := f"# Ours.\n{recipe.read_text()}")
    (own_repository / "embed" / "1" / "tokenizer.json").write_text("{}")
    build("--repo", own_repository)
    assert "its tokenizer.json is damaged" in capsys.readouterr().err
    assert Repository(own_repository).require("embed").name == "2"
    assert recipe.read_text() == text


def test_samples_are_gated_but_never_stored(build, source, tmp_path):
    samples = tmp_path / "private.txt"
    samples.write_text("".join(f"confidential {number}\n" for number in range(20)))
    root = tmp_path / "models"
    build(
        source,
        "--repo",
        root,
        "--samples",
        samples,
        "--tolerance",
        0.01,
        "--max-tokens",
        40,
        *QUICK,
    )
    built = manifest(root, "checkpoint")
    assert built.tolerance == built.served_verdict.limit == 0.01
    assert built.deployment.settings["tokenizer"]["max_tokens"] == 40
    for file in (root / "checkpoint").rglob("*.*"):
        assert b"confidential" not in file.read_bytes()
        assert os.fsencode(tmp_path) not in file.read_bytes()
        assert os.fsencode(sys.prefix) not in file.read_bytes()
    with launcher.serve(root) as server:
        verify = ["verify", "checkpoint", "--repo", root, "--address", server.address, "--json"]
        stored = json.loads(slipway(*verify).stdout)["answers"]
        assert stored < built.served_verdict.answers
        assert stored < json.loads(slipway(*verify, "--samples", samples).stdout)["answers"]


def truncate_weights(source):
    os.truncate(source / "model.safetensors", 5000)


def drop_a_weight(source):
    weights = safetensors.torch.load((source / "model.safetensors").read_bytes())
    del weights["encoder.layer.1.output.dense.weight"]
    safetensors.torch.save_file(weights, source / "model.safetensors")


def poison_a_weight(source):
    weights = safetensors.torch.load((source / "model.safetensors").read_bytes())
    weights["encoder.layer.1.output.dense.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(weights, source / "model.safetensors")


def pickle_code(source):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(source / "ran"),)

    (source / "model.safetensors").unlink()
    (source / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))


def ship_code(source):
    (source / "own.py").write_text(f"import os; os.mkdir({str(source / 'ran')!r})")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit_json(source / "config.json", model_type="own", auto_map=classes)


def make_a_tagger(source):
    shutil.rmtree(source)
    checkpoints.transformer(source, auto=transformers.AutoModelForTokenClassification)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda source: (source / "config.json").unlink(), "has no config.json"),
        (lambda source: (source / "config.json").write_text("{"), "config.json of .* is corrupt"),
        (lambda source: (source / "model.safetensors").unlink(), "Cannot load .*safetensors"),
        (lambda source: (source / "tokenizer.json").unlink(), "tokenizer"),
        (truncate_weights, "Cannot load"),
        (drop_a_weight, r"lacks 1 of the weights .* encoder\.layer\.1\.output\.dense\.weight"),
        (poison_a_weight, "not finite"),
        (pickle_code, "runs no checkpoint's code"),
        (ship_code, "runs no checkpoint's code"),
        (make_a_tagger, "BertForTokenClassification, which fits none of the tasks"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(build, source, own_repository, damage, message):
    before = snapshot(own_repository)
    damage(source)
    with pytest.raises(SlipwayError, match=message):
        build(source, "--name", "embed", "--repo", own_repository, *QUICK)
    assert snapshot(own_repository) == before
    assert not (source / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--engine", "onnxruntime", "--precision", "bf16"], "onnxruntime cannot run bf16"),
        (["--precision", "f16"], "No engine can run f16"),
        (["--engine", "turbo"], "engine is 'turbo'; it must be one of onnxruntime, openvino"),
        (["--task", "rerank"], "rerank needs a sequence classifier with one output"),
        (["--task", "classify"], r"lacks 2 of the weights .* classifier\.bias"),
        (["--tolerance", "nan"], "tolerance is nan"),
        (["--max-tokens", "500"], "max_tokens is 500; this checkpoint's limit is 96"),
        (["--shape", "x=1:2:3"], "shapes is set, and it does not apply to the embed task"),
        (["--engine", "paddle"], "paddle runs only Paddle inference models"),
        (["--engine", "tensorrt"], "tensorrt runs only with --target gpu"),
        (["--engine", "openvino", "--layout", "split"], "openvino has no split layout"),
        (["--device", "1"], "it needs target gpu"),
        (["--task", "tensor"], "is not an ONNX file, a Paddle inference model or an image"),
        (["--name", "../up"], "cannot name a model"),
    ],
)
def test_bad_options_are_refused(build, source, tmp_path, options, message):
    with pytest.raises(SlipwayError, match=message):
        build(source, "--repo", tmp_path / "models", *options)
    assert not (tmp_path / "models").exists()


def test_other_peoples_models_and_recipes_are_not_replaced(build, source, own_repository, tmp_path):
    (own_repository / "theirs" / "1").mkdir(parents=True)
    (own_repository / "theirs" / "config.pbtxt").write_text('backend: "python"')
    with pytest.raises(SlipwayError, match="Slipway did not build it"):
        build(source, "--name", "theirs", "--repo", own_repository)
    with pytest.raises(SlipwayError, match="Pass --name embed to replace it"):
        build(source.rename(tmp_path / "embed"), "--repo", own_repository)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_changes_nothing(source, own_repository, stop):
    before = snapshot(own_repository)
    with running("build", source, "--name", "embed", "--repo", own_repository, *QUICK) as build:
        read_until(build, "Exporting")
        children = descendants(build, at_least=1)
        build.send_signal(stop)
        assert build.wait() != 0
        assert "Traceback" not in build.stdout.read()
    assert_all_end(children)
    assert snapshot(own_repository) == before


def test_a_failed_write_while_building_changes_nothing(source, own_repository):
    before = snapshot(own_repository)

    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    arguments = ["build", source, "--name", "embed", "--repo", own_repository, *QUICK]
    assert "Error: File too large" in refusal(*arguments, preexec_fn=allow_only_small_files)
    assert snapshot(own_repository) == before


@pytest.mark.parametrize("name", ["embed", "new"])
def test_a_full_disk_while_publishing_changes_nothing(
    own_repository, repository, monkeypatch, name
):
    before, copy = snapshot(own_repository), shutil.copyfile

    def copy_to_a_full_disk(source, target):
        return copy(source, "/dev/full" if source.name == "manifest.json" else target)

    monkeypatch.setattr(shutil, "copyfile", copy_to_a_full_disk)
    with pytest.raises(OSError, match="No space left on device"):
        Repository(own_repository).publish(name, repository / "embed" / "1", "recipe")
    assert snapshot(own_repository) == before


def test_two_builds_at_once_publish_one_version(source, tmp_path):
    arguments = ["build", source, "--repo", tmp_path / "models", *QUICK]
    with running(*arguments) as first, running(*arguments) as second:
        outputs = first.communicate()[0] + second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert outputs.count("Publishing") == outputs.count("is up to date") == 1
    assert entries(tmp_path / "models" / "checkpoint") == ["1", "config.pbtxt"]
