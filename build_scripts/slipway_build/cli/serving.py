"""`slipway serve`, `rollback`, `status` and `probe`."""

from contextlib import suppress
from dataclasses import asdict
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slipway.errors import SlipwayError
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway import Activity, ModelStatus

_PORT = click.IntRange(1, 65535)
_SECONDS = click.IntRange(1, 1_000_000)
_RATES = ["answered/s", "refused/s", "failed/s", "tokens/s", "wait", "queue", "batch", "cache"]


@click.command()
@options.repo
@click.option(
    "--host",
    type=IPv4Address,
    metavar="IP",
    default="127.0.0.1",
    help="Where to listen. The embedded Triton takes only loopback.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8001, help="For gRPC; 0 takes any.")
@click.option("--http", is_flag=True, help="Serve HTTP as well.")
@click.option("--http-port", type=_PORT, help="Implies --http.  [default: 8000]")
@click.option("--metrics", is_flag=True, help="Serve Prometheus metrics.")
@click.option("--metrics-port", type=_PORT, help="Implies --metrics.  [default: 8002]")
@click.option(
    "--reload", is_flag=True, help="Swap in each version that is built or rolled back to."
)
@click.option(
    "--drain", type=_SECONDS, default=15, help="Seconds that open requests get when it stops."
)
@click.option(
    "--max-connection-age",
    type=_SECONDS,
    help="Seconds after which a client connects anew, and so finds new replicas.",
)
@click.option("--verbose", is_flag=True, help="Show Triton's whole log.")
def serve(
    repo: Path,
    host: IPv4Address,
    port: int,
    http: bool,
    http_port: int | None,
    metrics: bool,
    metrics_port: int | None,
    reload: bool,
    drain: int,
    max_connection_age: int | None,
    verbose: bool,
) -> None:
    """Serve the repository on Triton until Ctrl-C."""
    with options.needs("serve"):
        from slipway import Client
        from slipway_build import launcher, progress

    http_port = http_port or (8000 if http else None)
    metrics_port = metrics_port or (8002 if metrics else None)
    is_ready = False

    def on_log(line: str) -> None:
        # Until then, a failure is reported once, as the command's error.
        if verbose or (is_ready and launcher.is_error(line)):
            click.echo(line, err=True)

    progress.say(f"Loading {repo}.")
    started = launcher.serve(
        repo,
        port,
        http_port,
        on_log,
        host=str(host),
        metrics_port=metrics_port,
        reload=reload,
        drain_seconds=drain,
        max_connection_seconds=max_connection_age,
    )
    with suppress(KeyboardInterrupt), started as server:
        is_ready = True
        with Client(server.address) as client:
            _print_models(client.status())
        if server.embedded:
            progress.say(
                "This is the embedded Triton 2.51, which has published vulnerabilities: "
                "keep it on loopback."
            )
        ports = {"gRPC": server.settings.port, "HTTP": http_port, "metrics": metrics_port}
        places = [f"{service} on {host}:{number}" for service, number in ports.items() if number]
        try:
            click.echo(f"Ready: {', '.join(places)}. Ctrl-C stops it.")
            server.supervise(progress.say)
        except KeyboardInterrupt:
            progress.say("Stopping once the open requests are answered.")
    if is_ready and server.run.outstayed:
        progress.say(f"Any request still open after {drain} s was cut off; --drain allows longer.")


@click.command()
@click.argument("name")
@options.repo
@click.option("--to", type=click.IntRange(1), help="A stored version.  [default: the one before]")
def rollback(name: str, repo: Path, to: int | None) -> None:
    """Make a model's previous version the current one."""
    with options.needs("serve"):
        from slipway_build.repository import Repository

    version = Repository(repo).roll_back(name, to)
    click.echo(
        f"{name} is back at version {version}. A server swaps it in if it has --reload, or when "
        f"it is started again. {name}.toml is unchanged, so the next build follows that."
    )


@click.command()
@options.as_json
@options.server
def status(as_json: bool, connect: options.Connect) -> None:
    """List a running server's models, and what each did in the last ten seconds."""
    with connect() as client:
        models = {model: client.activity(model.name) for model in client.status()}
    if as_json:
        for model, activity in models.items():
            options.print_json({**asdict(model), "activity": activity and asdict(activity)})
        return
    _print_models(list(models))
    if rows := [[model.name, *_rates(activity)] for model, activity in models.items() if activity]:
        click.echo()
        options.print_table(["model", *_RATES], rows)


@click.command()
@options.server
def probe(connect: options.Connect) -> None:
    """Succeed only if each model's own process answers. For health checks."""
    with connect(retries=0) as client:
        if not (models := client.status()):
            raise SlipwayError(f"The server at {client.address} has no model loaded.")
        for model in models:
            try:
                client.activity(model.name)
            except SlipwayError as error:
                raise SlipwayError(f"{model.name} does not answer: {error}") from None
    click.echo(f"Answering: {', '.join(model.name for model in models)}.")


def _print_models(models: list["ModelStatus"]) -> None:
    rows = [[str(value) or "-" for value in asdict(model).values()] for model in models]
    options.print_table(["model", "version", "task", "engine", "precision", "source"], rows)


def _rates(now: "Activity") -> list[str]:
    rates = (now.answered_per_second, now.overloaded_per_second, now.failed_per_second)
    shares = (now.queue_fill, now.batch_fill, now.cache_fill)
    return [
        *(f"{rate:,.1f}" for rate in rates),
        f"{now.input_tokens_per_second:,.0f} in, {now.output_tokens_per_second:,.0f} out",
        "-" if now.queue_seconds is None else f"{now.queue_seconds * 1000:,.1f} ms",
        *("-" if share is None else f"{share:.0%}" for share in shares),
    ]
