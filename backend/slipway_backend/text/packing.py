"""Lays texts out in a tile: the rows of tokens that one run of the graph takes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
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
_MIN_BUCKETED_SLOTS = 32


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
    # Whether tiles are padded to a few shapes, for an engine that records a graph for each.
    bucketed: bool = False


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
    # The step is this many halvings of the next power of two. Texts that share rows fill any width.
    bits = (0 if layout.packed else 2) if layout.bucketed else 4
    step = max(layout.width_step, 1 << max(0, (tokens - 1).bit_length() - bits))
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
    items = [item for row in rows for item in row]
    lengths, counts = np.array([len(i.token_ids) for i in items]), np.array([*map(len, rows)])
    # By text: its row, the row's first text, and how many tokens of texts come before it.
    owners, before = np.arange(len(rows)).repeat(counts), lengths.cumsum() - lengths
    firsts = (counts.cumsum() - counts)[owners]
    width = padded_width(int((before - before[firsts] + lengths).max()), layout)
    starts = owners * width + before - before[firsts]

    ids = np.array([*chain.from_iterable(item.token_ids for item in items)], np.int32)
    positions = np.arange(len(ids)) - before.repeat(lengths)
    places = starts.repeat(lengths) + positions
    if layout.positions_follow_pad:
        counted = np.pad((is_counted := ids != layout.pad_id).cumsum(), (1, 0))
        positions = (counted[1:] - counted[before].repeat(lengths)) * is_counted + layout.pad_id
    tokens = np.zeros((4, len(rows) * width), np.int32)
    tokens[0] = layout.pad_id
    tokens[0, places], tokens[2, places] = ids, positions
    if any(any(item.token_types) for item in items):
        tokens[1, places] = [*chain.from_iterable(item.token_types for item in items)]
    tokens[3, places] = (np.arange(len(items)) - firsts + 1).repeat(lengths)

    marked: list[list[int]] = [[] for _ in rows]
    for item, owner, start in zip(items, owners.tolist(), starts.tolist(), strict=True):
        if item.markers:
            marked[owner] += [start + marker for marker in item.markers]
    height, texts, slots = _padded_counts(
        len(rows), width, len(items), max(map(len, marked)), layout
    )
    markers = [own + [row * width] * (slots - len(own)) for row, own in enumerate(marked)]
    spans = np.stack([starts, starts + [i.unpooled_tokens for i in items], starts + lengths], 1)
    # Padding repeats the last row and text. An empty row could give NaN, which pooling spreads.
    tile = tokens.reshape(4, len(rows), width).take(np.arange(height), 1, mode="clip")
    return {
        **dict(zip(("token_ids", "token_types", "positions", "segments"), tile, strict=True)),
        "spans": spans.astype(np.int32).take(np.arange(texts), 0, mode="clip"),
        "markers": np.array(markers, np.int32).take(np.arange(height), 0, mode="clip"),
    }


def _padded_counts(
    rows: int, width: int, texts: int, markers: int, layout: Layout
) -> tuple[int, int, int]:
    """Of rows, texts and slots, which are all part of a tile's shape."""
    if not layout.bucketed:
        return rows, 4 ** math.ceil(math.log(texts, 4)), padded_slots(markers)
    step = 1 << max(0, (rows - 1).bit_length() - 2)  # 1, 2, 3, 4, 6, 8, 12...
    rows = -(-rows // step) * step
    most_texts = min(MAX_TEXTS, rows * width) if layout.packed else rows
    return rows, most_texts, padded_slots(markers and max(markers, _MIN_BUCKETED_SLOTS))


def item_answers(rows: Sequence[Sequence[Item]], output: Floats) -> Iterator[Floats]:
    """Each text's share of the graph's output, which has a row a text or is like `markers`."""
    if not rows[0][0].markers:
        yield from output[: sum(map(len, rows))]
        return
    for row, slots in zip(rows, output[: len(rows)], strict=True):
        yield from np.split(slots, np.cumsum([len(item.markers) for item in row]))[:-1]
