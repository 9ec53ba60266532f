"""A connection's settings, shared by the blocking and the asyncio client."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from slipway import protocol
from slipway.calls import Call
from slipway.errors import InvalidRequest, Unavailable
from slipway.signature import Signature
from slipway.wire import Request

DEFAULT_ADDRESS = "127.0.0.1:8001"
READY_POLL_SECONDS = 0.05
_MAX_RETRIES = 4  # gRPC makes five attempts at most


@dataclass(frozen=True)
class Tls:
    """PEM files. With no `root_certificates`, gRPC's default roots are trusted."""

    root_certificates: str | Path | None = None
    private_key: str | Path | None = None
    certificate_chain: str | Path | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        files = (self.root_certificates, self.private_key, self.certificate_chain)
        return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))


class Connection:
    # `grpc` or `grpc.aio`: the two make channels alike.
    _grpc: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float = 60.0,
        retries: int = 3,
        tls: Tls | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Connect on first use.

        `timeout` is the deadline of each request in seconds, retries included; a long list is
        many requests. A request that meets an overloaded or unreachable server is sent again up
        to `retries` times, after growing pauses with jitter. `metadata` goes with every request.
        """
        if not isinstance(address, str) or address.startswith(("http://", "https://")):
            raise ValueError(
                f"address is {address!r}; it must be a gRPC host:port, with no scheme."
            )
        if not isinstance(tls, Tls | None):
            raise ValueError(f"tls is {tls!r}; pass Tls(), with any certificate files.")
        if not (timeout and timeout > 0):
            raise ValueError(f"timeout is {timeout}; it must be above 0 seconds.")
        if not 0 <= retries <= _MAX_RETRIES:
            raise ValueError(f"retries is {retries}; it must be from 0 to {_MAX_RETRIES}.")
        self.address = address
        self._timeout = timeout
        self._metadata = tuple((key.lower(), value) for key, value in (metadata or {}).items())
        self._options = _channel_options(retries)
        self._credentials = tls.credentials() if tls else None
        self._signatures: dict[str, Signature | None] = {}
        self._prepare()

    def _prepare(self) -> None:
        """A subclass's chance to make the channel before its first use."""

    # Made on first use, since an asyncio channel belongs to the loop that is running then.
    @cached_property
    def _channel(self) -> Any:
        if self._credentials:
            return self._grpc.secure_channel(self.address, self._credentials, self._options)
        return self._grpc.insecure_channel(self.address, self._options)

    @cached_property
    def _stub(self) -> Any:
        return service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    @cached_property
    def _infer(self) -> Any:
        """Takes what `protocol.encode` gives."""
        parse = service_pb2.ModelInferResponse.FromString
        return self._channel.unary_unary(protocol.INFER_METHOD, response_deserializer=parse)

    def _open_stream(self, call: Call[Any], request: Request) -> Any:
        """An iterator of the responses to one request, which can be cancelled."""
        parse = service_pb2.ModelStreamInferResponse.FromString
        # One message and the end of the caller's side look the same to the server either way.
        start = self._channel.unary_stream(protocol.STREAM_METHOD, response_deserializer=parse)
        return start(
            protocol.encode(call, request), **self._settings(self._timeout * call.patience)
        )

    def _is_in_doubt(self, call: Call[Any]) -> bool:
        """Whether a `tensor` call must be checked against the model's signature as it is now.

        Callers check because a native backend would fail a bad request's whole batch, with an
        error that does not say what it expected. A remembered signature may be out of date, so it
        can pass a call but never refuse one.
        """
        if call.task != "tensor":
            return False
        try:
            if signature := self._signatures[call.model]:
                signature.check(call.requests[0].inputs)
        except (KeyError, InvalidRequest):
            return True
        return False

    def _settings(self, timeout: float | None = None) -> dict[str, Any]:
        return {
            "timeout": self._timeout if timeout is None else timeout,
            "metadata": self._metadata,
        }

    @contextmanager
    def _typed_errors(self, patience: float = 1) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise protocol.translate(error, self.address, self._timeout * patience) from None

    def _not_ready(self, timeout: float) -> Unavailable:
        return Unavailable(f"The server at {self.address} was not ready within {timeout:g} s.")


def _channel_options(retries: int) -> list[tuple[str, int | str]]:
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", -1),
        # A stream is then read on its caller's thread. gRPC's own would deadlock under Locust.
        ("SingleThreadedUnaryStream", 1),
        ("grpc.per_rpc_retry_buffer_size", 8 << 20),
        # gRPC's defaults would go on failing for up to two minutes after a server came back.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
    ]
    if retries:
        policy = {
            "maxAttempts": retries + 1,
            "initialBackoff": "0.1s",
            "maxBackoff": "2s",
            "backoffMultiplier": 3,
            "retryableStatusCodes": ["UNAVAILABLE"],
        }
        service = "inference.GRPCInferenceService"
        methods = [
            {"service": service, "method": name}
            for name in ("ModelInfer", "ModelStreamInfer", "ModelConfig")
        ]
        config = {"methodConfig": [{"name": methods, "retryPolicy": policy}]}
        options.append(("grpc.service_config", json.dumps(config)))
    return options
