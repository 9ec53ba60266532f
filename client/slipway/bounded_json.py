"""Reads JSON that came from outside, within limits, and says what is wrong with it."""

import json
import re
from collections import Counter
from itertools import accumulate
from typing import Any

from slipway.errors import InvalidRequest
from slipway.quoting import shown

MAX_DEPTH = 32

# Strings, closed or not, and whatever else is no bracket.
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


class _Repeated(Exception):
    pass


def read(subject: str, content: bytes, max_bytes: int) -> Any:
    check_size(subject, content, max_bytes)
    try:
        return loads(subject, content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidRequest(f"{subject} is not JSON in UTF-8.") from None


def check_size(subject: str, content: bytes, max_bytes: int) -> None:
    if len(content) > max_bytes:
        raise InvalidRequest(
            f"{subject} has over {max_bytes:,} bytes of JSON, the limit. Shorten it."
        )


def loads(subject: str, text: str) -> Any:
    if _is_too_deep(text):
        raise InvalidRequest(f"{subject} nests over {MAX_DEPTH} levels deep, the limit.")
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        reason = error.msg.removesuffix(" at")
        raise InvalidRequest(f"{subject} is not JSON: {reason} at {place}.") from None
    except ValueError:
        raise InvalidRequest(f"{subject} has a number with too many digits.") from None
    except _Repeated as error:
        raise InvalidRequest(f"{subject} repeats the name {shown(error.args[0])}.") from None


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    return MAX_DEPTH + 1 in accumulate(map(_STEPS.__getitem__, _NOT_BRACKETS.sub("", text)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise _Repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
