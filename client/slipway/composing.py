"""How a song is to be made. The server and the client refuse by the same rules."""

from typing import Any, Literal, TypedDict, get_args

from slipway import sampling
from slipway.sampling import Rule, is_among, is_number

FRAME_MS = 80
_MOST_SECONDS = 3600

# What a check of the model can ask for. `waveform` is the sound of the noise that the flow starts
# from, which no rounding before it can move.
Trace = Literal["logits", "latents", "waveform"]


class Composing(TypedDict, total=False):
    # At most: the model may end the song sooner.
    seconds: float
    # If it is left out, the server draws one.
    seed: int
    temperature: float
    top_k: int
    # How hard the generator is pushed towards the prompt. 1 is not at all, for half the work.
    guidance: float
    ignore_eos: bool
    codec_steps: int
    codec_guidance: float


DEFAULTS: Composing = {
    "seconds": 120,
    "temperature": 1.0,
    "top_k": 50,
    "guidance": 1.5,
    "ignore_eos": False,
    "codec_steps": 10,
    "codec_guidance": 1.25,
}
_GUIDANCE: Rule = (lambda v: is_number(v) and 1 <= v <= 20, "from 1 to 20")
_RULES: dict[str, Rule] = {
    "seconds": (
        lambda v: is_number(v) and 0 < v <= _MOST_SECONDS,
        f"above 0 and at most {_MOST_SECONDS:,}",
    ),
    "seed": (lambda v: type(v) is int and 0 <= v < 1 << 32, "a whole number from 0 to 2**32 - 1"),
    **{name: sampling.RULES[name] for name in ("temperature", "top_k", "ignore_eos")},
    "guidance": _GUIDANCE,
    "codec_steps": (lambda v: type(v) is int and 1 <= v <= 100, "a whole number from 1 to 100"),
    "codec_guidance": _GUIDANCE,
    "trace": (lambda v: is_among(v, get_args(Trace)), "logits, latents or waveform"),
}


def check(options: object) -> dict[str, Any]:
    return sampling.check(options, _RULES, "music")


def frames(seconds: float) -> int:
    """As heartlib counts: one more than fit."""
    return round(seconds * 1000) // FRAME_MS + 1
