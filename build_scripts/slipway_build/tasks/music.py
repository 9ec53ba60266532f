"""`music`: HeartMuLa's generator, codec and tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slipway import Client, SlipwayError
from slipway.wire import Floats, Tensors
from slipway_build import inputs
from slipway_build.source import Source
from slipway_build.tasks import SAMPLES_FOLDER, Arguments, Checkpoint, Comparison, generate
from slipway_build.text import samples

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

# One limit then holds both parts: 0.01 nats, and 2%.
METRIC = "error (the generator's mean KL, or half the codec's relative L2)"
LIMIT = generate.LIMIT
OPTIONS = (
    *("column", "weights", "generator_weights", "codec_weights"),
    *("generator_mb", "codec_mb", "memory_saver", "queue_requests"),
)
BUNDLED_SONGS = SAMPLES_FOLDER / "songs.jsonl"
_LOAD_TEST_SECONDS = 2


def matches(source: Source) -> bool:
    if source.graph_files:
        return False
    if source.has("config.json"):
        return source.config().get("model_type") in ("heartmula", "heartcodec")
    return source.has("gen_config.json")


def read_samples(path: Path, column: str | None = None) -> list[Arguments]:
    keys = {"lyrics": column or "lyrics", "tags": "tags"}

    def song(row: inputs.Row) -> Arguments:
        found = {name: "" if row.get(key) is None else row.text(key) for name, key in keys.items()}
        if not "".join(found.values()).strip():
            raise inputs.BadRow(f"{row.place} has neither lyrics nor tags.")
        return found

    return samples.read(path, list(keys.values()), song)


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    if items > 1:
        raise SlipwayError(f"--items is {items}; {model} makes one song a call.")
    options = {"seconds": _LOAD_TEST_SECONDS, "ignore_eos": True}
    return [song | options for song in read_samples(path or BUNDLED_SONGS, column)]


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.music.checkpoint import Music

    return Music(source, recipe)


def traced(response: Tensors) -> Floats:
    return response.get("trace", response["audio"])


def compare(answer: list[Tensors], expected: list[Any], limit: float) -> Comparison:
    """Each of `expected` is an array under the kind of its trace."""
    (kind,) = expected[0]
    found, wanted = list(map(traced, answer)), [one[kind] for one in expected]
    if [array.shape for array in found] != [array.shape for array in wanted]:
        return Comparison(np.ones(1), f"its {kind} are of another shape")
    if kind == "logits":
        return generate.compare([*map(_logprobs, found)], [*map(_logprobs, wanted)], limit)
    pairs = zip(found, wanted, strict=True)
    return Comparison(np.array([np.linalg.norm(a - b) / np.linalg.norm(b) / 2 for a, b in pairs]))


def _logprobs(logits: Floats) -> Floats:
    rows = logits.reshape(-1, logits.shape[-1]).astype(float)
    return np.asarray(rows - np.logaddexp.reduce(rows, 1, keepdims=True), np.float32)
