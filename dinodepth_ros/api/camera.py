"""The node's pipeline for one camera, fed with arrays."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from dinodepth_ros.api.arguments import (
    parse_calibration,
    parse_keyword_settings,
    parse_pose,
    parse_rgb,
    parse_stamp_ns,
)
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import Frame, OdometrySample
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.pipeline.prediction import run_network

SETTINGS = "model", "backend", "mount", "camera_height", "min_range", "max_range", "depth_pixels"
_CAMERA_FRAME, _BASE_FRAME = "camera_optical_frame", "base_link"
# The pipeline's reasons for these codes name topics, which the API lacks.
_ODOMETRY_CODES = StatusCode.NO_ODOMETRY, StatusCode.ODOMETRY_NOT_SYNCHRONIZED
_NO_POSE = "a pose at the picture's time: give one with it, or a second apart at most around it"


@dataclass(frozen=True, eq=False)
class Depth:
    """One image's result. While there is a `reason`, the last four fields are None."""

    stamp_s: float
    reason: str  # why there is no metric depth; empty if there is
    rgb: Array = field(repr=False)  # (H, W, 3), rectified and perhaps shrunk
    intrinsics_px: Array = field(repr=False)  # (3, 3) of `rgb`, `depth_m` and `sigma`
    depth_m: Array | None = field(default=None, repr=False)  # (H, W) Z, with REP 117's values
    sigma: Array | None = field(default=None, repr=False)  # (H, W) expected relative error
    points_m: Array | None = field(default=None, repr=False)  # (N, 3) x right, y down, z forward
    point_colors: Array | None = field(default=None, repr=False)  # (N, 3) RGB


class DepthCamera:
    """Turns one calibrated camera's images and poses into depth in meters.

    `calibration` is a YAML file, or a 3x3 matrix with its `distortion`, `distortion_model` and the
    `size_px` (width, height) that it was made at. The `settings` are those in SETTINGS.
    """

    def __init__(
        self,
        calibration: str | os.PathLike[str] | ArrayLike,
        *,
        distortion: ArrayLike = (),
        distortion_model: str = "plumb_bob",
        size_px: Size = (0, 0),
        **settings: Any,
    ) -> None:
        parsed = parse_keyword_settings(settings, SETTINGS)
        if parsed.camera_height and not parsed.mount:
            raise DinoDepthError("camera_height needs mount, which gives the camera's tilt")
        self._calibration = parse_calibration(calibration, distortion, distortion_model, size_px)
        self._network = InferenceSession(open_model(parsed.model), parsed.backend)
        self._pipeline = Pipeline(parsed, self._network.model.spec)
        self._pose_frame = _BASE_FRAME if parsed.mount else _CAMERA_FRAME
        self._newest_ns: dict[str, int] = {}  # of images, and of poses
        self._stamps_s: dict[int, float] = {}  # as they were given, of the images under way
        self._threads = ThreadpoolController()

    def push(
        self, stamp_s: float, rgb: ArrayLike | None = None, pose: ArrayLike | None = None
    ) -> list[Depth]:
        """Take an image, a pose or both, and return the images that are now finished, in order.

        `pose` is 4x4 world_from_camera (x right, y down, z forward), or with `mount` the robot's
        world_from_base (x forward, z up). A DinoDepthError about the arguments changes nothing.
        """
        stamp_ns = parse_stamp_ns(stamp_s)
        events: dict[str, OdometrySample | Frame] = {}
        if pose is not None:
            events["pose"] = OdometrySample(stamp_ns, self._pose_frame, parse_pose(pose))
        if rgb is not None:
            image = parse_rgb(rgb)
            camera_model = self._calibration.create_camera_model(
                get_image_size(image), rectified=False
            )
            self._network.model.spec.compute_input_size(camera_model.size_px)  # which it may refuse
            events["image"] = Frame(stamp_ns, _CAMERA_FRAME, image, camera_model)
        if not events:
            raise DinoDepthError("push needs an image or a pose, and both are None")
        for event_type in events.keys() & self._newest_ns.keys():
            if stamp_ns <= self._newest_ns[event_type]:
                raise DinoDepthError(
                    f"stamp_s is {stamp_s}, not after the last {event_type}'s: keep to the "
                    "order of time, and make a new DepthCamera for another recording"
                )
        self._newest_ns |= dict.fromkeys(events, stamp_ns)
        if rgb is not None:
            self._stamps_s[stamp_ns] = float(stamp_s)
        with self._threads.limit(limits=1, user_api="blas"):  # as core.process, but temporarily
            for event in events.values():
                self._pipeline.add_event(event)
            return self._process_ready_frames()

    def flush(self) -> list[Depth]:
        """Return the images that still wait for a later pose, as at the end of a recording."""
        self._pipeline.synchronizer.flush()
        return self._process_ready_frames()

    def close(self) -> None:
        """Free the network's memory."""
        self._network.close()

    def __enter__(self) -> "DepthCamera":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process_ready_frames(self) -> list[Depth]:
        depths = []
        while frames := self._pipeline.pop_frames():
            requests = self._pipeline.process_frames(frames).requests
            for result in self._pipeline.complete_frames(run_network(self._network.run, requests)):
                depths.append(_build_depth(result, self._stamps_s.pop(result.stamp_ns)))
        return depths


def _build_depth(result: DepthResult, stamp_s: float) -> Depth:
    assert result.frame.rectifier is not None
    rgb, matrix = result.frame.rgb.copy(), result.frame.rectifier.pinhole_model.matrix
    if isinstance(result.metric_depth, Status):
        status = result.metric_depth
        reason = _NO_POSE if status.code in _ODOMETRY_CODES else status.reason
        return Depth(stamp_s, f"waiting for {reason}", rgb, matrix)
    assert result.cloud is not None
    points_m = np.column_stack([result.cloud[axis] for axis in "xyz"])
    colors = (result.cloud["rgb"][:, None] >> [16, 8, 0]).astype(np.uint8)
    return Depth(stamp_s, "", rgb, matrix, result.depth_m, result.sigma, points_m, colors)
