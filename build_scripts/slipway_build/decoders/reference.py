"""A checkpoint's own log-probabilities, in fp32."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

from slipway.wire import Floats
from slipway_backend.decoder.on_torch import DecoderRunner
from slipway_backend.decoder.step import BLOCK, LOGITS, Chunk, Step
from slipway_build.decoders import weights
from slipway_build.decoders.delegates import Blueprint
from slipway_build.loading import MODEL_OPTIONS, loading
from slipway_build.source import Source

# From token ids, and a number of their last positions, to [positions, vocabulary].
Logits = Callable[[list[int], int], Floats]


def name(blueprint: Blueprint) -> str:
    if blueprint.adapter.model_type in transformers.CONFIG_MAPPING:
        return f"transformers {transformers.__version__}"
    return f"Slipway's own graph (transformers has no {blueprint.adapter.model_type})"


def load(source: Source, files: Sequence[Path], blueprint: Blueprint, longest: int) -> Logits:
    if blueprint.adapter.model_type not in transformers.CONFIG_MAPPING:
        return _own(files, blueprint, longest)
    with loading(source):
        kind = transformers.CONFIG_MAPPING[blueprint.adapter.model_type]
        fields = {k: v for k, v in source.config().items() if k not in ("model_type", "auto_map")}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder, config=kind(**fields), trust_remote_code=False, **MODEL_OPTIONS
        )

    @torch.inference_mode()
    def logits(ids: list[int], last: int) -> Floats:
        found: Floats = (
            model(torch.tensor([ids]), logits_to_keep=last, use_cache=False).logits[0].numpy()
        )
        return found

    return logits


def _own(files: Sequence[Path], blueprint: Blueprint, longest: int) -> Logits:
    rotary, blocks = blueprint.architecture.rotary, range(-(-longest // BLOCK))
    converted = dict(weights.convert(files, blueprint))
    decoder = DecoderRunner(blueprint.architecture, converted, torch.float32)
    decoder.reserve(len(blocks))

    def logits(ids: list[int], last: int) -> Floats:
        chunk = Chunk(ids, 0, blocks, min(last, len(ids)), rotary.is_long(len(ids)))
        return decoder.run(Step.of([chunk], rotary)._asdict())[LOGITS]

    return logits
