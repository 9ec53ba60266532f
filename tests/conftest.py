import os
import pickle
import shutil
from functools import partial

import pytest
from filelock import FileLock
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
def shared(tmp_path_factory, worker_id):
    """A folder that all of this run's workers see."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


def once(record, make):
    """The first worker to come makes it, and the others wait for its result."""
    with FileLock(f"{record}.lock"):
        if not record.exists():
            record.write_bytes(pickle.dumps(make()))
        return pickle.loads(record.read_bytes())


@pytest.fixture(scope="session")
def sources(shared):
    return once(shared / "sources.made", partial(make_sources, shared / "sources"))


def make_sources(folder):
    folder.mkdir(exist_ok=True)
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
def repository(shared, worker_id, sources, build):
    """Each task's model under the task's name, and as TASK-split; and `tags` and `nli`.

    Not to be changed.
    """
    builds = {}
    for name, source in sources.items():
        options = [source, *QUICK, *(onnx_graphs.WORDS_SHAPE * (name == "tensor"))]
        on_openvino = name in ("embed", "tags", "decide", "generate", "music")
        builds[name] = [*options, "--engine", "openvino" if on_openvino else "onnxruntime"]
        if name in SPLIT_TASKS:
            builds[f"{name}-split"] = [*options, "--layout", "split"]
    # As a default build would choose, and without the part that is optional.
    fastest = ["--engine", "openvino", "--precision", engines.get("openvino").precisions(None)[-1]]
    needed = {role: ocr_pages.PARTS[role] for role in ("det", "rec")}
    builds["ocr"] = [*ocr_pages.flags(needed), *fastest]
    builds["ocr-split"] = [*ocr_pages.flags(ocr_pages.PARTS), "--layout", "split"]
    root = shared / "built" / "models"
    # Two workers begin at opposite ends.
    for name in [*builds][:: -1 if worker_id == "gw1" else 1]:
        once(
            shared / f"{name}.built", partial(build, *builds[name], "--repo", root, "--name", name)
        )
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
