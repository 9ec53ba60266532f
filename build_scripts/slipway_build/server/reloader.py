"""Swaps each newly published version in, once it is whole and has loaded."""

import threading
from collections.abc import Callable
from contextlib import suppress

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from slipway.errors import SlipwayError
from slipway_build import triton_config
from slipway_build.server import run
from slipway_build.server.settings import Settings
from slipway_build.server.stage import Snapshot, Stage, Stamp

_POLL_SECONDS = 0.5
_LOAD_SECONDS = 3600


class Reloader:
    def __init__(self, stage: Stage, settings: Settings, say: Callable[[str], None]) -> None:
        self._stage, self._settings, self._say = stage, settings, say
        # Held while the stage changes, and by whoever starts Triton on it.
        self.lock = threading.Lock()
        self._tried = {name: snapshot.stamp for name, snapshot in stage.served.items()}
        # Replaced, but perhaps still answering.
        self._draining: list[Snapshot] = []
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._poll, daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _poll(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            # If Triton is starting again, or a folder is being moved, the next round will do.
            with self.lock, suppress(grpc.RpcError, OSError):
                self._retire_drained()
                for name in self._stage.repository.models():
                    if (stamp := self._stage.stamp(name)) != self._tried.get(name):
                        self._tried[name] = self._try(name) or stamp

    def _try(self, name: str) -> Stamp | None:
        """Returns the stamp of what it tried, which a build may have changed again by then."""
        old, new = self._stage.served.get(name), None
        try:
            if new := self._stage.snapshot(name):
                self._swap(old, new)
        except (SlipwayError, PermissionError) as error:
            outcome = f"Version {old.version} is still served." if old and old.version else ""
            self._say(f"Did not load the new {name}: {str(error).rstrip('.')}. {outcome}".strip())
        return new.stamp if new else None

    def _swap(self, old: Snapshot | None, new: Snapshot) -> None:
        self._draining.append(new)  # unless it loads
        if new.version is not None:
            self._stage.repository.check_whole(new.name, new.version, new.parts)
        elif not new.configs or (old and old.version):
            raise SlipwayError(f"its {triton_config.FILE_NAME} is missing or not Slipway's")
        self._stage.show(new)
        try:
            for model in new.configs:  # the parts first
                self._load(model)
        except (SlipwayError, grpc.RpcError):
            if old:
                self._stage.show(old)
            raise
        self._stage.served[new.name] = new
        self._draining[-1:] = [old] if old else []
        self._say(f"Serving {new.name}" + (f" version {new.version}." if new.version else "."))

    def _load(self, model: str) -> None:
        try:
            self._ask("RepositoryModelLoad", model_name=model)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise
            details = " ".join((error.details() or "").split()).rstrip(";")
            raise SlipwayError(run.load_failure(details) or details) from None

    def _retire_drained(self) -> None:
        if not self._draining:
            return
        index = self._ask("RepositoryIndex").models
        busy = {(model.name, model.version) for model in index if model.state == "UNLOADING"}
        for snapshot in [s for s in self._draining if (s.name, str(s.version)) not in busy]:
            self._draining = [other for other in self._draining if other is not snapshot]
            for part in self._stage.hide(snapshot, [*self._stage.served.values(), *self._draining]):
                self._ask("RepositoryModelUnload", model_name=part)

    def _ask(self, method: str, **fields: str) -> service_pb2.RepositoryIndexResponse:
        with grpc.insecure_channel(self._settings.address) as channel:
            return getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)(
                getattr(service_pb2, f"{method}Request")(**fields),
                metadata=tuple(self._settings.key_metadata.items()),
                timeout=_LOAD_SECONDS,
            )
