"""Lays texts out in a tile: the rows of tokens that one run of the graph takes."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from slipway.wire import Tensors
from slipway_backend.manifest import Record
from slipway_backend.text.tokenizing import Item

# Attention costs more per token in wider rows, but narrower ones leave gaps that nothing fits.
_MIN_PACKED_WIDTH = 64
# A further row that would be emptier than this waits for the next tile, which can be narrower.
_MIN_ROW_FILL = 0.8


class Layout(Record):
    """What a graph expects of a tile."""

    # Whether several texts may share a row. Only our own graphs keep them apart.
    packed: bool
    pad_id: int
    max_width: int
    # RoBERTa numbers positions from pad_id + 1, and does not count the padding token in a text.
    positions_follow_pad: bool = False


def choose_rows(lengths: Sequence[int], lead: int, budget: int, layout: Layout) -> list[list[int]]:
    """Choose a tile of about `budget` tokens from texts of ascending `lengths`.

    Returns indices into `lengths`, row by row. The text `lead` always opens the first row; each
    gap then takes the longest text that fits it.
    """
    left, indices = list(lengths), list(range(len(lengths)))
    narrowest = min(_MIN_PACKED_WIDTH, budget) if layout.packed else 1
    width = padded_width(max(lengths[lead], narrowest), layout)
    rows: list[list[int]] = []
    widest = 0
    position = lead
    while position >= 0 and (not rows or (len(rows) + 1) * widest <= budget):
        row: list[int] = []
        used = 0
        while position >= 0 and (layout.packed or not row):
            used += left.pop(position)
            row.append(indices.pop(position))
            position = bisect_right(left, width - used) - 1
        if rows and used < _MIN_ROW_FILL * widest:
            break
        rows.append(row)
        widest = max(widest, used)
        position = bisect_right(left, width) - 1
    return rows


def padded_width(tokens: int, layout: Layout) -> int:
    """Round up by at most an eighth: engines compile and keep kernels for each shape they meet."""
    step = max(4, 1 << max(0, (tokens - 1).bit_length() - 4))
    return min(-(-tokens // step) * step, layout.max_width)


def tile_tensors(rows: Sequence[Sequence[Item]], layout: Layout) -> Tensors:
    """The graph's inputs. Its output has one row for each text, in the order given here.

    `token_ids`, `token_types`, `positions` and `segments` are [rows, width]. A segment numbers a
    row's texts from 1, with 0 for padding. `spans` is [texts, 3]: each text's first token, first
    pooled token and end, as offsets into the flattened tile.
    """
    width = padded_width(max(sum(len(item.token_ids) for item in row) for row in rows), layout)
    tokens = np.zeros((4, len(rows) * width), np.int32)
    token_ids, token_types, positions, segments = tokens
    token_ids[:] = layout.pad_id
    spans = []
    for row_index, row in enumerate(rows):
        start = row_index * width
        for segment, item in enumerate(row, 1):
            end = start + len(item.token_ids)
            token_ids[start:end] = item.token_ids
            token_types[start:end] = item.token_types
            segments[start:end] = segment
            if layout.positions_follow_pad:
                counted = token_ids[start:end] != layout.pad_id
                positions[start:end] = counted.cumsum() * counted + layout.pad_id
            else:
                positions[start:end] = np.arange(end - start)
            spans.append((start, start + item.unpooled_tokens, end))
            start = end
    names = ("token_ids", "token_types", "positions", "segments")
    tensors = dict(zip(names, tokens.reshape(4, len(rows), width), strict=True))
    return {**tensors, "spans": np.array(spans, np.int32)}
