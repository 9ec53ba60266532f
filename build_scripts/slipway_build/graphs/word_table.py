"""Moves the word-embedding lookup out of an exported graph."""

from pathlib import Path

import numpy as np
import onnx_ir as ir


def lift(graph: ir.Graph, ids: str, vectors: str, table: Path) -> bool:
    """Replace the lookup of the input `ids` by a new input `vectors`, and save its table.

    Returns False, and changes nothing, unless there is exactly one plain lookup.
    """
    lookups = [node for node in graph if _is_lookup(node, ids)]
    if len(lookups) != 1:
        return False
    (lookup,) = lookups
    weights, rows = lookup.inputs[0], lookup.outputs[0]
    assert weights and weights.name and weights.const_value
    np.save(table, weights.const_value.numpy())
    given = ir.Value(name=vectors, type=rows.type, shape=rows.shape)
    graph.inputs.append(given)
    rows.replace_all_uses_with(given)
    graph.remove(lookup, safe=True)
    if not weights.uses():
        del graph.initializers[weights.name]
    return True


def _is_lookup(node: ir.Node, ids: str) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    weights, indices = node.inputs
    while indices and (producer := indices.producer()) and producer.op_type == "Cast":
        indices = producer.inputs[0]
    return bool(weights and weights.is_initializer() and indices and indices.name == ids)
