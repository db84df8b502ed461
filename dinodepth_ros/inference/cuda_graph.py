"""Pinned buffers, one stream and a CUDA graph, shared by the GPU back ends."""

import ctypes
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from dinodepth_ros.core.errors import BackendUnavailableError, EngineError
from dinodepth_ros.geometry.arrays import Array

TensorLayouts = Mapping[str, tuple[tuple[int, ...], Any]]  # tensor name: shape, dtype


def _call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise EngineError(f"CUDA's {function.__name__} failed with {status.name}")
    return values[0] if values else None


class CudaDevice:
    """The first visible GPU, in the primary context that TensorRT and torch also use."""

    def __init__(self) -> None:
        try:
            _call_driver(driver.cuInit, 0)
        except (EngineError, RuntimeError, OSError):
            raise BackendUnavailableError("no CUDA device or driver") from None
        device = _call_driver(driver.cuDeviceGet, 0)
        name = _call_driver(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        # Several Jetson models share one name.
        self.name = f"{name} {_call_driver(driver.cuDeviceGetAttribute, attribute, device)}SM"
        self._context = _call_driver(driver.cuDevicePrimaryCtxRetain, device)
        self.activate_context()

    def activate_context(self) -> None:
        """Bind the context to the calling thread."""
        _call_driver(driver.cuCtxSetCurrent, self._context)


def _allocate_memory(shape: tuple[int, ...], dtype: Any, resources: ExitStack) -> tuple[int, int]:
    """Return a device address, and the bytes there."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    address = int(_call_driver(driver.cuMemAlloc, size))
    resources.callback(driver.cuMemFree, address)
    return address, size


class PinnedBuffer:
    """A tensor's device memory, and its pinned host memory."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, resources: ExitStack) -> None:
        self.device_address, self.size_bytes = _allocate_memory(shape, dtype, resources)
        self.host_address = int(_call_driver(driver.cuMemHostAlloc, self.size_bytes, 0))
        resources.callback(driver.cuMemFreeHost, self.host_address)
        memory = (ctypes.c_char * self.size_bytes).from_address(self.host_address)
        self.host_array: Array = np.frombuffer(memoryview(memory), dtype).reshape(shape)
        self.host_array[...] = 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.device_address, False)
        return {
            "shape": self.host_array.shape,
            "typestr": self.host_array.dtype.str,
            "data": data,
            "version": 2,
        }


class CudaGraphRunner:
    """Replays upload, network and download as one graph launch."""

    def __init__(self, gpu: CudaDevice, inputs: TensorLayouts, outputs: TensorLayouts) -> None:
        self._gpu = gpu
        self._resources = resources = ExitStack()
        self.inputs = {name: PinnedBuffer(*layout, resources) for name, layout in inputs.items()}
        self.outputs = {name: PinnedBuffer(*layout, resources) for name, layout in outputs.items()}
        self.stream = _call_driver(
            driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        )
        resources.callback(driver.cuStreamDestroy, self.stream)

    def allocate_device_memory(self, shape: tuple[int, ...], dtype: Any) -> int:
        """Return the address of a tensor that is never copied."""
        return _allocate_memory(shape, dtype, self._resources)[0]

    def capture_graph(self, enqueue: Callable[[], None]) -> None:
        """Record `enqueue`, which must put the network's work on `stream`."""

        def enqueue_all() -> None:
            for b in self.inputs.values():
                _call_driver(
                    driver.cuMemcpyHtoDAsync,
                    b.device_address,
                    b.host_address,
                    b.size_bytes,
                    self.stream,
                )
            enqueue()
            for b in self.outputs.values():
                _call_driver(
                    driver.cuMemcpyDtoHAsync,
                    b.host_address,
                    b.device_address,
                    b.size_bytes,
                    self.stream,
                )

        # Libraries allocate and compile on their first runs, which capture forbids.
        for _ in range(2):
            enqueue_all()
        _call_driver(driver.cuStreamSynchronize, self.stream)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call_driver(driver.cuStreamBeginCapture, self.stream, mode)
        try:
            enqueue_all()
        finally:
            graph = _call_driver(driver.cuStreamEndCapture, self.stream)
        self._resources.callback(driver.cuGraphDestroy, graph)
        self._executable = _call_driver(driver.cuGraphInstantiate, graph, 0)
        self._resources.callback(driver.cuGraphExecDestroy, self._executable)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self._gpu.activate_context()
        outputs: dict[str, list[Array]] = {name: [] for name in self.outputs}
        for item in zip(*(inputs[name] for name in self.inputs), strict=True):
            for buffer, values in zip(self.inputs.values(), item, strict=True):
                np.copyto(buffer.host_array, values)
            _call_driver(driver.cuGraphLaunch, self._executable, self.stream)
            _call_driver(driver.cuStreamSynchronize, self.stream)
            for name, buffer in self.outputs.items():
                outputs[name].append(buffer.host_array.copy())
        return {name: np.concatenate(parts) for name, parts in outputs.items()}

    def close(self) -> None:
        self._gpu.activate_context()
        self._resources.close()
