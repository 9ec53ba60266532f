"""A checkpoint's weights, under its delegate's names. Each is read only when it is taken."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from slipway.errors import SlipwayError
from slipway_backend.manifest import Precision
from slipway_build.decoders.adapter import Adapter

# Older exports keep a table that the config decides.
_DERIVED = "rotary_emb.inv_freq"


class Stored:
    def __init__(self, files: Sequence[Path], adapter: Adapter) -> None:
        self._adapter = adapter
        # The delegate's name, then the file and its name there.
        self._places: dict[str, tuple[Any, str]] = {}
        for file in files:
            try:
                opened: Any = safe_open(file, "pt")
            except SafetensorError as error:
                raise SlipwayError(f"{file} is truncated or corrupt: {error}.") from None
            for name in opened.keys():  # noqa: SIM118  # it is no mapping
                renamed = ".".join(adapter.renames.get(part, part) for part in name.split("."))
                self._places[renamed] = opened, name
        self._untaken = {name for name in self._places if not name.endswith(_DERIVED)}

    @property
    def parameters(self) -> int:
        return sum(math.prod(own.get_shape()) for own in self._slices())

    @property
    def precision(self) -> Precision:
        """The narrowest that holds all of its matrices as they are."""
        kinds = {own.get_dtype() for own in self._slices() if len(own.get_shape()) > 1}
        return "bf16" if kinds == {"BF16"} else "f16" if kinds == {"F16"} else "f32"

    def _slices(self) -> list[Any]:
        return [opened.get_slice(name) for opened, name in self._places.values()]

    def take(self, name: str, *shape: int | None) -> Tensor:
        """In fp32. A size of None may be any."""
        if name not in self._places:
            raise SlipwayError(
                f"The checkpoint has no {name}, which {self._adapter.model_type} needs."
            )
        opened, own_name = self._places[name]
        weights: Tensor = opened.get_tensor(own_name)
        sizes = zip(shape, weights.shape, strict=False)
        fits = len(shape) == weights.ndim and all(size in (None, own) for size, own in sizes)
        if not fits or not weights.is_floating_point() or weights.itemsize < 2:
            raise SlipwayError(
                f"{own_name} is {str(weights.dtype).removeprefix('torch.')} {list(weights.shape)}, "
                f"and config.json makes it floating point {[size or 'any' for size in shape]}."
            )
        self._untaken.discard(name)
        return weights.float()

    def stacked(self, owner: str, rows: Mapping[str, int], kind: str, *columns: int) -> Tensor:
        """The `kind` of several of `owner`'s modules, one under another, however stored."""
        for fused, parts in self._adapter.splits.items():
            if {*parts} == {*rows}:
                whole = self.take(f"{owner}.{fused}.{kind}", sum(rows.values()), *columns)
                pieces = dict(
                    zip(parts, torch.split(whole, [rows[part] for part in parts]), strict=True)
                )
                return torch.cat([pieces[part] for part in rows])
        return torch.cat(
            [self.take(f"{owner}.{part}.{kind}", rows[part], *columns) for part in rows]
        )

    def skip(self, name: str) -> None:
        self._untaken.discard(name)

    def refuse_untaken(self, prefixes: tuple[str, ...] = ("",)) -> None:
        if untaken := [name for name in self._untaken if name.startswith(prefixes)]:
            raise SlipwayError(
                f"The checkpoint has {len(untaken):,} weights that the "
                f"{self._adapter.model_type} adapter does not use, such as "
                f"{self._places[min(untaken)][1]}. It is of another architecture."
            )
