"""Serves and calls conventional_model.py."""

import json
import shutil
from pathlib import Path

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient

from peers import CORES

_CONFIG = """
backend: "python"
max_batch_size: {batch}
input {{ name: "texts" data_type: TYPE_STRING dims: 1 }}
output {{ name: "embeddings" data_type: TYPE_FP32 dims: -1 }}
instance_group {{ kind: KIND_CPU count: {instances} }}
{batching}
"""


def write_model(
    repository: Path, stock: Path, library: str, precision: str, instances: int, batch: int
) -> str:
    name = f"instances{instances}-batch{batch}"
    model, here = repository / name, Path(__file__).resolve().parent
    (model / "1").mkdir(parents=True)
    shutil.copy(here / "conventional_model.py", model / "1" / "model.py")
    batching = "dynamic_batching {}" if batch > 1 else ""
    config = _CONFIG.format(batch=batch, instances=instances, batching=batching)
    (model / "config.pbtxt").write_text(config)
    settings = {
        "benchmarks": str(here),
        "folder": str(stock),
        "library": library,
        "precision": precision,
        "cores": CORES // instances,
    }
    (model / "settings.json").write_text(json.dumps(settings))
    return name


async def embed_one(client: InferenceServerClient, model: str, text: str) -> np.ndarray:
    tensor = InferInput("texts", [1, 1], "BYTES").set_data_from_numpy(np.array([[text]], object))
    return (await client.infer(model, [tensor], client_timeout=30)).as_numpy("embeddings")
