"""A HeartMuLa checkpoint with the published widths and layout, and seeded random weights.

It costs what the published one costs to run, and makes noise.
"""

import argparse
import json
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FLAVOURS = {
    "llama-3B": {"layers": 28, "width": 3072, "heads": 24, "kv_heads": 8, "ffn": 8192},
    "llama-300M": {"layers": 3, "width": 3072, "heads": 8, "kv_heads": 4, "ffn": 8192},
}
_GENERATOR = {
    "architectures": ["HeartMuLa"],
    "model_type": "heartmula",
    "dtype": "bfloat16",
    "transformers_version": "4.57.1",
    "backbone_flavor": "llama-3B",
    "decoder_flavor": "llama-300M",
    "text_vocab_size": 128256,
    "audio_vocab_size": 8197,
    "audio_num_codebooks": 8,
    "muq_dim": 512,
}
_CODEC = {
    "architectures": ["HeartCodec"],
    "model_type": "heartcodec",
    "dtype": "float32",
    "transformers_version": "4.57.1",
    "attention_head_dim": 64,
    "causal": True,
    "codebook_dim": 32,
    "codebook_size": 8192,
    "commitment_weight": 1.0,
    "decay": 0.9,
    "default_kernel_size": 7,
    "delay_kernel_size": 5,
    "dim": 512,
    "downsample_factors": [3, 4, 4, 4, 5],
    "downsample_kernel_sizes": [6, 8, 8, 8, 10],
    "in_channels": 1024,
    "init_channel": 64,
    "latent_hidden_dim": 128,
    "norm_type": "ada_norm_single",
    "num_attention_heads": 24,
    "num_bands": 1,
    "num_layers": 24,
    "num_layers_2": 6,
    "num_quantizers": 8,
    "num_samples": 2,
    "out_channels": 256,
    "res_kernel_size": 7,
    "sample_rate": 48000,
    "threshold_ema_dead_code": 2,
    "upsample_factors": [5, 4, 4, 4, 3],
    "upsample_kernel_sizes": [10, 8, 8, 8, 6],
    "use_cosine_sim": False,
}
_SPECIAL_IDS = {"text_bos_id": 128000, "text_eos_id": 128001, "audio_eos_id": 8193, "empty_id": 0}
_SHARD_BYTES = 10**9
_LOGIT_STD = 2.0


@dataclass(frozen=True)
class _Normal:
    """A tensor that is not drawn yet, so that shards can be planned from shapes alone."""

    shape: tuple[int, ...]
    std: float
    mean: float = 0.0
    dtype: torch.dtype | None = None
    # A head's axis of codes.
    code_axis: int | None = None


_Plan = Iterator[tuple[str, _Normal]]


def write(
    folder: Path,
    backbone_layers: int | None = None,
    depth_layers: int | None = None,
    estimator_layers: tuple[int, int] | None = None,
) -> None:
    """A layer count of None is the published one."""
    generator, codec = dict(_GENERATOR), dict(_CODEC)
    stacks = {}
    for part, layers in (("backbone", backbone_layers), ("decoder", depth_layers)):
        flavour = FLAVOURS[generator[f"{part}_flavor"]]
        stacks[part] = flavour if layers is None else flavour | {"layers": layers}
    if (backbone_layers, depth_layers) != (None, None):
        generator |= {f"{part}_flavor": f"short-{part}" for part in stacks}
        generator["flavor_dimensions"] = stacks
    if estimator_layers is not None:
        codec["num_layers"], codec["num_layers_2"] = estimator_layers

    _save(folder / "HeartMuLa-oss-3B", generator, dict(_generator(stacks)))
    plan = dict([*_conditioning(), *_estimator(codec), *_scalar_decoder()])
    _save(folder / "HeartCodec-oss", codec, plan)
    (folder / "gen_config.json").write_text(json.dumps(_SPECIAL_IDS, indent=2))
    _tokenizer().save(str(folder / "tokenizer.json"))


def _tokenizer() -> Tokenizer:
    """One token a byte. BOS and EOS come from gen_config.json, so they need no entry."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return bytewise


def _layer(name: str, *shape: int, gain: float = 1.0, bias: bool = False) -> _Plan:
    """A linear layer or a convolution: [outputs, inputs, taps if any]."""
    yield f"{name}.weight", _Normal(shape, gain / math.sqrt(math.prod(shape[1:])))
    if bias:
        yield f"{name}.bias", _Normal(shape[:1], 0.02)


def _norm(width: int) -> _Normal:
    return _Normal((width,), 0.02, mean=1.0)


def _generator(stacks: dict) -> _Plan:
    width, depth_width = stacks["backbone"]["width"], stacks["decoder"]["width"]
    books, codes = _GENERATOR["audio_num_codebooks"], _GENERATOR["audio_vocab_size"]
    yield "text_embeddings.weight", _Normal((_GENERATOR["text_vocab_size"], width), 1.0)
    yield "unconditional_text_embedding.weight", _Normal((1, width), 1.0)
    # A frame's embeddings are summed.
    yield "audio_embeddings.weight", _Normal((books * codes, width), books**-0.5)
    yield from _layer("muq_linear", width, _GENERATOR["muq_dim"], bias=True)
    yield from _layer("projection", depth_width, width)
    yield "codebook0_head.weight", _Normal((codes, width), _LOGIT_STD / width**0.5, code_axis=0)
    heads = (books - 1, depth_width, codes)
    yield "audio_head", _Normal(heads, _LOGIT_STD / depth_width**0.5, code_axis=2)
    for part, sizes in stacks.items():
        yield from _llama(part, **sizes)


def _llama(part: str, layers: int, width: int, heads: int, kv_heads: int, ffn: int) -> _Plan:
    kv_width = width // heads * kv_heads
    for index in range(layers):
        block = f"{part}.layers.{index}"
        # All the branches together add about as much variance as the input has.
        damping = (2 * layers) ** -0.5
        yield f"{block}.sa_norm.scale", _norm(width)
        yield f"{block}.mlp_norm.scale", _norm(width)
        for name, rows in (("q", width), ("k", kv_width), ("v", kv_width)):
            yield from _layer(f"{block}.attn.{name}_proj", rows, width)
        yield from _layer(f"{block}.attn.output_proj", width, width, gain=damping)
        yield from _layer(f"{block}.mlp.w1", ffn, width)
        yield from _layer(f"{block}.mlp.w3", ffn, width)
        yield from _layer(f"{block}.mlp.w2", width, ffn, gain=damping)
    yield f"{part}.norm.scale", _norm(width)


def _conditioning() -> _Plan:
    width, books = _CODEC["dim"], _CODEC["num_quantizers"]
    codes, narrow = _CODEC["codebook_size"], _CODEC["codebook_dim"]
    for index in range(books):
        book = f"flow_matching.vq_embed.layers.{index}._codebook"
        yield f"{book}.embed", _Normal((1, codes, narrow), books**-0.5)
        yield f"{book}.embed_avg", _Normal((1, codes, narrow), books**-0.5)
        yield f"{book}.cluster_size", _Normal((1, codes), 0.0, mean=1.0)
        yield f"{book}.initted", _Normal((), 0.0, mean=1.0, dtype=torch.bool)
    yield from _layer("flow_matching.vq_embed.project_in", narrow, width, bias=True)
    yield from _layer("flow_matching.vq_embed.project_out", width, narrow, bias=True)
    yield from _layer("flow_matching.cond_feature_emb", width, width, bias=True)
    yield "flow_matching.zero_cond_embedding1", _Normal((width,), 1.0)


def _estimator(config: dict) -> _Plan:
    root, inputs = "flow_matching.estimator", config["in_channels"]
    first = config["num_attention_heads"] * config["attention_head_dim"]
    for name, rows, columns in (
        ("proj_in", first, inputs),
        ("connection_proj", 2 * first, inputs + first),
        ("proj_out", config["out_channels"], 2 * first),
    ):
        # The gain undoes the model's own division by the root of the kernel size.
        yield from _layer(f"{root}.{name}.ffn_1", rows, columns, 3, gain=3**0.5, bias=True)
        yield from _layer(f"{root}.{name}.ffn_2", rows, rows, bias=True)
    for stage, width in (("", first), ("_2", 2 * first)):
        ffn = width * 8 // 3
        time = f"{root}.adaln_single{stage}"
        yield from _layer(f"{time}.emb.timestep_embedder.linear_1", width, 512, bias=True)
        yield from _layer(f"{time}.emb.timestep_embedder.linear_2", width, width, bias=True)
        yield from _layer(f"{time}.linear", 6 * width, width, gain=0.5, bias=True)
        yield f"{root}.scale_shift_table{stage}", _Normal((2, width), 0.1)
        for index in range(config[f"num_layers{stage}"]):
            block = f"{root}.transformer_blocks{stage}.{index}"
            # The gates come out near 0.15, which damps the branches.
            yield f"{block}.scale_shift_table", _Normal((6, width), 0.1)
            yield f"{block}.attn_norm.weight", _norm(width)
            yield f"{block}.mlp_norm.weight", _norm(width)
            for name in "qkvo":
                yield from _layer(f"{block}.attn.{name}_proj", width, width)
            yield from _layer(f"{block}.mlp.gate", ffn, width)
            yield from _layer(f"{block}.mlp.up", ffn, width)
            yield from _layer(f"{block}.mlp.down", width, ffn)


def _normed(name: str, shape: tuple[int, ...], outputs: int, magnitude: float = 1.0) -> _Plan:
    yield f"{name}.parametrizations.weight.original0", _Normal((shape[0], 1, 1), 0.0, magnitude)
    yield f"{name}.parametrizations.weight.original1", _Normal(shape, 0.02)
    yield f"{name}.bias", _Normal((outputs,), 0.02)


def _scalar_decoder() -> _Plan:
    root, kernels = "scalar_model.decoder", _CODEC["upsample_kernel_sizes"]
    width, slope = _CODEC["init_channel"] << len(kernels), _Normal((1,), 0.0, mean=0.25)
    shape = (width, _CODEC["latent_hidden_dim"], _CODEC["delay_kernel_size"])
    yield from _normed(f"{root}.0", shape, width)
    for stage, kernel in enumerate(kernels, 1):
        shape, width = (width, width // 2, kernel), width // 2
        # Transposed, so the norm is per input channel, and two taps reach each sample.
        yield from _normed(f"{root}.{stage}.up_conv.layer", shape, width, kernel**0.5 / 2)
        for index in range(5):
            unit = f"{root}.{stage}.convs.{index}"
            yield from _normed(f"{unit}.conv1", (width, width, _CODEC["res_kernel_size"]), width)
            yield from _normed(f"{unit}.conv2", (width, width, 1), width, 0.2)
            yield f"{unit}.activation1.weight", slope
            yield f"{unit}.activation2.weight", slope
    taps = _CODEC["default_kernel_size"]
    yield from _layer(f"{root}.6.conv", width, width, taps, bias=True)
    yield f"{root}.6.activation.weight", slope
    # Quiet enough that samples seldom clip.
    yield from _normed(f"{root}.7", (1, width, taps), 1, 0.15)


def _draw(name: str, normal: _Normal, dtype: torch.dtype) -> torch.Tensor:
    random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    tensor = torch.empty(normal.shape, dtype=normal.dtype or dtype)
    # In float32, which is quicker to draw, and in pieces, which keeps memory low.
    for piece in tensor.view(-1).split(1 << 20):
        piece.copy_(torch.empty(len(piece)).normal_(normal.mean, normal.std, generator=random))
    if normal.code_axis is not None:
        # A logit of zero is far below the top 50, so no stop code is drawn.
        tensor.movedim(normal.code_axis, 0)[_CODEC["codebook_size"] :] = 0
    return tensor


def _save(folder: Path, config: dict, plan: dict[str, _Normal]) -> None:
    dtype = getattr(torch, config["dtype"])
    sizes = {name: math.prod(n.shape) * (n.dtype or dtype).itemsize for name, n in plan.items()}
    shards, room = [], 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= size

    folder.mkdir(parents=True, exist_ok=True)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": {}}
    for number, names in enumerate(shards, 1):
        file = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        with ThreadPoolExecutor() as pool:
            drawn = pool.map(lambda name: _draw(name, plan[name], dtype), names)
        save_file(dict(zip(names, drawn, strict=True)), file, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(names, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backbone-layers", type=int, help="default: 28")
    parser.add_argument("--depth-layers", type=int, help="default: 3")
    parser.add_argument("--estimator-layers", type=int, nargs=2, help="per stage; default: 24 6")
    write(**vars(parser.parse_args()))
