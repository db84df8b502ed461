"""torch's kernels replayed as a CUDA graph, for GPUs without TensorRT."""

import numpy as np

from dinodepth_ros.core.errors import BackendUnavailableError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.cuda_graph import CudaDevice, CudaGraphRunner
from dinodepth_ros.inference.jobs import run_job
from dinodepth_ros.models.artifact_paths import needs_sdt_preparation
from dinodepth_ros.models.model import ExportedSource, OnnxSource
from dinodepth_ros.models.spec import IMAGE_INPUT


class TorchBackend(CudaGraphRunner):
    @staticmethod
    def check_availability() -> None:
        CudaDevice()  # first, so that a machine without one does not pay for importing torch
        import torch

        if not torch.cuda.is_available():
            raise BackendUnavailableError(f"torch {torch.__version__} cannot use CUDA")

    def __init__(self, cache: ArtifactCache, variant: str) -> None:
        if isinstance(cache.model.source, OnnxSource | ExportedSource):
            raise BackendUnavailableError("torch does not run ONNX graphs")
        import torch

        from dinodepth_ros.models.architectures.depth_networks import MixedPrecisionWrapper
        from dinodepth_ros.models.architectures.loading import load_network

        gpu, outputs = CudaDevice(), cache.load_reference()
        image = outputs.pop(IMAGE_INPUT)
        if needs_sdt_preparation(cache.model):
            job = "dinodepth_ros.tools.export.sdt_preparation:prepare_sdt_model"
            run_job(job, (cache.model,), cache.on_progress)
        network = load_network(cache.model, cache.size_px)
        self._network = (MixedPrecisionWrapper(network) if variant == "fp16" else network).cuda()
        torch.cuda.synchronize()

        layout = {name: (output.shape, np.float32) for name, output in outputs.items()}
        super().__init__(gpu, {IMAGE_INPUT: (image.shape, np.uint8)}, layout)
        source = torch.as_tensor(self.inputs[IMAGE_INPUT], device="cuda")
        targets = [torch.as_tensor(buffer, device="cuda") for buffer in self.outputs.values()]

        def enqueue() -> None:
            for target, result in zip(targets, self._network(source), strict=True):
                target.copy_(result)

        # The graph keeps the addresses of its intermediate tensors, so no one else may reuse them.
        self._pool = torch.cuda.MemPool()
        stream = torch.cuda.ExternalStream(int(self.stream))
        with torch.cuda.stream(stream), torch.cuda.use_mem_pool(self._pool):
            self.capture_graph(enqueue)
