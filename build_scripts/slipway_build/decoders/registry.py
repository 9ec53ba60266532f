"""Finds the adapter for a `model_type`: Slipway's own, or an installed package's."""

from functools import cache
from importlib import import_module, metadata

from slipway.errors import SlipwayError
from slipway_build.decoders.adapter import FAMILIES, Adapter

# Each entry point of this group names an `Adapter`.
ENTRY_POINTS = "slipway.adapters"
# Modules of the `adapters` package.
_OWN = (
    "deepseek_v2",
    "gemma2",
    "llama",
    "mistral",
    "olmoe",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "yi",
)


def get(model_type: object) -> Adapter:
    if not isinstance(model_type, str) or model_type not in adapters():
        raise SlipwayError(
            f"No adapter knows the model_type {model_type!r:.60}; there are "
            f"{', '.join(sorted(adapters()))}."
        )
    return adapters()[model_type]


@cache
def adapters() -> dict[str, Adapter]:
    """By every name that they answer to. A plug-in cannot take a name that has an adapter."""
    found = [("Slipway", import_module(f"{__package__}.adapters.{name}").ADAPTER) for name in _OWN]
    found += [(entry.value, _load(entry)) for entry in metadata.entry_points(group=ENTRY_POINTS)]
    by_name: dict[str, tuple[str, Adapter]] = {}
    for origin, adapter in found:
        for name in (adapter.model_type, *adapter.aliases):
            if by_name.setdefault(name, (origin, adapter))[1] is not adapter:
                raise SlipwayError(
                    f"Both {by_name[name][0]} and {origin} have an adapter for {name}."
                )
    return {name: adapter for name, (_, adapter) in by_name.items()}


def _load(entry: metadata.EntryPoint) -> Adapter:
    try:
        adapter = entry.load()
    except Exception as error:
        raise SlipwayError(f"The adapter plug-in {entry.value} does not load: {error!r}") from error
    if not isinstance(adapter, Adapter) or adapter.delegate not in FAMILIES:
        raise SlipwayError(
            f"The adapter plug-in {entry.value} must be an Adapter whose delegate is "
            f"{' or '.join(FAMILIES)}."
        )
    return adapter
