"""From a request's bytes to token ids, within the limits."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    # The tokens that each get an answer of their own, if the graph gives such.
    markers: tuple[int, ...] = ()


class Tokenizer:
    """Not thread-safe: truncation is a state of the underlying tokenizer."""

    def __init__(self, definition: bytes, settings: TokenizerSettings) -> None:
        """`definition` is the content of a tokenizer.json."""
        self._settings = settings
        self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        self._tokenizer.no_padding()
        self._special_ids = frozenset(settings.special_ids)
        self.max_tokens = settings.max_tokens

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
        for index, encoding in enumerate(encodings, first_index(request)):
            if len(encoding) > limit:
                raise too_long(f"{name}[{index}]", len(encoding), beside, limit)
            if len(encoding) <= unpooled_tokens:
                raise InvalidRequest(f"{name}[{index}] has no tokens; this model needs at least 1.")
            items.append(self._item(encoding, framing, unpooled_tokens))
        return items

    def encode_before_each(
        self, request: wire.Request, name: str, texts: Sequence[str], hypotheses: Sequence[str]
    ) -> list[Item]:
        """Every text paired with every hypothesis. Truncation cuts only the text."""
        limit, framing = self.max_tokens, self._tokenizer.num_special_tokens_to_add(True)
        self._set_truncation(False)
        seconds = []
        for hypothesis in hypotheses:
            seconds += self._tokenizer.encode_batch_fast([hypothesis], add_special_tokens=False)
            if len(seconds[-1]) + framing >= limit:
                raise InvalidRequest(
                    f"The hypothesis that starts {hypothesis[:60]!r} has "
                    f"{len(seconds[-1]) + framing:,} tokens; the limit is {limit:,} with the text, "
                    "and truncation cuts only the text."
                )
        firsts = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        beside = max(map(len, seconds)) + framing
        items = []
        for index, first in enumerate(firsts, first_index(request)):
            if len(first) + beside > limit and not request.options.get("truncate"):
                subject = f"{name}[{index}]"
                raise too_long(subject, len(first) + beside, " with a hypothesis", limit)
            pairs = {}
            # The shortest first, so that each cut is at least as deep as the last.
            for place in sorted(range(len(seconds)), key=lambda place: len(seconds[place])):
                self._cut(first, limit - framing - len(seconds[place]))
                pairs[place] = self._tokenizer.post_process(first, seconds[place])
            items += [self._item(pairs[place], framing) for place in range(len(seconds))]
        return items

    def plain_ids(self, piece: str) -> list[int]:
        """With no special token added, nor read where one is spelled."""
        self._set_truncation(False)
        self._tokenizer.encode_special_tokens = True
        try:
            encode = self._tokenizer.encode_batch_fast
            return list(encode([[piece]], is_pretokenized=True, add_special_tokens=False)[0].ids)
        finally:
            self._tokenizer.encode_special_tokens = False

    def _item(self, encoding: tokenizers.Encoding, framing: int, unpooled_tokens: int = 0) -> Item:
        types = encoding.type_ids if self._settings.token_types else [0] * len(encoding)
        ids = encoding.ids
        specials = sum(map(self._special_ids.__contains__, ids))
        return Item(ids, types, unpooled_tokens, specials > framing)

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
            self._cut(part, self._settings.max_tokens + (len(part) > shortest))
        self._set_truncation(True)
        return self._tokenizer.post_process(parts[0], parts[1])

    def _cut(self, encoding: tokenizers.Encoding, size: int) -> None:
        """A cut keeps what it removed as further pieces, in place of those of the cut before.

        So a second cut of one token leaves next to nothing for `post_process` to pair up.
        """
        for length in (size + 1, size):
            encoding.truncate(length, direction=self._settings.truncation_side)

    def _set_truncation(self, enabled: bool) -> None:
        if enabled:
            side = self._settings.truncation_side
            self._tokenizer.enable_truncation(self._settings.max_tokens, direction=side)
        else:
            self._tokenizer.no_truncation()


def too_long(subject: str, tokens: int, beside: str, limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"{subject} has {tokens:,} tokens{beside}; the limit is {limit:,}. Shorten it or pass "
        "truncate=True."
    )


def read_texts(request: wire.Request, name: str, bytes_beside_each: int = 0) -> list[str]:
    items = request.inputs[name]
    if len(items) > wire.MAX_ITEMS:
        raise InvalidRequest(
            f"{name} has {len(items):,} items; the limit is {wire.MAX_ITEMS:,} a request. "
            "Send several requests."
        )
    texts = [decode_text(f"{name}[{i}]", raw) for i, raw in enumerate(items, first_index(request))]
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


def first_index(request: wire.Request) -> int:
    return int(request.options.get("first_index", 0))
