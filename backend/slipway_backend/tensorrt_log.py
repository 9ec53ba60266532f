"""TensorRT fails by returning None or False, and tells the reason only to its logger."""

from collections import deque
from functools import cache
from types import ModuleType
from typing import Any

_errors: deque[str] = deque(maxlen=8)


@cache
def logger(trt: ModuleType) -> Any:
    """One for the process: TensorRT keeps the first logger that it is given, and ignores others."""
    base: Any = trt.ILogger

    class Logger(base):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity in (base.Severity.INTERNAL_ERROR, base.Severity.ERROR):
                _errors.append(message.strip())

    made = Logger()
    # Some ONNX operators are plugins, which both the parser and the runtime must find.
    trt.init_libnvinfer_plugins(made, "")
    return made


def take() -> str:
    """The errors since the last call."""
    errors = _errors.copy()
    _errors.clear()
    return " ".join(dict.fromkeys(errors)) or "It gave no reason."
