"""Every model of a repository at once, for a long time, with each answer held to the gate.

Other callers meanwhile give up early, drop streams and send bad requests.
"""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil

import corpus
from race import megabytes
from slipway import Client, DeadlineExceeded, InvalidRequest, Overloaded, wire
from slipway_backend.manifest import Manifest
from slipway_build import gate, launcher, tasks, triton_config
from slipway_build.repository import Repository

READINGS = 10
# In seconds. Deadlines are drawn from this to a hundred times this.
SOONEST = 0.0003
TEXTS = corpus.paragraphs()


class Subject:
    def __init__(self, name: str, folder: Path) -> None:
        manifest = Manifest.read(folder)
        self.name, self.task = name, manifest.deployment.task
        self.streams = wire.CONTRACTS[self.task].streams
        self.limit, self.probes = manifest.served_verdict.limit, gate.read(folder / gate.FILE_NAME)


def subjects(repository: Repository) -> Iterator[Subject]:
    for name in repository.models():
        if not triton_config.owner(triton_config.read(repository.root / name)):
            yield Subject(name, repository.require(name))


def check(client: Client, subject: Subject, rng: random.Random) -> str:
    probe = rng.choice(subject.probes)
    if failure := gate.run(client, subject.name, subject.task, [probe], subject.limit).failure:
        raise AssertionError(f"{subject.name}: {failure}")
    return "checked"


def give_up(soonest: float, client: Client, subject: Subject, rng: random.Random) -> str:
    probe = rng.choice(subject.probes)
    try:
        with Client(client.address, timeout=soonest * 100 ** rng.random()) as hurried:
            tasks.call(hurried, subject.name, probe.method or subject.task, probe.arguments)
    except DeadlineExceeded:
        return f"expired {'streams' if subject.streams else 'unary calls'}"
    return "hurried and answered"


def misbehave(client: Client, subject: Subject, rng: random.Random) -> str:
    text = rng.choice(TEXTS)[:200]
    streams = {
        "generate": partial(client.stream, subject.name, text, max_tokens=200, temperature=1),
        "music": partial(client.stream_music, subject.name, tags="piano", seconds=30),
    }
    if subject.task in streams:
        with closing(streams[subject.task]()) as pieces:
            next(pieces, None)
        return "streams dropped"
    try:
        if subject.task == "ocr":
            client.ocr(subject.name, [text.encode()])
        else:  # too long, if not for the wrong task
            client.embed(subject.name, [f"{text} " * 1000])
    except InvalidRequest:
        return "bad requests"
    raise AssertionError(f"{subject.name} answered a bad request")


def resources(pid: int) -> str:
    owned = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    regions = {m.path for p in owned for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
    shared = sum(Path(region).stat().st_size for region in regions) / 1e6
    threads, files = sum(p.num_threads() for p in owned), sum(p.num_fds() for p in owned)
    # A model's process is started with its instance's name.
    names = [next((w[:-4] for w in p.cmdline() if w.endswith("_0_0")), p.name()) for p in owned]
    each = ", ".join(
        f"{n} {p.memory_info().rss / 1e6:.0f}" for n, p in zip(names, owned, strict=True)
    )
    return (
        f"{megabytes(pid):,.0f} MB ({shared:,.0f} shared), {threads} threads, {files} files; {each}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument(
        "--unary-deadline",
        type=float,
        default=SOONEST,
        help="The shortest, in seconds. Triton 2.51 can crash on the default: see docs/serving.md.",
    )
    options = parser.parse_args()
    everyone = [s for s in subjects(Repository(options.repository)) if s.probes]

    def repeat(seed: int, act: Callable[..., str], chosen: list[Subject]) -> Counter:
        rng, done = random.Random(seed), Counter()
        while chosen and time.monotonic() < end:
            try:
                done[act(client, rng.choice(chosen), rng)] += 1
            except Overloaded:
                done["overloaded"] += 1
        return done

    acts = [
        *[(check, everyone)] * 6,
        (misbehave, everyone),
        (partial(give_up, SOONEST), [s for s in everyone if s.streams]),
        (partial(give_up, options.unary_deadline), [s for s in everyone if not s.streams]),
    ]
    with (
        launcher.serve(options.repository) as server,
        Client(server.address, timeout=900) as client,
        ThreadPoolExecutor(len(acts)) as pool,
    ):
        end = time.monotonic() + 60 * options.minutes
        callers = [pool.submit(repeat, seed, *act) for seed, act in enumerate(acts)]
        for reading in range(1, READINGS + 1):
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(60 * options.minutes / READINGS)
            if server.process.poll() is not None:
                end = 0
                sys.exit("\n".join([f"It ended: {server.run.failure()}", *server.run.log]))
            print(f"{reading / READINGS:.0%}: {resources(server.process.pid)}", flush=True)
        done = sum((caller.result() for caller in callers), Counter())
    print(f"{len(everyone)} models; {', '.join(f'{n:,} {what}' for what, n in done.items())}.")


if __name__ == "__main__":
    main()
