"""The NVIDIA GPUs of this machine."""

from dataclasses import dataclass

from slipway.errors import SlipwayError


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    capability: tuple[int, int]


def devices() -> list[Device]:
    """Empty if there is no card, no driver or no cuda-bindings."""
    try:
        from slipway_backend import cuda

        return [Device(i, cuda.name(i), cuda.capability(i)) for i in range(cuda.count())]
    # The bindings raise RuntimeError when they cannot load the driver's library.
    except (ImportError, OSError, RuntimeError, SlipwayError):
        return []


def find(index: int | None) -> Device | None:
    if index is None:
        return None
    return next((device for device in devices() if device.index == index), None)


def require(index: int | None) -> Device:
    if device := find(index):
        return device
    wanted = "A GPU" if index is None else f"GPU {index}"
    found = ", ".join(f"{device.index} ({device.name})" for device in devices())
    raise SlipwayError(
        f"{wanted} is needed, and "
        + (
            f"must be one of this machine's: {found}."
            if found
            else "none is visible. It takes an NVIDIA card, its driver and cuda-bindings."
        )
    )
