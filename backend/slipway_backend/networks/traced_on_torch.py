"""Runs a traced graph. Its weights' types decide its precision.

A product is in half precision if either side is, and so are the cheap operators after it. All
others, such as norms, softmax and reductions, are given fp32.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from slipway.errors import SlipwayError
from slipway.wire import Tensors
from slipway_backend.networks.replays import Replays
from slipway_backend.networks.traced import CONSTANT, DEVICE, FLOAT, VALUE, Call, Traced

SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg")
    },
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
}
WEIGHTED_PRODUCTS = {"linear", "conv1d", "conv2d"}
_PRODUCTS = {*WEIGHTED_PRODUCTS, "matmul", "bmm", "scaled_dot_product_attention"}
_CHEAP = {
    *("add", "mul", "gelu", "relu", "silu", "max_pool2d", "batch_norm"),
    *("sym_size", "clone", "_to_copy", "cat", "gather", "index_select"),
}
_HALVES = (torch.float16, torch.bfloat16)
# These reach outside the graph.
_BARRED = {"from_file", "save", "_print"}


class TracedRunner:
    def __init__(self, graph: Traced, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._graph, self._weights, self._device = graph, weights, device
        self._functions = [function_of(call.operator) for call in graph.calls]
        self._replays = Replays(self._compute, device, torch.float32)

    def run(self, inputs: Tensors) -> Tensors:
        arrays = (inputs[name] for name in self._graph.inputs)
        return {self._graph.output: self._replays.replay(*arrays)}

    def _compute(self, *inputs: Tensor) -> Tensor:
        given = {**self._weights, **dict(zip(self._graph.inputs, inputs, strict=True))}
        # Each as it was made, under None, and in the other types that calls have wanted it in.
        values: dict[str, dict[torch.dtype | None, Any]] = {k: {None: v} for k, v in given.items()}
        for call, function in zip(self._graph.calls, self._functions, strict=True):
            dtype = _dtype(call, function, values)
            args = self._read(call.args, values, dtype)
            kwargs = {key: self._read(value, values, dtype) for key, value in call.kwargs.items()}
            result: Tensor = function(*args, **kwargs)
            values[call.result] = {None: result}
            for name in call.frees:
                del values[name]
        return result

    def _read(self, argument: Any, values: Mapping[str, Any], dtype: torch.dtype | None) -> Any:
        if isinstance(argument, list):
            return [self._read(item, values, dtype) for item in argument]
        if not isinstance(argument, dict):
            return argument
        ((kind, content),) = argument.items()
        if kind == VALUE:
            forms = values[content]
            if dtype not in forms:
                made = forms[None]
                is_float = isinstance(made, Tensor) and made.is_floating_point()
                forms[dtype] = made.to(dtype) if is_float else made
            return forms[dtype]
        if kind == CONSTANT:
            found = vars(torch).get(content)
            if isinstance(found, torch.dtype | torch.layout | torch.memory_format):
                return found
        if kind not in (FLOAT, DEVICE):
            raise SlipwayError(f"The graph has the unknown argument {argument}.")
        return float(content) if kind == FLOAT else self._device


def function_of(name: str) -> Callable[..., Any]:
    match name.split("."):
        case [plain] if plain in SIZE_FUNCTIONS:
            return SIZE_FUNCTIONS[plain]
        case ["aten", family, overload] if family not in _BARRED:
            found = getattr(getattr(torch.ops.aten, family, None), overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise SlipwayError(f"the torch engine has no operator {name}")


def _dtype(call: Call, function: Any, values: Mapping[str, Any]) -> torch.dtype | None:
    """What its floats are cast to, if anything."""
    if call.operator in SIZE_FUNCTIONS or function.is_view:
        return None
    family = call.operator.split(".")[1]
    if family not in _PRODUCTS:
        return None if family in _CHEAP else torch.float32
    sides: Any = call.args[1:2] if family in WEIGHTED_PRODUCTS else call.args[:2]
    dtypes = (values[side[VALUE]][None].dtype for side in sides)
    return next((dtype for dtype in dtypes if dtype in _HALVES), torch.float32)
