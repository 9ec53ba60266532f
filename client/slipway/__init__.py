"""A typed gRPC client for models that Slipway serves on Triton."""

from importlib import import_module
from typing import TYPE_CHECKING

from slipway.errors import DeadlineExceeded, InvalidRequest, Overloaded, SlipwayError, Unavailable

__all__ = [
    "Activity",
    "AsyncClient",
    "Client",
    "Completion",
    "DeadlineExceeded",
    "Decision",
    "InvalidRequest",
    "Line",
    "ModelStatus",
    "Overloaded",
    "Page",
    "Ranked",
    "Signature",
    "SlipwayError",
    "Song",
    "TaskOptions",
    "Tls",
    "Unavailable",
]

if TYPE_CHECKING:
    from slipway.async_client import AsyncClient
    from slipway.client import Client
    from slipway.connection import Tls
    from slipway.results import Completion, Decision, Line, ModelStatus, Page, Ranked, Song
    from slipway.schema import TaskOptions
    from slipway.signature import Signature
    from slipway.wire import Activity
else:
    # Triton's model processes import slipway.wire, and must not load gRPC along with it.
    _MODULES = {
        "Activity": "wire",
        "AsyncClient": "async_client",
        "Client": "client",
        "Completion": "results",
        "Decision": "results",
        "Line": "results",
        "ModelStatus": "results",
        "Page": "results",
        "Ranked": "results",
        "Signature": "signature",
        "Song": "results",
        "TaskOptions": "schema",
        "Tls": "connection",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'slipway' has no attribute {name!r}")
        return getattr(import_module(f"slipway.{_MODULES[name]}"), name)
