"""The `tensor` task against its peers. Prints the tables of docs/benchmarks.md."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import onnx

import tensor_sources
from peers import CORES
from race import OURS, Course, Peer, build, fastest, note, package_folder, race, spread, timed
from slipway import Client
from slipway_backend.manifest import Manifest
from slipway_build import launcher
from slipway_build.paddle import conversion, folder
from slipway_build.repository import Repository
from slipway_build.workspace import cache

HUB_IDS = {"resnet": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
# Images a round: about a second's worth.
COUNTS = {"resnet": 96, "vit": 32, "mobilenet": 256}
SAMPLES, IMAGES, CALLERS, BATCH = 200, 256, 4, 8
ORT = "ONNX Runtime, defaults"


@click.command()
@click.argument("models", nargs=-1, type=click.Choice([*COUNTS, "transport"]))
@click.option("--peer-python", required=True, help="The Python of the peers' environment.")
@click.option("--rounds", default=7)
def main(models: tuple[str, ...], peer_python: str, rounds: int) -> None:
    for model in models or (*COUNTS, "transport"):
        with tempfile.TemporaryDirectory(prefix="slipway-bench-") as work:
            print(f"## {model}\n")
            if model == "transport":
                _transport(Path(work))
            else:
                _compare(model, peer_python, rounds, Path(work))


def _compare(model: str, python: str, rounds: int, work: Path) -> None:
    source, graph = prepare(model, python, work)
    repository, images = work / "repository", np.load(work / "images.npy")
    options = [source, "--repo", repository, "--samples", work / "samples.npy"]
    seconds = build(*options, "--name", "chosen")
    built = Manifest.read(Repository(repository).require("chosen"))
    print(f"{built.cache_key['device']}; built in {seconds:.0f} s\n")
    passed = {
        f"{c.engine}-{c.precision}": c
        for c in built.candidates
        if c.verdict and not c.verdict.failure
    }
    (winner,) = (name for name, candidate in passed.items() if not candidate.lost_because)
    others = [name for name in passed if name != winner]
    for name in others:
        engine, precision = name.split("-")
        build(*options, "--name", name, "--engine", engine, "--precision", precision)

    with ExitStack() as stack:
        client = stack.enter_context(
            Client(stack.enter_context(launcher.serve(repository)).address)
        )
        peer = stack.enter_context(Peer(python, "tensor_peers.py", graph, work))
        callers = stack.enter_context(ThreadPoolExecutor(2 * CALLERS))

        def served(name, batch, at_once):
            def run(items):
                picked = images[items]
                calls = [{"x": picked[i : i + batch]} for i in range(0, len(picked), batch)]
                ask = partial(client.infer, name)
                start = time.perf_counter()
                shares = callers.map(lambda n: list(map(ask, calls[n::at_once])), range(at_once))
                answers = [None] * len(calls)
                for n, share in enumerate(shares):
                    answers[n::at_once] = [next(iter(answer.values())) for answer in share]
                return np.concatenate(answers), time.perf_counter() - start

            return run

        def library(name, precision, streams, batch):
            return partial(
                peer.run, library=name, precision=precision, streams=streams, batch=batch
            )

        reference, _ = library("onnxruntime", "f32", 1, 8)(list(range(IMAGES)))

        def errors(items, found):
            wanted = reference[items]
            return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)

        def draw(seed):
            return random.Random(seed).sample(range(IMAGES), COUNTS[model])

        course = Course(draw, errors, "Images", "relative L2")

        def best(label, name, precision, streams):
            settings = {
                f"{label}, {f'{n} streams, ' * (n > 1)}batch {batch}": library(
                    name, precision, n, batch
                )
                for n, batch in product(streams, (1, 4, BATCH))
            }
            note(f"Tuning {label}")
            chosen = fastest(settings, course)
            return {chosen: settings[chosen]}

        busy = {
            f"{OURS}, {winner} {passed[winner].detail}".strip(): served("chosen", BATCH, CALLERS),
            f"{OURS}, {2 * CALLERS} callers with one image each": served("chosen", 1, 2 * CALLERS),
            **{f"Forced to {name}": served(name, BATCH, CALLERS) for name in others},
            **best(ORT, "onnxruntime", "f32", [1]),
            **best("OpenVINO f32", "openvino", "f32", {1, CORES}),
            **best("OpenVINO bf16", "openvino", "bf16", {1, CORES}),
        }
        print(f"### {CALLERS} callers, {BATCH} images each\n\n{race(busy, course, rounds)}\n")
        lone = {OURS: served("chosen", 1, 1), ORT: library("onnxruntime", "f32", 1, 1)}
        print(f"### One image at a time\n\n{race(lone, course, rounds)}\n")


def prepare(model: str, python: str, work: Path) -> tuple[Path, Path]:
    """The source, and the ONNX file that peers run. No timed image is a sample."""
    photos = package_folder(python, "skimage") / "data"
    hub_id = HUB_IDS.get(model, HUB_IDS["resnet"])
    for seed, (name, count) in enumerate({"samples": SAMPLES, "images": IMAGES}.items()):
        np.save(
            work / name, tensor_sources.prepared(hub_id, tensor_sources.crops(photos, count, seed))
        )
    if model in HUB_IDS:
        tensor_sources.export(hub_id, work / "model.onnx")
        return work / "model.onnx", work / "model.onnx"
    command = [sys.executable, tensor_sources.__file__, work / "samples.npy", work / "paddle"]
    subprocess.run(command, check=True, capture_output=True)
    return work / "paddle", conversion.to_onnx(folder.find(work / "paddle"), cache())


def _transport(work: Path) -> None:
    """Round trips of models that compute next to nothing."""
    graphs = {
        "3 MB in, 4 bytes out": "(float[1] y) { y = Slice(x, zero, one) }",
        "3 MB in, 3 MB out": "(float[786432] y) { y = Neg(x) }",
    }
    layouts, names = ("fused", "split"), {}
    for index, (label, text) in enumerate(graphs.items()):
        constants = "<int64[1] zero = {0}, int64[1] one = {1}>"
        text = f"g (float[786432] x) => {text}".replace(") {", f") {constants} {{")
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
        onnx.save(model, work / "model.onnx")
        for layout in layouts:
            names[label, layout] = f"{layout}{index}"
            options = ["--layout", layout, "--name", names[label, layout]]
            build(work / "model.onnx", "--repo", work / "repository", *options)
    x = np.random.default_rng(0).random(786432, np.float32)
    with launcher.serve(work / "repository") as server, Client(server.address) as client:
        print("| Milliseconds | " + " | ".join(layouts) + " |\n|---|---|---|")
        for label in graphs:
            cells = []
            for layout in layouts:
                call = timed(partial(client.infer, names[label, layout]))
                medians = [
                    statistics.median(call({"x": x})[1] for _ in range(40)) for _ in range(6)
                ]
                cells.append(spread(np.multiply(medians[1:], 1000), 1))
            print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
