"""Lays texts out in a tile: the rows of tokens that one run of the graph takes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Floats
from slipway_backend.manifest import Record
from slipway_backend.text.tokenizing import Item

# Attention makes a token in a row this wide cost double.
_DOUBLING_WIDTH = 900
# Pooling takes memory for each text times each token. A power of four, as counts are padded to.
MAX_TEXTS = 256
MIN_SLOTS = 4


class Layout(Record):
    """What a graph expects of a tile."""

    # Whether several texts may share a row. Only our own graphs keep them apart.
    packed: bool
    pad_id: int
    max_width: int
    # RoBERTa numbers positions from pad_id + 1, and does not count the padding token in a text.
    positions_follow_pad: bool = False
    # Large enough to bury a run's fixed cost, small enough that an urgent request waits little.
    tile_tokens: int = 1024
    # Attention kernels work on 16 tokens at a time; other widths take a slower path.
    width_step: int = 16
    # The fixed part of a run's cost, in tokens.
    run_cost: int = 64
    # Rows are tried at the lead's width and up to this one, where more texts can fill the gaps.
    widest_tried: int = 128


def choose_rows(lengths: Sequence[int], lead: int, budget: int, layout: Layout) -> list[list[int]]:
    """Choose the tile of one row, or of up to `budget` tokens, that is cheapest for each real one.

    `lengths` ascend, and the result is indices into them, row by row. It includes `lead`.
    """
    narrowest = padded_width(lengths[lead], layout)
    widest = min(layout.widest_tried, budget, layout.max_width) if layout.packed else 0
    best: list[list[int]] = []
    best_cost = math.inf
    for width in range(narrowest, max(narrowest, widest) + 1, layout.width_step):
        rows: list[list[int]] = []
        tokens = fullest = 0
        for row, used in _fill_rows(lengths, lead, width, layout.packed):
            rows.append(row)
            tokens, fullest = tokens + used, max(fullest, used)
            real_width = padded_width(fullest, layout)
            cost = (
                layout.run_cost + len(rows) * real_width * (1 + real_width / _DOUBLING_WIDTH)
            ) / tokens
            fits = len(rows) == 1 or len(rows) * real_width <= budget
            if cost < best_cost and fits and _is_usual_shape(len(rows), real_width, layout):
                best, best_cost = rows[:], cost
            if (len(rows) + 1) * real_width > budget:
                break
    return best


def _fill_rows(
    lengths: Sequence[int], lead: int, width: int, packed: bool
) -> Iterator[tuple[list[int], int]]:
    """Rows and their token counts. After `lead`, each gap takes the longest text that fits it."""
    left, indices = list(lengths), list(range(len(lengths)))
    position = lead
    fewest_left = len(left) - MAX_TEXTS
    while position >= 0 and len(left) > fewest_left:
        row: list[int] = []
        used = 0
        while position >= 0 and len(left) > fewest_left and (packed or not row):
            used += left.pop(position)
            row.append(indices.pop(position))
            position = bisect_right(left, width - used) - 1
        yield row, used
        position = bisect_right(left, width) - 1


def _is_usual_shape(rows: int, width: int, layout: Layout) -> bool:
    """OpenVINO keeps about 2 MB of kernels for each tile size that it meets."""
    return rows == 1 or rows * width % (4 * layout.width_step) == 0


def padded_width(tokens: int, layout: Layout) -> int:
    """Few widths, since engines compile and keep kernels for each shape that they meet."""
    step = max(layout.width_step, 1 << max(0, (tokens - 1).bit_length() - 4))
    return min(-(-tokens // step) * step, layout.max_width)


def padded_slots(markers: int) -> int:
    return max(MIN_SLOTS, 1 << (markers - 1).bit_length())


def tile_tensors(rows: Sequence[Sequence[Item]], layout: Layout) -> dict[str, NDArray[Any]]:
    """The graph's inputs.

    `token_ids`, `token_types`, `positions` and `segments` are [rows, width]. A segment numbers a
    row's texts from 1, with 0 for padding. `spans` is [texts, 3]: each text's first token, first
    pooled token and end, as offsets into the flattened tile. `markers` is [rows, slots]: the
    offsets of each row's marked tokens, then of its first token for padding.
    """
    width = padded_width(max(sum(len(item.token_ids) for item in row) for row in rows), layout)
    tokens = np.zeros((4, len(rows) * width), np.int32)
    token_ids, token_types, positions, segments = tokens
    token_ids[:] = layout.pad_id
    spans = []
    slots = padded_slots(max(sum(len(item.markers) for item in row) for row in rows))
    markers = []
    for row_index, row in enumerate(rows):
        start = row_index * width
        marked = []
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
            marked += [start + marker for marker in item.markers]
            start = end
        markers.append(marked + [row_index * width] * (slots - len(marked)))
    # The number of texts is part of the shape too, so it is padded to a power of four.
    spans += spans[:1] * (4 ** math.ceil(math.log(len(spans), 4)) - len(spans))
    names = ("token_ids", "token_types", "positions", "segments")
    tensors = dict(zip(names, tokens.reshape(4, len(rows), width), strict=True))
    return {**tensors, "spans": np.array(spans, np.int32), "markers": np.array(markers, np.int32)}


def item_answers(rows: Sequence[Sequence[Item]], output: Floats) -> Iterator[Floats]:
    """Each text's share of the graph's output, which has a row a text or is like `markers`."""
    if not rows[0][0].markers:
        yield from output[: sum(map(len, rows))]
        return
    for row, slots in zip(rows, output, strict=True):
        yield from np.split(slots, np.cumsum([len(item.markers) for item in row]))[:-1]
