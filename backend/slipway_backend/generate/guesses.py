"""Guesses the next tokens from what followed the same words before. A step then checks them.

A guess is kept only if it is the very token that was sampled, so the text does not change.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice

_MATCHES = (12, 6, 4, 3, 2, 1)
_LONGEST_GUESS = 8
# Reading the weights, which a step does once, takes about as long as computing so many tokens.
_STEP_COST = 20
# How fast the number of guesses a step follows the number that would pay.
_SMOOTHING = 0.15


class Guesser:
    """One sequence's. Tokens are held as characters, since strings are searched quickly."""

    def __init__(self, ids: Iterable[int]) -> None:
        self._text = "".join(map(chr, ids))
        self._hits = self._expected_hits = 3.0
        self._look()

    def add(self, token: int) -> None:
        self._hits += self._match > 0 and self._text[self._place] == chr(token)
        self._expected_hits += _chance(self._match)
        self._text += chr(token)
        self._look()

    def guesses(self) -> Iterator[tuple[float, int]]:
        """Each with the chance that it and all before it are right."""
        chance, trust = 1.0, self._hits / self._expected_hits
        for ahead, letter in enumerate(cycle(self._text[self._place :][:_LONGEST_GUESS])):
            chance *= min(0.95, trust * _chance(self._match and self._match + ahead))
            yield chance, ord(letter)

    def _look(self) -> None:
        text = self._text
        for length in _MATCHES:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                self._match, self._place = length, start + length
                return
        self._match, self._place = 0, len(text) - 1


def _chance(match: int) -> float:
    return match / (match + 2)


class Planner:
    """Keeps the number of guesses a step steady: a new shape costs an engine a third of a step."""

    def __init__(self) -> None:
        self._count, self._paying = 0, 0.0

    def plan(self, guessers: Sequence[tuple[Guesser, int]]) -> list[list[int]]:
        """The likeliest guesses, by sequence. Each comes with the most that it has room for."""
        if not guessers:
            return []
        offers = [
            (-chance, ahead, owner, token)
            for owner, (guesser, room) in enumerate(guessers)
            for ahead, (chance, token) in enumerate(
                islice(guesser.guesses(), min(room, _LONGEST_GUESS))
            )
        ]
        # A guess pays if it gives more tokens for its time than the step as a whole does.
        break_even = 1.5 * len(guessers) / (_STEP_COST + len(guessers))
        paying = sum(-offer[0] > break_even for offer in offers)
        self._paying += _SMOOTHING * (paying - self._paying)
        if abs(self._paying - self._count) > 0.9 + self._count / 3:
            self._count = round(self._paying)
        planned: list[list[int]] = [[] for _ in guessers]
        for _, _, owner, token in heapq.nsmallest(self._count, offers):
            planned[owner].append(token)
        return planned
