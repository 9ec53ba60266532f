"""The `slipway` command. Commands import what they need as they run, so that calls start fast."""

import io
import os
import signal
import sys

import click

from slipway.errors import SlipwayError
from slipway_build.cli import (
    building,
    calling,
    composing,
    deciding,
    generating,
    inferring,
    load_testing,
    reading,
    serving,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="triton-slipway", message="%(version)s")
def slipway() -> None:
    """Build checkpoints into verified, tuned Triton models; serve them; call them."""


for _command in (
    *building.COMMANDS,
    *serving.COMMANDS,
    load_testing.load,
    *calling.COMMANDS,
    deciding.decide,
    reading.ocr,
    generating.generate,
    composing.music,
    inferring.infer,
):
    slipway.add_command(_command)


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
