"""The calls on a `music` model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slipway import composing, wire
from slipway.calls import Call, check_list
from slipway.errors import InvalidRequest
from slipway.results import Song
from slipway.wire import Request, Tensors

# The codec works on so many seconds, however short the song.
_WINDOW_SECONDS = 30


def music(model: str, arguments: Mapping[str, Any], stream: bool) -> Call[Song]:
    request, seconds = _request(stream, **arguments)
    return Call(model, "music", [request], join, patience=seconds)


def trace(
    model: str, songs: Iterable[Mapping[str, Any]], kind: composing.Trace
) -> Call[list[Tensors]]:
    check_list("songs", songs, "dicts of the arguments of `music`")
    asked = [_request(False, **song, trace=kind) for song in songs]
    patience = sum(seconds for _, seconds in asked)
    return Call(model, "music", [request for request, _ in asked], list, patience=patience)


def join(responses: Sequence[Tensors]) -> Song:
    last = responses[-1]
    return Song(
        audio=np.hstack([response["audio"] for response in responses]),
        sample_rate=int(last["sample_rate"][0]),
        codes=np.hstack([response["codes"] for response in responses]),
        seed=int(last["seed"][0]),
        finish_reason=last["finish_reason"][0].decode() if "finish_reason" in last else None,
    )


def _request(
    stream: bool, /, lyrics: str = "", tags: str = "", codes: ArrayLike | None = None, **given: Any
) -> tuple[Request, float]:
    """And the seconds of audio that the server has to work on."""
    options = composing.check(given)
    texts = {"lyrics": lyrics, "tags": tags, "options": json.dumps(options)}
    inputs: dict[str, Any] = {
        name: wire.bytes_tensor([wire.encode_text(name, text)]) for name, text in texts.items()
    }
    seconds = options.get("seconds", composing.DEFAULTS["seconds"])
    if codes is not None:
        array = np.asarray(codes)
        if array.ndim != 2 or array.dtype.kind not in "iu":
            raise InvalidRequest("codes must be whole numbers, [books, frames], as a Song has.")
        # A value past 32 bits must not wrap round into the table.
        inputs["codes"] = np.where((array >= 0) & (array < 1 << 31), array, -1).astype(np.int32)
        seconds = array.shape[1] * composing.FRAME_MS / 1000
    return Request({**inputs, "stream": np.array([stream])}), seconds + _WINDOW_SECONDS
