"""The `tasks` of a `decide` call: what callers may write, and its checks. See docs/decide.md."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

import numpy as np

from slipway import bounded_json, wire
from slipway.errors import InvalidRequest
from slipway.quoting import shown
from slipway.sampling import is_among

MAX_LABELS = 256
MAX_BYTES = 256 << 10

# Names, or names with their descriptions.
Labels = Sequence[str] | Mapping[str, str]


class TaskOptions(TypedDict, total=False):
    labels: Labels
    multi_label: bool
    threshold: float
    top_k: int | None
    activation: Literal["auto", "sigmoid", "softmax"]
    prompt: str | None
    label_descriptions: Mapping[str, str]
    # Each is a text and its label.
    examples: Sequence[Sequence[str]]


Tasks = Mapping[str, Labels | TaskOptions | Mapping[str, Any]]

# So that a schema written for the gliner2 package works as it is.
_GLINER2_NAMES = {"cls_threshold": "threshold", "class_act": "activation"}


@dataclass(frozen=True)
class Question:
    """One of the tasks, checked. Its fields after `name` are those of `TaskOptions`."""

    name: str
    labels: list[str]
    multi_label: bool
    threshold: float
    top_k: int | None
    activation: Literal["sigmoid", "softmax"]
    prompt: str
    label_descriptions: dict[str, str]
    examples: list[tuple[str, str]]

    @property
    def heading(self) -> str:
        return f"{self.name}: {self.prompt}" if self.prompt else self.name

    @property
    def subject(self) -> str:
        return _subject(self.name)


def parse(tasks: object) -> list[Question]:
    if not isinstance(tasks, Mapping) or not tasks:
        raise InvalidRequest(
            f"tasks is {shown(tasks)}; it must give each task's labels, like "
            '{"team": ["billing", "support"]}.'
        )
    if len(tasks) > MAX_LABELS:
        raise InvalidRequest(f"There are {len(tasks):,} tasks; the limit is {MAX_LABELS} labels.")
    questions = [_question(_name("A task's name", name), task) for name, task in tasks.items()]
    _check_label_count(label_count(questions))
    for one in questions:
        # The model reads a task as "name: prompt", so it could not tell these two apart.
        heading = f"{one.heading} "
        for other in questions:
            end = len(other.name)
            if (
                end > len(one.name)
                and heading.startswith(other.name)
                and heading.startswith((" ", ":"), end)
            ):
                raise InvalidRequest(
                    f"{one.subject} with its prompt collides with {other.subject}. Rename one."
                )
    return questions


def label_count(questions: Sequence[Question]) -> int:
    return sum(len(question.labels) for question in questions)


def to_json(questions: Sequence[Question]) -> bytes:
    options = TaskOptions.__annotations__
    tasks = {q.name: {key: getattr(q, key) for key in options} for q in questions}
    raw = json.dumps(tasks, ensure_ascii=False, separators=(",", ":")).encode()
    bounded_json.check_size("tasks", raw, MAX_BYTES)
    return raw


def from_json(raw: bytes) -> Any:
    """The tasks as written, for `parse`."""
    return bounded_json.read("tasks", raw, MAX_BYTES)


def _check_label_count(count: int) -> None:
    if count > MAX_LABELS:
        raise InvalidRequest(f"tasks have {count:,} labels in all; the limit is {MAX_LABELS}.")


def _question(name: str, task: object) -> Question:
    subject = _subject(name)
    has_options = isinstance(task, Mapping) and (
        "labels" in task or any(map(_is_list, task.values()))
    )
    options = _options(subject, task) if has_options else {"labels": task}

    def option(key: str, default: Any, is_valid: Any, wanted: str) -> Any:
        value = options.get(key)
        if value is not None and not is_valid(value):
            raise InvalidRequest(f"{subject} has {key} {shown(value)}; it must be {wanted}.")
        return default if value is None else value

    written = option("labels", (), _is_collection, "a list, or a dict of labels' descriptions")
    _check_label_count(len(written))
    labels = [_name(f"A label of {subject}", label) for label in written]
    if not labels:
        raise InvalidRequest(f'{subject} has no labels. Give it a list, or a dict with "labels".')
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise InvalidRequest(f"{subject} repeats the label {shown(repeated[0])}.")
    described = option("label_descriptions", {}, lambda v: isinstance(v, Mapping), "a dict")
    if isinstance(written, Mapping):
        if described:
            raise InvalidRequest(
                f"{subject} has descriptions in both labels and label_descriptions."
            )
        described = written
    multi_label = option(
        "multi_label", False, lambda v: isinstance(v, bool | np.bool_), "true or false"
    )
    activations = ("auto", "sigmoid", "softmax")
    activation = option(
        "activation", "auto", lambda v: is_among(v, activations), "auto, sigmoid or softmax"
    )
    threshold = option("threshold", 0.5, lambda v: _is(Real, v) and 0 <= v <= 1, "from 0 to 1")
    top_k = option("top_k", None, lambda v: _is(Integral, v) and v >= 1, "a whole number from 1")
    examples = option("examples", (), _are_pairs, "a list of [text, label] pairs")
    known = set(labels)
    return Question(
        name=name,
        labels=labels,
        multi_label=bool(multi_label),
        threshold=float(threshold),
        top_k=top_k and min(int(top_k), MAX_LABELS),
        activation=activation.replace("auto", "sigmoid" if multi_label else "softmax"),
        prompt=_text(f"The prompt of {subject}", option("prompt", "", lambda _: True, "")),
        # Like gliner2, leave out those of other labels: one pool may serve many tasks.
        label_descriptions={
            label: _text(f"The description of the label {shown(label)} in {subject}", text)
            for label, text in described.items()
            if label in known
        },
        examples=[
            (_text(f"An example of {subject}", text), label)
            for text, label in examples
            if _text(f"An example's label in {subject}", label) in known
        ],
    )


def _options(subject: str, written: Any) -> dict[str, Any]:
    for theirs, ours in _GLINER2_NAMES.items():
        if theirs in written and ours in written:
            raise InvalidRequest(f"{subject} has both {ours} and {theirs}, which are one option.")
    keys = [_GLINER2_NAMES.get(key, key) for key in written]
    for key in keys:
        if key not in TaskOptions.__annotations__:
            raise InvalidRequest(
                f"{subject} has the unknown option {shown(key)}; the options are "
                f"{', '.join(TaskOptions.__annotations__)}."
            )
    return dict(zip(keys, written.values(), strict=True))


def _is(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_list(value: object) -> bool:
    """Or anything else that has an order, like an array or an enumeration."""
    is_other = isinstance(value, str | bytes | set | frozenset | Mapping)
    return isinstance(value, Collection) and not is_other and getattr(value, "ndim", 1) > 0


def _is_collection(value: object) -> bool:
    return _is_list(value) or isinstance(value, Mapping)


def _are_pairs(value: Any) -> bool:
    return _is_list(value) and all(_is_list(pair) and len(pair) == 2 for pair in value)


def _text(subject: str, value: Any) -> str:
    return wire.encode_text(subject, value).decode()


def _name(subject: str, value: Any) -> str:
    if not (name := _text(subject, value)).strip():
        raise InvalidRequest(f"{subject} is blank.")
    return name


def _subject(name: str) -> str:
    return f"tasks[{shown(name)}]"
