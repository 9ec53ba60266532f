"""A tiny HeartMuLa checkpoint, and what heartlib computed from it."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parent / "data" / "heartmula-tiny"
CHECKPOINT, GENERATOR, CODEC = DATA / "checkpoint", "HeartMuLa-oss-3B", "HeartCodec-oss"
EXPECTED = load_file(DATA / "expected.safetensors")
_REQUEST = json.loads((DATA / "request.json").read_bytes())
WORDS = {key: _REQUEST[key] for key in ("lyrics", "tags")}
GREEDY = {**WORDS, "seconds": _REQUEST["max_audio_length_ms"] / 1000, "top_k": 1}
FRAME_SAMPLES = 3840


def distance(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def changed(folder, part=GENERATOR, weights=lambda tensors: None, **config):
    """A copy of the checkpoint. `weights` changes one part's in place."""
    shutil.copytree(CHECKPOINT, folder)
    own = folder / part
    weights(tensors := load_file(own / "model.safetensors"))
    save_file(tensors, own / "model.safetensors")
    (own / "config.json").write_text(
        json.dumps(json.loads((own / "config.json").read_text()) | config)
    )
    return folder
