"""Llama, and all that declare its type, such as SmolLM2 and today's Yi."""

from slipway_build.decoders.adapter import Adapter

ADAPTER = Adapter("llama", "llama")
