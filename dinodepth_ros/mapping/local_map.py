"""One camera's obstacles, in a static horizontal frame at the camera."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import Transform
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.geometry.se3 import invert_pose, transform_points
from dinodepth_ros.mapping.obstacles import ObstacleDetector, ObstacleScan

MAX_ORIGIN_OFFSET_M = 0.02  # between the camera and the scan frame's origin


@dataclass(frozen=True)
class FrameResult:
    depth: DepthResult
    scan: ObstacleScan | Status | None = None  # None without metric depth, or if none was requested
    scan_frame: Transform | None = None  # static, so that a costmap never waits for it


class LocalMap:
    def __init__(self) -> None:
        self._detector = ObstacleDetector()
        self._scan_frame: Transform | None = None
        self._stamp_ns = -1

    @profile_stage("obstacles")
    def integrate_depth(self, result: DepthResult, settings: Settings) -> FrameResult:
        frame, depth = result.frame, result.metric_depth
        if frame.stamp_ns < self._stamp_ns:  # the clock jumped backward
            self._detector = ObstacleDetector()
        self._stamp_ns = frame.stamp_ns
        if isinstance(depth, Status) or frame.rectifier is None:
            return FrameResult(result)
        # If detection raises, its possibly corrupt state is discarded.
        detector, self._detector = self._detector, ObstacleDetector()
        scan = detector.detect_obstacles(
            depth, frame.rgb, frame.rectifier, frame.extrinsics, frame.world_from_camera, settings
        )
        self._detector = detector
        if isinstance(scan, Status):
            return FrameResult(result, scan)
        pose, link = scan.base_from_horizontal, (frame.base_frame, f"{frame.optical_frame}_level")
        static = self._scan_frame
        if (
            static is None
            or (static.parent_frame, static.child_frame) != link
            or np.linalg.norm(static.parent_from_child[:3, 3] - pose[:3, 3]) > MAX_ORIGIN_OFFSET_M
        ):
            static = self._scan_frame = Transform(None, *link, pose)
        pan = invert_pose(static.parent_from_child) @ pose  # of a camera on a joint
        scan = replace(
            scan,
            base_from_horizontal=static.parent_from_child,
            points_m=transform_points(pan, scan.points_m),
            azimuths_rad=scan.azimuths_rad + math.atan2(pan[1, 0], pan[0, 0]),
        )
        return FrameResult(result, scan, static)
