"""The graphs that are served: a part's own, from raw pixels to no more than the pipeline reads."""

import logging
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter

from slipway.errors import SlipwayError
from slipway_backend.ocr import steps
from slipway_backend.ocr.steps import DET, ORIENT, PIXELS, REC
from slipway_build.graphs import editing, subpixel
from slipway_build.graphs.editing import array_of
from slipway_build.ocr.parts import Part

# From this one, reductions take their axes as an input.
_OPSET, _IR_VERSION = 18, 10
# The classes are laid out in a table of this many columns.
_COLUMNS = 256
# The logit of a class that only fills the table.
_NEVER = -1e4


def served(part: Part) -> ir.Model:
    model = _modernised(part)
    graph = model.graph
    _take_pixels(graph, part)
    ending = {DET: _text_map, REC: _likeliest, ORIENT: _inverted}[part.role]
    outputs = ending(graph, graph.outputs[0], part)
    for node in graph:
        for value in node.outputs:
            value.shape = None  # these name the source's axes
    graph.outputs.clear()
    for declared, value in outputs:
        value.name, value.type, value.shape = declared.name, declared.type, declared.shape
        graph.outputs.append(value)
    model.metadata_props.clear()
    editing.tidy(model)
    return model


Outputs = list[tuple[ir.Value, ir.Value]]


def _modernised(part: Part) -> ir.Model:
    for talkative in ("onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    model = part.origin.to_onnx({})
    model.ir_version = _IR_VERSION
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass()(model)
    if model.opset_imports[""] < _OPSET:
        version_converter.convert_version(model, _OPSET, fallback=True)
    if model.opset_imports[""] < _OPSET:
        raise SlipwayError(f"{part.label} cannot be raised to opset {_OPSET}. Export it for that.")
    return optimizer.optimize(model)


def _take_pixels(graph: ir.Graph, part: Part) -> None:
    add = partial(editing.add, graph)
    height, width = part.size
    shape: dict[str, list[int | str]] = {
        DET: [1, "height", "width"],
        REC: ["n", height, "width"],
        ORIENT: ["n", height, width],
    }
    pixels = ir.val(PIXELS, ir.DataType.UINT8, [*shape[part.role], 3])
    value = add("Transpose", add("Cast", pixels, to=ir.DataType.FLOAT), perm=[0, 3, 1, 2])
    if part.description.is_rgb:
        value = add("Gather", value, [2, 1, 0], axis=1)
    value = add("Add", add("Mul", value, part.gain[:, None, None]), part.shift[:, None, None])
    graph.inputs[0].replace_all_uses_with(value)
    graph.inputs[0] = pixels


def _text_map(graph: ir.Graph, output: ir.Value, part: Part) -> Outputs:
    value = editing.add(graph, "Squeeze", subpixel.rewritten(graph, output), [1])
    return [(ir.val(steps.TEXT_MAP, ir.DataType.FLOAT, [1, "height", "width"]), value)]


def _inverted(graph: ir.Graph, output: ir.Value, part: Part) -> Outputs:
    value = editing.add(graph, "Gather", output, 1, axis=1)
    return [(ir.val(steps.INVERTED, ir.DataType.FLOAT, ["n"]), value)]


def _likeliest(graph: ir.Graph, output: ir.Value, part: Part) -> Outputs:
    """The best column of a table of the classes, then the best class in it.

    OpenVINO's arg-max over all 18,710 would take as long as the rest of the graph. The probability
    counts each column's best and all of the winning column: what it leaves out is far down.
    """
    add = partial(editing.add, graph)
    rows = -(-part.classes // _COLUMNS)
    logits = _input_of("Softmax", output) or add("Log", add("Max", output, np.float32(1e-30)))
    padded = _padded(graph, logits, rows * _COLUMNS - part.classes)
    table = add("Reshape", padded, [0, 0, rows, _COLUMNS])
    bests = add("ReduceMax", table, [2], keepdims=0)
    column = add("ArgMax", bests, axis=2)
    picks = add("Expand", add("Unsqueeze", column, [2]), [1, 1, rows, 1])
    rivals = add("Squeeze", add("GatherElements", table, picks, axis=3), [3])
    index = add("Add", add("Mul", add("ArgMax", rivals, axis=2), _COLUMNS), column)
    best = add("ReduceMax", bests, [2])
    shares = add("Exp", add("Sub", add("Concat", bests, rivals, axis=2), best))
    total = add("Sub", add("ReduceSum", shares, [2]), np.float32(1))  # the best is in twice
    last = add("Exp", add("Sub", add("Gather", padded, [part.classes - 1], axis=2), best))
    outputs = {
        steps.CLASSES: (ir.DataType.INT32, add("Cast", index, to=ir.DataType.INT32)),
        steps.SCORES: (ir.DataType.FLOAT, add("Reciprocal", total)),
        steps.SPACES: (ir.DataType.FLOAT, add("Div", last, total)),
    }
    return [
        (ir.val(name, kind, ["n", "steps"]), add("Squeeze", value, [2]))
        for name, (kind, value) in outputs.items()
    ]


def _padded(graph: ir.Graph, logits: ir.Value, extra: int) -> ir.Value:
    """In the last layer's weights if that is a plain one, which spares a copy of its output."""
    add, last = partial(editing.add, graph), logits.producer()
    product = _input_of("Add", logits)
    features = product and _input_of("MatMul", product)
    if last and product and features and (layer := product.producer()):
        weights, bias = array_of(layer.inputs[1]), array_of(last.inputs[1])
        if weights is not None and bias is not None and bias.shape == weights.shape[1:]:
            widened = add("MatMul", features, np.pad(weights, ((0, 0), (0, extra)), "edge"))
            return add("Add", widened, np.pad(bias, (0, extra), constant_values=_NEVER))
    return add("Pad", logits, [0, 0, 0, 0, 0, extra], np.float32(_NEVER))


def _input_of(kind: str, value: ir.Value) -> ir.Value | None:
    """The first input of the node that makes it, if that is of this kind."""
    node = value.producer()
    if node and node.op_type == "Identity" and node.inputs[0]:
        return _input_of(kind, node.inputs[0])
    return node.inputs[0] if node and node.op_type == kind else None
