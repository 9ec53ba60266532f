"""`slipway load`."""

from dataclasses import asdict
from pathlib import Path

import click

from slipway.errors import SlipwayError
from slipway_build.cli import options


@click.command()
@click.argument("name")
@click.option("--users", type=click.IntRange(1, 1000), default=16, help="Concurrent callers.")
@click.option("--seconds", type=click.FloatRange(0.1, 86400), default=10.0, help="How long to run.")
@click.option(
    "--items", type=click.IntRange(1, 10000), default=1, help="Texts, documents or rows a call."
)
@options.samples("Send these inputs instead of the bundled ones.")
@options.as_json
@options.server
def load(
    name: str,
    users: int,
    seconds: float,
    items: int,
    samples: Path | None,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Load-test a served model with Locust. Each user calls again as soon as it is answered."""
    with options.needs("load"):
        # First, so that gevent patches the standard library before anything else uses it.
        import locust  # noqa: F401

    from slipway import wire
    from slipway.protocol import unknown_model
    from slipway_build import load_test, progress, tasks

    with connect() as client:
        models = client.status()
        task = next((model.task for model in models if model.name == name), None)
        if task is None:
            raise unknown_model(name, models)
        calls = tasks.get(task).load_test_calls(client, name, samples, items)
    with progress.meter() as meter:
        bar = meter.add_task(f"{users} users on {name}", total=round(seconds))
        outcome = load_test.run(
            lambda: connect(retries=0),
            name,
            wire.method(task),
            calls,
            items,
            users,
            seconds,
            lambda elapsed: meter.update(bar, completed=elapsed),
        )
    if as_json:
        options.print_json(asdict(outcome))
    else:
        latency = ", ".join(f"{p} {ms:.1f} ms" for p, ms in outcome.latency_ms.items())
        click.echo(f"{name}: {users} users for {outcome.seconds:.1f} s")
        click.echo(f"Answered:   {outcome.answered:,} requests")
        click.echo(
            f"Throughput: {outcome.requests_per_second:,.1f} requests/s, "
            f"{outcome.items_per_second:,.1f} items/s"
        )
        click.echo(f"Latency:    {latency or '-'}")
        click.echo(f"In flight:  {outcome.mean_in_flight:.1f} requests on average")
    if outcome.failed:
        failures = ", ".join(f"{count:,} {kind}" for kind, count in outcome.failed.items())
        raise SlipwayError(f"Some requests failed: {failures}.")
    if not outcome.answered:
        raise SlipwayError("No request was answered in that time. Pass more --seconds.")
