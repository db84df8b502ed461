"""A TensorRT engine replayed as a CUDA graph, without torch."""

from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import EngineError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.tensorrt_engine import (
    SCRATCH_OUTPUT_PREFIX,
    get_or_build_engine,
    load_tensorrt,
)
from dinodepth_ros.inference.cuda_graph import CudaDevice, CudaGraphRunner


class TensorRtBackend(CudaGraphRunner):
    @staticmethod
    def check_availability() -> None:
        CudaDevice()
        load_tensorrt()

    def __init__(self, cache: ArtifactCache, variant: str) -> None:
        gpu = CudaDevice()
        self._load_engine(path := get_or_build_engine(cache, variant, gpu.name))
        if self._context is None:  # as after an update of CUDA
            self._load_engine(path := get_or_build_engine(cache, variant, gpu.name, rebuild=True))
        engine, context = self._engine, self._context
        trt, trt_logger = load_tensorrt()
        if engine is None or context is None:
            raise EngineError(f"TensorRT cannot load {path}: {trt_logger.last_error}")

        inputs: dict[str, Any] = {}
        outputs: dict[str, Any] = {}
        scratch: dict[str, Any] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            side = (
                inputs
                if is_input
                else scratch
                if name.startswith(SCRATCH_OUTPUT_PREFIX)
                else outputs
            )
            dtype = trt.nptype(engine.get_tensor_dtype(name))
            side[name] = tuple(engine.get_tensor_shape(name)), dtype
        super().__init__(gpu, inputs, outputs)
        for name, buffer in (self.inputs | self.outputs).items():
            context.set_tensor_address(name, buffer.device_address)
        for name, layout in scratch.items():
            context.set_tensor_address(name, self.allocate_device_memory(*layout))

        def enqueue() -> None:
            if not context.execute_async_v3(int(self.stream)):
                raise EngineError(f"TensorRT cannot run {path}: {trt_logger.last_error}")

        self.capture_graph(enqueue)

    def close(self) -> None:
        super().close()
        del self._context, self._engine, self._runtime

    def _load_engine(self, path: Path) -> None:
        trt, trt_logger = load_tensorrt()
        self._context = self._engine = None  # before the runtime that made them
        self._runtime = trt.Runtime(trt_logger)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context = self._engine.create_execution_context() if self._engine else None
