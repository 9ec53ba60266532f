"""A connection's settings, shared by the blocking and the asyncio client."""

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
from slipway.resending import Attempts
from slipway.signature import Signature
from slipway.wire import Request

DEFAULT_ADDRESS = "127.0.0.1:8001"
READY_POLL_SECONDS = 0.05
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A stream is then read on its caller's thread. gRPC's own would deadlock under Locust.
    ("SingleThreadedUnaryStream", 1),
    # gRPC's defaults would go on failing for up to two minutes after a server came back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    # With keepalive on, TCP gives up on a host that has vanished once data goes unacknowledged for
    # the timeout. Triton hangs up on a client that pings more than once in five minutes.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 10_000),
)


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
        """Connect on first use. Requests take turns among all the servers that `address` names.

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
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries is {retries}; it must be a whole number from 0.")
        self.address = address
        self._timeout, self._retries = timeout, retries
        self._metadata = tuple((key.lower(), value) for key, value in (metadata or {}).items())
        self._credentials = tls.credentials() if tls else None
        self._signatures: dict[str, Signature | None] = {}
        self._prepare()

    def _prepare(self) -> None:
        """A subclass's chance to make the channel before its first use."""

    # Made on first use, since an asyncio channel belongs to the loop that is running then.
    @cached_property
    def _channel(self) -> Any:
        if self._credentials:
            return self._grpc.secure_channel(self.address, self._credentials, _CHANNEL_OPTIONS)
        return self._grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)

    @cached_property
    def _stub(self) -> Any:
        return service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    @cached_property
    def _infer(self) -> Any:
        """Takes what `protocol.encode` gives."""
        parse = service_pb2.ModelInferResponse.FromString
        return self._channel.unary_unary(protocol.INFER_METHOD, response_deserializer=parse)

    def _attempts(self, patience: float = 1) -> Attempts:
        return Attempts(self._retries, self._timeout * patience)

    def _open_stream(self, call: Call[Any], request: Request, attempts: Attempts) -> Any:
        """An iterator of the responses to one request, which can be cancelled."""
        parse = service_pb2.ModelStreamInferResponse.FromString
        # One message and the end of the caller's side look the same to the server either way.
        start = self._channel.unary_stream(protocol.STREAM_METHOD, response_deserializer=parse)
        return start(protocol.encode(call, request), **self._settings(attempts.seconds_left))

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
    def _typed_errors(self, timeout: float | None = None) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise protocol.translate(error, self.address, timeout or self._timeout) from None

    def _not_ready(self, timeout: float) -> Unavailable:
        return Unavailable(f"The server at {self.address} was not ready within {timeout:g} s.")
