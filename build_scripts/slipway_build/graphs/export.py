"""Writes a PyTorch graph as ONNX that old and new runtimes both read."""

import io
import logging
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any

import onnx_ir as ir
import torch

from slipway.errors import SlipwayError

# The newest that Triton 24.10's ONNX Runtime reads. Grouped 8-bit weights need opset 21.
IR_VERSION = 10
OPSET = 21


def export(
    module: torch.nn.Module, example: Any, axes: Mapping[str, Mapping[int, str]], output: str
) -> ir.Model:
    """`module` takes one named tuple, like `example`; `axes` names its tensors' dynamic axes."""
    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    try:
        # A failed trace prints the whole partial graph.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module.eval(),
                (example,),
                dynamic_shapes=dynamic_shapes(example, axes),
                input_names=example._fields,
                output_names=[output],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise refusal("export to ONNX", error) from error
    assert program
    model = program.model
    model.ir_version = IR_VERSION
    program.rename_axes(
        {
            str(tensor.shape[axis]): name
            for tensor in model.graph.inputs
            if tensor.shape and tensor.name
            for axis, name in axes[tensor.name].items()
        }
    )
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return model


def dynamic_shapes(example: Any, axes: Mapping[str, Mapping[int, str]]) -> tuple[Any]:
    dynamic = (dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in example._fields)
    return (type(example)(*dynamic),)


def refusal(action: str, error: Exception) -> SlipwayError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return SlipwayError(f"This architecture does not {action}: {cause}")
