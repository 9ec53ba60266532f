"""`slipway serve` and `status`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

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


COMMANDS = (serve, status)
