"""Maps each `model_type` onto the one decoder graph. A plug-in needs only these two names."""

from slipway_build.decoders.adapter import Adapter, Features

__all__ = ["Adapter", "Features"]
