"""Embedding through Slipway against its peers. Prints the tables of docs/benchmarks.md."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
from tritonclient.grpc.aio import InferenceServerClient

import conventional
import corpus
from interfaces import embedding, through_async_client, through_command
from peers import CORES
from race import (
    OURS,
    PRECISIONS,
    Contestant,
    Course,
    Peer,
    as_callers,
    build,
    fastest,
    megabytes,
    note,
    race,
    spread,
    timed,
)
from slipway import Client
from slipway_backend.manifest import Manifest
from slipway_build import launcher, local, source
from slipway_build.repository import Repository

MODEL = "model"
CALLERS = 32


@click.command()
@click.argument("hub_id", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--peer-python", required=True, help="The Python of the peers' environment.")
@click.option("--texts", "count", default=1000, help="Texts a round.")
@click.option("--rounds", default=7)
def main(hub_id: str, peer_python: str, count: int, rounds: int) -> None:
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-bench-")))
        repository = work / "repository"
        checkpoint = source.resolve(hub_id, None, repository).folder  # downloads, untimed
        build_seconds = [build(hub_id, "--name", MODEL, "--repo", repository) for _ in range(2)]
        folder = Repository(repository).require(MODEL)
        manifest = Manifest.read(folder)
        deployment, device = manifest.deployment, manifest.cache_key["device"]
        print(f"## {hub_id}\n\n{device}; {deployment.engine} {deployment.precision}\n")
        print("First build {:.0f} s; unchanged {:.1f} s\n".format(*build_seconds))

        started = time.perf_counter()
        server = stack.enter_context(launcher.serve(repository))
        print(f"Ready in {time.perf_counter() - started:.1f} s\n")
        client = stack.enter_context(Client(server.address))
        memory = [megabytes(server.process.pid)]

        peers = {
            library: stack.enter_context(Peer(peer_python, "peers.py", checkpoint, work))
            for library in ("sentence-transformers", "onnxruntime", "openvino")
        }
        note("Taking reference answers")
        everything = corpus.paragraphs()
        vectors, _ = _on_peer(peers, "sentence-transformers", "f32", 1, 8)(everything)
        reference = dict(zip(everything, _unit(vectors), strict=True))

        def errors(texts, found):
            return 1 - (_unit(found) * [reference[text] for text in texts]).sum(axis=1)

        course = Course(partial(corpus.draw, count), errors, "Texts", "1 - cosine")
        bulk = {
            OURS: timed(partial(client.embed, MODEL, truncate=True)),
            f"{OURS}, `AsyncClient`": through_async_client(
                embedding(MODEL), server.address, count, 1
            ),
            f"{OURS}, command line": through_command(embedding(MODEL), server.address, work),
            **_best_peers(peers, course),
        }
        note("Bulk")
        print(f"### Bulk\n\n{race(bulk, course, rounds)}\n")
        memory.append(megabytes(server.process.pid))

        callers = {
            OURS: through_async_client(embedding(MODEL), server.address, 1, CALLERS),
            **stack.enter_context(_conventional(work, course)),
        }
        note("Concurrent callers")
        print(f"### {CALLERS} callers, one text each\n\n{race(callers, course, rounds)}\n")
        memory.append(megabytes(server.process.pid))

        with local.load(folder, deployment) as in_process:
            print(f"### A lone short text\n\n{_lone(client, in_process)}\n")
        for seed in range(20):
            callers[OURS](corpus.draw(count, 2000 + seed))
            bulk[OURS](corpus.draw(count, 3000 + seed))
        memory.append(megabytes(server.process.pid))
        stages = ("ready", "after bulk", "after callers", f"after {40 * count:,} more texts")
        print("Server memory, MB: " + "; ".join(map("{} {:.0f}".format, stages, memory)))


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _on_peer(peers, library: str, precision: str, streams: int, batch: int) -> Contestant:
    settings = {"library": library, "precision": precision, "streams": streams, "batch": batch}
    return partial(peers[library].run, **settings)


def _best_peers(peers, course: Course) -> dict[str, Contestant]:
    grids = {
        "sentence-transformers": ({"f32", PRECISIONS[-1]}, [1], [8, 16, 32]),
        "onnxruntime": (["f32"], {1, CORES}, [2, 4, 8, 16]),
        "openvino": ([PRECISIONS[-1]], {1, CORES}, [4, 8, 16, 32]),
    }
    best = {}
    for library, grid in grids.items():
        note(f"Tuning {library}")
        settings = {
            "{} {}, streams {}, batch {}".format(library, *setting): _on_peer(
                peers, library, *setting
            )
            for setting in product(*grid)
        }
        name = fastest(settings, course)
        best[name] = settings[name]
    return best


@contextmanager
def _conventional(work: Path, course: Course) -> Iterator[dict[str, Contestant]]:
    """The set-up as people write it, and the best that a search over its settings finds."""
    repository, settings = work / "conventional", {}
    for instances, batch in [(1, CALLERS), (1, 4), (CORES, 1), (CORES, 2), (CORES, 8)]:
        name = conventional.write_model(
            repository, work, "openvino", PRECISIONS[-1], instances, batch
        )
        settings[f"instances {instances}, batches up to {batch}"] = name
    with launcher.serve(repository) as server:
        runs = {
            label: timed(partial(_conventional_callers, server.address, name))
            for label, name in settings.items()
        }
        note("Tuning the conventional set-up")
        usual, best = next(iter(runs)), fastest(runs, course)
        yield {f"Conventional: {usual}": runs[usual], f"Conventional, tuned: {best}": runs[best]}


def _conventional_callers(address: str, model: str, texts: list[str]) -> np.ndarray:
    async def run():
        async with InferenceServerClient(address) as client:
            return await as_callers(partial(conventional.embed_one, client, model), texts, CALLERS)

    return np.concatenate(asyncio.run(run()))


def _lone(client: Client, in_process: local.LocalCaller) -> str:
    short = [" ".join(text.split()[:6]) for text in corpus.draw(200, 0)]
    medians = {"served": [], "in process": []}
    for _ in range(8):
        for name, caller in zip(medians, (client, in_process), strict=True):
            embed = timed(partial(caller.embed, MODEL))
            medians[name].append(1000 * statistics.median(embed([text])[1] for text in short))
    served, direct = (values[1:] for values in medians.values())
    return (
        f"Served {spread(served, 2)} ms; in process {spread(direct, 2)} ms; "
        f"the difference {spread(np.subtract(served, direct), 2)} ms"
    )


if __name__ == "__main__":
    main()
