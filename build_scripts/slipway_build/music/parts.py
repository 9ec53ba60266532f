"""Finds the three parts of a HeartMuLa checkpoint, and reads their configs."""

import math
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from slipway.composing import FRAME_MS
from slipway.errors import SlipwayError
from slipway_backend.decoder.architecture import Architecture
from slipway_backend.decoder.step import BLOCK
from slipway_backend.music.codec import LATENTS_A_FRAME
from slipway_backend.music.layout import CodecLayout, EstimatorStage, GeneratorLayout, Upsampling
from slipway_build.decoders import delegates
from slipway_build.source import Source

Size = Annotated[int, Field(strict=True, gt=0)]
Token = Annotated[int, Field(strict=True, ge=0)]
_MODEL_TYPES = {"generator": "heartmula", "codec": "heartcodec"}
_DILATIONS = (1, 3, 5, 7, 9)
_POSITIONS = 8192


class Flavour(BaseModel):
    layers: Size
    width: Size
    heads: Size
    kv_heads: Size
    ffn: Size


FLAVOURS = {
    "llama-3B": Flavour(layers=28, width=3072, heads=24, kv_heads=8, ffn=8192),
    "llama-300M": Flavour(layers=3, width=3072, heads=8, kv_heads=4, ffn=8192),
    "llama-7B": Flavour(layers=32, width=4096, heads=32, kv_heads=8, ffn=14336),
    "llama-400M": Flavour(layers=4, width=3072, heads=8, kv_heads=4, ffn=8192),
}


class _GeneratorConfig(BaseModel):
    model_type: Literal["heartmula"]
    backbone_flavor: str
    decoder_flavor: str
    # For flavours that are not published.
    flavor_dimensions: dict[Literal["backbone", "decoder"], Flavour] = {}
    text_vocab_size: Size
    audio_vocab_size: Size
    audio_num_codebooks: Annotated[int, Field(strict=True, gt=1, le=BLOCK)]


class _SpecialTokens(BaseModel):
    text_bos_id: Token
    text_eos_id: Token
    audio_eos_id: Token


class _CodecConfig(BaseModel):
    """A `Literal` is a setting that is implemented for that value alone."""

    model_type: Literal["heartcodec"]
    causal: Literal[True] = True
    norm_type: Literal["ada_norm_single"] = "ada_norm_single"
    num_bands: Literal[1] = 1
    num_samples: Literal[2] = 2
    use_cosine_sim: Literal[False] = False
    codebook_size: Size
    num_quantizers: Size
    dim: Size
    num_attention_heads: Size
    attention_head_dim: Annotated[int, Field(strict=True, gt=0, multiple_of=2)]
    num_layers: Size
    num_layers_2: Size
    latent_hidden_dim: Size
    init_channel: Size
    default_kernel_size: Size
    delay_kernel_size: Size
    res_kernel_size: Size
    upsample_factors: Annotated[list[Size], Field(min_length=1)]
    sample_rate: Size


class Parts(NamedTuple):
    generator_files: list[Path]
    codec_files: list[Path]
    tokenizer: Path
    generator: GeneratorLayout
    codec: CodecLayout


def read(source: Source) -> Parts:
    found = source.parts or {"tokenizer": source, **{r: _find(source, r) for r in _MODEL_TYPES}}
    generator = _parse(_GeneratorConfig, found["generator"], "config.json")
    codec = _parse(_CodecConfig, found["codec"], "config.json")
    special = _parse(_SpecialTokens, found["tokenizer"], "gen_config.json")
    layout = GeneratorLayout(
        backbone=_architecture(generator, "backbone"),
        depth=_architecture(generator, "decoder"),
        books=generator.audio_num_codebooks,
        codes=generator.audio_vocab_size,
        end_code=special.audio_eos_id,
        text_tokens=generator.text_vocab_size,
        text_start=special.text_bos_id,
        text_end=special.text_eos_id,
    )
    if (
        codec.num_quantizers != layout.books
        or not codec.codebook_size <= layout.end_code < layout.codes
    ):
        raise SlipwayError(
            f"The parts do not belong together: the generator writes {layout.books} books of "
            f"{layout.codes:,} codes that end at {layout.end_code:,}, and the codec reads "
            f"{codec.num_quantizers} of {codec.codebook_size:,}."
        )
    files = _weights(found["generator"]), _weights(found["codec"])
    return Parts(*files, found["tokenizer"].folder / "tokenizer.json", layout, _codec(codec))


def _find(source: Source, role: str) -> Source:
    folders = (file.parent for file in sorted(source.folder.glob("*/config.json")))
    inner = (Source(str(folder), folder, None) for folder in folders)
    found = [own for own in inner if own.config().get("model_type") == _MODEL_TYPES[role]]
    if len(found) != 1:
        raise SlipwayError(
            f"{source.label} has {len(found) or 'no'} folders with HeartMuLa's {role}, and one is "
            "needed. Or pass --part generator=SOURCE --part codec=SOURCE --part tokenizer=SOURCE."
        )
    return found[0]


def _parse[Config: BaseModel](kind: type[Config], source: Source, name: str) -> Config:
    try:
        return kind.model_validate(source.json(name))
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, error["loc"])) or "all"
        raise SlipwayError(
            f"{name} of {source.label} will not do, at {key}: {error['msg']}."
        ) from None


def _architecture(config: _GeneratorConfig, stack: Literal["backbone", "decoder"]) -> Architecture:
    name = getattr(config, f"{stack}_flavor")
    if not (flavour := FLAVOURS.get(name) or config.flavor_dimensions.get(stack)):
        raise SlipwayError(
            f"{stack}_flavor is {name!r:.40}; the flavours are {', '.join(FLAVOURS)}."
        )
    scaling = {"factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
    as_llama = {
        "model_type": "llama",
        "vocab_size": 1,
        "num_hidden_layers": flavour.layers,
        "hidden_size": flavour.width,
        "intermediate_size": flavour.ffn,
        "num_attention_heads": flavour.heads,
        "num_key_value_heads": flavour.kv_heads,
        "max_position_embeddings": _POSITIONS,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500_000, **scaling},
    }
    return delegates.read(as_llama).architecture.model_copy(update={"vocabulary": 0})


def _codec(config: _CodecConfig) -> CodecLayout:
    size, strides, kernel = (
        config.attention_head_dim,
        config.upsample_factors,
        config.default_kernel_size,
    )
    upsamplings = [
        Upsampling(
            stride=stride,
            taps=2,
            channels=config.init_channel << (len(strides) - 1 - place),
            dilations=_DILATIONS,
            kernel=config.res_kernel_size,
        )
        for place, stride in enumerate(strides)
    ]
    doubling = Upsampling(
        stride=2, taps=kernel // 2 + 1, channels=config.init_channel, dilations=(), kernel=kernel
    )
    samples = 2 * math.prod(strides) * LATENTS_A_FRAME
    if samples * 1000 != config.sample_rate * FRAME_MS:
        raise SlipwayError(
            f"The codec's frame is {samples:,} samples at {config.sample_rate:,} Hz; "
            f"it must last {FRAME_MS} ms."
        )
    return CodecLayout(
        codes=config.codebook_size,
        heads=config.num_attention_heads,
        stages=(
            EstimatorStage(layers=config.num_layers, head_size=size),
            EstimatorStage(layers=config.num_layers_2, head_size=2 * size),
        ),
        condition_width=config.dim,
        latent_width=config.latent_hidden_dim,
        lookahead=config.delay_kernel_size // 2,
        upsamplings=(*upsamplings, doubling),
        sample_rate=config.sample_rate,
    )


def _weights(source: Source) -> list[Path]:
    index = "model.safetensors.index.json"
    try:
        names = (
            {*source.json(index)["weight_map"].values()}
            if source.has(index)
            else {"model.safetensors"}
        )
    except (KeyError, TypeError, AttributeError):
        raise SlipwayError(f"{index} of {source.label} is corrupt: it has no weight_map.") from None
    present = {file.name: file for file in source.folder.glob("model*.safetensors")}
    if missing := sorted(map(str, names - present.keys())):
        raise SlipwayError(f"{source.label} has no {missing[0]}. Download it again.")
    return [present[name] for name in sorted(names)]
