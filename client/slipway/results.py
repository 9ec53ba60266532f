"""What calls return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranked:
    """A document's place in the caller's list, and the model's score for it."""

    index: int
    score: float


@dataclass(frozen=True)
class Decision:
    """The most likely label, the labels that apply, and every probability.

    With a single label, `labels` holds just `label`. With several, `classify` gives those from 0.5,
    likeliest first, and may give none. `decide` gives those from the threshold, and at least the
    likeliest, in the order asked or, with `top_k`, likeliest first.
    """

    label: str
    labels: list[str]
    scores: dict[str, float]


@dataclass(frozen=True)
class ModelStatus:
    """A loaded model. The last four fields are empty if Slipway did not build it."""

    name: str
    version: int
    task: str
    engine: str
    precision: str
    source: str
