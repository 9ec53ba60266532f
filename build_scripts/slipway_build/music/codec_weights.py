"""The codec's weights by the names that its graphs read, with linear steps folded together."""

import torch
from torch import Tensor
from torch.nn import functional

from slipway_backend.music.estimator import TIME_FEATURES
from slipway_backend.music.layout import CodecLayout, Upsampling
from slipway_build.decoders.stored import Stored
from slipway_build.decoders.weights import Named
from slipway_build.music.generator_weights import qkv

_ESTIMATOR, _DECODER = "flow_matching.estimator", "scalar_model.decoder"
# The rest of the checkpoint encodes audio, or is for training.
USED = (_ESTIMATOR, _DECODER)


def estimator(stored: Stored, layout: CodecLayout) -> Named:
    inputs, width = 4 * layout.latent_width + layout.condition_width, 0
    names = (("", "proj_in"), ("_2", "connection_proj"))
    for number, (stage, (suffix, entry)) in enumerate(zip(layout.stages, names, strict=True)):
        before, width = width, layout.heads * stage.head_size
        yield from _projection(stored, f"{number}.in", entry, width, inputs + before)
        time = f"{_ESTIMATOR}.adaln_single{suffix}"
        embedder = f"{time}.emb.timestep_embedder"
        yield from _named(
            f"{number}.time1", *_linear(stored, f"{embedder}.linear_1", width, TIME_FEATURES)
        )
        yield from _named(f"{number}.time2", *_linear(stored, f"{embedder}.linear_2", width, width))
        yield from _named(
            f"{number}.modulation", *_linear(stored, f"{time}.linear", 6 * width, width)
        )
        yield f"{number}.table", _table(stored, f"{_ESTIMATOR}.scale_shift_table{suffix}", 2, width)
        for index in range(stage.layers):
            block = f"{_ESTIMATOR}.transformer_blocks{suffix}.{index}"
            for name, weights in _block(stored, block, layout.heads, width):
                yield f"{number}.{index}.{name}", weights
    yield from _projection(stored, "out", "proj_out", 2 * layout.latent_width, width)


def sound(stored: Stored, layout: CodecLayout, books: int) -> Named:
    root, width = "flow_matching.vq_embed", layout.condition_width
    out, out_bias = _linear(stored, f"{root}.project_out", width, None)
    embedding, bias = _linear(stored, "flow_matching.cond_feature_emb", width, width)
    yield from _named("condition", embedding @ out, embedding @ out_bias + bias)
    shape = (1, layout.codes, out.shape[1])
    yield (
        "books",
        torch.cat(
            [stored.take(f"{root}.layers.{n}._codebook.embed", *shape) for n in range(books)]
        ),
    )
    width = 2 * layout.upsamplings[0].channels
    filters, bias = _normed(
        stored, f"{_DECODER}.0", width, layout.latent_width, 2 * layout.lookahead + 1
    )
    yield from _named("first.matrix", filters.mT.flatten(1), bias)
    for number, stage in enumerate(layout.upsamplings):
        convert = _upsampling if stage.dilations else _ending
        for name, weights in convert(stored, number + 1, stage):
            yield f"stage{number}.{name}", weights


def _named(name: str, weights: Tensor, bias: Tensor) -> Named:
    yield name, weights
    yield f"{name}.bias", bias


def _linear(stored: Stored, module: str, rows: int, *rest: int | None) -> tuple[Tensor, Tensor]:
    return stored.take(f"{module}.weight", rows, *rest), stored.take(f"{module}.bias", rows)


def _projection(stored: Stored, name: str, module: str, rows: int, columns: int) -> Named:
    """A convolution of three taps, a scale and a linear layer, as one layer on three tokens."""
    filters, inner_bias = _linear(stored, f"{_ESTIMATOR}.{module}.ffn_1", rows, columns, 3)
    outer, bias = _linear(stored, f"{_ESTIMATOR}.{module}.ffn_2", rows, rows)
    outer = outer * 3**-0.5
    yield from _named(name, outer @ filters.mT.flatten(1), outer @ inner_bias + bias)


def _table(stored: Stored, name: str, rows: int, width: int) -> Tensor:
    """Its rows are a shift, a scale and perhaps a gate, for each norm."""
    return (stored.take(name, rows, width) + (torch.arange(rows) % 3 == 1)[:, None]).flatten()


def _block(stored: Stored, block: str, heads: int, width: int) -> Named:
    yield "table", _table(stored, f"{block}.scale_shift_table", 6, width)
    yield "attention_norm", stored.take(f"{block}.attn_norm.weight", width)
    yield "mlp_norm", stored.take(f"{block}.mlp_norm.weight", width)
    yield "qkv", qkv(stored, f"{block}.attn", heads, heads, width)
    yield "out", stored.take(f"{block}.attn.o_proj.weight", width, width)
    yield "down", (down := stored.take(f"{block}.mlp.down.weight", width, None))
    for name in ("gate", "up"):
        yield name, stored.take(f"{block}.mlp.{name}.weight", down.shape[1], width)


def _normed(stored: Stored, module: str, *shape: int, outputs: int = 0) -> tuple[Tensor, Tensor]:
    parts = f"{module}.parametrizations.weight.original"
    magnitude, direction = (
        stored.take(f"{parts}0", shape[0], 1, 1),
        stored.take(f"{parts}1", *shape),
    )
    filters = direction * (magnitude / direction.norm(dim=(1, 2), keepdim=True))
    return filters, stored.take(f"{module}.bias", outputs or shape[0])


def _spreading(filters: Tensor, bias: Tensor, stage: Upsampling) -> Named:
    """A transposed convolution's [in, out, kernel], as a linear layer from neighbours to phases."""
    padded = functional.pad(filters, (0, stage.taps * stage.stride - filters.shape[2]))
    by_tap = padded.reshape(*filters.shape[:2], stage.taps, stage.stride).flip(2)
    matrix = by_tap.permute(3, 1, 2, 0).reshape(stage.stride * stage.channels, -1)
    return _named("up", matrix, bias.repeat(stage.stride))


def _upsampling(stored: Stored, number: int, stage: Upsampling) -> Named:
    module, width = f"{_DECODER}.{number}", stage.channels
    shape = (2 * width, width, stage.taps * stage.stride)
    yield from _spreading(*_normed(stored, f"{module}.up_conv.layer", *shape, outputs=width), stage)
    for unit in range(len(stage.dilations)):
        owner = f"{module}.convs.{unit}"
        for half, kernel in ((1, stage.kernel), (2, 1)):
            yield from _named(
                f"{unit}.conv{half}", *_normed(stored, f"{owner}.conv{half}", width, width, kernel)
            )
            yield f"{unit}.slope{half}", stored.take(f"{owner}.activation{half}.weight", 1)


def _ending(stored: Stored, number: int, stage: Upsampling) -> Named:
    """To repeat each sample and convolve is to convolve transposed, with half the products."""
    width = stage.channels
    filters, bias = _linear(stored, f"{_DECODER}.{number}.conv", width, width, stage.kernel)
    by_delay = filters.flip(2).transpose(0, 1)
    yield from _spreading(
        functional.pad(by_delay, (0, 1)) + functional.pad(by_delay, (1, 0)), bias, stage
    )
    yield "slope", stored.take(f"{_DECODER}.{number}.activation.weight", 1)
    yield from _named("conv", *_normed(stored, f"{_DECODER}.{number + 1}", 1, width, stage.kernel))
