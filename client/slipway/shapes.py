"""The shapes that a graph's inputs may take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
_SHAPE = re.compile(r"[0-9]{1,10}(x[0-9]{1,10})*")
# As in numpy 1.
MAX_AXES = 32
_MAX_SIZE = (1 << 31) - 1


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, the usual and the largest size of each axis."""

    min: Shape
    opt: Shape
    max: Shape

    @classmethod
    def parse(cls, text: str) -> "ShapeRange":
        """From MIN:OPT:MAX, or from one shape for all three. Raises `ValueError`."""
        parts = text.lower().replace(" ", "").replace(",", "x").split(":")
        if len(parts) not in (1, 3) or not all(map(_SHAPE.fullmatch, parts)):
            raise ValueError("a range is MIN:OPT:MAX, like 1x3x32x32:4x3x64x64:8x3x512x512")
        if any(part.count("x") >= MAX_AXES for part in parts):
            raise ValueError(f"a shape has at most {MAX_AXES} axes")
        shapes = [tuple(map(int, part.split("x"))) for part in parts] * (3 // len(parts))
        if len({len(shape) for shape in shapes}) > 1:
            raise ValueError("MIN, OPT and MAX must have the same number of axes")
        if not all(1 <= low <= usual <= high for low, usual, high in zip(*shapes, strict=True)):
            raise ValueError("each axis must have 1 <= MIN <= OPT <= MAX")
        if max(shapes[-1]) > _MAX_SIZE:
            raise ValueError(f"an axis is at most {_MAX_SIZE:,} long")
        return cls(*shapes)

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        """Each axis's smallest, usual and largest size."""
        return list(zip(self.min, self.opt, self.max, strict=True))

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        """As --shape takes it."""
        return ":".join("x".join(map(str, shape)) for shape in (self.min, self.opt, self.max))


# A range for each input of a graph, the static ones too.
Profile = Mapping[str, ShapeRange]


def spell(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"
