"""What wide.py measures: subjects, each a built model with its loads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np

from interfaces import Way
from race import Contestant, Course, Peer

ENVIRONMENTS = Path(__file__).with_name(".work")


@dataclass(frozen=True)
class Load:
    title: str
    way: Way
    course: Course
    # Items a call, and calls at once.
    size: int
    callers: int
    # Every setting of every peer. The fastest whose errors are within `limit` is raced.
    peers: Mapping[str, Contestant]
    limit: float = np.inf
    # From the served precision and a round's items, the seconds of its products at the CPU's limit.
    least_seconds: Callable[[str, list], float] | None = None
    # Whether the server would remember one interface's inputs when the next sends them.
    is_cached: bool = False
    # Whether the README's chart shows it.
    is_headline: bool = False


@dataclass(frozen=True)
class Bench:
    # Kept between runs, with the builds and the peers' exports.
    work: Path
    opened: ExitStack = field(default_factory=ExitStack)

    @property
    def model(self) -> str:
        return self.work.name

    def peer(self, script: str, source: Path, environment: str = "peers") -> Peer:
        return self.opened.enter_context(Peer(python(environment), script, source, self.work))


@dataclass(frozen=True)
class Subject:
    title: str
    # Fetches or writes the source in a folder, and gives the arguments of `slipway build`.
    prepare: Callable[[Path], list]
    loads: Callable[[Bench], Iterator[Load]]


def python(environment: str) -> str:
    return str(ENVIRONMENTS / environment / "bin" / "python")


def grid(peer: Peer, library: str, precisions, streams, batches, **fixed) -> dict[str, Contestant]:
    def contestant(**settings) -> Contestant:
        return lambda items: peer.run(items, library=library, **settings, **fixed)

    return {
        f"{library} {precision}, streams {count}, batch {batch}": contestant(
            precision=precision, streams=count, batch=batch
        )
        for precision, count, batch in product(precisions, streams, batches)
    }
