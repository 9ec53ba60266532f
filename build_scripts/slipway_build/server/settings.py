"""What a server listens on and allows, as Triton's arguments."""

import secrets
import socket
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address

from slipway.errors import SlipwayError

LOOPBACK = "127.0.0.1"
# Each of these can make the server read or write files or memory at a caller's word.
_LOCKED_APIS = "shared-memory,model-repository,trace,logging"
_KEY_NAME = "slipway"


@dataclass(frozen=True)
class Settings:
    host: str = LOOPBACK
    # 0 takes any free port; None leaves the service off.
    port: int = 0
    http_port: int | None = None
    metrics_port: int | None = None
    reload: bool = False
    drain_seconds: int = 15
    max_connection_seconds: int | None = None
    # Opens the locked APIs.
    key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    @property
    def address(self) -> str:
        """Where this machine reaches the server."""
        return f"{LOOPBACK if IPv4Address(self.host).is_unspecified else self.host}:{self.port}"

    @property
    def key_metadata(self) -> dict[str, str]:
        return {f"triton-grpc-protocol-{_KEY_NAME}": self.key}

    def checked(self, embedded: bool) -> "Settings":
        """With its port chosen. Triton would find a taken one only after loading every model."""
        if embedded and not IPv4Address(self.host).is_loopback:
            raise SlipwayError(
                "The embedded Triton 2.51 has published vulnerabilities, so it listens on loopback "
                f"only. To listen on {self.host}, use the container image, or put a current "
                "tritonserver on the PATH."
            )
        wanted = {
            "--port": self.port,
            "--http-port": self.http_port,
            "--metrics-port": self.metrics_port,
        }
        flags: dict[int, str] = {}
        for flag, port in wanted.items():
            if port is not None:
                other = flags.setdefault(free_port(port, flag, self.host), flag)
                if other != flag:
                    raise SlipwayError(f"{other} and {flag} are both {port}. Pass another {flag}.")
        return replace(self, port=next(iter(flags)))

    def arguments(self) -> list[str]:
        lock = f"{_LOCKED_APIS}:{_KEY_NAME}={self.key}"
        flags: dict[str, object] = {
            "exit-timeout-secs": self.drain_seconds,
            "grpc-address": self.host,
            "grpc-port": self.port,
            "grpc-restricted-protocol": lock,
            "allow-http": self.http_port is not None,
            "allow-metrics": self.metrics_port is not None,
            "model-control-mode": "explicit" if self.reload else "none",
        }
        if self.http_port is not None:
            flags |= {"http-address": self.host, "http-port": self.http_port}
            flags |= {"http-restricted-api": lock}
        if self.metrics_port is not None:
            flags |= {"metrics-address": self.host, "metrics-port": self.metrics_port}
        if self.max_connection_seconds:
            flags |= {"grpc-max-connection-age": self.max_connection_seconds * 1000}
        if self.reload:
            # A version that failed to load must not make the whole server unready.
            flags |= {"load-model": "*", "strict-readiness": False}
        return ["--disable-auto-complete-config", *(f"--{k}={v}" for k, v in flags.items())]


def free_port(port: int = 0, flag: str = "--port", host: str = LOOPBACK) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise SlipwayError(
                f"Cannot listen on port {port}: {error.strerror}. Pass another {flag}."
            ) from None
        return int(probe.getsockname()[1])
