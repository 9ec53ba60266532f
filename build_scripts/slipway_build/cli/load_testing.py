"""`slipway load`."""

import logging
import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slipway.errors import SlipwayError
from slipway.traffic import MAX_RATE
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway_build.load.outcome import Load, Outcome
    from slipway_build.load.workload import Workload

_USERS = 16
_MILLISECONDS = {"ms": 1, "s": 1000}


def _milliseconds(_: click.Context, __: click.Parameter, given: str | None) -> float | None:
    if given is None:
        return None
    found = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9}) ?(ms|s)", given)
    if not found or not float(found[1]):
        raise click.BadParameter(f"{given!r} is not a time with its unit, like 100ms or 2s.")
    return float(found[1]) * _MILLISECONDS[found[2]]


def _report_file(_: click.Context, __: click.Parameter, given: Path | None) -> Path | None:
    """Found wanting now, and not after the test."""
    if given and given.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{given} must end in .html. For JSON, pass --json.")
    if given and not (given.parent.is_dir() and os.access(given.parent, os.W_OK)):
        raise click.BadParameter(f"{given.parent} is not a folder that can be written to.")
    return given


@click.command()
@click.argument("name")
@click.option(
    "--users",
    type=click.IntRange(1, 1000),
    help=f"Callers who each call again as soon as they are answered.  [default: {_USERS}]",
)
@click.option(
    "--rate",
    type=click.FloatRange(0, MAX_RATE, min_open=True),
    help="Requests a second, whether or not earlier ones have been answered.",
)
@click.option(
    "--p99",
    metavar="TIME",
    callback=_milliseconds,
    help="Find the highest rate at which 99% are answered in this time, like 100ms or 2s.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 86400),
    default=10.0,
    help="How long to send; with --p99, at each rate.",
)
@click.option(
    "--items", type=click.IntRange(1, 10000), default=1, help="Texts, documents or rows a call."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), help="Tokens to generate a call.  [default: 32]"
)
@options.samples("Send these inputs instead of the bundled ones.")
@options.column
@click.option(
    "--compare/--no-compare",
    default=True,
    help="Fail an answer that differs from the one that its input got before.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_report_file,
    help="Write an HTML report with plots.",
)
@options.as_json
@options.server
def load(
    name: str,
    users: int | None,
    rate: float | None,
    p99: float | None,
    seconds: float,
    items: int,
    max_tokens: int | None,
    samples: Path | None,
    column: str | None,
    compare: bool,
    report: Path | None,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Load-test a served model with Locust, and check its answers."""
    if sum(given is not None for given in (users, rate, p99)) > 1:
        raise click.UsageError("Pass only one of --users, --rate and --p99.")
    # A NaN is within any of click's ranges.
    if not seconds > 0 or (rate is not None and not rate * seconds >= 1):
        raise click.UsageError("No request would be due. Pass a higher --rate or more --seconds.")
    options.check_column(column, samples)
    # Calls run on threads, and Locust's patches would turn gRPC's own threads into greenlets.
    os.environ["LOCUST_SKIP_MONKEY_PATCH"] = "1"
    logging.disable(logging.WARNING)  # Locust's, on what the result says better
    with options.needs("load"):
        import locust  # noqa: F401

        if report:
            from slipway_build.load.report import render

    from slipway_build import progress
    from slipway_build.load.outcome import Load
    from slipway_build.load.result import Result
    from slipway_build.load.search import Search
    from slipway_build.load.workload import Inputs, Workload

    found: Outcome | Search
    with connect(retries=0) as client:
        with options.needs("load"), progress.meter(counted=False) as meter:
            meter.add_task(f"Warming up {name}", total=None)
            workload = Workload(client, name, Inputs(samples, column, items, max_tokens), compare)
            lone_seconds = workload.warm_up(client)
        run = partial(_run, connect, workload, seconds, p99)
        if p99:
            found = Search(p99)
            found.run(lambda rate: run(Load(rate=rate)), lone_seconds, seconds)
        else:
            found = run(Load(rate=rate) if rate else Load(users or _USERS))
    result = Result(workload.model, client.address, samples.name if samples else None, items, found)
    if as_json:
        options.print_json(result.to_json())
    elif not p99 or result.headline != result.failure():
        click.echo(f"{name}: {result.headline}")
        for label, line in result.figures().items():
            click.echo(f"{label + ':':<13}{line}")
    for warning in result.warnings():
        progress.say(f"Warning: {warning}")
    if report:
        report.write_text(render(result), encoding="utf-8", errors="replace")
    if failure := result.failure():
        raise SlipwayError(failure)


def _run(
    connect: options.Connect, workload: "Workload", seconds: float, p99: float | None, load: "Load"
) -> "Outcome":
    from slipway_build import progress
    from slipway_build.load import search, stage

    with progress.meter() as meter:
        bar = meter.add_task(f"{load} on {workload.model.name}", total=round(seconds))
        outcome = stage.run(
            partial(connect, retries=0),
            workload,
            load,
            seconds,
            lambda elapsed: meter.update(bar, completed=min(elapsed, seconds)),
        )
    if p99:
        took = f"p99 {outcome.latency_ms['p99']:,.1f} ms, " if outcome.answered else ""
        progress.say(f"  {load}: {took}{search.miss(outcome, p99) or 'met'}")
    return outcome
