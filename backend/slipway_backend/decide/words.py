"""Splits a text into the lower-case words that GLiNER2 was trained on.

A word is the first of these that fits: a URL, an e-mail address, an @handle, runs of letters joined
by single hyphens or underscores, or any one other character that is not a space.
"""

import re
import sys
import unicodedata
from collections.abc import Iterator
from itertools import groupby

_JOINERS = (0x200C, 0x200D)
_MAILBOX = "[a-z0-9._%+-]"
# Sought apart from the words, and only from a run's start. Tried at each word, it would scan a
# long line of dots once for every dot.
_ADDRESS = re.compile(rf"(?<!{_MAILBOX}){_MAILBOX}+(?=(@[a-z0-9.-]+\.[a-z]{{2,}}))", re.IGNORECASE)


def _marks() -> str:
    """Accents and vowel signs, which `\\w` leaves out, as the ranges of a character class."""

    def is_mark(code: int) -> bool:
        return code in _JOINERS or unicodedata.category(chr(code))[0] == "M"

    codes = filter(is_mark, range(sys.maxunicode + 1))
    runs = (
        [code for _, code in run] for _, run in groupby(enumerate(codes), lambda p: p[1] - p[0])
    )
    return "".join(f"{chr(run[0])}-{chr(run[-1])}" for run in runs)


class WordSplitter:
    def __init__(self) -> None:
        # \w holds the underscore, so only the hyphen needs a rule.
        letters = rf"[\w{_marks()}]+"
        rules = (r"((?:https?://|www\.)\S+)", "@[a-z0-9_]+", f"{letters}(?:-{letters})*", r"\S")
        self._word = re.compile("|".join(rules), re.IGNORECASE)

    def __call__(self, text: str) -> Iterator[str]:
        addresses = _ADDRESS.finditer(text)
        address, end = next(addresses, None), 0
        while word := self._word.search(text, end):
            start, end = word.span()
            while address and address.end() <= start:
                address = next(addresses, None)
            is_url = word[1] is not None
            if address and address.start() <= start and not is_url:
                end = address.end(1)
            yield text[start:end].lower()
