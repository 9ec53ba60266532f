"""How a build keeps an ONNX graph: its weights in one file beside it."""

from pathlib import Path

import onnx_ir as ir


def weights_file(graph: str) -> str:
    return f"{graph}.data"


def save(model: ir.Model, file: Path) -> None:
    ir.save(model, file, external_data=weights_file(file.name))
