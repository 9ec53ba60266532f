"""Writes a mixed-precision copy of an ONNX graph.

Products and convolutions go to half precision, and so do the cheap operators on an unbroken way
from one to the next. All else stays in fp32: norms, softmax, reductions, masks, subgraphs, and
whatever leads only to those or to an output. So nothing has to be recognised to be kept safe.
"""

import logging
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common as passes
from onnxscript import version_converter

from slipway_build.graphs.files import save, weights_file
from slipway_build.graphs.stored import rounded

Half = Literal["f16", "bf16"]
_TYPES = {"f16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_CONVOLUTIONS = {"Conv", "ConvTranspose"}
_PRODUCTS = {"MatMul", "Gemm", "Einsum", *_CONVOLUTIONS}
# These rearrange their first input, and change no value.
LAYOUT = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
_CHEAP = {
    *LAYOUT,
    *("Concat", "Split", "Slice", "Gather", "Pad", "Resize", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Gelu", "Erf", "Add", "Sub", "Mul", "Div", "Neg"),
}
_BEFORE_SOFTMAX = {*LAYOUT, "Add", "Sub", "Mul", "Div", "Where"}
# The first opset in which a convolution may be bf16, and the IR version that goes with it.
_BF16_OPSET, _BF16_IR_VERSION = 22, 10


def convert(graph: Path, precision: Half, target: Path, exact: Collection[str] = ()) -> list[str]:
    """Write `target` and its own weights file. Inputs and outputs keep their names and types.

    Products go by the names of their outputs: those in `exact` stay in fp32, and those that went to
    half precision are returned.
    """
    model = ir.load(graph)
    _prepare(model)
    if precision == "bf16" and any(_kind(node) in _CONVOLUTIONS for node in model.graph):
        _raise_opset(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    editor = _Editor(model.graph, _TYPES[precision])
    chosen = _choose(model.graph, _TYPES[precision], exact)
    products = [str(node.outputs[0].name) for node in chosen if _kind(node) in _PRODUCTS]
    for node in chosen:
        editor.lower(node)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    save(model, target)
    target.with_name(weights_file(target.name)).touch()
    return products


def _prepare(model: ir.Model) -> None:
    """Bring every operator and weight to where it can be seen."""
    model.ir_version = max(model.ir_version, 4)  # before it, each weight had to be an input too
    passes.RemoveInitializersFromInputsPass()(model)
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass()(model)
    model.graph.sort()
    for node in list(model.graph):
        if _kind(node) == "DequantizeLinear" and node.attributes.get_int("block_size"):
            _unpack(node, model.graph)


def _unpack(node: ir.Node, graph: ir.Graph) -> None:
    """TensorRT has no kernel for 8-bit weights in groups, so they become plain weights."""
    given = {value.name: _tensor(value) for value in node.inputs if value and value.name}
    arrays = {name: tensor.numpy() for name, tensor in given.items() if tensor is not None}
    if len(arrays) < len(given) or next(iter(arrays.values())).dtype not in (np.int8, np.uint8):
        return
    evaluator = ReferenceEvaluator(ir.to_proto(node), opsets={"": graph.opset_imports[""]})
    (weights,) = evaluator.run(None, arrays)
    plain = _add_weights(graph, f"{node.outputs[0].name}.unpacked", ir.tensor(weights))
    node.outputs[0].replace_all_uses_with(plain)


def _raise_opset(model: ir.Model) -> None:
    """If an operator cannot be carried over, the opset stays, and convolutions stay in fp32."""
    if model.opset_imports[""] < _BF16_OPSET:
        logging.getLogger("onnxscript").setLevel(logging.ERROR)
        version_converter.convert_version(model, _BF16_OPSET, fallback=True)
        model.ir_version = max(model.ir_version, _BF16_IR_VERSION)


def _choose(graph: ir.Graph, half: ir.DataType, exact: Collection[str]) -> list[ir.Node]:
    """The nodes that go to half precision, in the graph's order."""
    counts = _counts(graph)
    able: set[ir.Node] = set()
    narrowed: set[ir.Value] = set()
    for node in graph:
        kind, operands = _kind(node), _operands(node)
        if kind not in _PRODUCTS | _CHEAP or not _allows(kind, graph.opset_imports[""], half):
            continue
        constants = [_constant(value) for value in operands]
        variables = [v for v, tensor in zip(operands, constants, strict=True) if tensor is None]
        if kind in _PRODUCTS:
            is_able = _is_plain_product(node) and counts.isdisjoint(operands)
            # An exponent's absolute error is what counts, and bf16 holds 40 only to within 0.125.
            is_able &= half != ir.DataType.BFLOAT16 or not _feeds_softmax(node)
            is_able &= node.outputs[0].name not in exact
        else:
            halves = [value.producer() in able for value in variables]
            # A shortcut that a convolution has rounded already may join its branch again in half.
            is_able = any(halves) and not _can_overflow(node)
            is_able &= all(h or v in narrowed for h, v in zip(halves, variables, strict=True))
        if is_able and variables and all(t is None or _fits(t, half) for t in constants):
            able.add(node)
            narrowed.update(variables if kind in _CONVOLUTIONS else ())
    chosen: set[ir.Node] = set()
    for node in reversed(graph):
        readers = (use.node for output in node.outputs for use in output.uses())
        if node in able and (_kind(node) in _PRODUCTS or not chosen.isdisjoint(readers)):
            chosen.add(node)
    return [node for node in graph if node in chosen]


def _counts(graph: ir.Graph) -> set[ir.Value]:
    """Floats made from integers alone: positions, lengths and masks, which rounding would break."""
    counts: set[ir.Value] = set()
    # Pixels are exact in either half type.
    harmless = (ir.DataType.UINT8, ir.DataType.INT8)
    for node in graph:
        kind = _kind(node)
        if kind in ("Cast", "CastLike") and (source := node.inputs[0]) and not _is_float(source):
            is_count = source.dtype not in harmless
        else:
            variables = [value for value in _operands(node) if _constant(value) is None]
            is_count = kind == "Range" or (bool(variables) and counts.issuperset(variables))
        if is_count and kind not in _PRODUCTS:
            counts.update(node.outputs)
    return counts


def _is_plain_product(node: ir.Node) -> bool:
    """Of fp32 operands. One that is quantised stays as it is, for the engine to fuse into int8."""
    operands = _operands(node)
    makers = (_kind(_unarranged(value).producer()) for value in operands[:2])
    return (
        len(operands) > 1
        and any(value.dtype == ir.DataType.FLOAT for value in operands)
        and any(maker != "DequantizeLinear" for maker in makers)
    )


def _feeds_softmax(node: ir.Node) -> bool:
    """Through nothing but scales and masks."""
    readers = [use.node for use in node.outputs[0].uses()]
    if len(readers) != 1:
        return False
    kind = _kind(readers[0])
    return kind == "Softmax" or (kind in _BEFORE_SOFTMAX and _feeds_softmax(readers[0]))


def _can_overflow(node: ir.Node) -> bool:
    """A square, as in a norm that is written out, or a division by what may be tiny."""
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op_type == "Div" and _constant(_operands(node)[-1]) is None


def _fits(tensor: ir.TensorProtocol, half: ir.DataType) -> bool:
    """Neither a mask's huge constant nor an epsilon that would vanish."""
    values = tensor.numpy()
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    return peak == 0 or float(half.tiny) <= peak <= float(half.max)


@cache
def _allows(kind: str, opset: int, half: ir.DataType) -> bool:
    schema = onnx.defs.get_schema(kind, opset)
    types = {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    return f"tensor({half.name.lower()})" in types[schema.inputs[0].type_str]


def _kind(node: ir.Node | None) -> str:
    """The standard operator that it is, if it is one."""
    return node.op_type if node is not None and node.domain == "" else ""


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that have the type of the result: not shapes, indices or a resize's scales."""
    only_first = node.op_type in {*LAYOUT, "Split", "Slice", "Gather", "Resize"}
    inputs = node.inputs[:1] if only_first else node.inputs
    if node.op_type == "Pad":
        inputs = node.inputs[:3:2]
    return [value for value in inputs if value and _is_float(value)]


def _unarranged(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and _kind(node) in LAYOUT and node.inputs[0]:
        value = node.inputs[0]
    return value


def _tensor(value: ir.Value) -> ir.TensorProtocol | None:
    return ir.convenience.get_const_tensor(value)


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    """The constant whose values it holds, in whatever layout."""
    return _tensor(_unarranged(value))


def _add_weights(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    shape = ir.Shape(tensor.shape.numpy())
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
    graph.register_initializer(value)
    return value


class _Editor:
    """Keeps an fp32 value under each old name. The casts that nothing reads are removed later."""

    def __init__(self, graph: ir.Graph, half: ir.DataType) -> None:
        self._graph = graph
        self._half = half
        self._halves: dict[ir.Value, ir.Value] = {}

    def lower(self, node: ir.Node) -> None:
        operands = _operands(node)
        for index, value in enumerate(node.inputs):
            if value is not None and value in operands:
                node.replace_input_with(index, self._half_of(value, node))
        # A pool's second output is indices.
        for output in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            cast = self._cast(None, ir.DataType.FLOAT, output)
            full = cast.outputs[0]
            self._graph.insert_after(node, cast)
            output.replace_all_uses_with(full, replace_graph_outputs=True)
            cast.replace_input_with(0, output)
            full.name, output.name = output.name, self._name(output)
            output.type = ir.TensorType(self._half)
            self._halves[full] = output
            for use in full.uses():
                if _kind(use.node) == "Shape" and use.node.graph is self._graph:
                    use.node.replace_input_with(0, output)

    def _half_of(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._halves:
            return self._halves[value]
        if (tensor := _tensor(value)) is not None:
            half = _add_weights(self._graph, self._name(value), rounded(tensor, self._half))
        else:
            cast = self._cast(value, self._half, value)
            half = cast.outputs[0]
            half.name = self._name(value)
            self._graph.insert_before(reader, cast)
        self._halves[value] = half
        return half

    def _cast(self, source: ir.Value | None, to: ir.DataType, like: ir.Value) -> ir.Node:
        cast = ir.node("Cast", [source], {"to": int(to)})
        cast.outputs[0].type, cast.outputs[0].shape = ir.TensorType(to), like.shape
        return cast

    def _name(self, value: ir.Value) -> str:
        return f"{value.name}.{self._half.name.lower()}"
