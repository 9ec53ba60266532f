"""The little of CUDA's driver API that running a plan takes."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from slipway.errors import SlipwayError


def call(function: str, *arguments: object) -> Any:
    """The driver function's result, if it has one."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise SlipwayError(f"CUDA failed in {function}: {status.name}.")
    return results[0] if results else None


def count() -> int:
    call("cuInit", 0)
    return int(call("cuDeviceGetCount"))


def name(gpu: int) -> str:
    padded: bytes = call("cuDeviceGetName", 256, call("cuDeviceGet", gpu))
    return padded.partition(b"\0")[0].decode()


def capability(gpu: int) -> tuple[int, int]:
    device, known = call("cuDeviceGet", gpu), driver.CUdevice_attribute
    return (
        call("cuDeviceGetAttribute", known.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
        call("cuDeviceGetAttribute", known.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
    )


@contextmanager
def using(gpu: int) -> Iterator[None]:
    """Make the device this thread's current one, for the classes below and for TensorRT."""
    call("cuCtxPushCurrent", _primary_context(gpu))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def _primary_context(gpu: int) -> Any:
    # Never released: TensorRT keeps state of its own in it until the process ends.
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu))


class Stream:
    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(self._stream)

    def upload(self, source: "PinnedMemory", target: "Memory", size: int) -> None:
        if size:
            call("cuMemcpyHtoDAsync", target.address, source.address, size, self._stream)

    def download(self, source: "Memory", target: "PinnedMemory", size: int) -> None:
        if size:
            call("cuMemcpyDtoHAsync", target.address, source.address, size, self._stream)

    def wait(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        call("cuStreamDestroy", self._stream)


class Memory:
    """A block on the device that grows on demand. Growing loses its contents and its address."""

    _ALLOCATE, _FREE = "cuMemAlloc", "cuMemFree"

    def __init__(self) -> None:
        self.address = 0
        self._size = 0

    def reserve(self, size: int) -> int:
        """An address with room for `size` bytes. Never null, which TensorRT would refuse."""
        if size > self._size or not self.address:
            # Freeing stalls the whole device, so a slowly rising size must not do it each time.
            size = max(size, self._size * 3 // 2, 1)
            self.close()
            self.address, self._size = int(call(self._ALLOCATE, size)), size
        return self.address

    def close(self) -> None:
        address, self.address, self._size = self.address, 0, 0
        if address:
            call(self._FREE, address)


class PinnedMemory(Memory):
    """Host memory that a stream can copy to and from while the thread goes on."""

    _ALLOCATE, _FREE = "cuMemAllocHost", "cuMemFreeHost"

    def array(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A view, good until the block next grows."""
        size = math.prod(shape) * dtype.itemsize
        block = (ctypes.c_byte * size).from_address(self.reserve(size))
        return np.ndarray(shape, dtype, memoryview(block))
