"""A text graph's bf16 candidates on a CPU: as the engine rounds it, or else only its products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from slipway_build import worker
from slipway_build.graphs import half, stored
from slipway_build.tasks import Variant


def variant(folder: Path, full: Variant, halve_file: bool) -> Variant:
    """An engine can round the fp32 file itself, but then keeps a second rounded copy."""

    def converted(kind: str, write: Callable[..., object]) -> Variant:
        graphs = {role: f"{Path(file).stem}.{kind}.onnx" for role, file in full.graphs.items()}
        for role, file in graphs.items():
            worker.call(write, folder / full.graphs[role], target=folder / file)
        return replace(full, graphs=graphs)

    def safer(_: object) -> Variant:
        mixed = converted("mixed", partial(half.convert, precision="bf16"))
        return replace(mixed, detail="(products only)")

    return replace(converted("bf16", stored.in_bf16) if halve_file else full, safer=safer)
