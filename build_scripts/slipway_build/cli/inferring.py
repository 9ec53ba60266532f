"""`slipway infer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway import Signature
    from slipway.wire import Tensors

_PREVIEW_VALUES = 6


@click.command()
@click.argument("name")
@click.argument("files", nargs=-1, metavar="[FILE | INPUT=FILE...]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the outputs in this .npz file.",
)
@options.as_json
@options.server
def infer(
    name: str, files: Sequence[str], output: Path | None, as_json: bool, connect: options.Connect
) -> None:
    """Run a tensor model on a .npz FILE of its inputs, or on a .npy FILE for each.

    With no FILE, show what the model takes and gives.
    """
    import zipfile

    import numpy as np

    with connect() as client:
        signature = client.signature(name)
        if not files:
            _print_signature(signature, as_json)
            return
        outputs = client.infer(name, _read(files, signature))
    if output:
        # Not np.savez, which would take an output named "file" for its own argument.
        with zipfile.ZipFile(output, "w") as archive:
            for key, array in outputs.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    if as_json:
        # JSON has no NaN or infinity, so those become null.
        options.print_json(
            {k: np.where(np.isfinite(a), a, np.array(None)).tolist() for k, a in outputs.items()}
        )
        return
    for key, array in outputs.items():
        values = np.array2string(array.ravel(), precision=4, threshold=_PREVIEW_VALUES)
        click.echo(f"{key}: {array.dtype} {list(array.shape)} {' '.join(values.split())}")


def _read(files: Sequence[str], signature: "Signature") -> "Tensors":
    from slipway_build.tensor import arrays

    datatypes = {spec.name: spec.datatype for spec in signature.inputs}
    inputs = {}
    for argument in files:
        name, _, path = argument.partition("=")
        wanted = {name: datatypes[name]} if path and name in datatypes else datatypes
        if wanted is datatypes and (len(files) > 1 or (path and not Path(argument).exists())):
            raise click.UsageError(
                f"Give one FILE, or INPUT=FILE for each of {', '.join(datatypes)}; not {argument}."
            )
        file = Path(argument if wanted is datatypes else path)
        for key, array in arrays.read(file, wanted).items():
            inputs[key] = arrays.as_type(array, datatypes[key], f"{key!r} in {file}")
    return inputs


def _print_signature(signature: "Signature", as_json: bool) -> None:
    if as_json:
        click.echo(signature.to_json())
        return
    sides = {"input": signature.inputs, "output": signature.outputs}
    rows = [[side, s.name, signature.describe(s)] for side in sides for s in sides[side]]
    options.print_table(["", "name", "type and shape"], rows)
