"""The decoder's operators as nodes of an OpenVINO graph, around its paged attention."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import Type
from openvino import opset15 as opset
from openvino.op import Constant, _PagedAttentionExtension

from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Activation
from slipway_backend.decoder.graph import Graph, Tensor
from slipway_backend.decoder.step import Step
from slipway_backend.decoder.weights_file import BF16_BITS, Weights

_NO_INDICES, _NO_FLOATS, _ZERO = np.zeros(0, np.int32), np.zeros(0, np.float32), np.int32(0)
# The operator's inputs from the fourteenth on, for features that we leave off: scores, cache
# rotation, sparse attention, sinks, eviction, token types and tree masks.
_UNUSED = (
    *(_NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_FLOATS, _NO_FLOATS, _ZERO, _ZERO),
    *(np.zeros((0, 0, 0, 0), np.float32), _ZERO, _NO_INDICES, _NO_INDICES, _NO_INDICES),
    *(_NO_INDICES, np.zeros(0, np.uint8), _NO_INDICES),
)


def model(weights: Weights) -> openvino.Model:
    """It takes a `Step`, its longest sequence's length, then each layer's key and value cache."""
    architecture = weights.architecture
    if architecture.attention.score_cap:
        raise SlipwayError("OpenVINO's paged attention cannot cap scores")
    turn = [-1, 1, architecture.rotary.width // 2]
    step = Step(
        *(
            opset.parameter(turn, np.float32)
            if name.endswith("ines")
            else opset.parameter([-1], np.int32)
            for name in Step._fields
        )
    )
    operators = _Operators(weights, step, longest := opset.parameter([], np.int32))
    logits = Graph(architecture, operators).logits(step.ids, step.wanted)
    return openvino.Model([logits], [*step, longest, *operators.caches])


def _constant(array: NDArray[Any]) -> Tensor:
    """It shares the array's memory."""
    kind = Type.bf16 if array.dtype == BF16_BITS else Type(array.dtype)
    return Constant(openvino.Tensor(array, openvino.Shape(array.shape), kind), shared_memory=True)


class _Operators:
    def __init__(self, weights: Weights, step: Step, longest: Tensor) -> None:
        self._architecture, self._arrays = weights
        self._step, self._longest = step, longest
        self.caches: list[Tensor] = []
        self._unused = [opset.constant(array) for array in _UNUSED]
        self._cosines, self._sines = (
            _reshaped(self.join([table, table]), 1, 1, 2 * _width(table))
            for table in (step.cosines, step.sines)
        )

    def _matrix(self, name: str, pick: Callable[[Tensor], Tensor] = lambda whole: whole) -> Tensor:
        """In fp32, by steps that OpenVINO knows to do inside the product."""
        array = self._arrays[name]
        matrix = pick(_constant(array))
        if array.dtype != np.float32:
            matrix = opset.convert(matrix, np.float32)
        if array.dtype == np.int8:
            scaled = matrix * pick(_constant(self._arrays[f"{name}.scales"]))
            matrix = opset.reshape(scaled, [-1, array[0].size], False)
        elif array.dtype != np.float32:
            # Unmarked, it would be folded into an fp32 copy.
            matrix.get_rt_info()["decompression_0"] = ""
        return matrix

    def embed(self, name: str, ids: Tensor) -> Tensor:
        return self._matrix(name, lambda whole: self.rows(whole, ids))

    def linear(self, name: str, x: Tensor) -> Tensor:
        product, bias = (
            opset.matmul(x, self._matrix(name), False, True),
            self._arrays.get(f"{name}.bias"),
        )
        return product if bias is None else product + _constant(bias[None])

    def linear_by_head(self, name: str, x: Tensor) -> Tensor:
        product = opset.matmul(opset.transpose(x, [1, 0, 2]), self._matrix(name), False, True)
        return opset.transpose(product, [1, 0, 2])

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        power = opset.reduce_mean(opset.power(x, np.float32(2)), [-1], True)
        scale = opset.power(opset.sqrt(opset.add(power, np.float32(epsilon))), np.float32(-1))
        return _constant(self._arrays[name]) * (x * scale)

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return opset.swish(x) if kind == "silu" else opset.gelu(x, "TANH")

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return opset.multiply(x, np.float32(factor))

    def tanh(self, x: Tensor) -> Tensor:
        return opset.tanh(x)

    def clamp(self, x: Tensor, bound: float) -> Tensor:
        return opset.clamp(x, -bound, bound)

    def softmax(self, x: Tensor) -> Tensor:
        return opset.softmax(x, -1)

    def total(self, x: Tensor) -> Tensor:
        return opset.reduce_sum(x, [-1], True)

    def largest(self, x: Tensor) -> Tensor:
        return opset.reduce_max(x, [-1], False)

    def mark_best(self, x: Tensor, count: int) -> Tensor:
        best = opset.topk(x, np.int32(count), -1, "max", "none").output(1)
        return opset.reduce_sum(
            opset.one_hot(best, np.int32(_width(x)), np.float32(1), np.float32(0), -1), [1], False
        )

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        outputs = opset.variadic_split(x, np.int64(-1), np.array(sizes)).outputs()
        return list(map(_node, outputs))

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return self.split(x, [_width(x) // 2] * 2)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return opset.concat(list(parts), -1)

    def fold(self, x: Tensor, groups: int) -> Tensor:
        return _reshaped(x, groups, _width(x) // groups)

    def unfold(self, x: Tensor) -> Tensor:
        return _reshaped(x, _width(x, 1) * _width(x))

    def rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return opset.gather(x, indices, np.int32(0))

    def rotate(self, x: Tensor) -> Tensor:
        """In the form that OpenVINO makes one node of."""
        heads, size = _width(x, 1), _width(x)
        x = _reshaped(x, heads, 1, size)
        first, second = opset.variadic_split(x, np.int64(3), np.array([size // 2] * 2)).outputs()
        across = self.join([opset.multiply(second, np.float32(-1)), first])
        return _reshaped(x * self._cosines + across * self._sines, heads, size)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attention, step = self._architecture.attention, self._step
        self.caches += [opset.parameter([-1] * 4, np.float32) for _ in "kv"]
        window = np.int32(self._architecture.layers[layer].window or 0)
        given = (
            *map(self.unfold, (queries, keys, values)),
            *self.caches[-2:],
            *(step.past, step.starts, step.blocks, step.block_starts),
            *(np.float32(attention.scale), window, _NO_FLOATS, self._longest, *self._unused),
        )
        nodes = (x if isinstance(x, openvino.Node) else opset.constant(x) for x in given)
        paged = _PagedAttentionExtension([node.output(0) for node in nodes])
        for kind, size in (("k", attention.key_size), ("v", attention.value_size)):
            paged.get_rt_info()[f"num_{kind}_heads"] = attention.kv_heads
            paged.get_rt_info()[f"{kind}_head_size"] = size
        return _reshaped(_node(paged.output(0)), attention.heads, attention.value_size)

    def dispatch(
        self, x: Tensor, shares: Tensor, expert: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        places, outputs = [], []
        for number, column in enumerate(self.split(shares, [1] * _width(shares))):
            places.append(self.rows(opset.non_zero(column, "i32"), np.int32(0)))
            outputs.append(expert(number, self.rows(x, places[-1])) * self.rows(column, places[-1]))
        zeros = opset.broadcast(np.float32(0), opset.shape_of(x))
        targets = opset.unsqueeze(opset.concat(places, 0), np.int32(1))
        return opset.scatter_nd_update(zeros, targets, opset.concat(outputs, 0), "sum")


def _node(output: openvino.Output) -> Tensor:
    """An output has no arithmetic of its own, and a conversion to its own type is dropped."""
    return opset.convert(output, np.float32)


def _reshaped(x: Tensor, *sizes: int) -> Tensor:
    """As [tokens, *sizes]. Every node costs each step some microseconds, so none is wasted."""
    while x.get_type_name() == "Reshape":
        x = x.input_value(0).node
    if list(x.get_output_partial_shape(0))[1:] == list(sizes):
        return x
    return opset.reshape(x, [0, *sizes], True)


def _width(x: Tensor, axis: int = -1) -> int:
    return int(x.get_output_partial_shape(0)[axis].get_length())
