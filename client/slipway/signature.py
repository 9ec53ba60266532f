"""What a `tensor` model takes and gives. The server and the client refuse by the same rules."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from slipway import bounded_json
from slipway.errors import InvalidRequest, SlipwayError
from slipway.quoting import shown
from slipway.shapes import Profile, ShapeRange, spell
from slipway.wire import DTYPES, Tensors, TensorSpec

# The key of `parameters` in config.pbtxt that holds it.
PARAMETER = "signature"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: Profile
    # Whether axis 0 of every tensor holds rows that do not affect each other.
    batched: bool = False
    # Groups of (input, axis) that must have one size.
    tied_axes: tuple[tuple[tuple[str, int], ...], ...] = ()
    # The length of the table that an integer input's values index.
    index_limits: dict[str, int] = field(default_factory=dict)

    @property
    def max_rows(self) -> int:
        """0 if requests cannot share a run."""
        return self.ranges[self.inputs[0].name].max[0] if self.batched else 0

    def check(self, arrays: Tensors) -> None:
        self._check_names(arrays)
        for spec in self.inputs:
            self._check_array(spec, arrays[spec.name])
        for (first, first_axis), *others in self.tied_axes:
            size = arrays[first].shape[first_axis]
            for name, axis in others:
                if arrays[name].shape[axis] != size:
                    raise InvalidRequest(
                        f"Axis {axis} of {name!r} is {arrays[name].shape[axis]}; it must equal "
                        f"axis {first_axis} of {first!r}, which is {size}."
                    )

    def describe(self, spec: TensorSpec) -> str:
        """Like `float32 [1..8, 3, 224, 224]`."""
        sizes = ["?" if size < 0 else str(size) for size in spec.dims]
        if spec in self.inputs:
            span = self.ranges[spec.name]
            sizes = [spell(low, high) for low, high in zip(span.min, span.max, strict=True)]
        return f"{DTYPES[spec.datatype]} [{', '.join(sizes)}]"

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Signature":
        try:
            signature = cls._of(bounded_json.loads("It", text))
            signature._check_sound()
        except (InvalidRequest, LookupError, TypeError, ValueError, AttributeError) as error:
            raise SlipwayError(
                f"The model's signature cannot be read ({type(error).__name__}: {error!s:.100}). "
                "Upgrade this client, or build the model again."
            ) from None
        return signature

    @classmethod
    def _of(cls, fields: Any) -> "Signature":
        def specs(entries: list[dict[str, Any]]) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(e["name"], e["datatype"], tuple(e["dims"])) for e in entries)

        return cls(
            specs(fields["inputs"]),
            specs(fields["outputs"]),
            {
                name: ShapeRange(**{end: tuple(shape) for end, shape in span.items()})
                for name, span in fields["ranges"].items()
            },
            fields["batched"],
            tuple(tuple(map(tuple, group)) for group in fields["tied_axes"]),
            fields["index_limits"],
        )

    def _check_sound(self) -> None:
        """So that `check` and `describe` can rely on it."""
        specs, spans = (*self.inputs, *self.outputs), self.ranges.values()
        tied = [pair for group in self.tied_axes for pair in group]
        numbers = [
            *(size for spec in specs for size in spec.dims),
            *(size for span in spans for axis in span.axes for size in axis),
            *(axis for _, axis in tied),
            *self.index_limits.values(),
        ]
        if not (
            all(type(number) is int for number in numbers)
            and all(isinstance(spec.name, str) and spec.datatype in DTYPES for spec in specs)
            and self.ranges.keys() == {spec.name for spec in self.inputs}
            and all(self.tied_axes)
            and all(0 <= axis < len(self.ranges[name].min) for name, axis in tied)
            and self.max_rows >= 0
        ):
            raise ValueError("its parts do not fit together")

    def _check_names(self, arrays: Tensors) -> None:
        unknown = [f"Unknown input {shown(name)}" for name in arrays if name not in self.ranges]
        missing = [f"Input {name!r} is missing" for name in self.ranges if name not in arrays]
        if faults := unknown + missing:
            takes = ", ".join(f"{spec.name!r}: {self.describe(spec)}" for spec in self.inputs)
            raise InvalidRequest(f"{faults[0]}; the model takes {takes}.")

    def _check_array(self, spec: TensorSpec, array: np.ndarray[Any, Any]) -> None:
        name, span = spec.name, self.ranges[spec.name]
        if array.dtype != DTYPES[spec.datatype]:
            found = f"is {array.dtype}"
        elif array.ndim != len(span.min):
            found = f"has rank {array.ndim}, with shape {list(array.shape)}"
        elif not span.holds(array.shape):
            found = f"has shape {list(array.shape)}"
        else:
            # Some engines read zeros past a table's end, where the source would raise an error.
            limit = self.index_limits.get(name)
            if limit and array.size and not -limit <= array.min() <= array.max() < limit:
                stray = array.max() if array.max() >= limit else array.min()
                raise InvalidRequest(
                    f"Input {name!r} holds {stray}; it indexes a table of {limit:,} entries."
                )
            return
        raise InvalidRequest(f"Input {name!r} {found}; the model takes {self.describe(spec)}.")
