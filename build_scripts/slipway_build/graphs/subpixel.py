"""Computes a graph's last upsampling layers at the low resolution, as 1x1 convolutions.

A transposed convolution with a kernel and stride of 2 makes four pixels of each one alone. Kept as
channels until the end, they are vectorised; as an image of one channel, they are not.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from slipway_build.graphs import editing
from slipway_build.graphs.editing import array_of

_BY_CHANNEL = ("Identity", "Relu", "Sigmoid", "Add", "Mul", "BatchNormalization")


def rewritten(graph: ir.Graph, output: ir.Value) -> ir.Value:
    """A value that equals `output`."""
    tail: list[ir.Node] = []
    value: ir.Value | None = output
    while value and (node := value.producer()) and (_doubles(node) or _is_by_channel(node)):
        tail.insert(0, node)
        value = node.inputs[0]
    while tail and not _doubles(tail[0]):
        del tail[0]
    if not tail or not (value := tail[0].inputs[0]):
        return output
    add, side = partial(editing.add, graph), 1
    for node in tail:
        constants = [np.asarray(array_of(given)) for given in node.inputs[1:] if given]
        if _doubles(node):
            # Channels go by the block's row, its column, then the layer's own channel.
            same = np.eye(side, dtype=np.float32)
            weights = np.einsum("iohw,yY,xX->yhxwoYXi", constants.pop(0), same, same)
            weights = weights.reshape(-1, weights[0, 0, 0, 0, 0].size, 1, 1)
            side *= 2
            value = add("Conv", value, weights, *(np.tile(bias, side**2) for bias in constants))
        elif node.op_type == "BatchNormalization":
            tiled = (np.tile(vector, side**2) for vector in constants)
            value = add(node.op_type, value, *tiled, **node.attributes)
        else:
            tiled = (np.tile(c, (side**2, 1, 1)) if c.size > 1 else c for c in constants)
            value = add(node.op_type, value, *tiled)
    return add("DepthToSpace", value, blocksize=side)


def _doubles(node: ir.Node) -> bool:
    if node.op_type != "ConvTranspose" or (weights := array_of(node.inputs[1])) is None:
        return False
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = given.get("group", 1) == 1 and {*given.get("dilations", [1])} == {1}
    is_padded = any([*given.get("pads", []), *given.get("output_padding", [])])
    has_bias = all(array_of(bias) is not None for bias in node.inputs[2:])
    is_double = weights.shape[2:] == tuple(given.get("strides", ())) == (2, 2)
    return is_double and is_plain and has_bias and not is_padded and "output_shape" not in given


def _is_by_channel(node: ir.Node) -> bool:
    constants = [array_of(value) for value in node.inputs[1:]]
    if node.op_type not in _BY_CHANNEL or any(array is None for array in constants):
        return False
    shapes = (np.shape(np.asarray(array)) for array in constants)
    return node.op_type == "BatchNormalization" or all({*shape[-2:]} <= {1} for shape in shapes)
