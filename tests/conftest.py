import os
import shutil

import pytest
from hypothesis import settings
from sentence_transformers.sentence_transformer import modules

import checkpoints
import decoders
import ocr_pages
import onnx_graphs
import songs
from harness import QUICK, SPLIT_TASKS
from slipway import Client
from slipway_backend import engines
from slipway_build import launcher
from slipway_build.cli import slipway as cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SLIPWAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def build():
    """`slipway build` in this process, which saves importing PyTorch each time."""

    def run(*arguments):
        cli.main(["build", *map(str, arguments)], standalone_mode=False)

    return run


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    later = [modules.Dense(checkpoints.WIDTH, 24), modules.Normalize()]
    return {
        "embed": checkpoints.embedder(
            folder / "embed", later=later, prompts=checkpoints.PROMPTS, include_prompt=False
        ),
        "rerank": checkpoints.ranker(folder / "rerank"),
        "classify": checkpoints.classifier(folder / "classify", "distilbert"),
        "decide": checkpoints.extractor(folder / "decide"),
        "generate": decoders.chat_model(folder / "generate", max_position_embeddings=512),
        "music": songs.CHECKPOINT,
        "nli": checkpoints.nli(folder / "nli", initializer_range=0.3),
        "tensor": onnx_graphs.words(folder / "tensor.onnx"),
        "tags": checkpoints.classifier(
            folder / "tags", "roberta", "abcde", problem_type="multi_label_classification"
        ),
    }


@pytest.fixture(scope="session")
def repository(tmp_path_factory, sources, build):
    """Each task's model under the task's name, and as TASK-split; and `tags` and `nli`.

    Not to be changed.
    """
    root = tmp_path_factory.mktemp("built") / "models"
    for name, source in sources.items():
        options = [source, "--repo", root, *QUICK, *(onnx_graphs.WORDS_SHAPE * (name == "tensor"))]
        build(
            *options,
            "--name",
            name,
            "--engine",
            "openvino"
            if name in ("embed", "tags", "decide", "generate", "music")
            else "onnxruntime",
        )
        if name in SPLIT_TASKS:
            build(*options, "--name", f"{name}-split", "--layout", "split")
    # As a default build would choose, and without the part that is optional.
    fastest = ["--engine", "openvino", "--precision", engines.get("openvino").precisions(None)[-1]]
    needed = {role: ocr_pages.PARTS[role] for role in ("det", "rec")}
    build(*ocr_pages.flags(needed), "--repo", root, *fastest)
    split = ["--name", "ocr-split", "--layout", "split"]
    build(*ocr_pages.flags(ocr_pages.PARTS), "--repo", root, *split)
    return root


@pytest.fixture
def own_repository(repository, sources, tmp_path):
    """A copy that holds only `embed`."""
    root = tmp_path / "models"
    shutil.copytree(repository / "embed", root / "embed")
    shutil.copy(repository / "embed.toml", root)
    return root


@pytest.fixture(scope="session")
def http_port():
    return launcher.free_port()


@pytest.fixture(scope="session")
def server(repository, http_port):
    with launcher.serve(repository, http_port=http_port) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected
