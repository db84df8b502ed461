"""What the existing Python depth nodes do for a frame, with Depth Anything V2 Small."""

import os
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.models.architectures.vit import IMAGENET_MEAN, IMAGENET_STD
from dinodepth_ros.ros.encoding import MessageBuilder

PATCH_PX, DEFAULT_SIDE_PX = 14, 518
MIN_DURATION_S, MIN_RUN_COUNT = 2.0, 5


def compute_default_input_size(camera_px: Size) -> Size:
    """Its shorter side is 518 pixels."""
    width, height = (side * DEFAULT_SIDE_PX / min(camera_px) for side in camera_px)
    return round(width / PATCH_PX) * PATCH_PX, round(height / PATCH_PX) * PATCH_PX


def measure_baseline_ms(rgb: Array, input_px: Size, *, on_gpu: bool) -> float:
    """Return a frame's milliseconds: in FP32 on the CPU, or as an FP16 CUDA graph."""
    # The default configuration is V2 Small's, and random weights take as long as trained ones.
    model: Any = DepthAnythingForDepthEstimation(DepthAnythingConfig())
    model.eval().requires_grad_(False)
    run_network = (
        _capture_cuda_graph(model, input_px) if on_gpu else lambda x: model(x).predicted_depth
    )
    builder = MessageBuilder(create_rosbags_message)
    mean, std = np.float32(255) * np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)

    def process_frame() -> None:
        pixels = (cv2.resize(rgb, input_px, interpolation=cv2.INTER_CUBIC) - mean) / std
        depth = run_network(torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous())
        builder.build_image(
            builder.build_header(0, "camera"),
            cv2.resize(depth[0].numpy(), get_image_size(rgb)),
            "32FC1",
        )

    with threadpool_limits(len(os.sched_getaffinity(0)), "blas"):  # undo `tune_process`
        process_frame()
        start_s, run_count = time.perf_counter(), 0
        while run_count < MIN_RUN_COUNT or time.perf_counter() - start_s < MIN_DURATION_S:
            process_frame()
            run_count += 1
    return (time.perf_counter() - start_s) / run_count * 1e3


def _capture_cuda_graph(model: Any, input_px: Size) -> Callable[[torch.Tensor], torch.Tensor]:
    if not torch.cuda.is_available():
        raise ImportError("a CUDA build of torch is needed to match the GPU")
    model, graph = model.cuda().half(), torch.cuda.CUDAGraph()
    source = torch.zeros(1, 3, input_px[1], input_px[0], device="cuda", dtype=torch.float16)
    model(source)
    with torch.cuda.graph(graph):
        target: torch.Tensor = model(source).predicted_depth.float()

    def replay_graph(pixels: torch.Tensor) -> torch.Tensor:
        source.copy_(pixels)
        graph.replay()
        return target.cpu()

    return replay_graph
