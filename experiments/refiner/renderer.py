"""Launches the ray caster on torch tensors, on a CPU or on CUDA."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from . import layout
from .raycasting import KERNELS
from .vectors import Array, compile_function

BLOCK_SIZE = 128
Kernel = Callable[..., None]


def import_cuda() -> Any:
    """Return `numba.cuda`. numba-cuda 0.30 refers to `row_stack`, which NumPy 2.5 removed."""
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
    return importlib.import_module("numba.cuda")


@cache
def build_cpu_kernel(function: Kernel) -> Kernel:
    def run_threads(
        count: int, objects: Array, cameras: Array, tiles: Array, radiance: Array, geometry: Array
    ) -> None:
        for thread in range(count):
            function(thread, objects, cameras, tiles, radiance, geometry)

    return compile_function(run_threads)


@cache
def build_cuda_kernel(function: Kernel) -> Any:
    cuda = import_cuda()

    def run_thread(
        count: int, objects: Array, cameras: Array, tiles: Array, radiance: Array, geometry: Array
    ) -> None:
        thread = cuda.grid(1)
        if thread < count:
            function(thread, objects, cameras, tiles, radiance, geometry)

    return cuda.jit(fastmath=True)(run_thread)


class Renderer:
    """Renders `objects` from `cameras` into `radiance` and `geometry`, all preallocated.

    On CUDA the kernels run asynchronously on the default stream, which is also torch's.
    """

    def __init__(self, batch_size: int, height: int, width: int, device: torch.device) -> None:
        if height % layout.TILE_HEIGHT or width % layout.TILE_WIDTH:
            raise ValueError(
                f"height must be a multiple of {layout.TILE_HEIGHT} and width of "
                f"{layout.TILE_WIDTH}, got {height} and {width}"
            )

        def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros(batch_size, *shape, dtype=dtype, device=device)

        self.objects = allocate(layout.OBJECT_COUNT, layout.OBJECT_SIZE)
        self.cameras = allocate(layout.VIEW_COUNT, layout.CAMERA_SIZE)
        self.radiance = allocate(layout.VIEW_COUNT, 3, height, width)
        self.geometry = allocate(layout.GEOMETRY_SIZE, height // 2, width // 2)
        grid = height // layout.TILE_HEIGHT, width // layout.TILE_WIDTH
        tiles = allocate(layout.VIEW_COUNT, *grid, 1 + layout.OBJECT_COUNT, dtype=torch.int32)
        self._tensors = self.objects, self.cameras, tiles, self.radiance, self.geometry
        outputs = tiles[..., 0], self.radiance[:, :, 0], self.geometry[:, 0]
        self._thread_counts = [output.numel() for output in outputs]
        self._launch = self._bind_cuda() if device.type == "cuda" else self._bind_cpu()

    def render_batch(self) -> None:
        for function, thread_count in zip(KERNELS, self._thread_counts, strict=True):
            self._launch(function, thread_count)

    def _bind_cpu(self) -> Callable[[Kernel, int], None]:
        arrays = [tensor.numpy() for tensor in self._tensors]
        return lambda function, count: build_cpu_kernel(function)(count, *arrays)

    def _bind_cuda(self) -> Callable[[Kernel, int], None]:
        cuda = import_cuda()
        arrays = [cuda.as_cuda_array(tensor, sync=False) for tensor in self._tensors]

        def launch_kernel(function: Kernel, count: int) -> None:
            build_cuda_kernel(function)[-(-count // BLOCK_SIZE), BLOCK_SIZE](count, *arrays)

        return launch_kernel
