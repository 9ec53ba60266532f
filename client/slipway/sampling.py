"""How text is to be generated. The server and the client refuse by the same rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from slipway import bounded_json
from slipway.errors import InvalidRequest
from slipway.quoting import shown
from slipway.wire import encode_text

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_MESSAGES = 1024
# Of the options as JSON. The longest stops fit, even with every character escaped.
MAX_OPTIONS_BYTES = 64 << 10
ROLES = ("system", "user", "assistant")


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[Message] | Sequence[Mapping[str, str]]
# Whether a value will do, and what it must be.
Rule = tuple[Callable[[Any], bool], str]


class Sampling(TypedDict, total=False):
    """What is left out is as the checkpoint's generation_config.json has it."""

    max_tokens: int
    # 0 takes the likeliest token.
    temperature: float
    # 0 or -1 for all.
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int
    # The text ends before the first of these.
    stop: str | Sequence[str]
    ignore_eos: bool


def is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def is_whole(value: Any, low: int) -> bool:
    return type(value) is int and low <= value < 1 << 63


def is_among(value: Any, names: Sequence[str]) -> bool:
    return isinstance(value, str) and value in names


def _is_stop(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else value
    return (
        isinstance(stops, list | tuple)
        and len(stops) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    )


RULES: dict[str, Rule] = {
    "max_tokens": (lambda v: is_whole(v, 1), "a whole number from 1"),
    "temperature": (lambda v: is_number(v) and 0 <= v <= 100, "from 0 to 100"),
    "top_k": (lambda v: is_whole(v, -1), "a whole number from -1"),
    "top_p": (lambda v: is_number(v) and 0 < v <= 1, "above 0 and at most 1"),
    "repetition_penalty": (lambda v: is_number(v) and 0.01 <= v <= 100, "from 0.01 to 100"),
    "seed": (lambda v: type(v) is int and abs(v) < 1 << 64, "a whole number of up to 64 bits"),
    "stop": (_is_stop, f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"),
    "ignore_eos": (lambda v: type(v) is bool, "true or false"),
}


def check(
    options: object, rules: Mapping[str, Rule] = RULES, task: str = "generate"
) -> dict[str, Any]:
    """Those that are set. None stands for one that is not."""
    if not isinstance(options, Mapping):
        raise InvalidRequest(f"The options of {task} must be a JSON object.")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in rules:
            raise InvalidRequest(f"Unknown option {shown(name)}; {task} takes {', '.join(rules)}.")
        holds, wanted = rules[name]
        if not holds(value):
            raise InvalidRequest(f"{name} is {shown(value)}; it must be {wanted}.")
    return given


def check_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(
            f"A prompt must be a string, or a list of 1 to {MAX_MESSAGES:,} messages."
        )
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
            raise InvalidRequest(f"messages[{index}] must have a role and a content, and no more.")
        if not is_among(message["role"], ROLES):
            raise InvalidRequest(
                f"messages[{index}] has the role {shown(message['role'])}; the roles are "
                f"{', '.join(ROLES)}."
            )
        encode_text(f"The content of messages[{index}]", message["content"])
    return [Message(role=message["role"], content=message["content"]) for message in messages]


def from_json(subject: str, content: bytes) -> Any:
    """A request's options as written, for `check`."""
    return bounded_json.read(subject, content, MAX_OPTIONS_BYTES)
