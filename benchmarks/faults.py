"""What callers of MiniLM see under overload, and when a process, a version or a replica goes."""

import argparse
import asyncio
import itertools
import signal
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import corpus
from race import SLIPWAY, build, megabytes, note, spread
from slipway import AsyncClient, Overloaded, SlipwayError
from slipway_build.repository import Repository

MODEL, SOURCE = "minilm", "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = itertools.cycle(corpus.draw(1000, seed=0))
OVERLOAD = 5


class Served(NamedTuple):
    process: subprocess.Popen
    address: str
    start_seconds: float


class Outcome(NamedTuple):
    due: float
    ended: float
    error: SlipwayError | None


@contextmanager
def serving(repository: Path, *flags: str) -> Iterator[Served]:
    began, command = time.monotonic(), [*SLIPWAY, "serve", "--repo", repository, "--port", "0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("Ready: "))
            yield Served(process, ready.split()[3].rstrip(".,"), time.monotonic() - began)
        finally:
            process.terminate()


async def ask(client: AsyncClient, size: int, due: float) -> Outcome:
    try:
        await client.embed(MODEL, itertools.islice(TEXTS, size), truncate=True)
    except SlipwayError as error:
        return Outcome(due, time.monotonic(), error)
    return Outcome(due, time.monotonic(), None)


@asynccontextmanager
async def callers(client: AsyncClient, count: int, size: int) -> AsyncIterator[list[Outcome]]:
    """Each calls again as soon as it has an answer, until the block ends."""

    async def repeat() -> None:
        while not ending.is_set():
            outcomes.append(outcome := await ask(client, size, time.monotonic()))
            await asyncio.sleep(0.05 if outcome.error else 0)

    outcomes, ending = [], asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(repeat())
        yield outcomes
        ending.set()


async def arrivals(client: AsyncClient, size: int, rate: float, seconds: int) -> list[Outcome]:
    sent, began = [], time.monotonic()
    for due in began + np.arange(0, seconds, 1 / rate):
        await asyncio.sleep(due - time.monotonic())
        sent.append(asyncio.create_task(ask(client, size, due)))
    return await asyncio.gather(*sent)


def milliseconds(outcomes: list[Outcome]) -> str:
    median, tail = np.percentile([1000 * (o.ended - o.due) for o in outcomes], [50, 99])
    return f"{median:,.0f} ms at the median and {tail:,.0f} at p99"


async def overload(repository: Path, size: int, seconds: int) -> str:
    async def watch_memory() -> None:
        for _ in range(4):
            await asyncio.sleep(seconds / 4)
            memory.append(f"{megabytes(served.process.pid):,.0f}")

    with serving(repository) as served:
        async with AsyncClient(served.address, retries=0) as client:
            async with callers(client, 32, size) as warm:
                await asyncio.sleep(10)
            capacity, memory = len(warm) / (warm[-1].ended - warm[0].due), []
            flood = arrivals(client, size, OVERLOAD * capacity, seconds)
            outcomes, _ = await asyncio.gather(flood, watch_memory())
            after = await arrivals(client, size, capacity / 2, 5)
    accepted = [o for o in outcomes if not o.error]
    refused = [o for o in outcomes if isinstance(o.error, Overloaded)]
    return (
        f"{OVERLOAD}x the capacity of {capacity:,.0f} requests a second, {size} texts each, for "
        f"{seconds} s: {len(accepted):,} answered, {milliseconds(accepted)}; {len(refused):,} "
        f"refused, {milliseconds(refused)}; {len(outcomes) - len(accepted) - len(refused)} failed "
        f"otherwise. Memory by quarter: {', '.join(memory)} MB. Then at half of capacity, "
        f"{milliseconds(after)}, and {sum(bool(o.error) for o in after)} failed."
    )


def descendant(served: Served, name: str) -> psutil.Process:
    for process in psutil.Process(served.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if name in process.name():
                return process
    raise LookupError(name)


async def dead_process(repository: Path, rounds: int) -> str:
    failed, back = [], []
    with serving(repository) as served:
        async with AsyncClient(served.address, retries=0) as client:
            for _ in range(rounds):
                async with callers(client, 8, 16) as outcomes:
                    await asyncio.sleep(1)
                    descendant(served, "stub").kill()
                    killed = time.monotonic()
                    while not (later := [o for o in outcomes if o.due > killed and not o.error]):
                        await asyncio.sleep(0.1)
                failed.append(max(o.ended for o in outcomes if o.due < killed) - killed)
                back.append(later[0].ended - killed)
    return (
        f"The model's process is killed: open calls fail in {spread(failed, 2)} s, and it answers "
        f"again in {spread(back, 1)} s. Start-up took {served.start_seconds:.1f} s."
    )


async def swaps(repository: Path, rounds: int) -> str:
    stored, taken = Repository(repository), []
    with serving(repository, "--reload") as served:
        client = AsyncClient(served.address, retries=0)
        async with client, callers(client, 8, 16) as outcomes:
            for _ in range(rounds):
                version = int(stored.publish(MODEL, stored.require(MODEL)).name)
                published = time.monotonic()
                while [model.version for model in await client.status()] != [version]:
                    await asyncio.sleep(0.1)
                taken.append(time.monotonic() - published)
    return f"{rounds} versions swapped in, each in {spread(taken, 1)} s: {failures(outcomes)}."


async def lost_replica(repository: Path, stop: signal.Signals) -> str:
    with ExitStack() as stack:
        first, second = (stack.enter_context(serving(repository)) for _ in range(2))
        client = AsyncClient(f"ipv4:{first.address},{second.address}")
        async with client, callers(client, 8, 1) as outcomes:
            await asyncio.sleep(5)
            first.process.send_signal(stop)
            stopped = time.monotonic()
            await asyncio.to_thread(first.process.wait)
            ended = time.monotonic() - stopped
            await asyncio.sleep(5)
    return f"One of two replicas gets {stop.name}, and ends in {ended:.1f} s: {failures(outcomes)}."


def failures(outcomes: list[Outcome]) -> str:
    slowest = 1000 * max(o.ended - o.due for o in outcomes)
    failed = sum(bool(o.error) for o in outcomes)
    return f"{failed} of {len(outcomes):,} calls failed, and the slowest took {slowest:,.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of each overload")
    parser.add_argument("--rounds", type=int, default=5, help="of kills, and of swaps")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        repository = Path(work)
        build(SOURCE, "--name", MODEL, "--repo", repository, "--engine", "openvino")
        for measure, *arguments in (
            (overload, 16, options.seconds),
            (overload, 1, options.seconds),
            (dead_process, options.rounds),
            (swaps, options.rounds),
            (lost_replica, signal.SIGKILL),
            (lost_replica, signal.SIGTERM),
        ):
            note(measure.__name__)
            print(asyncio.run(measure(repository, *arguments)), flush=True)


if __name__ == "__main__":
    main()
