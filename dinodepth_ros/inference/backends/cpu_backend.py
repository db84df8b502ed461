"""ONNX Runtime on the CPU."""

import os
from collections.abc import Mapping

import numpy as np
import onnxruntime

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.models.artifact_paths import Precision
from dinodepth_ros.models.spec import IMAGE_INPUT

MAX_THREADS = 8  # more give little speedup on a network this small


class CpuBackend:
    @staticmethod
    def check_availability() -> None:
        """Importing this module is the check."""

    def __init__(self, cache: ArtifactCache, variant: Precision) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        # Otherwise idle workers spin between frames and take the cores from the tracker.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = cache.get_or_export_graph(variant)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        results = [
            self._session.run(None, {IMAGE_INPUT: image[None]}) for image in inputs[IMAGE_INPUT]
        ]
        return dict(zip(self._names, map(np.concatenate, zip(*results, strict=True)), strict=True))

    def close(self) -> None:
        del self._session
