"""The `slipway` command. Commands import what they need as they run, so that calls start fast."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from importlib import import_module

import click

from slipway.errors import SlipwayError

# Searched in this order, so the commands that should start fastest come first.
_MODULES = (
    *("calling", "deciding", "generating", "reading", "inferring", "composing"),
    *("serving", "building", "load_testing"),
)


class _Commands(click.Group):
    """Those that `_MODULES` define. No module is imported past the one that has the command."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next((command for command in self._found() if command.name == cmd_name), None)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(str(command.name) for command in self._found())

    def _found(self) -> Iterator[click.Command]:
        for name in _MODULES:
            for value in vars(import_module(f"{__name__}.{name}")).values():
                if isinstance(value, click.Command):
                    self.add_command(value)  # for click's "Did you mean"
                    yield value


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="triton-slipway", message="%(version)s")
def slipway() -> None:
    """Build checkpoints into verified, tuned Triton models; serve them; call them."""


def main() -> None:
    # These unwind like Ctrl-C, so that servers stop and scratch files go. Ctrl-C itself is listed
    # because a shell starts background jobs with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # gRPC logs each failed connection itself; we report it once.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as input is, whatever the locale
    try:
        slipway(prog_name="slipway")
    except SlipwayError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{place}")
