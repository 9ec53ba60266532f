"""A text graph's bf16 candidates on a CPU: all of it rounded, or else only its products."""

from dataclasses import replace
from pathlib import Path

from slipway_backend.engines import ALL_BF16
from slipway_build import worker
from slipway_build.graphs import half
from slipway_build.tasks import Variant


def variant(folder: Path, full: Variant, halve_file: bool) -> Variant:
    """An engine can round the fp32 file itself, but then holds the weights three times over."""

    def converted(kind: str, metadata: dict[str, str]) -> Variant:
        graphs = {role: f"{Path(file).stem}.{kind}.onnx" for role, file in full.graphs.items()}
        for role, file in graphs.items():
            worker.call(
                half.convert, folder / full.graphs[role], "bf16", folder / file, (), metadata
            )
        return replace(full, graphs=graphs)

    def safer() -> Variant:
        return replace(converted("mixed", {}), detail="(products only)")

    return replace(converted("bf16", {ALL_BF16: "true"}) if halve_file else full, safer=safer)
