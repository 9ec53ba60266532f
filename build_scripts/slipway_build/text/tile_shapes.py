"""Every shape that a tile can take, as ranges (see slipway_backend.text.packing)."""

from slipway.shapes import Profile, ShapeRange
from slipway_backend.text.packing import MAX_TEXTS, MIN_SLOTS, Layout, padded_slots, padded_width
from slipway_build.graphs.encoder import Tile

_NARROWEST_BAND = 32
_BAND_RATIO = 4


def tile_profiles(layout: Layout) -> list[Profile]:
    """One for each band of widths. A single range would allow the most rows at the most width."""
    profiles: list[Profile] = []
    covered, bound = 0, _NARROWEST_BAND
    while covered < layout.max_width:
        narrowest, widest = padded_width(covered + 1, layout), min(bound, layout.max_width)
        usual_rows, most_rows = (
            min(max(1, layout.tile_tokens // width), MAX_TEXTS) for width in (widest, narrowest)
        )
        tokens = ShapeRange((1, narrowest), (usual_rows, widest), (most_rows, widest))
        spans = ShapeRange((1, 3), (usual_rows, 3), (MAX_TEXTS, 3))
        least = (1, MIN_SLOTS)
        markers = ShapeRange(least, (usual_rows, MIN_SLOTS), (most_rows, padded_slots(widest)))
        profiles.append({**dict.fromkeys(Tile._fields, tokens), "spans": spans, "markers": markers})
        covered, bound = widest, bound * _BAND_RATIO
    return profiles
