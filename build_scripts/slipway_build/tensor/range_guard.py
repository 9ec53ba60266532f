"""Makes a graph fail on a shape outside its ranges, for a native model that has no other door.

Triton's config can bound only the batch axis, and ONNX Runtime takes any size on the others.
"""

from functools import partial
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from slipway.shapes import ShapeRange, spell
from slipway.signature import Signature
from slipway_build.graphs import editing
from slipway_build.graphs.files import save
from slipway_build.tensor.interface import constant, reshape_input


def write(graph: Path, signature: Signature) -> Path:
    """A guarded copy beside `graph`; or `graph` itself, if the config leaves nothing to guard."""
    specs = signature.inputs + signature.outputs
    skipped = signature.batched and all(len(spec.dims) > 1 for spec in specs)
    unbounded = [spec.name for spec in signature.inputs if -1 in spec.dims[skipped:]]
    if not unbounded:
        return graph
    target = graph.with_suffix(".guarded.onnx")
    if not target.exists():
        model = ir.load(graph)
        for value in (value for value in model.graph.inputs if value.name in unbounded):
            _guard(model.graph, value, signature.ranges[str(value.name)])
        model.graph.sort()
        passes.NameFixPass()(model)
        save(model, target)
    return target


def _guard(graph: ir.Graph, value: ir.Value, span: ShapeRange) -> None:
    """Reshape it to 0, which keeps a size, on each axis in range, and to an invalid -2 elsewhere.

    These operators take these types in every opset since 7.
    """

    op = partial(editing.add, graph)

    def as_float(sizes: ir.Value) -> ir.Value:
        return op("Cast", sizes, to=ir.DataType.FLOAT)

    readers = list(value.uses())
    shape = as_float(op("Shape", value))
    low, high = (as_float(constant(graph, end)) for end in (span.min, span.max))
    is_outside = op("Or", op("Less", shape, low), op("Greater", shape, high))
    target = op("Mul", op("Cast", is_outside, to=ir.DataType.INT64), constant(graph, [-2]))
    reshape = reshape_input(graph, value, target, readers)
    reshape.outputs[0].shape = value.shape
    # ONNX Runtime's error quotes the name.
    sizes = ", ".join(map(spell, span.min, span.max))
    reshape.name = f"Shape out of range: {value.name} takes [{sizes}]"
