"""The benchmark's parts, on the same rendered drive."""

import os
import platform
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import format_size
from dinodepth_ros.tools.bench.endurance import measure_endurance
from dinodepth_ros.tools.bench.rig import measure_rig
from dinodepth_ros.tools.bench.stages import (
    WARM_UP_FRAMES,
    measure_pipeline,
    measure_single_core_ms,
)

RATE_HZ, RENDERED_FRAMES = 30, 40
FULL_HD_PX = (1920, 1080)
LIVE_FRAMES_PER_FRAME = 4


@dataclass
class BenchmarkSuite:
    settings: Settings
    size_px: Size
    frame_count: int
    endurance_frame_count: int

    def __post_init__(self) -> None:
        topics = "image_topics", "odom_topic", "range_topic"
        if any(getattr(self.settings, name) != getattr(Settings, name) for name in topics):
            raise DinoDepthError("the benchmark's drive uses the default topics; do not set others")

    def get_machine_info(self) -> dict[str, Any]:
        cores = len(os.sched_getaffinity(0))
        return {
            "processor": platform.machine(),
            "cores": cores,
            "model": self.settings.model,
        }

    def run_pipeline_benchmark(self) -> dict[str, Any]:
        return self._pipeline_results

    def run_baseline_benchmark(self) -> dict[str, Any]:
        from dinodepth_ros.tools.bench.baseline import (
            PATCH_PX,
            compute_default_input_size,
            measure_baseline_ms,
        )

        on_gpu = not self._pipeline_results["backend"].startswith("cpu")
        width, height = open_model(self.settings.model).spec.compute_input_size(self.size_px)
        our_input_px = width // PATCH_PX * PATCH_PX, height // PATCH_PX * PATCH_PX
        image, results = next(iter(self._recording.images.values())), {}
        for name, input_px in (
            ("as_shipped", compute_default_input_size(self.size_px)),
            ("at_our_size", our_input_px),
        ):
            frame_ms = measure_baseline_ms(image, input_px, on_gpu=on_gpu)
            results[name] = {
                "network_input": format_size(input_px),
                "frame_ms": frame_ms,
                "our_speed_up": frame_ms / self._pipeline_results["frame_ms"],
            }
        return results

    def run_one_core_benchmark(self) -> dict[str, Any]:
        recordings = {self.size_px: self._recording} | {
            FULL_HD_PX: self._render_recording(FULL_HD_PX)
        }
        return {
            f"all_but_network_{format_size(size_px)}_ms": measure_single_core_ms(
                self.settings, recording, self.frame_count
            )
            for size_px, recording in recordings.items()
        }

    def run_endurance_benchmark(self) -> dict[str, Any]:
        return measure_endurance(self.settings, self._recording, self.endurance_frame_count)

    def run_rig_benchmark(self) -> dict[str, Any]:
        return measure_rig(self.settings, self.size_px, self.frame_count)

    def run_live_benchmark(self) -> dict[str, Any]:
        from dinodepth_ros.tools.bench.node import measure_node

        return measure_node(
            self.settings, self._recording, LIVE_FRAMES_PER_FRAME * self.frame_count
        )

    @cached_property
    def _recording(self) -> SimulatedRecording:
        return self._render_recording(self.size_px)

    @cached_property
    def _pipeline_results(self) -> dict[str, Any]:
        return measure_pipeline(self.settings, self._recording, self.frame_count)

    def _render_recording(self, size_px: Size) -> SimulatedRecording:
        frame_count = min(RENDERED_FRAMES, self.frame_count + WARM_UP_FRAMES)
        return SimulatedRecording(
            SimulatedDrive(size_px=size_px),
            frame_count=frame_count,
            rate_hz=RATE_HZ,
            with_ground_truth=False,
        )
