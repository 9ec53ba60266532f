"""Loads the generator and the codec: both at once, or only the one that is in use."""

from collections.abc import Mapping

from slipway_backend import unused_memory
from slipway_backend.engines import Compiler
from slipway_backend.music.codec import Codec
from slipway_backend.music.generator import Draft, Generator
from slipway_backend.music.layout import (
    ESTIMATOR,
    GENERATOR,
    SOUND,
    TABLES,
    CodecLayout,
    GeneratorLayout,
)


class Parts:
    def __init__(
        self,
        compilers: Mapping[str, Compiler],
        generator: GeneratorLayout,
        codec: CodecLayout,
        blocks: int,
        saves_memory: bool,
    ) -> None:
        self.blocks, self.saves_memory = blocks, saves_memory
        self._compilers, self._layouts = compilers, (generator, codec)
        self._generator: Generator | None = None
        self._codec: Codec | None = None
        # So that a part which cannot run is found now.
        self.codec()
        self.generator()

    def generator(self) -> Generator:
        """With the saver, a call of `codec` empties its cache."""
        if not self._generator:
            self._make_room()
            compiler, tables = self._compilers[GENERATOR], self._compilers[TABLES].weights
            self._generator = Generator(compiler, tables, self._layouts[0], self.blocks)
            # Engines lay out their weights on a first run.
            self._generator.write([Draft([0], 2, lambda book, logits: 0, blocks=[[0], [1]])])
            self._release()
        return self._generator

    def codec(self) -> Codec:
        if not self._codec:
            self._make_room()
            self._codec = Codec(
                self._compilers[ESTIMATOR], self._compilers[SOUND], self._layouts[1]
            )
            self._release()
        return self._codec

    def _make_room(self) -> None:
        if self.saves_memory:
            self._generator = self._codec = None
            self._release()

    def _release(self) -> None:
        for compiler in self._compilers.values():
            compiler.weights.release()
        unused_memory.trim()
