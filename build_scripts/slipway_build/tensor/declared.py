"""An input as its source declares it."""

from typing import NamedTuple

from slipway.wire import TensorSpec


class Declared(NamedTuple):
    name: str
    datatype: str
    # A size, or for a dynamic axis its name, which may be "". None if even the rank is unknown.
    dims: tuple[int | str, ...] | None

    @classmethod
    def of(cls, spec: TensorSpec) -> "Declared":
        return cls(spec.name, spec.datatype, tuple("" if size < 0 else size for size in spec.dims))

    @property
    def wire_dims(self) -> tuple[int | str, ...] | None:
        """Triton has no scalars, so they travel as one element."""
        return (1,) if self.dims == () else self.dims
