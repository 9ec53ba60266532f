"""An int8 copy of a convolutional graph. A 1x1 convolution is a linear layer on each pixel."""

from collections.abc import Iterable, Sequence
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
_LEAST_WEIGHTS = 4096
_PIXELS_A_SAMPLE = 192
_SMOOTHING = 0.5


def write(graph: Path, target: Path, samples: Sequence[Tensors], signed: bool) -> None:
    """TensorRT takes only `signed` inputs, and VNNI wants unsigned ones."""
    model = ir.load(graph)
    seen = _inputs_seen(graph, [str(_input(node).name) for node in _pointwise(model)], samples)
    layers = [
        (node, seen[name]) for node in _pointwise(model) if (name := _input(node).name) in seen
    ]
    if not layers:
        raise SlipwayError("it has no 1x1 convolutions to quantise")
    for node, inputs in layers:
        weights = torch.tensor(np.asarray(array_of(node.inputs[1]))[:, :, 0, 0].T)
        rounder = Rounder(weights, torch.from_numpy(inputs))
        form = rounder.refine(rounder.nearest("static", _SMOOTHING), torch.ones(len(inputs)))
        _replace(model.graph, node, form, signed)
    editing.tidy(model)
    save(model, target)


def _pointwise(model: ir.Model) -> Iterable[ir.Node]:
    for node in model.graph:
        weights = array_of(node.inputs[1]) if node.op_type == "Conv" else None
        if weights is not None and weights.shape[2:] == (1, 1) and weights.size >= _LEAST_WEIGHTS:
            is_padded = any(node.attributes.get_ints("pads", []))
            if node.attributes.get_int("group", 1) == 1 and not is_padded:
                yield node


def _input(node: ir.Node) -> ir.Value:
    assert node.inputs[0]
    return node.inputs[0]


def _inputs_seen(
    graph: Path, names: list[str], samples: Sequence[Tensors]
) -> dict[str | None, NDArray[Any]]:
    """[pixels, channels] of each named value, with every channel's extremes among them."""
    model = ir.load(graph)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    editing.tidy(model)
    save(model, opened := graph.with_suffix(".opened.onnx"))
    runner = engines.get("onnxruntime").load(opened, "f32", Threads.fit(streams=1), None)
    rng, kept = np.random.default_rng(0), {name: [] for name in names}  # type: ignore[var-annotated]
    extremes: dict[str, NDArray[Any]] = {}
    for sample in samples if names else ():
        for name, array in runner.run(sample).items():
            pixels = np.moveaxis(array, 1, -1).reshape(-1, array.shape[1])
            if len(pixels) > 1:  # else it is a gate on pooled features, and no work
                kept[name].append(pixels[rng.integers(len(pixels), size=_PIXELS_A_SAMPLE)])
                ends = np.vstack([pixels.min(0), pixels.max(0), extremes.get(name, pixels[0])])
                extremes[name] = np.stack([ends.min(0), ends.max(0)])
    return {name: np.vstack([*kept[name], ends]) for name, ends in extremes.items()}


def _replace(graph: ir.Graph, node: ir.Node, form: Form, signed: bool) -> None:
    add = partial(editing.add, graph)
    lift, zero = (0, np.int8(0)) if signed else (128, np.uint8(0))
    gain, shift = (vector.numpy()[None, :, None, None] for vector in (form.gain, form.shift + lift))
    smoothed = add("Add", add("Mul", _input(node), gain), shift)
    unit = (np.float32(1), zero)
    inputs = add("DequantizeLinear", add("QuantizeLinear", smoothed, *unit), *unit)
    codes, scales = form.codes.numpy().T[:, :, None, None], form.scales[0].numpy()
    weights = add("DequantizeLinear", codes, scales, np.zeros(len(scales), np.int8), axis=0)
    bias, result = (form.offset - lift * form.weights().sum(0)).numpy(), node.outputs[0]
    if len(node.inputs) > 2 and (own := array_of(node.inputs[2])) is not None:
        bias = bias + own
    # Paddle's exports add the bias in a node of its own.
    (reader, _), *others = result.uses()
    own = array_of(reader.inputs[1]) if reader.op_type == "Add" and not others else None
    if own is not None and own.shape == (1, len(bias), 1, 1):
        bias, result = bias + own.ravel(), reader.outputs[0]
    strides = node.attributes.get_ints("strides", [1, 1])
    result.replace_all_uses_with(add("Conv", inputs, weights, bias, strides=list(strides)))
