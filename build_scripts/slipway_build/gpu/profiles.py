"""Divides a range of shapes into TensorRT optimisation profiles.

TensorRT picks each profile's kernels for its `opt` shape alone, so one profile serves a wide range
badly. Ours are nested: all start at the smallest shape, and the last is the whole range. Whatever
a caller or Triton's batcher makes within the range is therefore held by at least that one.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping

from slipway.shapes import Profile, Shape, ShapeRange

# One shape for each input.
Shapes = Mapping[str, Shape]

# A profile costs build time and device memory, so each must be this many times the one before.
_STEP = 4


def split(profile: Profile, batched: bool) -> list[Profile]:
    """One to four profiles, narrowest first. `batched` says that axis 0 counts independent rows."""
    low = {name: axes.min for name, axes in profile.items()}
    usual = {name: axes.opt for name, axes in profile.items()}
    high = {name: axes.max for name, axes in profile.items()}

    def up_to(top: Shapes) -> Profile:
        return {name: ShapeRange(low[name], top[name], top[name]) for name in profile}

    def is_step(small: Shapes, large: Shapes) -> bool:
        return _growth(small, large) >= _STEP

    profiles: list[Profile] = []
    # A lone request is the case that waits on latency. Failing that, something well below opt.
    lower = [_fewest_rows(profile)] if batched else []
    if _growth(low, usual) >= _STEP**3:
        lower.append(_halfway(profile, low, usual))
    profiles += [up_to(top) for top in lower if is_step(top, usual)][:1]
    if not is_step(usual, high):
        return [*profiles, profile]
    profiles.append(up_to(usual))
    middle = _halfway(profile, usual, high)
    if is_step(usual, middle) and is_step(middle, high):
        profiles.append(up_to(middle))
    return [*profiles, up_to(high)]


def _growth(small: Shapes, large: Shapes) -> float:
    """By how many times the input that grows most does so."""
    return max((_size(large[name]) / _size(small[name]) for name in small), default=1)


def _size(shape: Shape) -> int:
    return math.prod(max(size, 1) for size in shape)


def _fewest_rows(profile: Profile) -> Shapes:
    """The usual shapes at the smallest batch. An axis with the batch's range may be tied to it."""
    batch = {axis for limits in profile.values() for axis in limits.axes[:1]}
    return {
        name: tuple(axis[0] if axis in batch else axis[1] for axis in limits.axes)
        for name, limits in profile.items()
    }


def _halfway(profile: Profile, start: Shapes, end: Shapes) -> Shapes:
    """Shapes near the geometric middle that the graph is as likely to take as the ones given.

    They lie on the line between the two, which keeps sums and ratios among axes (a mask as long as
    past and present together), and on each axis's own grid (a multiple of 32).
    """
    stops = math.gcd(
        *(
            (last - first) // math.gcd(usual - low, high - usual)
            for name, limits in profile.items()
            for first, last, (low, usual, high) in zip(
                start[name], end[name], limits.axes, strict=True
            )
            if first != last
        )
    )

    def at(stop: int) -> Shapes:
        return {
            name: tuple(
                first + (last - first) * stop // stops
                for first, last in zip(start[name], end[name], strict=True)
            )
            for name in profile
        }

    wanted = math.sqrt(_growth(start, end))
    return at(bisect_left(range(stops), wanted, key=lambda stop: _growth(start, at(stop))))
