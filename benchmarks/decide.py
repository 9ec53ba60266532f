"""GLiNER2 through Slipway against its peers. Prints the tables of docs/benchmarks.md."""

import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import numpy as np

import decide_source
from decide_peers import CALLERS, as_rows
from peers import CORES
from race import (
    OURS,
    SLIPWAY,
    Contestant,
    Course,
    Peer,
    as_callers,
    fastest,
    megabytes,
    note,
    race,
    timed,
)
from slipway import AsyncClient, Client
from slipway_backend.manifest import Manifest
from slipway_build import launcher
from slipway_build.repository import Repository

MODEL = "model"
# Lone requests in a round, by their length in tokens.
LONE = {48: 6, 128: 3, 512: 1}
STREAM = 32
BUILDS = {
    "default": [],
    "f32": ["--precision", "f32"],
    # Random weights cannot vouch for it, so this shows only what speed it could have.
    "int8": ["--engine", "openvino", "--precision", "int8", "--tolerance", "0.5"],
}
# Each with the streams and batch sizes to try on the mixed stream.
PEERS = {
    ("gliner2", "f32"): [(1, 1), (1, 2), (1, 4)],
    ("gliner2", "bf16"): [(1, 1), (1, 2), (1, 4)],
    ("onnxruntime", "f32"): [(1, 1), (CORES, 1), (CORES, 2)],
    ("openvino", "f32"): [(1, 1), (CORES, 1), (CORES, 2)],
    ("openvino", "bf16"): [(1, 1), (1, 4), (CORES, 1), (CORES, 2), (CORES, 4)],
}


@click.command()
@click.argument("builds", nargs=-1, type=click.Choice(BUILDS))
@click.option("--peer-python", required=True, help="The Python of the peers' environment.")
@click.option("--work", type=Path, default=Path(__file__).with_name(".work") / "decide")
@click.option("--only", multiple=True, help="Race only this peer library. May be repeated.")
@click.option("--lone/--no-lone", default=True, help="Time lone requests too.")
@click.option("--rounds", default=5)
def main(builds: tuple, peer_python: str, work: Path, only: tuple, lone: bool, rounds: int) -> None:
    source = work / "checkpoint"
    if not source.exists():
        decide_source.write(source)
    repositories = [
        _build(source, work / kind, BUILDS[kind]) for kind in builds or ["default", "f32"]
    ]
    requests = decide_source.Requests(source)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(launcher.serve(root)) for name, root in repositories}
        memory = {name: [megabytes(server.process.pid)] for name, server in servers.items()}
        libraries = {
            library: stack.enter_context(Peer(peer_python, "decide_peers.py", source, work))
            for library in ("gliner2", "onnxruntime", "openvino")
        }

        def peer(library: str, precision: str, streams: int = 1, batch: int = 1) -> Contestant:
            settings = {"precision": precision, "streams": streams, "batch": batch}
            return partial(libraries[library].run, library=library, **settings)

        def course(pool: list, count: int) -> Course:
            note("Taking reference answers")
            wanted = dict(zip(map(json.dumps, pool), peer("gliner2", "f32")(pool)[0], strict=True))
            return Course(
                lambda seed: random.Random(seed).sample(pool, count),
                lambda items, found: abs(found - [wanted[json.dumps(i)] for i in items]).max(1),
                "Requests",
                "probability error",
            )

        raced = {kind: grid for kind, grid in PEERS.items() if not only or kind[0] in only}
        for tokens, count in LONE.items() if lone else ():
            ours = {name: timed(partial(_in_turn, s.address)) for name, s in servers.items()}
            peers = {" ".join(kind): peer(*kind) for kind in raced}
            table = race(ours | peers, course(requests.of_length(tokens, 2 * count), count), rounds)
            print(f"### One request at a time, {tokens} tokens\n\n{table}\n", flush=True)

        pool = requests.mixed()
        stream = course(pool, STREAM)
        contestants = {name: timed(partial(_callers, s.address)) for name, s in servers.items()}
        for kind, grid in raced.items():
            note(f"Tuning {' '.join(kind)}")
            name = "{} {}, streams {}, batch {}".format
            settings = {name(*kind, *setting): peer(*kind, *setting) for setting in grid}
            best = fastest(settings, stream)
            contestants[best] = settings[best]
            # Also as a server that does not sort by length would run it.
            if kind == ("openvino", "bf16"):
                contestants[name(*kind, CORES, 1)] = settings[name(*kind, CORES, 1)]
        lengths = [requests.tokens(*request) for request in pool]
        sizes = f"{min(lengths)} to {max(lengths)} tokens, mean {np.mean(lengths):.0f}"
        print(f"### {CALLERS} callers; {sizes}")
        print(f"\n{race(contestants, stream, rounds)}\n")
        for name, server in servers.items():
            memory[name].append(megabytes(server.process.pid))
            print("{}: {:,.0f} MB when ready, {:,.0f} MB at the end".format(name, *memory[name]))


def _build(source: Path, root: Path, options: list[str]) -> tuple[str, Path]:
    command = [*SLIPWAY, "build", source, "--name", MODEL, "--repo", root, *options]
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, megabytes(process.pid))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    deployment = Manifest.read(Repository(root).require(MODEL)).deployment
    name = f"{OURS}, {deployment.engine} {deployment.precision}"
    print(f"{name}: built in {time.perf_counter() - start:.0f} s, in {peak:,.0f} MB\n")
    return name, root


def _rows(answers: list) -> np.ndarray:
    return as_rows([[p for task in a.values() for p in task.scores.values()] for (a,) in answers])


def _in_turn(address: str, requests: list) -> np.ndarray:
    with Client(address) as client:
        return _rows([client.decide(MODEL, [text], tasks) for text, tasks in requests])


def _callers(address: str, requests: list) -> np.ndarray:
    async def run():
        async with AsyncClient(address) as client:
            return await as_callers(
                lambda request: client.decide(MODEL, request[:1], request[1]), requests, CALLERS
            )

    return _rows(asyncio.run(run()))


if __name__ == "__main__":
    main()
