"""What the log and the caller are told of a failure. Neither may learn the other's secrets."""

import traceback
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_backend import engines

_ENGINES = Path(engines.__file__).parent


class GraphError(Exception):
    """Of a graph that another Triton model runs."""


def for_caller(error: BaseException) -> str:
    """A library's message may hold the server's paths."""
    if isinstance(error, SlipwayError):
        return str(error)
    return f"The model failed with {type(error).__name__}; the server's log has the details."


def for_log(error: BaseException) -> str | None:
    """Any message may quote a request's text, but for an engine's, which sees only numbers."""
    if isinstance(error, SlipwayError):
        return for_log(error.__cause__) if error.__cause__ else None
    frames = traceback.extract_tb(error.__traceback__)
    in_engine = any(Path(frame.filename).parent == _ENGINES for frame in frames)
    is_safe = in_engine or isinstance(error, GraphError | MemoryError)
    message = str(error) if is_safe else "(withheld, since it may quote the request)"
    return f"{''.join(frames.format())}{type(error).__name__}: {message}"
