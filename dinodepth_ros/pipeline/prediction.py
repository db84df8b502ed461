"""Inference requests, and their predictions, which are computed in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.tiling import TileLayout
from dinodepth_ros.models.spec import IMAGE_INPUT


@dataclass(frozen=True, eq=False)
class InferenceRequest:
    """One frame's network input. It may be passed to another thread, or dropped."""

    stamp_ns: int
    camera_index: int
    inputs: dict[str, Array]
    tiles: TileLayout | None  # None while the camera is uncalibrated


@dataclass(frozen=True)
class Prediction:
    request: InferenceRequest
    outputs: dict[str, Array]


@profile_stage("network")
def run_network(
    run: Callable[[dict[str, Array]], dict[str, Array]], requests: Sequence[InferenceRequest]
) -> list[Prediction]:
    """Call `run` once for all the tiles of each input size."""
    predictions = []
    for shape in dict.fromkeys(request.inputs[IMAGE_INPUT].shape[1:] for request in requests):
        batch = [request for request in requests if request.inputs[IMAGE_INPUT].shape[1:] == shape]
        outputs, start = (
            run({IMAGE_INPUT: np.concatenate([request.inputs[IMAGE_INPUT] for request in batch])}),
            0,
        )
        for request in batch:
            rows = slice(start, start := start + len(request.inputs[IMAGE_INPUT]))
            predictions.append(Prediction(request, {name: v[rows] for name, v in outputs.items()}))
    return predictions
