"""A mock of CUDA's driver API, with one pretend device in host memory.

A stream does nothing until it is synchronised, and new memory holds rubbish, so reading too early
gives wrong answers. Any other breach of the rules fails an assertion.
"""

import ctypes
import itertools
import os
import threading
from enum import IntEnum

CUresult = IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_OUT_OF_MEMORY": 2})
CUstream_flags = IntEnum("CUstream_flags", {"CU_STREAM_NON_BLOCKING": 1})
CUdevice_attribute = IntEnum(
    "CUdevice_attribute",
    {
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    },
)
_OK = CUresult.CUDA_SUCCESS

# Turing has no bf16, and neither has the ONNX Runtime that computes for this device.
capability = (7, 5)
largest_block = 1 << 31
device_blocks, pinned_blocks, streams = {}, {}, {}
_handles = itertools.count(1)
_thread = threading.local()


def check_current():
    assert getattr(_thread, "depth", 0), "this thread has no current device"


def block(blocks, address, size):
    assert address in blocks, "not the address of a live block of this kind"
    assert size <= len(blocks[address]), "the block is too small"
    return memoryview(blocks[address]).cast("B")[:size]


def cuInit(flags):
    return (_OK,)


def cuDeviceGetCount():
    return _OK, 1


def cuDeviceGet(index):
    assert index == 0
    return _OK, "device"


def cuDeviceGetName(length, device):
    return _OK, (os.environ.get("MOCK_GPU_NAME", "Mock GPU").encode() + b"\0").ljust(length)


def cuDeviceGetAttribute(attribute, device):
    return _OK, capability[attribute - 75]


def cuDevicePrimaryCtxRetain(device):
    return _OK, "context"


def cuCtxPushCurrent(context):
    _thread.depth = getattr(_thread, "depth", 0) + 1
    return (_OK,)


def cuCtxPopCurrent():
    check_current()
    _thread.depth -= 1
    return _OK, "context"


def _allocate(blocks, size):
    check_current()
    assert size > 0
    if size > largest_block:
        return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    memory = ctypes.create_string_buffer(b"\xa5" * size, size)
    blocks[ctypes.addressof(memory)] = memory
    return _OK, ctypes.addressof(memory)


def _free(owned, key):
    check_current()
    del owned[key]
    return (_OK,)


def cuMemAlloc(size):
    return _allocate(device_blocks, size)


def cuMemAllocHost(size):
    return _allocate(pinned_blocks, size)


def cuMemFree(address):
    return _free(device_blocks, address)


def cuMemFreeHost(address):
    return _free(pinned_blocks, address)


def cuStreamCreate(flags):
    check_current()
    handle = next(_handles)
    streams[handle] = []
    return _OK, handle


def cuStreamDestroy(stream):
    return _free(streams, stream)


def cuStreamSynchronize(stream):
    check_current()
    while streams[stream]:
        streams[stream].pop(0)()
    return (_OK,)


def _copy(targets, target, sources, source, size, stream):
    def copy():
        block(targets, target, size)[:] = block(sources, source, size)

    check_current()
    streams[stream].append(copy)
    return (_OK,)


def cuMemcpyHtoDAsync(target, source, size, stream):
    return _copy(device_blocks, target, pinned_blocks, source, size, stream)


def cuMemcpyDtoHAsync(target, source, size, stream):
    return _copy(pinned_blocks, target, device_blocks, source, size, stream)
