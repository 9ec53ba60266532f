"""Turns tokens into text as they come. Whole and streamed answers are both made of these pieces."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# A token's text may depend on those before it, as a word's leading space does.
_CONTEXT_TOKENS = 8


class Transcript:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        """`prompt` is empty if the text begins anew, as a chat's reply does."""
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in prompt[-_CONTEXT_TOKENS:]:
            self._stream.step(tokenizer, token)
        # What may yet turn out to begin a stop string.
        self._held = ""
        self.is_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain. Half a character waits for its other bytes."""
        text = self._held + (self._stream.step(self._tokenizer, token) or "")
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held, self.is_stopped = "", True
            return text[: min(found)]
        certain = next(
            place
            for place in range(len(text) + 1)
            if place == len(text) or any(stop.startswith(text[place:]) for stop in self._stops)
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        return self._held
