"""The same work through `Client`, `AsyncClient` and the command line."""

import asyncio
import json
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from race import SLIPWAY, Contestant, as_callers, timed
from slipway import AsyncClient, Client

INTERFACES = ("Client", "AsyncClient", "Command")
_TIMEOUT = 300


@dataclass(frozen=True)
class Way:
    """How a task is asked. Answers become one row an item, as the peers give them."""

    # From either client and one call's items, to the result or its awaitable.
    call: Callable[[Any, list], Any]
    rows: Callable[[Any], list]
    # From the items and a folder for their files, to the arguments after `slipway`.
    command: Callable[[list, Path], list]
    # From its JSON Lines.
    printed_rows: Callable[[list[dict]], list]


def through_client(way: Way, address: str, size: int, callers: int) -> Contestant:
    def run(items: list) -> np.ndarray:
        results = pool.map(lambda some: way.call(client, list(some)), batched(items, size))
        return np.array([row for result in results for row in way.rows(result)])

    client, pool = Client(address, timeout=_TIMEOUT), ThreadPoolExecutor(callers)
    return timed(run)


def through_async_client(way: Way, address: str, size: int, callers: int) -> Contestant:
    def run(items: list) -> np.ndarray:
        calls = list(map(list, batched(items, size)))
        results = loop.run(as_callers(lambda some: way.call(client, some), calls, callers))
        return np.array([row for result in results for row in way.rows(result)])

    client, loop = AsyncClient(address, timeout=_TIMEOUT), asyncio.Runner()
    return timed(run)


def through_command(way: Way, address: str, folder: Path) -> Contestant:
    """One command for all the items. Its start is timed, and the writing of its files is not."""

    def run(items: list) -> tuple[np.ndarray, float]:
        options = ["--json", "--address", address, "--timeout", str(_TIMEOUT)]
        printed, seconds = timed(subprocess.check_output)(
            [*SLIPWAY, *way.command(items, folder), *options]
        )
        return np.array(way.printed_rows(list(map(json.loads, printed.splitlines())))), seconds

    return run


def as_file(texts: list[str], folder: Path) -> list:
    (file := folder / "texts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    return ["--file", file]


def text_way(task: str, model: str, rows: Callable, row_of_record: Callable[[dict], list]) -> Way:
    """For a task that takes only texts."""
    return Way(
        lambda client, texts: getattr(client, task)(model, texts, truncate=True),
        rows,
        lambda texts, folder: [task, model, "--truncate", *as_file(texts, folder)],
        lambda records: list(map(row_of_record, records)),
    )


def embedding(model: str) -> Way:
    return text_way("embed", model, list, lambda record: record["embedding"])
