"""An int8 copy of a convolutional graph: of its 1x1 convolutions, and of any large classifier.

Both are a linear layer at each place of their input.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from slipway.errors import SlipwayError
from slipway.wire import Tensors
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build.graphs import editing
from slipway_build.graphs.editing import array_of
from slipway_build.graphs.files import save
from slipway_build.int8.rounding import Form, Rounder

# A smaller one gains less than rounding its input costs.
_LEAST_WEIGHTS = {"Conv": 4096, "MatMul": 500_000}
_CHANNEL_AXES = {"Conv": 1, "MatMul": -1}
_PIXELS_A_SAMPLE = 192
_SMOOTHING = 0.5


def write(graph: Path, target: Path, samples: Sequence[Tensors], signed: bool) -> None:
    """TensorRT takes only `signed` inputs, and VNNI wants unsigned ones."""
    model = ir.load(graph)
    layers = {node: found for node in model.graph if (found := _weights(node)) is not None}
    names = {node: str(_input(node).name) for node in layers}
    axes = {name: _CHANNEL_AXES[node.op_type] for node, name in names.items()}
    if not (seen := _inputs_seen(graph, axes, samples) if axes else {}):
        raise SlipwayError("it has no 1x1 convolutions to quantise")
    for node in (node for node in layers if names[node] in seen):
        weights, inputs = torch.tensor(layers[node]), seen[names[node]]
        rounder = Rounder(weights, torch.from_numpy(inputs))
        form = rounder.refine(rounder.nearest("static", _SMOOTHING), torch.ones(len(inputs)))
        _replace(model.graph, node, form, signed)
    editing.tidy(model)
    save(model, target)


def _weights(node: ir.Node) -> NDArray[Any] | None:
    """[in, out], if it is a layer worth quantising."""
    weights = array_of(node.inputs[1]) if node.op_type in _LEAST_WEIGHTS else None
    if weights is None or weights.size < _LEAST_WEIGHTS[node.op_type]:
        return None
    if node.op_type == "MatMul":
        return weights if weights.ndim == 2 else None
    is_plain = node.attributes.get_int("group", 1) == 1 and not any(
        node.attributes.get_ints("pads", [])
    )
    return weights[:, :, 0, 0].T if is_plain and weights.shape[2:] == (1, 1) else None


def _input(node: ir.Node) -> ir.Value:
    assert node.inputs[0]
    return node.inputs[0]


def _inputs_seen(
    graph: Path, axes: Mapping[str, int], samples: Sequence[Tensors]
) -> dict[str, NDArray[Any]]:
    """[pixels, channels] of each named value, with every channel's extremes among them."""
    model = ir.load(graph)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in axes)
    editing.tidy(model)
    save(model, opened := graph.with_suffix(".opened.onnx"))
    runner = engines.get("onnxruntime").load(opened, "f32", Threads.fit(streams=1), None)
    rng = np.random.default_rng(0)
    kept: dict[str, list[NDArray[Any]]] = {name: [] for name in axes}
    extremes: dict[str, NDArray[Any]] = {}
    for sample in samples:
        for name, array in runner.run(sample).items():
            pixels = np.moveaxis(array, axes[name], -1).reshape(-1, array.shape[axes[name]])
            if len(pixels) > 1:  # else it is a gate on pooled features, and no work
                kept[name].append(pixels[rng.integers(len(pixels), size=_PIXELS_A_SAMPLE)])
                ends = np.vstack([pixels.min(0), pixels.max(0), extremes.get(name, pixels[0])])
                extremes[name] = np.stack([ends.min(0), ends.max(0)])
    return {name: np.vstack([*kept[name], ends]) for name, ends in extremes.items()}


def _replace(graph: ir.Graph, node: ir.Node, form: Form, signed: bool) -> None:
    add = partial(editing.add, graph)
    lift, zero = (0, np.int8(0)) if signed else (128, np.uint8(0))
    is_conv = node.op_type == "Conv"
    by_channel = (1, -1, 1, 1) if is_conv else (-1,)
    gain, shift = (vector.numpy().reshape(by_channel) for vector in (form.gain, form.shift + lift))
    smoothed = add("Add", add("Mul", _input(node), gain), shift)
    unit = (np.float32(1), zero)
    inputs = add("DequantizeLinear", add("QuantizeLinear", smoothed, *unit), *unit)
    codes = form.codes.numpy().T[:, :, None, None] if is_conv else form.codes.numpy()
    scales, zeros = form.scales[0].numpy(), np.zeros(len(form.offset), np.int8)
    weights = add("DequantizeLinear", codes, scales, zeros, axis=0 if is_conv else 1)
    bias, result = (form.offset - lift * form.weights().sum(0)).numpy(), node.outputs[0]
    if len(node.inputs) > 2 and (own := array_of(node.inputs[2])) is not None:
        bias = bias + own
    # A bias in a node of its own.
    (reader, _), *others = result.uses()
    own = array_of(reader.inputs[1]) if reader.op_type == "Add" and not others else None
    if own is not None and own.shape == bias.reshape(by_channel).shape:
        bias, result = bias + own.ravel(), reader.outputs[0]
    if is_conv:
        strides = list(node.attributes.get_ints("strides", [1, 1]))
        result.replace_all_uses_with(add("Conv", inputs, weights, bias, strides=strides))
    else:
        result.replace_all_uses_with(add("Add", add("MatMul", inputs, weights), bias))
