"""Lays a region over the detector's tiles. All sizes are in the detector's pixels."""

import math
from typing import NamedTuple

# Heights and widths. They are few, since OpenVINO keeps 4 MB of kernels a stream for each shape.
PAGE_SHAPES = ((800, 800), (672, 960), (960, 672), (544, 1184), (1184, 544), (416, 1536))
SHAPES = (
    *PAGE_SHAPES,
    *((64, width) for width in (128, 224, 320, 512, 1024)),
    *((128, width) for width in (128, 288, 544, 1088)),
    *((256, width) for width in (288, 544, 1088)),
    *((416, 608), (608, 416), (384, 128), (512, 256), (1280, 224)),
)
_OVERLAP = 64
# The detector misses text that touches the edge.
_BORDER = 8
# How far the scale may stray to fill a tile.
_LEAST_STRETCH, _MOST_STRETCH = 0.88, 1.2
# A run's own cost, in pixels.
_RUN_COST = 10_000
# A seam can part large letters, so one tile is worth this many times its cost in several.
_SEAM_COST = 1.5


class Axis(NamedTuple):
    content: int
    tile: int
    starts: range

    @property
    def size(self) -> int:
        return self.starts[-1] + self.tile

    @property
    def offset(self) -> int:
        return (self.size - self.content) // 2

    def trusted(self, start: int) -> int:
        """How far into a tile its own answers begin. Before that, its neighbour sees more."""
        return _OVERLAP // 2 if start else 0


def lay_out(height: float, width: float) -> tuple[Axis, Axis]:
    """The cheapest way, down and across."""

    def cost(axes: tuple[Axis, Axis]) -> float:
        count = len(axes[0].starts) * len(axes[1].starts)
        return count * (axes[0].tile * axes[1].tile + _RUN_COST) * (_SEAM_COST if count > 1 else 1)

    ways = ((_fit(height, tall), _fit(width, wide)) for tall, wide in SHAPES)
    return min(((down, across) for down, across in ways if down and across), key=cost)


def _fit(wanted: float, tile: int) -> Axis | None:
    least = max(1, wanted * _LEAST_STRETCH) + 2 * _BORDER
    if least > tile and tile <= 3 * _OVERLAP:
        return None
    step = tile - _OVERLAP if least > tile else tile
    starts = range(0, max(0, math.ceil(least) - tile) + step, step)
    return Axis(
        min(starts[-1] + tile - 2 * _BORDER, math.ceil(wanted * _MOST_STRETCH)), tile, starts
    )
