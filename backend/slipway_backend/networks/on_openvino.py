"""The operators as nodes of an OpenVINO graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray
from openvino import Type
from openvino import opset15 as opset
from openvino.op import Constant

from slipway_backend.networks.operators import Activation, Program, Tensor
from slipway_backend.networks.weights_file import BF16_BITS, Arrays

_TO_THE_END = np.iinfo(np.int32).max


def model(program: Program, arrays: Arrays, shapes: Sequence[Sequence[int]]) -> openvino.Model:
    inputs = [opset.parameter(list(shape), np.float32) for shape in shapes]
    return openvino.Model([program(Operators(arrays), *inputs)], inputs)


def _constant(array: NDArray[Any]) -> Tensor:
    """It shares the array's memory."""
    kind = Type.bf16 if array.dtype == BF16_BITS else Type(array.dtype)
    return Constant(openvino.Tensor(array, openvino.Shape(array.shape), kind), shared_memory=True)


class Operators:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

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
            opset.one_hot(best, np.int32(width(x)), np.float32(1), np.float32(0), -1), [1], False
        )

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        outputs = opset.variadic_split(x, np.int64(-1), np.array(sizes)).outputs()
        return list(map(as_node, outputs))

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return self.split(x, [width(x) // 2] * 2)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return opset.concat(list(parts), -1)

    def fold(self, x: Tensor, groups: int) -> Tensor:
        return reshaped(x, groups, width(x) // groups)

    def unfold(self, x: Tensor) -> Tensor:
        return reshaped(x, width(x, 1) * width(x))

    def rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return opset.gather(x, indices, np.int32(0))

    def vector(self, name: str) -> Tensor:
        return _constant(self._arrays[name][None])

    def layer_norm(self, x: Tensor, epsilon: float) -> Tensor:
        return opset.mvn(x, np.array([-1]), True, epsilon, "inside_sqrt")

    def rotation(self, cosines: Tensor, sines: Tensor) -> Callable[[Tensor], Tensor]:
        size = 2 * width(cosines)
        cosines, sines = (reshaped(self.join([t, t]), 1, 1, size) for t in (cosines, sines))

        def rotate(x: Tensor) -> Tensor:
            """In the form that OpenVINO makes one node of."""
            heads = width(x, 1)
            x = reshaped(x, heads, 1, size)
            first, second = opset.variadic_split(
                x, np.int64(3), np.array([size // 2] * 2)
            ).outputs()
            across = self.join([opset.multiply(second, np.float32(-1)), first])
            return reshaped(x * cosines + across * sines, heads, size)

        return rotate

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        sizes, by_head = [width(values, 1), width(values)], [0, 2, 1, 3]
        given = (opset.reshape(x, [1, -1, *sizes], False) for x in (queries, keys, values))
        mixed = opset.scaled_dot_product_attention(*(opset.transpose(x, by_head) for x in given))
        return opset.reshape(opset.transpose(mixed, by_head), [-1, *sizes], False)

    def neighbours(self, x: Tensor, before: int, after: int) -> Tensor:
        padded, reach = opset.pad(x, [before, 0], [after, 0], "constant"), before + after
        return self.join(
            [
                opset.slice(padded, [k], [k - reach or _TO_THE_END], [1], [0])
                for k in range(reach + 1)
            ]
        )

    def spread(self, x: Tensor, count: int) -> Tensor:
        return opset.reshape(x, [-1, width(x) // count], False)

    def to_signal(self, x: Tensor) -> Tensor:
        return opset.transpose(opset.reshape(x, [1, 1, -1, width(x)], False), [0, 3, 1, 2])

    def from_signal(self, x: Tensor) -> Tensor:
        return opset.reshape(opset.transpose(x, [0, 2, 3, 1]), [-1, width(x, 1)], False)

    def convolve(self, name: str, x: Tensor, dilation: int) -> Tensor:
        filters, bias = self._arrays[name][:, :, None], self._arrays[f"{name}.bias"]
        lead = [0, dilation * (filters.shape[3] - 1)]
        product = opset.convolution(x, _constant(filters), [1, 1], lead, [0, 0], [1, dilation])
        return product + _constant(bias.reshape(1, -1, 1, 1))

    def prelu(self, name: str, x: Tensor) -> Tensor:
        return opset.prelu(x, _constant(self._arrays[name]))


def as_node(output: openvino.Output) -> Tensor:
    """An output has no arithmetic of its own, and a conversion to its own type is dropped."""
    return opset.convert(output, np.float32)


def reshaped(x: Tensor, *sizes: int) -> Tensor:
    """As [tokens, *sizes]. Every node costs each step some microseconds, so none is wasted."""
    while x.get_type_name() == "Reshape" and x.get_attributes()["special_zero"]:
        x = x.input_value(0).node
    if list(x.get_output_partial_shape(0))[1:] == list(sizes):
        return x
    return opset.reshape(x, [0, *sizes], True)


def width(x: Tensor, axis: int = -1) -> int:
    return int(x.get_output_partial_shape(0)[axis].get_length())
