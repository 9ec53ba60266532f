"""8-bit weights for an ONNX graph's large matrix products.

Weights get one scale for each group of input channels. Activations stay floating-point in the
graph: engines quantise them per token and group as they run, so no calibrated range can clip an
input that calibration never saw. Calibration only evens out the channels (as in SmoothQuant) and
steers the rounding (as in GPTQ).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from slipway.wire import Tensors
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build.graphs.export import weights_file

_GROUP = 128
_MIN_GROUP = 32
_CALIBRATION_ROWS = 4096
# How much of the activations' unevenness moves into the weights; the best is kept for each input.
_SMOOTHING = (0.5, 0.65, 0.8)
_TRIAL_ROWS = 512
# Calibration is small beside the width of a layer, so its correlations are trusted only so far.
_DAMPING = 0.1
_BLOCK = 64


@dataclass(frozen=True)
class Quantized:
    """x @ w is about (x * gain + shift) @ (codes * scales) + offset."""

    gain: Tensor  # [in]
    shift: Tensor  # [in]
    codes: Tensor  # [in, out]
    scales: Tensor  # [in / group, out]
    offset: Tensor  # [out]


def quantize(graph: Path, feeds: Iterable[Tensors], target: Path) -> None:
    """Write `target` beside `graph`. It shares the weights that stay unchanged."""
    model = onnx.load(graph, load_external_data=False)
    editor = _Editor(model.graph, graph.parent)
    products = editor.products()
    activations = _record(model, list(products), feeds, target)
    for name, nodes in products.items():
        weights = [editor.constant(node.input[1]) for node in nodes]
        editor.replace(name, nodes, _fit(activations.pop(name), torch.cat(weights, 1)))
    editor.drop_unused()
    onnx.save(model, target, save_as_external_data=True, location=weights_file(target.name))
    (target.parent / weights_file(target.name)).chmod(graph.stat().st_mode)


def _record(
    model: onnx.ModelProto, names: Sequence[str], feeds: Iterable[Tensors], scratch: Path
) -> dict[str, Tensor]:
    """The named tensors' values over the feeds, each as [rows, channels]."""
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    tapped.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    onnx.save(tapped, scratch)
    runner = engines.get("onnxruntime").load(scratch, "f32", Threads.fit(streams=1))
    recorded: dict[str, list[Tensor]] = {name: [] for name in names}
    rows = 0
    for feed in feeds:
        outputs = runner.run(feed)
        for name in names:
            recorded[name].append(torch.from_numpy(outputs[name].copy()).flatten(0, -2))
        rows += max((len(values[-1]) for values in recorded.values()), default=0)
        if rows >= _CALIBRATION_ROWS:
            break
    return {name: torch.cat(recorded.pop(name)) for name in names}


def _fit(inputs: Tensor, weights: Tensor) -> Quantized:
    group = math.gcd(len(weights), _GROUP)
    mean = inputs.mean(0)
    centred = inputs - mean
    # The fourth moment weighs a channel's outliers, which set its group's scale.
    spread = _floored(centred.pow(4).mean(0).pow(0.25))
    reach = _floored(weights.norm(dim=1))
    trial = centred[:: max(1, len(centred) // _TRIAL_ROWS)]
    exact = trial @ weights

    def error(divisor: Tensor) -> float:
        rounded = _rounded((trial / divisor).T, group).T @ _rounded(
            weights * divisor[:, None], group
        )
        return float((rounded - exact).square().sum())

    divisor = min((spread**alpha / reach ** (1 - alpha) for alpha in _SMOOTHING), key=error)
    smoothed, scaled = centred / divisor, weights * divisor[:, None]
    scales = _scales(scaled, group)
    codes = _round_with_feedback(scaled, scales.repeat_interleave(group, 0), smoothed)
    return Quantized(1 / divisor, -mean / divisor, codes, scales, mean @ weights)


def _floored(values: Tensor) -> Tensor:
    """A channel that was silent in calibration must not get an enormous gain."""
    return values.clamp(min=max(0.1 * float(values.median()), 1e-6))


def _scales(matrix: Tensor, group: int) -> Tensor:
    return (matrix.unflatten(0, (-1, group)).abs().amax(1) / 127).clamp(min=1e-12)


def _rounded(matrix: Tensor, group: int) -> Tensor:
    steps = _scales(matrix, group).repeat_interleave(group, 0)
    return (matrix / steps).round() * steps


def _round_with_feedback(weights: Tensor, steps: Tensor, inputs: Tensor) -> Tensor:
    """Round one input channel at a time, and let correlated channels make up for its error."""
    order = inputs.square().sum(0).argsort(descending=True)
    inputs, weights, steps = inputs[:, order], weights[order], steps[order]
    gram = (inputs.T @ inputs).double()
    gram += torch.diag(_DAMPING * gram.diag() + 1e-3 * gram.diag().mean() + 1e-9)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    feedback = torch.linalg.cholesky(inverse, upper=True).float()
    codes, errors = torch.empty_like(weights), torch.empty_like(weights)
    for start in range(0, len(weights), _BLOCK):
        stop = min(start + _BLOCK, len(weights))
        for row in range(start, stop):
            wanted = weights[row] - feedback[start:row, row] @ errors[start:row]
            codes[row] = (wanted / steps[row]).round().clamp(-127, 127)
            errors[row] = (wanted - codes[row] * steps[row]) / feedback[row, row]
        weights[stop:] -= feedback[start:stop, stop:].T @ errors[start:stop]
    return codes[order.argsort()].to(torch.int8)


class _Editor:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._graph = graph
        self._folder = folder
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def products(self) -> dict[str, list[onnx.NodeProto]]:
        """Products of a sequence with a constant matrix, by the name of that sequence."""
        ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in self._graph.value_info}
        products = defaultdict(list)
        for node in self._graph.node:
            if node.op_type == "MatMul" and node.input[1] in self._constants:
                shape = self._constants[node.input[1]].dims
                is_wide = len(shape) == 2 and shape[0] % _MIN_GROUP == 0
                if is_wide and ranks.get(node.input[0]) == 3:
                    products[node.input[0]].append(node)
        return products

    def constant(self, name: str) -> Tensor:
        copy = onnx.TensorProto()  # reading fills in the data, which must stay external
        copy.CopyFrom(self._constants[name])
        return torch.tensor(numpy_helper.to_array(copy, str(self._folder)))

    def replace(self, name: str, nodes: Sequence[onnx.NodeProto], fitted: Quantized) -> None:
        gain = self._insert(nodes[0], "Mul", f"{name}.scaled", name, fitted.gain)
        smoothed = self._insert(nodes[0], "Add", f"{name}.smoothed", gain, fitted.shift)
        group = len(fitted.codes) // len(fitted.scales)
        sizes = [self._constants[node.input[1]].dims[1] for node in nodes]
        parts = (part.split(sizes, -1) for part in (fitted.codes, fitted.scales, fitted.offset))
        for node, codes, scales, offset in zip(nodes, *parts, strict=True):
            product = node.output[0]
            node.input[0] = smoothed
            node.input[1] = self._insert(
                node,
                "DequantizeLinear",
                f"{product}.weights",
                codes,
                scales,
                axis=0,
                block_size=group,
            )
            self._add_offset(node, offset)

    def drop_unused(self) -> None:
        used = {name for node in self._graph.node for name in node.input}
        for tensor in [tensor for tensor in self._graph.initializer if tensor.name not in used]:
            self._graph.initializer.remove(tensor)

    def _add_offset(self, product: onnx.NodeProto, offset: Tensor) -> None:
        """Into the bias if there is one, so that the engine still fuses it with the product."""
        result = product.output[0]
        reader, *others = [node for node in self._graph.node if result in node.input]
        if not others and reader.op_type == "Add" and reader.input[1] in self._constants:
            bias = self.constant(reader.input[1]) + offset
            reader.input[1] = self._add_constant(f"{result}.bias", bias)
        else:
            product.output[0] = f"{result}.centred"
            self._insert(reader, "Add", result, product.output[0], offset)

    def _insert(
        self,
        before: onnx.NodeProto,
        kind: str,
        output: str,
        *inputs: str | Tensor,
        **attributes: int,
    ) -> str:
        names = [
            value if isinstance(value, str) else self._add_constant(f"{output}.{index}", value)
            for index, value in enumerate(inputs)
        ]
        position = [node.output[0] for node in self._graph.node].index(before.output[0])
        node = helper.make_node(kind, names, [output], name=output, **attributes)  # type: ignore[arg-type]
        self._graph.node.insert(position, node)
        return output

    def _add_constant(self, name: str, value: Tensor) -> str:
        self._graph.initializer.append(
            numpy_helper.from_array(np.asarray(value.contiguous()), name)
        )
        return name
