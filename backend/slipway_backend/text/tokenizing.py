"""From a request's bytes to token ids, within the limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tokenizers

from slipway import wire
from slipway.errors import InvalidRequest
from slipway_backend.manifest import Record

TOKENIZER_FILE = "tokenizer.json"


class TokenizerSettings(Record):
    max_tokens: int
    truncation_side: Literal["left", "right"]
    # Whether the model is told which text of a pair each token belongs to.
    token_types: bool


@dataclass(frozen=True, slots=True)
class Item:
    """One text, or pair of texts, as the model reads it."""

    token_ids: list[int]
    token_types: list[int]
    unpooled_tokens: int = 0


class Tokenizer:
    """Not thread-safe: truncation is a state of the underlying tokenizer."""

    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        self._settings = settings
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER_FILE).read_bytes())
        self._tokenizer.no_padding()

    def encode(
        self,
        request: wire.Request,
        name: str,
        texts: Sequence[str] | Sequence[tuple[str, str]],
        beside: str = "",
        unpooled_tokens: int = 0,
    ) -> list[Item]:
        """Tokenise the input `name`. `beside` tells an error's reader what else was counted."""
        limit = self._settings.max_tokens
        if request.options.get("truncate"):
            self._tokenizer.enable_truncation(limit, direction=self._settings.truncation_side)
        else:
            self._tokenizer.no_truncation()
        items = []
        encodings = self._tokenizer.encode_batch_fast(texts)
        for index, encoding in enumerate(encodings, _first_index(request)):
            if len(encoding) > limit:
                raise InvalidRequest(
                    f"{name}[{index}] has {len(encoding):,} tokens{beside}; the limit is "
                    f"{limit:,}. Shorten it or pass truncate=True."
                )
            if len(encoding) <= unpooled_tokens:
                raise InvalidRequest(f"{name}[{index}] has no tokens; this model needs at least 1.")
            types = encoding.type_ids if self._settings.token_types else [0] * len(encoding)
            items.append(Item(encoding.ids, types, unpooled_tokens))
        return items


def read_texts(request: wire.Request, name: str, bytes_beside_each: int = 0) -> list[str]:
    items = request.inputs[name]
    if len(items) > wire.MAX_ITEMS:
        raise InvalidRequest(
            f"{name} has {len(items):,} items; the limit is {wire.MAX_ITEMS:,} a request. "
            "Send several requests."
        )
    texts = [decode_text(f"{name}[{i}]", raw) for i, raw in enumerate(items, _first_index(request))]
    size = sum(len(raw) + bytes_beside_each for raw in items)
    if size > wire.MAX_REQUEST_BYTES:
        raise InvalidRequest(
            f"{name} comes to {size:,} bytes; the limit is {wire.MAX_REQUEST_BYTES:,} a request. "
            "Send several requests."
        )
    return texts


def decode_text(subject: str, raw: bytes) -> str:
    wire.check_text_size(subject, raw)
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{subject} is not valid UTF-8: byte {error.start} is 0x{raw[error.start]:02X}."
        ) from None


def _first_index(request: wire.Request) -> int:
    return int(request.options.get("first_index", 0))
