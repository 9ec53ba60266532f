"""Which texts an int8 model runs on its unquantised graph instead."""

from collections import Counter

from slipway_backend.text.tokenizing import Item

MIN_TOKENS = 16
_MIN_VARIETY = 7


def needs_exact_graph(item: Item) -> bool:
    """Whether rounding could move this text's answer by much more than a usual one's.

    Rounding errors cancel over different tokens, so they are largest in short texts and in
    repetitive ones, like a table's rules. Special tokens spelled out in a text draw attention and
    have outsized activations. All three are a small share of the work.
    """
    length = len(item.token_ids)
    if length < MIN_TOKENS or item.spells_special_tokens:
        return True
    # How many equally frequent tokens would repeat as often as these do.
    variety = length**2 / sum(count * count for count in Counter(item.token_ids).values())
    return variety < _MIN_VARIETY
