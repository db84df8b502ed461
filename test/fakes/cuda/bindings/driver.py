"""The CUDA driver calls that we make, on host memory, with one stream that can be captured."""

import ctypes
from enum import Enum

CUresult = Enum("CUresult", "CUDA_SUCCESS")
CUstream_flags = Enum("CUstream_flags", "CU_STREAM_NON_BLOCKING")
CUstreamCaptureMode = Enum("CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL")
CUdevice_attribute = Enum("CUdevice_attribute", "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT")
_memory, _captures = {}, []


def enqueue(work):
    _captures[-1].append(work) if _captures else work()


def _allocate(size, *_):
    block = ctypes.create_string_buffer(size)
    _memory[ctypes.addressof(block)] = block
    return ctypes.addressof(block)


def _copy(target, source, size, _stream):
    enqueue(lambda: ctypes.memmove(_memory[target], _memory[source], size))


def _succeeding(function):
    return lambda *arguments: (CUresult.CUDA_SUCCESS, function(*arguments))


for _names, _function in {
    "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent": lambda *_: 1,
    "cuDeviceGetAttribute cuStreamCreate cuStreamDestroy cuStreamSynchronize": lambda *_: 1,
    "cuGraphDestroy cuGraphExecDestroy": list.__len__,
    "cuDeviceGetName": lambda *_: b"Stand-in GPU\0",
    "cuMemAlloc cuMemHostAlloc": _allocate,
    "cuMemFree cuMemFreeHost": _memory.pop,
    "cuMemcpyHtoDAsync cuMemcpyDtoHAsync": _copy,
    "cuStreamBeginCapture": lambda *_: _captures.append([]),
    "cuStreamEndCapture": lambda _: _captures.pop(),
    "cuGraphInstantiate": lambda graph, _: list(graph),
    "cuGraphLaunch": lambda graph, _: [work() for work in graph],
}.items():
    globals().update(dict.fromkeys(_names.split(), _succeeding(_function)))
