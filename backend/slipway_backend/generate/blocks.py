"""Lends out the cache's blocks. A full one keeps its content until it is needed for another."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

from slipway_backend.decoder.step import BLOCK


class Blocks:
    def __init__(self, count: int) -> None:
        self._users = [0] * count
        # With no content worth keeping. The last to return goes out first, so few take memory.
        self._blank = list(reversed(range(count)))
        # With content and no user, the longest unused first.
        self._resting: dict[int, None] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def share_lent(self) -> float:
        return 1 - (len(self._blank) + len(self._resting)) / max(1, len(self._users))

    def lend(self, count: int, keys: Sequence[bytes]) -> tuple[list[int], int] | None:
        """So many blocks, and how many of them hold `keys` already. None if too few are free."""
        known = []
        for key in keys:
            if key not in self._by_key:
                break
            known.append(self._by_key[key])
        free = (
            len(self._blank) + len(self._resting) - sum(block in self._resting for block in known)
        )
        if count - len(known) > free:
            return None
        for block in known:
            self._resting.pop(block, None)
        blocks = known + [self._take() for _ in range(count - len(known))]
        for block in blocks:
            self._users[block] += 1
        return blocks, len(known)

    def publish(self, block: int, key: bytes) -> None:
        """The block is full, and will not be written again."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def give_back(self, blocks: Sequence[int]) -> None:
        # From the end, since a block is of use only while all before it are kept.
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block] and block in self._keys:
                self._resting[block] = None
            elif not self._users[block]:
                self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        block = next(iter(self._resting))
        del self._resting[block], self._by_key[self._keys.pop(block)]
        return block


def keys_of(ids: Sequence[int], before: bytes) -> Iterator[bytes]:
    """One for each full block, which stands for its tokens and all that came `before` them."""
    for start in range(0, len(ids) - BLOCK + 1, BLOCK):
        before = hashlib.sha256(before + array("i", ids[start : start + BLOCK]).tobytes()).digest()
        yield before
