"""Writes a plan into the exported ONNX graph, as QuantizeLinear and DequantizeLinear nodes."""

import hashlib
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from slipway_build.graphs.files import weights_file
from slipway_build.int8.planning import Plan
from slipway_build.int8.rounding import Form


def rewrite(graph: Path, plan: Plan, target: Path) -> int:
    """Write `target` beside `graph`, sharing its unchanged weights. Counts the changes."""
    model = onnx.load(graph, load_external_data=False)
    editor = _Editor(model.graph, graph.parent)
    # The exporter renames a weight as it transposes it, so layers are found by their values.
    forms = {_fingerprint(layer.weight.detach().T): form for layer, form in plan.items()}
    changed = 0
    for node in editor.products():
        if form := forms.get(_fingerprint(editor.constant(node.input[1]))):
            editor.replace(node, form)
            changed += 1
    editor.drop_unused()
    data = weights_file(target.name)
    (target.parent / data).touch()
    onnx.save(model, target, save_as_external_data=True, location=data)
    return changed


def _fingerprint(weights: Tensor) -> bytes:
    return hashlib.sha256(weights.contiguous().numpy().data).digest()


class _Editor:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._graph = graph
        self._folder = folder
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def products(self) -> list[onnx.NodeProto]:
        matmuls = (node for node in self._graph.node if node.op_type == "MatMul")
        return [node for node in matmuls if node.input[1] in self._constants]

    def constant(self, name: str) -> Tensor:
        copy = onnx.TensorProto()  # reading fills in the data, which must stay external
        copy.CopyFrom(self._constants[name])
        return torch.tensor(numpy_helper.to_array(copy, str(self._folder)))

    def replace(self, product: onnx.NodeProto, form: Form) -> None:
        name = product.output[0]

        def insert(kind: str, role: str, *inputs: str | Tensor, **attributes: int) -> str:
            return self._insert(product, kind, f"{name}.{role}", *inputs, **attributes)

        inputs = insert("Mul", "scaled", product.input[0], form.gain)
        inputs = insert("Add", "smoothed", inputs, form.shift)
        if form.scheme == "static":
            unit = (torch.tensor(1.0), torch.tensor(0, dtype=torch.int8))
            inputs = insert("QuantizeLinear", "codes", inputs, *unit)
            inputs = insert("DequantizeLinear", "rounded", inputs, *unit)
            zeros = torch.zeros(form.scales.shape[1], dtype=torch.int8)
            weights = insert(
                "DequantizeLinear", "weights", form.codes, form.scales[0], zeros, axis=1
            )
        else:
            group = len(form.codes) // len(form.scales)
            weights = insert(
                "DequantizeLinear", "weights", form.codes, form.scales, axis=0, block_size=group
            )
        product.input[:] = [inputs, weights]
        self._add_offset(product, form.offset)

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
        self._graph.initializer.append(numpy_helper.from_array(value.contiguous().numpy(), name))
        return name
