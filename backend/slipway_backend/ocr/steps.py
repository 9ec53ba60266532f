"""A page's work is a generator: it yields the graph runs that it needs, and is sent their outputs.

So the pipeline reads from top to bottom, and a scheduler decides what runs when, and with what.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from slipway.wire import Tensors
from slipway_backend.manifest import Record

# The graphs, named as their parts are. Each takes PIXELS: uint8 [n, height, width, 3], in BGR.
DET, REC, ORIENT = "det", "rec", "orient"
PIXELS = "pixels"
# det: float32 [n, height, width], the probability of lying in the core of a line.
TEXT_MAP = "text_map"
# rec: int32 and float32 [n, steps], the likeliest class and its probability, and the probability of
# the last class, which is a space in most alphabets.
CLASSES, SCORES, SPACES = "classes", "scores", "spaces"
# orient: float32 [n], the probability of being upside down.
INVERTED = "inverted"

# uint8 [height, width, 3], in BGR.
Pixels = NDArray[Any]


class Run(NamedTuple):
    graph: str
    # Height and width.
    size: tuple[int, int]
    # Called just before the run, so that waiting runs take no memory.
    pixels: Callable[[], Pixels]


# Outputs come without the batch axis.
type Steps[T] = Generator[list[Run], list[Tensors], T]


class Settings(Record):
    # By class. The first is CTC's blank.
    alphabet: list[str]
    line_height: int
    # A pixel of the text map counts from `threshold`, and a line from a mean of `box_threshold`.
    threshold: float
    box_threshold: float
    # A line's core grows on every side by this many times its area over its perimeter.
    unclip_ratio: float
    # Height and width, if there is an `orient` graph.
    orient_size: tuple[int, int] | None
    # New requests are refused while this many wait.
    queue_requests: int


def together[T](*tasks: Steps[T]) -> Steps[list[T]]:
    """Advance several at once, so that their runs can share batches and streams."""
    results: dict[int, T] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while True:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = tasks[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
        if not asked:
            return [results[index] for index in range(len(tasks))]
        outputs = iter((yield [run for runs in asked.values() for run in runs]))
        replies = {index: [next(outputs) for _ in runs] for index, runs in asked.items()}
