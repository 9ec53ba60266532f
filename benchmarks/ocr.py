"""The `ocr` task against RapidOCR, on the same weights. Prints the tables of docs/benchmarks.md."""

import io
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import click
import numpy as np
from PIL import Image

import ocr_corpus
from peers import CORES
from race import OURS, PRECISIONS, Course, Peer, build, megabytes, note, package_folder, race
from slipway import Client
from slipway_backend.manifest import Manifest
from slipway_build import launcher
from slipway_build.repository import Repository

# Pages a round, and pages for the accuracy table.
COUNTS = {"documents": (4, 30), "photos": (12, 60), "crops": (24, 200)}
PARTS = ("accuracy", *COUNTS, "memory")
CALLERS = 8
_MEMORY_IMAGES = 200
_UNCLASSIFIED = {"Global.use_cls": False}
_TUNED = {**_UNCLASSIFIED, "EngineConfig.openvino.inference_precision_hint": PRECISIONS[-1]}
# RapidOCR's own, PaddleX's pipeline's, and the model's.
_SIDE_LIMITS = {
    "short side from 736": {},
    "short side from 64": {"Det.limit_side_len": 64},
    "long side to 960": {"Det.limit_side_len": 960, "Det.limit_type": "max"},
}


@click.command()
@click.argument("tables", nargs=-1, type=click.Choice(PARTS))
@click.option("--peer-python", required=True, help="The Python of the peers' environment.")
@click.option("--rounds", default=5)
def main(tables: tuple[str, ...], peer_python: str, rounds: int) -> None:
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-bench-")))
        seconds = build(*parts(peer_python), "--repo", work / "repository")
        built = Manifest.read(Repository(work / "repository").require("ocr"))
        chosen = f"{built.deployment.engine} {built.deployment.precision}"
        print(f"{built.cache_key['device']}; {chosen}, built in {seconds:.0f} s\n")
        for part in tables or PARTS:
            with ExitStack() as opened:
                bench = _Bench(peer_python, work, opened)
                print(f"## {part}\n", flush=True)
                if part in COUNTS:
                    bench.speed(part, rounds)
                else:
                    getattr(bench, part)()


def parts(python: str) -> list[str]:
    """The options that build RapidOCR's own weights."""
    models = package_folder(python, "rapidocr") / "models"
    return [f"--part={role}={models}/PP-OCRv6_{role}_small.onnx" for role in ("det", "rec")]


class Pictures:
    """An item is the name of a file, which is made when it is first drawn."""

    def __init__(self, python: str, work: Path, opened: ExitStack) -> None:
        self._work, self._specimens = work, {}
        self._photos = package_folder(python, "skimage") / "data"
        self._peer = opened.enter_context(Peer(python, "ocr_peers.py", work, work))

    def course(self, kind: str, count: int) -> Course:
        def draw(seed):
            return self._items(kind, "reporting", range(count * seed, count * (seed + 1)))

        def errors(items, answers):
            return [np.divide(*self._mistakes(items, answers))]

        return Course(draw, errors, "Pages", "round's error rate")

    def rapid(self, copies: int, options: dict):
        return partial(self._peer.run, engine="openvino", copies=copies, options=options)

    def tuned(self, kind: str, count: int) -> tuple[str, dict]:
        """The peer's fastest setting that is no less accurate than its defaults."""
        items = self._items(kind, "tuning", range(count))
        allowed = self._mistakes(items, self.rapid(CORES, {})(items)[0])[0]
        settings = {
            f"{label}, batch {batch}": {**_TUNED, **limit, "Rec.rec_batch_num": batch}
            for (label, limit), batch in product(_SIDE_LIMITS.items(), (1, 6))
        }
        ranks = {}
        for name, options in settings.items():
            run = self.rapid(CORES, options)
            run(items[:CORES])
            answers, seconds = run(items)
            ranks[name] = self._mistakes(items, answers)[0] > allowed, seconds
            note(f"  {name}: {seconds:.2f} s{', less accurate' * ranks[name][0]}")
        best = min(ranks, key=ranks.get)
        return best, settings[best]

    def _items(self, kind: str, half: str, numbers: range) -> list[str]:
        names = [f"{kind}-{half}-{number}" for number in numbers]
        for name, number in zip(names, numbers, strict=True):
            if name not in self._specimens:
                self._specimens[name] = ocr_corpus.make(kind, half, number, self._photos)
                (self._work / name).write_bytes(self._specimens[name].file)
        return names

    def _mistakes(self, items: list[str], answers: np.ndarray) -> np.ndarray:
        pairs = zip(items, answers, strict=True)
        return np.sum([ocr_corpus.mistakes(self._specimens[i], json.loads(a)) for i, a in pairs], 0)


class _Bench(Pictures):
    def __init__(self, python: str, work: Path, opened: ExitStack) -> None:
        super().__init__(python, work, opened)
        self._server = opened.enter_context(launcher.serve(work / "repository"))
        self._client = opened.enter_context(Client(self._server.address))
        self._pools = cache(ThreadPoolExecutor)

    def accuracy(self) -> None:
        contestants = {
            OURS: partial(self._ours, CALLERS),
            "RapidOCR, defaults": self.rapid(CORES, {}),
            "RapidOCR, classifier off": self.rapid(CORES, _UNCLASSIFIED),
        }
        print(f"| | Characters | {' | '.join(contestants)} |\n|---|---|---|---|---|")
        for kind, (_, count) in COUNTS.items():
            items = self._items(kind, "reporting", range(count))
            answers = {name: run(items)[0] for name, run in contestants.items()}
            is_clean = np.array(
                [self._specimens[item].file.startswith(b"\x89PNG") for item in items]
            )
            for label, picked in ((f"{kind}, clean", is_clean), (f"{kind}, worn", ~is_clean)):
                if own := [item for item, is_in in zip(items, picked, strict=True) if is_in]:
                    counts = [self._mistakes(own, found[picked]) for found in answers.values()]
                    rates = " | ".join(f"{wrong / printed:.2%}" for wrong, printed in counts)
                    print(f"| {len(own)} {label} | {counts[0][1]:,} | {rates} |", flush=True)
        print()

    def speed(self, kind: str, rounds: int) -> None:
        label, tuned = self.tuned(kind, COUNTS[kind][0])
        for callers, copies in ((1, 1), (CALLERS, CORES)):
            contestants = {
                OURS: partial(self._ours, callers),
                "RapidOCR, defaults": self.rapid(copies, {}),
                f"RapidOCR, {PRECISIONS[-1]}, classifier off, {label}": self.rapid(copies, tuned),
            }
            # Callers get more pages, or much of a round would be one of them finishing alone.
            count = COUNTS[kind][0] * min(callers, 2)
            table = race(contestants, self.course(kind, count), rounds)
            print(f"### {callers} at a time\n\n{table}\n", flush=True)

    def memory(self) -> None:
        """Pieces of pages and photos, of random sizes from 32 pixels to 16 megapixels."""
        rng, readings = random.Random(0), [megabytes(self._server.process.pid)]
        items = [
            *self._items("documents", "tuning", range(4)),
            *self._items("photos", "tuning", range(4)),
        ]
        originals = [Image.open(self._work / item).convert("RGB") for item in items]

        def image():
            size = [round(32 * 125 ** rng.random() ** 0.6) for _ in range(2)]
            original, zoom = rng.choice(originals), max(0.7, max(size) / 1200)
            piece = original.crop((90, 90, *(90 + round(side / zoom) for side in size)))
            piece.resize(size).save(file := io.BytesIO(), "JPEG")
            return [file.getvalue()]

        for _ in range(2 * _MEMORY_IMAGES // 50):
            files = [image() for _ in range(50)]
            # Alone and together, since a lone page runs on another copy of the graphs.
            for callers, share in ((1, files[:20]), (CALLERS, files[20:])):
                list(self._pools(callers).map(partial(self._client.ocr, "ocr"), share))
            readings.append(megabytes(self._server.process.pid))
        print(
            "Server memory in MB, every 50 images:", ", ".join(f"{m:,.0f}" for m in readings), "\n"
        )

    def _ours(self, callers: int, items: list[str]) -> tuple[np.ndarray, float]:
        files = [[self._specimens[item].file] for item in items]
        start = time.perf_counter()
        pages = list(self._pools(callers).map(partial(self._client.ocr, "ocr"), files))
        seconds = time.perf_counter() - start
        lines = ([(line.text, line.box) for line in page.lines] for (page,) in pages)
        return np.array([json.dumps(page) for page in lines]), seconds


if __name__ == "__main__":
    main()
