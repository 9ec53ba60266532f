"""Options and output that several commands share."""

import functools
import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import SlipwayError

if TYPE_CHECKING:
    from slipway import Client

Connect = Callable[..., "Client"]

repo = click.option(
    "--repo",
    type=click.Path(file_okay=False, path_type=Path),
    default="model_repository",
    envvar="SLIPWAY_REPO",
    show_envvar=True,
    help="The model repository.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
column = click.option(
    "--column", metavar="NAME", help="The column or key that has the texts.  [default: text]"
)


def samples(help: str) -> Callable[[Any], Any]:
    return click.option("--samples", type=click.Path(exists=True, path_type=Path), help=help)


def check_column(column: str | None, samples: Path | None) -> None:
    if column is not None and samples is None:
        raise click.UsageError("--column names a column of --samples, so pass that too.")


def server(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a server, and pass them on as `connect`."""

    @click.option(
        "--address",
        default="127.0.0.1:8001",
        envvar="SLIPWAY_ADDRESS",
        show_envvar=True,
        help="The server's gRPC host and port.",
    )
    @click.option(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        default=60.0,
        help="Seconds a request may take.",
    )
    @click.option("--tls", is_flag=True, help="Connect with TLS.")
    @click.option(
        "--tls-ca",
        type=click.Path(exists=True, dir_okay=False),
        help="Connect with TLS, trusting this PEM file.",
    )
    @functools.wraps(command)
    def connected(address: str, timeout: float, tls: bool, tls_ca: str | None, **rest: Any) -> None:
        def connect(**settings: Any) -> "Client":
            _import_client()
            from slipway import Client, Tls

            security = Tls(tls_ca) if tls or tls_ca else None
            try:
                return Client(address, timeout=timeout, tls=security, **settings)
            except ValueError as error:
                raise click.UsageError(str(error)) from None

        command(connect=connect, **rest)

    return connected


@functools.cache
def _import_client() -> None:
    """Its libraries leave next to no garbage, and searching for it would slow a call by a tenth."""
    gc.disable()
    try:
        import slipway.client  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turn a missing library into the name of the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra in ("build", "serve") and sys.version_info >= (3, 15):
            raise SlipwayError(
                f"This command needs Slipway's [{extra}] extra on Python 3.12, since Triton and "
                "ONNX Runtime have no build for this one. In a clone of Slipway, run: "
                f"python3.12 -m venv .venv && .venv/bin/pip install '.[{extra}]'"
            ) from None
        raise SlipwayError(
            f"This command needs {error.name}, which comes with Slipway's [{extra}] extra. "
            f"In a clone of Slipway, run: pip install '.[{extra}]'"
        ) from None


def print_json(record: Any) -> None:
    click.echo(json.dumps(record, ensure_ascii=False))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
