"""Writes a music model's weights files, each when it is first asked for."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer

from slipway.errors import SlipwayError
from slipway_backend.engines.torch import DTYPES
from slipway_backend.manifest import Precision
from slipway_backend.music.budget import Sizes
from slipway_backend.music.layout import ESTIMATOR, GENERATOR, SOUND, TABLES
from slipway_backend.networks.weights_file import SUFFIX
from slipway_backend.tasks.music import TOKENIZER
from slipway_build.decoders import Adapter, storage
from slipway_build.decoders.stored import Stored
from slipway_build.decoders.weights import Named
from slipway_build.music import codec_weights, generator_weights
from slipway_build.music.parts import Parts


class Files:
    def __init__(self, parts: Parts) -> None:
        """It refuses weights that do not fit their configs."""
        self._parts = parts
        try:
            Tokenizer.from_file(str(parts.tokenizer))
        except Exception as error:  # the library raises nothing narrower
            raise SlipwayError(f"Cannot read {parts.tokenizer}: {error}.") from None
        generator, codec = self._open()
        counts = {
            role: sum(weights.numel() for _, weights in named)
            for role, named in self._converted(generator, codec).items()
        }
        generator.refuse_untaken()
        codec.refuse_untaken(codec_weights.USED)
        self.native = {GENERATOR: generator.precision, ESTIMATOR: codec.precision}
        audio_table = parts.generator.books * parts.generator.codes * parts.generator.backbone.width
        del counts[TABLES]
        self.sizes = Sizes(
            **counts, audio_table_bytes=audio_table * DTYPES[generator.precision].itemsize
        )

    def write(self, folder: Path, chosen: Mapping[str, Precision]) -> dict[str, str]:
        """The files by role, with the generator and the estimator as `chosen`."""
        precisions: dict[str, Precision] = {TABLES: self.native[GENERATOR], SOUND: "f32", **chosen}
        files = {role: f"{role}.{precision}{SUFFIX}" for role, precision in precisions.items()}
        for role, file in files.items():
            if not (folder / file).exists():
                storage.write(folder / file, self._converted(*self._open())[role], precisions[role])
        shutil.copyfile(self._parts.tokenizer, folder / TOKENIZER)
        return files

    def _open(self) -> tuple[Stored, Stored]:
        adapter = Adapter("HeartMuLa", "llama")
        return Stored(self._parts.generator_files, adapter), Stored(
            self._parts.codec_files, adapter
        )

    def _converted(self, generator: Stored, codec: Stored) -> dict[str, Named]:
        parts = self._parts
        return {
            GENERATOR: generator_weights.matrices(generator, parts.generator),
            TABLES: generator_weights.tables(generator, parts.generator),
            ESTIMATOR: codec_weights.estimator(codec, parts.codec),
            SOUND: codec_weights.sound(codec, parts.codec, parts.generator.books),
        }
