"""What calls return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranked:
    """A document's place in the caller's list, and the model's score for it."""

    index: int
    score: float


@dataclass(frozen=True)
class Decision:
    """The most likely label, the labels that apply (likeliest first), and every probability.

    For a single-label model, `labels` holds just `label`. For a multi-label model it holds those
    with a probability of 0.5 or more, and may be empty.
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
