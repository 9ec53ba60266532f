"""Tags and lyrics as the generator's prompt."""

from pathlib import Path

from tokenizers import Tokenizer

from slipway.errors import InvalidRequest
from slipway_backend.music.layout import GeneratorLayout

# Stands for the place of a reference recording, which the published model leaves empty.
SLOT = -1


class Prompts:
    def __init__(self, tokenizer: Path, layout: GeneratorLayout) -> None:
        self._tokenizer, self._layout = Tokenizer.from_file(str(tokenizer)), layout
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, tags: str, lyrics: str) -> list[int]:
        bare = tags.lower().removeprefix("<tag>").removesuffix("</tag>")
        ids = [*self._closed(f"<tag>{bare}</tag>"), SLOT, *self._closed(lyrics.lower())]
        if max(ids) >= self._layout.text_tokens:
            raise InvalidRequest("The text holds an added token that the model has no vector for.")
        return ids

    def _closed(self, text: str) -> list[int]:
        ids = self._tokenizer.encode_batch_fast([text])[0].ids  # which lets other threads run
        start, end = [self._layout.text_start], [self._layout.text_end]
        return [*start * (ids[:1] != start), *ids, *end * (ids[-1:] != end)]
