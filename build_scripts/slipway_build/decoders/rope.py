"""Rotary frequencies, from either way in which configs give them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Rotary
from slipway_build.decoders.config import Config, Count, Positive


class _Plain(NamedTuple):
    frequencies: NDArray[np.float64]
    theta: float
    # The positions that the model was first trained on, and those that it has now.
    trained: int
    reach: int


def read(config: Config, size: int, max_positions: int) -> tuple[Rotary, float]:
    """For heads of `size`; and the gain that latent attention puts on its scores."""
    section = config.nested("rope_scaling", "rope_parameters")

    def either(key: str, default: float) -> float:
        return float(section.get(key, Positive, config.get(key, Positive, default)))

    if config.adapter.features.partial_rotary:
        size = int(size * min(1, either("partial_rotary_factor", 1)))
    if size % 2 or not size:
        raise SlipwayError(f"config.json would have {size} channels of a head turn, in pairs.")
    theta, key = either("rope_theta", 10_000), "original_max_position_embeddings"
    trained = config.get(key, Count, section.get(key, Count, max_positions))
    plain = _Plain(theta ** -(np.arange(0, size, 2) / size), theta, trained, max_positions)
    kind = section.get("rope_type", str, section.get("type", str, "default"))
    kind = config.adapter.rope_types.get(kind, kind)
    if kind not in _SCALINGS:
        raise SlipwayError(
            f"config.json has rotary scaling of type {kind!r:.40}; Slipway implements "
            f"{', '.join(_SCALINGS)}."
        )
    rotary = Rotary(**_SCALINGS[kind](section, plain))
    if kind != "yarn":
        return rotary, 1
    return rotary, _yarn_gain(
        _stretch(section, plain), section.get("mscale_all_dim", float, 0)
    ) ** 2


def _stretch(section: Config, plain: _Plain) -> float:
    return float(section.get("factor", Positive | None, None) or plain.reach / plain.trained)


def _linear(section: Config, plain: _Plain) -> dict[str, Any]:
    return {"frequencies": (plain.frequencies / section.get("factor", Positive)).tolist()}


def _blended(plain: _Plain, stretch: float, slowed: NDArray[np.float64]) -> list[float]:
    """`slowed` is 0 for a frequency that stays, and 1 for one that is fully stretched."""
    share = slowed.clip(0, 1)
    return list(plain.frequencies * (1 - share + share / stretch))


def _llama3(section: Config, plain: _Plain) -> dict[str, Any]:
    low, high = (section.get(f"{end}_freq_factor", Positive) for end in ("low", "high"))
    turns = plain.frequencies * plain.trained / (2 * math.pi)
    slowed = (high - turns) / max(high - low, 1e-9)
    return {"frequencies": _blended(plain, section.get("factor", Positive), slowed)}


def _yarn(section: Config, plain: _Plain) -> dict[str, Any]:
    def channel(key: str, default: float) -> float:
        """The one that makes so many turns over the trained positions."""
        turns = section.get(key, Positive | None, None) or default
        return len(plain.frequencies) * math.log(plain.trained / (2 * math.pi * turns), plain.theta)

    low, high, stretch = channel("beta_fast", 32), channel("beta_slow", 1), _stretch(section, plain)
    if section.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain.frequencies) - 1)
    slowed = (np.arange(len(plain.frequencies)) - low) / (high - low or 0.001)
    own, overall = (section.get(key, float, 0) for key in ("mscale", "mscale_all_dim"))
    gain = (
        _yarn_gain(stretch, own) / _yarn_gain(stretch, overall)
        if own and overall
        else _yarn_gain(stretch, 1)
    )
    return {"frequencies": _blended(plain, stretch, slowed), "gain": _gain(section, gain)}


def _yarn_gain(stretch: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(1, stretch))


def _longrope(section: Config, plain: _Plain) -> dict[str, Any]:
    factors = [section.get(f"{regime}_factor", list[Positive]) for regime in ("short", "long")]
    if any(len(listed) != len(plain.frequencies) for listed in factors):
        raise SlipwayError(
            "short_factor and long_factor in config.json must each have "
            f"{len(plain.frequencies)} values."
        )
    short, long = (plain.frequencies / factors).tolist()
    gain = math.sqrt(1 + math.log(max(1, _stretch(section, plain)), max(2, plain.trained)))
    return {
        "frequencies": short,
        "long_frequencies": long,
        "switch": plain.trained,
        "gain": _gain(section, gain),
    }


def _gain(section: Config, usual: float) -> float:
    return float(section.get("attention_factor", Positive | None, None) or usual)


_SCALINGS: dict[str, Callable[[Config, _Plain], dict[str, Any]]] = {
    "default": lambda section, plain: {"frequencies": plain.frequencies.tolist()},
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
