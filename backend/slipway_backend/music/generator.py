"""Writes songs a frame at a time: the backbone gives one code, and the depth decoder the rest.

A guided song has two rows in every run. The second has a blank in place of each prompt token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Floats
from slipway_backend.decoder.runner import DecoderRunner
from slipway_backend.decoder.step import LOGITS, Chunk, Step
from slipway_backend.engines import Compiler
from slipway_backend.music.layout import GeneratorLayout
from slipway_backend.music.prompt import SLOT
from slipway_backend.networks.operators import Operators, Tensor
from slipway_backend.networks.weights_file import Weights

MOST_SONGS = 8
# Of a prompt, in one run.
CHUNK_TOKENS = 128

Codes = NDArray[np.int32]


@dataclass(eq=False)
class Draft:
    prompt: list[int]
    guidance: float
    # From a book's number and its guided logits to its code.
    choose: Callable[[int, Floats], int]
    frames: list[Codes] = field(default_factory=list)
    # In the backbone's cache, by row.
    blocks: list[list[int]] = field(default_factory=list)
    past: int = 0

    @property
    def rows(self) -> int:
        return 2 if self.guidance > 1 else 1

    @property
    def is_reading(self) -> bool:
        """The prompt's last token is read with the first frame."""
        return self.past < len(self.prompt) - 1


def _linear(ops: Operators, x: Tensor) -> Tensor:
    return ops.linear("matrix", x)


class Generator:
    def __init__(
        self, compiler: Compiler, tables: Weights, layout: GeneratorLayout, blocks: int
    ) -> None:
        self._tables, self._layout = tables, layout
        self._backbone = compiler.decoder(layout.backbone, "backbone.")
        self._depth = compiler.decoder(layout.depth, "depth.")
        self._backbone.reserve(blocks)
        self._depth.reserve(2 * MOST_SONGS)
        widths = [layout.backbone.width, *[layout.depth.width] * (layout.books - 1)]
        self._project = compiler.program(_linear, "projection.", (-1, widths[0]))
        self._heads = [
            compiler.program(_linear, f"head{book}.", (-1, width))
            for book, width in enumerate(widths)
        ]

    def read(self, draft: Draft) -> None:
        """More of its prompt. It goes alone, so that its rounding does not depend on company."""
        ids = draft.prompt[:-1][draft.past : draft.past + CHUNK_TOKENS]
        rows = zip(self._words(ids), draft.blocks, strict=False)
        _run(self._backbone, [Chunk(vectors, draft.past, blocks, 0) for vectors, blocks in rows])
        draft.past += len(ids)
        self._tables.release()

    def write(self, drafts: Sequence[Draft]) -> Codes:
        """The next frame of each, [drafts, books]."""
        chunks = [
            Chunk(vectors, draft.past, blocks)
            for draft in drafts
            for vectors, blocks in zip(self._next_inputs(draft), draft.blocks, strict=False)
        ]
        states, counts = _run(self._backbone, chunks), [draft.rows for draft in drafts]
        last = np.cumsum(counts) - 1
        first, guidance = last - counts + 1, np.array([[d.guidance] for d in drafts], np.float32)
        codes, fed = np.empty((len(drafts), self._layout.books), np.int32), [states]
        for book, head in enumerate(self._heads):
            if book:
                before = codes[:, book - 1].repeat(counts) + (book - 1) * self._layout.codes
                states, fed = self._deepen([*fed, self._tables.rows("audio", before)], book), []
            # A head is linear, so it can take the guided state.
            logits = head(states[last] + guidance * (states[first] - states[last]))
            codes[:, book] = [d.choose(book, row) for d, row in zip(drafts, logits, strict=True)]
        for draft in drafts:
            draft.past += 1
        return codes

    def _words(self, ids: list[int]) -> tuple[Floats, Floats]:
        vectors = self._tables.rows("text", ids)
        vectors[np.equal(ids, SLOT)] = self._tables.arrays["slot"]
        return vectors, np.broadcast_to(self._tables.arrays["blank"], vectors.shape)

    def _next_inputs(self, draft: Draft) -> tuple[Floats, Floats]:
        if not draft.frames:
            return self._words(draft.prompt[-1:])
        places = draft.frames[-1] + np.arange(self._layout.books) * self._layout.codes
        vector = self._tables.rows("audio", places).sum(0, keepdims=True)
        return vector, vector

    def _deepen(self, inputs: list[Floats], position: int) -> Floats:
        """The depth decoder's states after `inputs`, each [rows, width], the last at `position`."""
        rows, vectors = len(inputs[0]), self._project(np.concatenate(inputs))
        places = [(at, row) for at in range(position + 1)[-len(inputs) :] for row in range(rows)]
        # As single tokens, for which engines attend faster.
        chunks = [
            Chunk(vector[None], at, [row], int(at == position))
            for vector, (at, row) in zip(vectors, places, strict=True)
        ]
        return _run(self._depth, chunks)


def _run(decoder: DecoderRunner, chunks: Sequence[Chunk]) -> Floats:
    return decoder.run(Step.of(chunks, decoder.architecture.rotary)._asdict())[LOGITS]
