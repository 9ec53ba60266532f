"""Writes a copy of a graph whose large weights are stored in bf16, and widened as they are read."""

from pathlib import Path

import onnx_ir as ir

from slipway_build.graphs.files import save

_BF16 = ir.DataType.BFLOAT16


def in_bf16(graph: Path, target: Path) -> None:
    model = ir.load(graph)
    for weights in list(model.graph.initializers.values()):
        readers = [use.node for use in weights.uses()]
        kinds = [node.op_type for node in readers]
        if weights.dtype != ir.DataType.FLOAT or kinds not in (["MatMul"], ["Gather"]):
            continue
        assert weights.const_value
        weights.const_value = rounded(weights.const_value, _BF16)
        cast = ir.node("Cast", [None], {"to": int(ir.DataType.FLOAT)})
        if kinds == ["Gather"]:  # only the rows that are taken need widening
            narrow = readers[0].outputs[0]
            model.graph.insert_after(readers[0], cast)
        else:
            narrow = weights
            model.graph.insert_before(readers[0], cast)
        cast.outputs[0].name = f"{narrow.name}.widened"
        narrow.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, narrow)
        weights.type = narrow.type = ir.TensorType(_BF16)
    save(model, target)


def rounded(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.LazyTensor:
    """Rounded as it is saved, so that only one tensor is in memory at a time."""
    return ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(dtype.numpy())),
        dtype=dtype,
        shape=ir.Shape(tensor.shape.numpy()),
    )
