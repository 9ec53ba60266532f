"""What an ONNX graph's nodes say of its integer inputs and its rows."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from slipway_build.graphs.half import LAYOUT

# These pass some of their first input's values on unchanged.
_SELECTIONS = {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Tile", "Concat"}
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "MatMul", "ReduceSum", "ReduceProd", "CumSum"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
_SIZED_BY_VALUES = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


def index_limits(model: ir.Model) -> dict[str, int]:
    """For each integer input that is looked up as it is, the length of the shortest such table."""
    limits: dict[str, int] = {}
    for name, node, place in _integer_readers(model, LAYOUT):
        data = node.inputs[0] if node.op_type == "Gather" and place == 1 else None
        if data is not None and (table := ir.convenience.get_const_tensor(data)) is not None:
            length = table.shape.numpy()[node.attributes.get_int("axis", 0)]
            limits[name] = min(length, limits.get(name, length))
    return limits


def computed_integers(model: ir.Model) -> set[str]:
    """The inputs on which it does integer arithmetic, as a hash does."""
    readers = _integer_readers(model, LAYOUT | _SELECTIONS)
    return {name for name, node, _ in readers if node.op_type in _ARITHMETIC}


def sized_by_values(model: ir.Model) -> str | None:
    """An operator that keeps more or fewer elements by their values, if it has one."""
    return next((n.op_type for n in model.graph.all_nodes() if n.op_type in _SIZED_BY_VALUES), None)


def _integer_readers(
    model: ir.Model, through: Collection[str]
) -> Iterator[tuple[str, ir.Node, int]]:
    """Each integer input, a node that its values reach, and their place among the node's inputs."""
    for start in model.graph.inputs:
        reached = [start] if start.dtype is not None and start.dtype.is_integer() else []
        for value in reached:
            for node, place in value.uses():
                yield str(start.name), node, place
                to = node.attributes.get_int("to") if node.op_type == "Cast" else None
                is_passed = node.op_type in through or to in (ir.DataType.INT32, ir.DataType.INT64)
                if is_passed and (place == 0 or node.op_type == "Concat"):
                    reached += [output for output in node.outputs if output not in reached]
