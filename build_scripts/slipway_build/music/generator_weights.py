"""The generator's weights by the names that its graphs read. They are only rearranged."""

import torch

from slipway_backend.decoder.architecture import Architecture
from slipway_backend.music.layout import GeneratorLayout
from slipway_build.decoders.stored import Stored
from slipway_build.decoders.weights import Named, paired_by_halves


def matrices(stored: Stored, layout: GeneratorLayout) -> Named:
    width, depth_width = layout.backbone.width, layout.depth.width
    for name, weights in _llama(stored, "backbone", layout.backbone):
        yield f"backbone.{name}", weights
    for name, weights in _llama(stored, "decoder", layout.depth):
        yield f"depth.{name}", weights
    yield "projection.matrix", stored.take("projection.weight", depth_width, width)
    yield "head0.matrix", stored.take("codebook0_head.weight", layout.codes, width)
    heads = stored.take("audio_head", layout.books - 1, depth_width, layout.codes)
    for book, head in enumerate(heads, 1):
        yield f"head{book}.matrix", head.T.contiguous()


def tables(stored: Stored, layout: GeneratorLayout) -> Named:
    width = layout.backbone.width
    yield "text", stored.take("text_embeddings.weight", layout.text_tokens, width)
    yield "audio", stored.take("audio_embeddings.weight", layout.books * layout.codes, width)
    yield "blank", stored.take("unconditional_text_embedding.weight", 1, width)[0]
    # With no reference recording, its layer is given zeros.
    stored.skip("muq_linear.weight")
    yield "slot", stored.take("muq_linear.bias", width)


def _llama(stored: Stored, stack: str, architecture: Architecture) -> Named:
    width, attention = architecture.width, architecture.attention
    for index in range(len(architecture.layers)):
        layer = f"{stack}.layers.{index}"
        yield f"{index}.attention_norm", stored.take(f"{layer}.sa_norm.scale", width)
        yield f"{index}.mlp_norm", stored.take(f"{layer}.mlp_norm.scale", width)
        yield (
            f"{index}.qkv",
            qkv(stored, f"{layer}.attn", attention.heads, attention.kv_heads, width),
        )
        yield f"{index}.out", stored.take(f"{layer}.attn.output_proj.weight", width, width)
        down = stored.take(f"{layer}.mlp.w2.weight", width, None)
        inner = dict.fromkeys(("w1", "w3"), down.shape[1])
        yield f"{index}.gate_up", stored.stacked(f"{layer}.mlp", inner, "weight", width)
        yield f"{index}.down", down
    yield "norm", stored.take(f"{stack}.norm.scale", width)


def qkv(stored: Stored, owner: str, heads: int, kv_heads: int, width: int) -> torch.Tensor:
    size = width // heads
    rows = {"q_proj": width, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
    by_head = stored.stacked(owner, rows, "weight", width).reshape(-1, size, width)
    by_head[:-kv_heads] = paired_by_halves(by_head[:-kv_heads], size)
    return by_head.flatten(0, 1)
