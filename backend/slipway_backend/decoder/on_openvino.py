"""The decoder's operators as nodes of an OpenVINO graph, around its paged attention."""

from collections.abc import Callable

import numpy as np
import openvino
from openvino import opset15 as opset
from openvino.op import _PagedAttentionExtension

from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.graph import Graph
from slipway_backend.decoder.step import Step
from slipway_backend.networks.on_openvino import Operators, as_node, reshaped, width
from slipway_backend.networks.operators import Tensor
from slipway_backend.networks.weights_file import Arrays

_NO_INDICES, _NO_FLOATS, _ZERO = np.zeros(0, np.int32), np.zeros(0, np.float32), np.int32(0)
# The operator's inputs from the fourteenth on, for features that we leave off: scores, cache
# rotation, sparse attention, sinks, eviction, token types and tree masks.
_UNUSED = (
    *(_NO_INDICES, _NO_INDICES, _NO_INDICES, _NO_FLOATS, _NO_FLOATS, _ZERO, _ZERO),
    *(np.zeros((0, 0, 0, 0), np.float32), _ZERO, _NO_INDICES, _NO_INDICES, _NO_INDICES),
    *(_NO_INDICES, np.zeros(0, np.uint8), _NO_INDICES),
)


def model(architecture: Architecture, arrays: Arrays) -> openvino.Model:
    """It takes a `Step`, its longest sequence's length, then each layer's key and value cache."""
    if architecture.attention.score_cap:
        raise SlipwayError("OpenVINO's paged attention cannot cap scores")
    floats = dict.fromkeys(("cosines", "sines"), (-1, 1, architecture.rotary.width // 2))
    shapes = floats | ({} if architecture.vocabulary else {"ids": (-1, architecture.width)})
    step = Step(
        *(
            opset.parameter(
                list(shapes.get(name, [-1])), np.float32 if name in shapes else np.int32
            )
            for name in Step._fields
        )
    )
    operators = _Operators(architecture, arrays, step, longest := opset.parameter([], np.int32))
    logits = Graph(architecture, operators).logits(step.ids, step.wanted)
    return openvino.Model([logits], [*step, longest, *operators.caches])


class _Operators(Operators):
    def __init__(
        self, architecture: Architecture, arrays: Arrays, step: Step, longest: Tensor
    ) -> None:
        super().__init__(arrays)
        self._architecture, self._step, self._longest = architecture, step, longest
        self.caches: list[Tensor] = []
        self._unused = [opset.constant(array) for array in _UNUSED]
        self._rotate = self.rotation(step.cosines, step.sines)

    def rotate(self, x: Tensor) -> Tensor:
        return self._rotate(x)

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
        return reshaped(as_node(paged.output(0)), attention.heads, attention.value_size)

    def dispatch(
        self, x: Tensor, shares: Tensor, expert: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        places, outputs = [], []
        for number, column in enumerate(self.split(shares, [1] * width(shares))):
            places.append(self.rows(opset.non_zero(column, "i32"), np.int32(0)))
            outputs.append(expert(number, self.rows(x, places[-1])) * self.rows(column, places[-1]))
        zeros = opset.broadcast(np.float32(0), opset.shape_of(x))
        targets = opset.unsqueeze(opset.concat(places, 0), np.int32(1))
        return opset.scatter_nd_update(zeros, targets, opset.concat(outputs, 0), "sum")
