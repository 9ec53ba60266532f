"""The codec's transformer: from noisy latents at a time, to the way in which they should move."""

from collections.abc import Callable
from functools import partial

import numpy as np

from slipway.wire import Floats
from slipway_backend.decoder.architecture import Rotary
from slipway_backend.engines import Compiler
from slipway_backend.music.layout import CodecLayout
from slipway_backend.networks.operators import Operators, Program, Tensor

TIME_FEATURES = 512
_EPSILON, _BASE = 1e-6, 10_000


class Estimator:
    def __init__(self, compiler: Compiler, layout: CodecLayout, length: int) -> None:
        self._turns: list[Floats] = []
        for stage in layout.stages:
            rotary = Rotary(frequencies=tuple(_frequencies(stage.head_size // 2)))
            self._turns += rotary.turns(np.arange(length), np.zeros(length, bool))
        inputs = (length, 4 * layout.latent_width + layout.condition_width)
        shapes = (inputs, (1, TIME_FEATURES), *(table.shape for table in self._turns))
        self._run = compiler.program(partial(_velocities, layout), "", *shapes)

    def __call__(self, inputs: Floats, time: float) -> Floats:
        """Each of `inputs` is a latent, its context and its condition."""
        angles = 1000 * time * _frequencies(TIME_FEATURES // 2)
        features = np.concatenate([np.cos(angles), np.sin(angles)], dtype=np.float32)
        return self._run(inputs, features[None], *self._turns)


def _frequencies(count: int) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
    return np.geomspace(1, 1 / _BASE, count, endpoint=False)


def _velocities(
    layout: CodecLayout, ops: Operators, inputs: Tensor, time: Tensor, *turns: Tensor
) -> Tensor:
    """The tables that modulate a norm hold the 1 that is added to its scale."""
    x = inputs
    for number, stage in enumerate(layout.stages):
        x = ops.join([inputs, x]) if number else x
        x = ops.linear(f"{number}.in", ops.neighbours(x, 1, 1))
        moment = ops.linear(f"{number}.time1", time)
        moment = ops.linear(f"{number}.time2", ops.activate(moment, "silu"))
        shared = ops.linear(f"{number}.modulation", ops.activate(moment, "silu"))
        rotate = ops.rotation(*turns[2 * number : 2 * number + 2])
        for layer in (f"{number}.{index}" for index in range(stage.layers)):
            sizes = [layout.heads * stage.head_size] * 3
            halves = ops.halves(ops.vector(f"{layer}.table") + shared)
            attend = partial(_attend, layout.heads, sizes, rotate)
            branches: dict[str, Program] = {"attention": attend, "mlp": _feed}
            for (name, branch), half in zip(branches.items(), halves, strict=True):
                shift, scale, gate = ops.split(half, sizes)
                inner = ops.rms_norm(f"{layer}.{name}_norm", x, _EPSILON) * scale + shift
                x = x + branch(ops, layer, inner) * gate
        shift, scale = ops.halves(ops.vector(f"{number}.table") + ops.join([moment, moment]))
        x = ops.layer_norm(x, _EPSILON) * scale + shift
    return ops.linear("out", ops.neighbours(x, 1, 1))


def _attend(
    heads: int,
    sizes: list[int],
    rotate: Callable[[Tensor], Tensor],
    ops: Operators,
    layer: str,
    x: Tensor,
) -> Tensor:
    parts = ops.split(ops.linear(f"{layer}.qkv", x), sizes)
    queries, keys, values = (ops.fold(part, heads) for part in parts)
    mixed = ops.attend_all(rotate(queries), rotate(keys), values)
    return ops.linear(f"{layer}.out", ops.unfold(mixed))


def _feed(ops: Operators, layer: str, x: Tensor) -> Tensor:
    gate, up = (ops.linear(f"{layer}.{name}", x) for name in ("gate", "up"))
    return ops.linear(f"{layer}.down", ops.activate(gate, "silu") * up)
