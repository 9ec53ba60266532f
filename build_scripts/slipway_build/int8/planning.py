"""Chooses each linear layer's form, for the most speed within an error budget.

One backward pass gives the answer's gradient at every layer's output, and so a first-order
estimate of what each form would cost. That orders the layers; real runs then decide how far down
the order to go.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slipway_build.int8.rounding import Form, Rounder, Scheme

Plan = dict[nn.Linear, Form]
# From found and wanted outputs [answers, size] to each answer's error, as a share of the budget.
Distance = Callable[[Tensor, Tensor], Tensor]

# The share of a product's time that each scheme saves over bf16, on OpenVINO with VNNI.
_SAVING: dict[Scheme, float] = {"grouped": 0.27, "static": 0.47}
_STRENGTHS: dict[Scheme, tuple[float, ...]] = {"grouped": (0.4, 0.6, 0.8), "static": (0.75, 0.95)}
# An input with heavier tails than this would clip on a calibrated range.
_MAX_STATIC_PEAKEDNESS = 20
_MIN_CHANNELS = 32
_TRACE_BYTES = 3 << 30
_TOKEN_RANGE = (3072, 12288)
# Every third feed is kept out of fitting, to judge the forms on.
_HELD_OUT = 3
# The share of held-out answers, worst first, whose mean error must be within the budget.
_TAIL = 0.2


@dataclass(frozen=True)
class Trace:
    """A layer's inputs [tokens, in], and gradients at its outputs [tokens, out], feed by feed."""

    inputs: list[Tensor]
    gradients: list[Tensor]


@dataclass(frozen=True)
class Upgrade:
    layer: nn.Linear
    form: Form
    error_per_saving: float


def token_budget(module: nn.Module) -> int:
    """How many tokens of feeds `plan` can trace in bounded memory."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    per_token = 4 * sum(layer.in_features + layer.out_features for layer in layers)
    return min(max(_TRACE_BYTES // max(per_token, 1), _TOKEN_RANGE[0]), _TOKEN_RANGE[1])


def plan(
    module: nn.Module, feeds: Sequence[Any], distance: Distance, static_only: bool = False
) -> Plan:
    """Forms that keep `distance` at 1 or below on held-out feeds. Each feed is one answer's.

    `static_only` is for TensorRT, which has no 8-bit weights in groups.
    """
    if len(feeds) < _HELD_OUT:
        return {}
    traces = _trace(module, feeds)
    with torch.no_grad():
        upgrades = [
            up for layer in list(traces) for up in _upgrades(layer, traces.pop(layer), static_only)
        ]
        upgrades.sort(key=lambda upgrade: upgrade.error_per_saving)
        held_out = feeds[::_HELD_OUT]
        wanted = [module(feed) for feed in held_out]

        def first(count: int) -> Plan:
            return {upgrade.layer: upgrade.form for upgrade in upgrades[:count]}

        def is_over_budget(count: int) -> bool:
            with _simulating(first(count)):
                errors = torch.cat(
                    [distance(module(feed), w) for feed, w in zip(held_out, wanted, strict=True)]
                )
            # Steadier from one calibration to the next than the single worst.
            return not errors.topk(math.ceil(len(errors) * _TAIL)).values.mean() <= 1

        return first(bisect_left(range(1, len(upgrades) + 1), True, key=is_over_budget))


def _trace(module: nn.Module, feeds: Sequence[Any]) -> dict[nn.Linear, Trace]:
    traces: dict[nn.Linear, Trace] = defaultdict(lambda: Trace([], []))
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []

    def record(layer: nn.Linear, arguments: tuple[Tensor], output: Tensor) -> None:
        # A head sees one row an answer, which is too little work to gain from.
        if output.ndim == 3 and output.shape[1] > 1:
            calls.append((layer, arguments[0].detach(), output))

    layers = [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.Linear) and layer.in_features % _MIN_CHANNELS == 0
    ]
    random = torch.Generator().manual_seed(0)
    with _hooked(dict.fromkeys(layers, record)), torch.enable_grad():
        for feed in feeds:
            calls.clear()
            answer = module(feed)
            if not calls:
                break
            # On average, the square of a change along a random direction is its whole size.
            probe = (answer * torch.randn(answer.shape, generator=random)).sum()
            outputs = [output for _, _, output in calls]
            gradients = torch.autograd.grad(probe, outputs, materialize_grads=True)
            for (layer, inputs, _), gradient in zip(calls, gradients, strict=True):
                traces[layer].inputs.append(inputs.flatten(0, 1))
                traces[layer].gradients.append(gradient.flatten(0, 1))
    # A layer that several depths share, as in ALBERT, has no one range of inputs.
    return {layer: trace for layer, trace in traces.items() if len(trace.inputs) == len(feeds)}


def _upgrades(layer: nn.Linear, trace: Trace, static_only: bool) -> list[Upgrade]:
    """The layer's steps from float to grouped to static, less any that a later one beats."""
    weights = layer.weight.T
    fitted = [index for index in range(len(trace.inputs)) if index % _HELD_OUT]
    rounder = Rounder(weights, torch.cat([trace.inputs[index] for index in fitted]))
    # An answer's error is a sum over its tokens, and part of it adds up rather than averaging out.
    importance = torch.cat(
        [g.norm(dim=1) * len(g) ** 0.25 for g in (trace.gradients[i] for i in fitted)]
    )
    inputs, gradients = (torch.cat(part[::_HELD_OUT]) for part in (trace.inputs, trace.gradients))
    lengths = [len(feed) for feed in trace.inputs[::_HELD_OUT]]
    exact = inputs @ weights

    def error(form: Form) -> float:
        changes = (form(inputs) - exact) * gradients
        # Squared channel by channel, which has the same mean as squaring their sum, and less noise.
        return sum(float(feed.sum(0).square().sum()) for feed in changes.split(lengths))

    def best(scheme: Scheme) -> tuple[Form, float, float]:
        rough = min((rounder.nearest(scheme, s) for s in _STRENGTHS[scheme]), key=error)
        form = rounder.refine(rough, importance)
        return form, error(form), _SAVING[scheme] * weights.numel()

    may_be_static = rounder.peakedness() <= _MAX_STATIC_PEAKEDNESS
    if static_only:
        options = [best("static")] if may_be_static else []
        return [Upgrade(layer, form, cost / saving) for form, cost, saving in options]
    grouped, grouped_error, grouped_saving = best("grouped")
    first = Upgrade(layer, grouped, grouped_error / grouped_saving)
    if not may_be_static:
        return [first]
    static, static_error, static_saving = best("static")
    further = (static_error - grouped_error) / (static_saving - grouped_saving)
    if further <= first.error_per_saving:
        return [Upgrade(layer, static, static_error / static_saving)]
    return [first, Upgrade(layer, static, further)]


def _simulating(forms: Plan) -> Any:
    def replace(form: Form, layer: nn.Linear, arguments: tuple[Tensor], _: Tensor) -> Tensor:
        output = form(arguments[0])
        return output if layer.bias is None else output + layer.bias

    return _hooked({layer: partial(replace, form) for layer, form in forms.items()})


@contextmanager
def _hooked(hooks: Mapping[nn.Linear, Callable[..., Tensor | None]]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, hook in hooks.items():
            stack.enter_context(layer.register_forward_hook(hook))
        yield
