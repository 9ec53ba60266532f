"""New versions under a running server, and going back."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import checkpoints
from harness import (
    QUICK,
    copy_models,
    eventually,
    go_on,
    read_until,
    ready_address,
    refusal,
    running,
    slipway,
    snapshot,
    traffic,
)
from slipway import Client, Unavailable
from slipway.resending import Answer, OneVersion
from slipway_backend.manifest import Manifest
from slipway_build.repository import Repository

# Several requests.
TEXTS = [f"word {index}" for index in range(800)]


@contextmanager
def reloading(root):
    with (
        running("serve", "--repo", root, "--port", 0, "--reload") as serve,
        Client(ready_address(serve), retries=0) as client,
    ):
        yield serve, client


def versions(client):
    return {model.name: model.version for model in client.status()}


@pytest.mark.parametrize("layout", ["fused", "split"])
def test_a_rebuild_and_a_rollback_fail_no_call_and_mix_no_answers(build, tmp_path, layout):
    def make(seed):
        source = checkpoints.embedder(tmp_path / f"source{seed}", seed=seed)
        build(source, "--repo", root, "--name", "e", "--layout", layout, *QUICK)

    def served(version):
        parts = {f"e.encoder.v{version}": 1} if layout == "split" else {}
        read_until(serve, f"Serving e version {version}.")
        eventually(lambda: versions(client) == {"e": version, **parts})
        go_on(answers, 4)
        return client.embed("e", TEXTS)

    root = tmp_path / "models"
    make(1)
    built = snapshot(root)
    with reloading(root) as (serve, client):
        old = client.embed("e", TEXTS)
        with traffic(lambda: client.embed("e", TEXTS)[::100]) as answers:
            make(2)
            new = served(2)
            assert "back at version 1" in slipway("rollback", "e", "--repo", root).stdout
            assert np.allclose(served(1), old, atol=1e-4)
    found = {tuple(np.allclose(a, v[::100], atol=1e-4) for v in (old, new)) for a in answers}
    assert found == {(True, False), (False, True)}
    assert {*built.items()} - {*snapshot(root).items()} == {("e.toml", built["e.toml"])}
    assert "others that are stored: 2." in refusal("rollback", "e", "--repo", root)
    for _ in range(2):  # as a script that is run again would
        assert "at version 2" in slipway("rollback", "e", "--repo", root, "--to", 2).stdout


def test_a_broken_version_leaves_the_old_one_serving(repository, tmp_path):
    def publish(change):
        shutil.rmtree(built := tmp_path / "built", ignore_errors=True)
        shutil.copytree(repository / "embed" / "1", built)
        change(built)
        Repository(root).publish("embed", built)

    def replace(file, content):
        def change(built):
            (built / file).write_text(content)
            manifest = Manifest.read(built)
            manifest.files[file] = snapshot(built)[file].hex()
            manifest.write(built)

        return change

    breakages = {
        "its encoder.onnx is damaged": lambda built: (built / "encoder.onnx").write_text("junk"),
        "Slipway cannot load embed": replace("encoder.onnx", "junk"),
        "": replace("model.py", "import os; os._exit(1)"),
    }
    root = copy_models(repository, tmp_path / "models", "embed")
    with reloading(root) as (serve, client), traffic(lambda: client.embed("embed", ["a"])) as seen:
        for cause, breakage in breakages.items():
            publish(breakage)
            line = read_until(serve, "Did not load the new embed: ")
            assert cause in line and "Version 1 is still served." in line
            go_on(seen)
        client.wait_ready(5)
        assert versions(client) == {"embed": 1}
        slipway("rollback", "embed", "--repo", root, "--to", 1)
        read_until(serve, "Serving embed version 1.")
        publish(lambda built: None)
        read_until(serve, "Serving embed version 5.")
        copy_models(repository, root, "rerank-split")
        read_until(serve, "Serving rerank-split version 1.")
        assert client.rerank("rerank-split", "a", ["b"])


def test_a_stream_ends_on_the_version_that_began_it(repository, tmp_path):
    root = copy_models(repository, tmp_path / "models", "music")
    with reloading(root) as (serve, client):
        pieces = client.stream_music("music", ignore_eos=True, tags="a", seconds=120)
        next(pieces)
        Repository(root).publish("music", root / "music" / "1")
        read_until(serve, "Serving music version 2.")
        assert [*pieces][-1].finish_reason == "length"


def test_a_damaged_version_is_not_gone_back_to(own_repository):
    Repository(own_repository).publish("embed", own_repository / "embed" / "1")
    (own_repository / "embed" / "1" / "encoder.onnx").write_text("junk")
    before = snapshot(own_repository)
    assert "encoder.onnx is damaged" in refusal("rollback", "embed", "--repo", own_repository)
    assert snapshot(own_repository) == before


def settle(count, next_version):
    answers = OneVersion(range(count))
    while needed := answers.needed():
        answers.take([Answer(v := next_version(), (index, v)) for index in needed])
    return answers.tensors()


@pytest.mark.parametrize("count", [2, 3, 40, 4000])
def test_replicas_of_two_versions_give_one_versions_answers(count):
    turns = np.random.default_rng(count)
    for _ in range(20):
        found = settle(count, lambda: str(turns.integers(2)))
        assert found == [(index, found[0][1]) for index in range(count)]


def test_versions_that_never_settle_are_an_error():
    with pytest.raises(Unavailable, match="each answered part of this call"):
        settle(2, map(str, range(1000)).__next__)
