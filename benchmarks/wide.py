"""Many models and inputs through each interface, against the best peer for each.

Builds and figures stay in the work folder, so a run of some SUBJECTS renews only their rows.
"""

import json
import operator
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np

import interfaces
import wide_others
import wide_report
import wide_text
from race import (
    FIRST_SEED,
    Contestant,
    Course,
    Result,
    build,
    fastest,
    megabytes,
    note,
    results,
    timed,
)
from slipway_backend.manifest import Manifest
from slipway_build import launcher
from slipway_build.repository import Repository
from wide_rows import Bench, Load, Subject

SUBJECTS = wide_text.SUBJECTS | wide_others.SUBJECTS
NAMES, TOGETHER = [*SUBJECTS, "together"], ["e5", "rerank", "classify"]
_WARM_ROUNDS = 2


@click.command(help=__doc__)
@click.argument("subjects", nargs=-1, type=click.Choice(NAMES))
@click.option("--work", type=Path, default=Path(__file__).with_name(".work") / "wide")
@click.option("--rounds", default=5, help="0 only builds, and prints the figures that are there.")
@click.option("--chart", type=Path, help="Draw the headline rows in this SVG file.")
def main(subjects: tuple[str, ...], work: Path, rounds: int, chart: Path | None) -> None:
    work = work.absolute()
    for name in subjects or NAMES:
        members = TOGETHER if name == "together" else [name]
        built = [_build(SUBJECTS[member], work / member) for member in members]
        if rounds:
            measure = _measure_together if name == "together" else _measure
            (work / f"{name}.json").write_text(json.dumps(measure(work / name, built, rounds)))
    files = (work / f"{name}.json" for name in NAMES)
    measured = [json.loads(file.read_text()) for file in files if file.exists()]
    print(wide_report.tables(measured))
    if chart:
        wide_report.draw(measured, chart)


def _build(subject: Subject, folder: Path) -> dict:
    folder.mkdir(parents=True, exist_ok=True)
    seconds = build(*subject.prepare(folder), "--name", folder.name, "--repo", folder / "models")
    manifest = Manifest.read(version := Repository(folder / "models").require(folder.name))
    # A build that finds nothing changed takes no time.
    if not (first := folder / f"build-{version.name}").exists():
        first.write_text(str(seconds))
    return {
        "title": subject.title,
        "device": manifest.cache_key["device"].partition(", features")[0],
        "engine": manifest.deployment.engine,
        "precision": manifest.deployment.precision,
        "build_seconds": float(first.read_text()),
    }


@contextmanager
def _served(repository: Path, figures: dict) -> Iterator[str]:
    start = time.perf_counter()
    with launcher.serve(repository) as server:
        figures["start_seconds"] = time.perf_counter() - start
        ready = megabytes(server.process.pid)
        yield server.address
        figures["megabytes"] = ready, megabytes(server.process.pid)


def _measure(folder: Path, built: list[dict], rounds: int) -> dict:
    figures = built[0] | {"rows": []}
    with (bench := Bench(folder)).opened, _served(folder / "models", figures) as address:
        for load in SUBJECTS[folder.name].loads(bench):
            note(f"{folder.name}: {load.title}")
            peer = _best_peer(load)
            with _interfaces(load, address, folder) as ours:
                found = results(ours | peer, load.course, rounds, _WARM_ROUNDS)
            least = load.least_seconds and partial(load.least_seconds, figures["precision"])
            row = _row(load.title, load.course, found, least)
            figures["rows"].append(row | {"is_headline": load.is_headline})
    return figures


def _measure_together(folder: Path, built: list[dict], rounds: int) -> dict:
    """One server takes each model's first load at once. The peers take the cores in turn."""

    def each(functions: list, *arguments: list) -> list:
        return list(map(operator.call, functions, *arguments))

    def at_once(items: list) -> list:
        return [answers for answers, _ in pool.map(operator.call, ours, items)]

    def in_turn(items: list) -> tuple[list, float]:
        answers, seconds = zip(*each(peers, items), strict=True)
        return answers, sum(seconds)

    def least(items: list) -> float:
        precisions = [own["precision"] for own in built]
        return sum(each([load.least_seconds for load in loads], precisions, items))

    figures = {"title": f"One server with {', '.join(TOGETHER)}", "device": built[0]["device"]}
    with ExitStack() as stack:
        repository, loads = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name in TOGETHER:
            shutil.copytree(folder.with_name(name) / "models" / name, repository / name)
            loads.append(next(SUBJECTS[name].loads(Bench(folder.with_name(name), stack))))
        address = stack.enter_context(_served(repository, figures))
        pool = stack.enter_context(ThreadPoolExecutor(len(loads)))
        ours = [interfaces.through_client(load.way, address, load.size, 1) for load in loads]
        peers = [peer for load in loads for peer in _best_peer(load).values()]
        course = Course(
            lambda seed: [load.course.draw(seed) for load in loads],
            lambda *pair: np.concatenate(each([load.course.errors for load in loads], *pair)),
            "texts",
            "",
            lambda items: sum(map(len, items)),
        )
        contestants = {"Client": timed(at_once), "each one's best, in turn": in_turn}
        found = results(contestants, course, rounds, _WARM_ROUNDS)
        figures["rows"] = [_row("Each one's first row, at once", course, found, least)]
    return figures


def _best_peer(load: Load) -> dict[str, Contestant]:
    name, *others = load.peers
    name = fastest(load.peers, load.course, load.limit) if others else name
    return {name: load.peers[name]}


@contextmanager
def _interfaces(load: Load, address: str, folder: Path) -> Iterator[dict[str, Contestant]]:
    with ExitStack() as stack:
        second, third = (
            stack.enter_context(launcher.serve(folder / "models")).address
            if load.is_cached
            else address
            for _ in range(2)
        )
        ours = {
            "Client": interfaces.through_client(load.way, address, load.size, load.callers),
            "AsyncClient": interfaces.through_async_client(
                load.way, second, load.size, load.callers
            ),
        }
        if load.size > 1 or load.is_cached:  # else a command would send lone items together
            ours["Command"] = interfaces.through_command(load.way, third, folder)
        yield ours


def _row(title: str, course: Course, found: dict[str, Result], least: Callable | None) -> dict:
    """The peer comes last in `found`."""
    peer, rates = next(reversed(found)), found["Client"].rates
    draws = (course.draw(FIRST_SEED + _WARM_ROUNDS + number) for number in range(len(rates)))
    shares = [least(items) / course.size(items) for items in draws if least]
    row = {
        "title": title,
        "unit": course.unit.lower(),
        "rates": {name: statistics.median(own.rates) for name, own in found.items()},
        "errors": {name: own.worst_error for name, own in found.items()},
        "peer": peer,
        "ratios": np.divide(rates, found[peer].rates).tolist(),
        "share": np.median(np.multiply(shares, rates)) if shares else None,
    }
    note(json.dumps(row))
    return row


if __name__ == "__main__":
    main()
