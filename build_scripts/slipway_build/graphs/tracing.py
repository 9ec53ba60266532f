"""Writes a PyTorch graph for the torch engine (see slipway_backend.networks.traced)."""

import io
import warnings
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, fx
from torch.fx.experimental import _config as shapes_config

from slipway.errors import SlipwayError
from slipway_backend.engines.torch import DTYPES
from slipway_backend.manifest import Precision
from slipway_backend.networks.traced import CONSTANT, DEVICE, FLOAT, SUFFIX, VALUE, Call, Traced
from slipway_backend.networks.traced_on_torch import WEIGHTED_PRODUCTS, function_of
from slipway_backend.networks.weights_file import DESCRIPTION_KEY
from slipway_build.graphs.export import dynamic_shapes, refusal

# A view needs the strides that it was traced with, and another device's kernels may give others.
_REPLACED = dict.fromkeys(
    ("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"
)
_READS_VALUES = {"item", "_local_scalar_dense", "nonzero", "masked_select"}
# A layer with so few outputs gives final scores. It costs nothing in fp32, and its rounding shows.
_FEWEST_HALVED_ROWS = 32


class Trace:
    def __init__(
        self,
        module: torch.nn.Module,
        example: Any,
        axes: Mapping[str, Mapping[int, str]],
        output: str,
    ) -> None:
        """It takes what `export` does."""
        program = _program(module, example, axes)
        signature, held = program.graph_signature, {**program.state_dict, **program.constants}
        nodes = _needed(program.graph)
        names = dict(zip(map(str, signature.user_inputs), example._fields, strict=True))
        last_readers = {read: node for node in nodes for read in node.all_input_nodes}
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        self._weights: dict[str, Tensor] = {
            node.name: held[target].detach() for node in nodes if (target := targets.get(node.name))
        }
        calls = [
            Call(
                result=node.name,
                operator=_operator(node),
                args=_plain(node.args, names),
                kwargs={key: _plain(value, names) for key, value in node.kwargs.items()},
                frees=[
                    names.get(read.name, read.name)
                    for read in node.all_input_nodes
                    if last_readers[read] is node
                ],
            )
            for node in nodes
            if node.op == "call_function"
        ]
        inputs = [names[node.name] for node in nodes if node.name in names]
        self._graph = Traced(inputs=inputs, calls=calls, output=output)
        self._halved = {
            node.name
            for node in nodes
            if node.name in self._weights
            and len(self._weights[node.name].shape) > 0
            and len(self._weights[node.name]) >= _FEWEST_HALVED_ROWS
            and all(_is_weight_of(user, node) for user in node.users)
        }

    def write(self, folder: Path, role: str, precision: Precision) -> str:
        """Returns the file's name."""
        tensors = {
            name: weights.to(
                DTYPES[precision] if name in self._halved else weights.dtype,
                copy=True,  # safetensors refuses tensors that share memory
                memory_format=torch.contiguous_format,
            )
            for name, weights in self._weights.items()
        }
        file = f"{role}.{precision}{SUFFIX}"
        save_file(tensors, folder / file, {DESCRIPTION_KEY: self._graph.model_dump_json()})
        return file


def _program(module: torch.nn.Module, example: Any, axes: Mapping[str, Mapping[int, str]]) -> Any:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            torch.no_grad(),
            # So that a size may be 1.
            cast(Any, shapes_config).patch(backed_size_oblivious=True),
        ):
            shapes = dynamic_shapes(example, axes)
            program = torch.export.export(module.eval(), (example,), dynamic_shapes=shapes)
            return program.run_decompositions({})  # none, but no call then changes its inputs
    except Exception as error:  # tracing raises whatever the model's own code does
        raise refusal("trace", error) from error


def _needed(graph: fx.Graph) -> list[fx.Node]:
    """Those that the output depends on, in order. That leaves out assertions."""
    needed = {*graph.output_node().all_input_nodes}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _operator(node: fx.Node) -> str:
    target: Any = node.target
    name = str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__
    if _READS_VALUES.intersection(name.split(".")):
        raise SlipwayError(f"its shapes depend on its inputs' values, through {name}")
    function_of(name)
    return _REPLACED.get(name, name)


def _is_weight_of(user: fx.Node, node: fx.Node) -> bool:
    return not WEIGHTED_PRODUCTS.isdisjoint(str(user.target).split(".")) and node in user.args[1:3]


def _plain(argument: Any, names: Mapping[str, str]) -> Any:
    match argument:
        case fx.Node():
            return {VALUE: names.get(argument.name, argument.name)}
        case list() | tuple():
            return [_plain(item, names) for item in argument]
        case float():
            return {FLOAT: repr(argument)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {CONSTANT: str(argument).removeprefix("torch.")}
        case torch.device():
            return {DEVICE: None}
    return argument
