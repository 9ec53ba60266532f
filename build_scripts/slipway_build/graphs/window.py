"""GLiNER2 at one fixed length, for accelerators that need static shapes, and its way to LiteRT."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from slipway_backend.decide.windows import LABEL_SLOTS, LOGITS
from slipway_build import worker
from slipway_build.graphs.heads import LabelScores
from slipway_build.progress import step

# Each stream unpacks all the weights again, so there are few.
NARROWEST_STREAM = 8


class Window(nn.Module):
    """The host looks up the word vectors, and a one-hot product picks the labels' states."""

    def __init__(self, scores: LabelScores) -> None:
        super().__init__()
        self.scores = scores

    def forward(
        self, inputs_embeds: Tensor, attention_mask: Tensor, label_routing: Tensor
    ) -> dict[str, Tensor]:
        """[1, size, hidden], [1, size] and [1, slots, size], to [1, 1, 1, slots]."""
        states = self.scores.encoder.encode(inputs_embeds, attention_mask)
        return {LOGITS: self.scores.logits(label_routing @ states).view(1, 1, 1, LABEL_SLOTS)}


def write(scores: LabelScores, folder: Path, files: Mapping[int, str]) -> None:
    """`files` names each size's graph.

    The converter runs in a process of its own: it loads JAX, prints, and keeps its memory.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        module, full = Path(scratch, "window.pt"), Path(scratch, "f32.tflite")
        torch.save(Window(scores).eval(), module)
        for size, file in files.items():
            with step(f"Converting the window of {size} tokens"):
                worker.call(_convert, module, size, full)
                worker.call(_halve, full, folder / file)
                full.unlink()


def _convert(file: Path, size: int, target: Path) -> None:
    import litert_torch

    module = torch.load(file, weights_only=False, mmap=True)  # written a moment ago, by `write`
    example = {
        "inputs_embeds": torch.zeros(1, size, module.scores.encoder.words.embedding_dim),
        "attention_mask": torch.ones(1, size),
        "label_routing": torch.zeros(1, LABEL_SLOTS, size),
    }
    converted = litert_torch.convert(module, sample_kwargs=example, lightweight_conversion=True)
    converted.export(str(target))


def _halve(graph: Path, target: Path) -> None:
    """Only the storage: computing in fp16 changes most decisions."""
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer

    editor = quantizer.Quantizer(str(graph))
    editor.add_weight_only_config(
        regex=".*",
        operation_name=qtyping.TFLOperationName.FULLY_CONNECTED,
        num_bits=16,
        algorithm_key=algorithm_manager.AlgorithmName.FLOAT_CASTING,
    )
    editor.quantize().export_model(str(target))
