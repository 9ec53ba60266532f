"""The shapes that a graph's inputs may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, the usual and the largest size of each axis."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        """As --shape takes it."""
        return ":".join("x".join(map(str, shape)) for shape in (self.min, self.opt, self.max))


# A range for each input of a graph, the static ones too.
Profile = Mapping[str, ShapeRange]
