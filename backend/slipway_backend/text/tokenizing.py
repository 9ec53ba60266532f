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
    # Without the unknown token, which is everyday text in some scripts.
    special_ids: list[int]


@dataclass(frozen=True, slots=True)
class Item:
    """One text, or pair of texts, as the model reads it."""

    token_ids: list[int]
    token_types: list[int]
    unpooled_tokens: int = 0
    # Whether it has special tokens beyond those that the tokenizer puts around it.
    spells_special_tokens: bool = False


class Tokenizer:
    """Not thread-safe: truncation is a state of the underlying tokenizer."""

    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        self._settings = settings
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER_FILE).read_bytes())
        self._tokenizer.no_padding()
        self._special_ids = frozenset(settings.special_ids)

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
        are_pairs = bool(texts) and isinstance(texts[0], tuple)
        framing = self._tokenizer.num_special_tokens_to_add(are_pairs)
        encodings = self._encodings(texts, are_pairs, bool(request.options.get("truncate")))
        items = []
        for index, encoding in enumerate(encodings, _first_index(request)):
            if len(encoding) > limit:
                raise InvalidRequest(
                    f"{name}[{index}] has {len(encoding):,} tokens{beside}; the limit is "
                    f"{limit:,}. Shorten it or pass truncate=True."
                )
            if len(encoding) <= unpooled_tokens:
                raise InvalidRequest(f"{name}[{index}] has no tokens; this model needs at least 1.")
            types = encoding.type_ids if self._settings.token_types else [0] * len(encoding)
            ids = encoding.ids
            specials = sum(map(self._special_ids.__contains__, ids))
            items.append(Item(ids, types, unpooled_tokens, specials > framing))
        return items

    def _encodings(
        self, texts: Sequence[str] | Sequence[tuple[str, str]], are_pairs: bool, truncate: bool
    ) -> list[tokenizers.Encoding]:
        self._set_truncation(truncate and not are_pairs)
        encodings = self._tokenizer.encode_batch_fast(texts)
        limit = self._settings.max_tokens
        return [
            self._cut_pair(text) if truncate and len(encoding) > limit else encoding
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _cut_pair(self, pair: Sequence[str]) -> tokenizers.Encoding:
        """By itself, `tokenizers` pairs every cut-off piece of one text with each of the other.

        Cutting both nearly to size first gives the same tokens in linear time.
        """
        self._set_truncation(False)
        parts = self._tokenizer.encode_batch_fast(list(pair), add_special_tokens=False)
        shortest = min(map(len, parts))
        for part in parts:
            # The longer text stays the longer, since it gets the odd token.
            size = self._settings.max_tokens + (len(part) > shortest)
            for length in (size + 1, size):  # each cut forgets the pieces of the one before
                part.truncate(length, direction=self._settings.truncation_side)
        self._set_truncation(True)
        return self._tokenizer.post_process(parts[0], parts[1])

    def _set_truncation(self, enabled: bool) -> None:
        if enabled:
            side = self._settings.truncation_side
            self._tokenizer.enable_truncation(self._settings.max_tokens, direction=side)
        else:
            self._tokenizer.no_truncation()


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
