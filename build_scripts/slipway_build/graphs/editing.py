"""Adds nodes to an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes


def add(graph: ir.Graph, kind: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
    """The new node's output. Inputs that are arrays become constants. The graph needs sorting."""
    values = [value if isinstance(value, ir.Value) else constant(graph, value) for value in inputs]
    return ir.node(kind, values, attributes, graph=graph).outputs[0]


def constant(graph: ir.Graph, values: ArrayLike) -> ir.Value:
    return add(graph, "Constant", value=ir.tensor(np.array(values, order="C")))


def array_of(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    """Its content, if it is a constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def tidy(model: ir.Model) -> None:
    """Make an edited model fit to save."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    passes.LiftConstantsToInitializersPass()(model)  # only these can be saved outside the file
    passes.NameFixPass()(model)
