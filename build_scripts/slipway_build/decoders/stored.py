"""A checkpoint's weights, under its delegate's names. Each is read only when it is taken."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from slipway.errors import SlipwayError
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

    def take(self, name: str, *shape: int) -> Tensor:
        """In fp32."""
        if name not in self._places:
            raise SlipwayError(
                f"The checkpoint has no {name}, which {self._adapter.model_type} needs."
            )
        opened, own_name = self._places[name]
        weights: Tensor = opened.get_tensor(own_name)
        if weights.shape != shape or not weights.is_floating_point() or weights.itemsize < 2:
            raise SlipwayError(
                f"{own_name} is {str(weights.dtype).removeprefix('torch.')} {list(weights.shape)}, "
                f"and config.json makes it floating point {list(shape)}."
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

    def refuse_untaken(self) -> None:
        if self._untaken:
            raise SlipwayError(
                f"The checkpoint has {len(self._untaken):,} weights that the "
                f"{self._adapter.model_type} adapter does not use, such as "
                f"{self._places[min(self._untaken)][1]}. It is of another architecture."
            )
