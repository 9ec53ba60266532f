"""`slipway serve`, `status` and `load`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slipway.errors import SlipwayError
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway import ModelStatus

_PORT = click.IntRange(0, 65535)


@click.command()
@options.repo
@click.option("--port", type=_PORT, default=8001, help="The gRPC port, on loopback; 0 takes any.")
@click.option("--http", is_flag=True, help="Serve HTTP as well.")
@click.option("--http-port", type=click.IntRange(1, 65535), help="Implies --http.  [default: 8000]")
@click.option("--verbose", is_flag=True, help="Show Triton's whole log.")
def serve(repo: Path, port: int, http: bool, http_port: int | None, verbose: bool) -> None:
    """Serve the repository on Triton until Ctrl-C."""
    with options.needs("serve"):
        from slipway import Client
        from slipway_build import launcher, progress

    http_port = http_port or (8000 if http else None)
    is_ready = False

    def on_log(line: str) -> None:
        # Until then, a failure is reported once, as the command's error.
        if verbose or (is_ready and line.startswith("E")):
            click.echo(line, err=True)

    progress.say(f"Loading {repo}.")
    with suppress(KeyboardInterrupt), launcher.serve(repo, port, http_port, on_log) as server:
        is_ready = True
        with Client(server.address) as client:
            _print_models(client.status())
        if server.embedded:
            progress.say(
                "This is the embedded Triton 2.51, which has published vulnerabilities: "
                "keep it on loopback."
            )
        also = f", HTTP on {launcher.HOST}:{http_port}" if http_port else ""
        click.echo(f"Ready: gRPC on {server.address}{also}. Ctrl-C stops it.")
        try:
            server.process.wait()
        except KeyboardInterrupt:
            progress.say("Stopping once the open requests are answered.")
        else:
            raise server.failure()


@click.command()
@options.as_json
@options.server
def status(as_json: bool, connect: options.Connect) -> None:
    """List a running server's models."""
    with connect() as client:
        models = client.status()
    if as_json:
        for model in models:
            options.print_json(asdict(model))
    else:
        _print_models(models)


def _print_models(models: list["ModelStatus"]) -> None:
    rows = [[str(value) or "-" for value in asdict(model).values()] for model in models]
    options.print_table(["model", "version", "task", "engine", "precision", "source"], rows)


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


COMMANDS = (serve, status, load)
