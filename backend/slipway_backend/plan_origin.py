"""The file beside a TensorRT plan that says what built it, which is all that can run it."""

from pathlib import Path

from pydantic import ValidationError

from slipway.errors import SlipwayError
from slipway_backend.gpu import Device
from slipway_backend.manifest import Record


def origin_file(plan: str) -> str:
    return f"{plan}.json"


class Origin(Record):
    tensorrt: str
    gpu: str
    capability: tuple[int, int]

    @classmethod
    def of(cls, version: str, device: Device) -> "Origin":
        return cls(tensorrt=version, gpu=device.name, capability=device.capability)

    @classmethod
    def read(cls, plan: Path) -> "Origin":
        path = plan.with_name(origin_file(plan.name))
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise SlipwayError(f"Cannot read {path}: {error}. Build the model again.") from error

    def write(self, plan: Path) -> None:
        path = plan.with_name(origin_file(plan.name))
        path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def check(self, plan: Path) -> None:
        """Refuse a plan that was built on anything else."""
        if (built := self.read(plan)) != self:
            raise SlipwayError(
                f"{plan} was built for {built}, and this is {self}. Build the model again here."
            )

    def __str__(self) -> str:
        major, minor = self.capability
        return f"TensorRT {self.tensorrt} on {self.gpu} (compute capability {major}.{minor})"
