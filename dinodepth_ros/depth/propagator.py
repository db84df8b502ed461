"""Temporal propagation (`carry_forward`): warps the latest depth into frames that get none."""

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.types import TrackedFrame
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.parameters import PROPAGATION
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.depth.warp import DepthWarper
from dinodepth_ros.geometry.se3 import invert_pose


class DepthPropagator:
    def __init__(self) -> None:
        self._source: DepthResult | None = None
        self._warp: DepthWarper | None = None  # of `_source`, built on first use
        self._untracked_ns = -1  # the last frame without a pose
        self._output_ns = -1  # the newest frame with a result

    def add_result(self, result: DepthResult) -> bool:
        """Take the network's result, and return whether it is newer than all earlier outputs."""
        self._source = result if result.stamp_ns > self._untracked_ns else None
        self._warp = None
        is_newest = result.stamp_ns > self._output_ns
        self._output_ns = max(self._output_ns, result.stamp_ns)
        return is_newest

    def mark_untracked(self, stamp_ns: int) -> None:
        """No depth is propagated across this frame."""
        self._source, self._untracked_ns = None, stamp_ns

    @profile_stage("carry")
    def propagate_depth(self, frame: TrackedFrame) -> MetricDepth | None:
        if self._source is None:
            return None
        source, source_depth = self._source.frame, self._source.metric_depth
        world_from_source, world_from_camera = source.world_from_camera, frame.world_from_camera
        age_s = (frame.stamp_ns - source.stamp_ns) / 1e9
        if (
            not isinstance(source_depth, MetricDepth)
            or world_from_source is None
            or world_from_camera is None
            or source.rectifier is None
            or source.rectifier is not frame.rectifier
            or not 0 < age_s <= PROPAGATION.max_age_s
        ):
            return None
        self._warp = self._warp or DepthWarper(source_depth, source.full_image, source.rectifier)
        camera_from_source = invert_pose(world_from_camera) @ world_from_source
        depth = self._warp.warp_depth(frame.full_image, camera_from_source, age_s)
        if depth is None:  # the network's own results are then published, late but complete
            self._source = None
        else:
            self._output_ns = frame.stamp_ns
        return depth
