"""The gate's calls on a music model, with the reference's answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slipway.client import Caller
from slipway.composing import FRAME_MS, Trace
from slipway_backend.manifest import Deployment
from slipway_backend.music.codec import WINDOW
from slipway_build import local
from slipway_build.gate import Probe
from slipway_build.tasks import Arguments, Evidence
from slipway_build.tasks.music import traced

# Labels begin with the part that they test.
GENERATOR, CODEC = "the generator", "the codec"
# With eight codes a frame, four songs of so many make 2,000 tokens.
_SONGS, _FRAMES = 4, 63
_STORED_FRAMES, _STORED_STEPS = 4, 2


def evidence(
    folder: Path, deployment: Deployment, bundled: list[Arguments], own: list[Arguments]
) -> Evidence:
    with local.load(folder, deployment) as reference:
        together = _written(reference, "several songs", bundled, _FRAMES)
        alone = _written(reference, "a song alone", bundled[-1:], _STORED_FRAMES)
        samples = [_written(reference, "your samples", own, _FRAMES)] if own else []
        codes = np.hstack([song["codes"] for song in together.arguments["asked"]])
        longer = np.tile(codes, 2)[:, : WINDOW + 1]
        window = _decoded(reference, "one window", "latents", codes=codes)
        stored = [
            alone,
            _decoded(reference, "two windows", "latents", codes=longer, codec_steps=_STORED_STEPS),
            _decoded(reference, "a waveform", "waveform", codes=codes[:, :_STORED_FRAMES]),
        ]
    return Evidence([together, *samples, *stored, window], stored)


def of_samples(folder: Path, deployment: Deployment, songs: list[Arguments]) -> list[Probe]:
    with local.load(folder, deployment) as reference:
        return [_written(reference, "your samples", songs, _FRAMES)]


def _written(reference: Caller, label: str, songs: Sequence[Arguments], frames: int) -> Probe:
    """The reference writes the songs' beginnings, and a candidate is made to write the same."""
    options = {"seconds": (frames - 1) * FRAME_MS / 1000, "ignore_eos": True}
    seeded = [{**song, **options, "seed": seed} for seed, song in enumerate(songs[:_SONGS])]
    answers = reference.trace_music("reference", seeded, "logits")
    asked = [{**song, "codes": own["codes"]} for song, own in zip(songs, answers, strict=False)]
    return _probe(f"{GENERATOR}, {label}", asked, "logits", [traced(own) for own in answers])


def _decoded(reference: Caller, label: str, kind: Trace, **song: object) -> Probe:
    asked = [{**song, "seed": 0}]
    (answer,) = reference.trace_music("reference", asked, kind)
    return _probe(f"{CODEC}, {label}", asked, kind, [traced(answer)])


def _probe(label: str, asked: list[Arguments], kind: Trace, arrays: list[object]) -> Probe:
    expected = [{kind: array} for array in arrays]
    return Probe(
        label=label,
        method="trace_music",
        arguments={"asked": asked, "kind": kind},
        expected=expected,
    )
