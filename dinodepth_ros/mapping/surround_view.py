"""A rig's latest results, motion-compensated into the base frame at one stamp."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import Transform
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.geometry.se3 import make_pose
from dinodepth_ros.geometry.transform_buffer import CLOCK_RESET_NS
from dinodepth_ros.mapping.obstacles import ObstacleScan
from dinodepth_ros.mapping.panorama import build_range_panorama, merge_scans
from dinodepth_ros.odometry.rig_odometry import RigOdometry

MAX_AGE_NS, MIN_PERIOD_NS = 350_000_000, 90_000_000
SAMPLE_SPACING_RAD = np.radians(0.7)  # below the panorama's cell size


@dataclass(frozen=True)
class _CameraView:
    result: DepthResult
    scan: ObstacleScan | None
    compensation: Pose  # the base at the view's stamp from the base at the result's

    @property
    def base_from_camera(self) -> Pose:
        return np.asarray(self.compensation @ self.result.frame.extrinsics)


@dataclass(frozen=True)
class SurroundView:
    stamp_ns: int
    center: Transform  # the panorama's frame: the base's axes, at the cameras' centroid
    views: list[_CameraView]

    def build_cloud(self) -> Array:
        clouds = []
        for view in self.views:
            assert view.result.cloud is not None
            clouds.append(cloud := view.result.cloud.copy())
            xyz, pose = cloud.view(np.float32).reshape(-1, 4)[:, :3], view.base_from_camera
            xyz[:] = xyz @ pose[:3, :3].T.astype(np.float32) + pose[:3, 3].astype(np.float32)
        return np.concatenate(clouds)

    def build_panorama(self) -> Array:
        return build_range_panorama(self._sample_ranges())

    def build_scan(self) -> ObstacleScan | None:
        scans = [
            (v.scan, v.compensation @ v.scan.base_from_horizontal) for v in self.views if v.scan
        ]
        return merge_scans(scans) if scans else None

    def _sample_ranges(self) -> Iterator[tuple[Array, Array]]:
        """Yield each camera's (N, 3) points in the panorama's frame, and their (N,) ranges."""
        for view in self.views:
            depth_m, rectifier = view.result.full_depth_m, view.result.frame.rectifier
            assert depth_m is not None
            assert rectifier is not None
            stride = max(
                1, int(SAMPLE_SPACING_RAD * rectifier.full_fov_map.camera_model.focal_px[0])
            )
            depth_m = depth_m[::stride, ::stride]
            rays = get_unit_depth_rays(rectifier.full_fov_map.camera_model)[::stride, ::stride]
            is_finite, is_known = np.isfinite(depth_m), ~np.isnan(depth_m).ravel()
            # For an infinite depth, only the direction matters.
            points_m = rays * np.where(is_finite, depth_m, np.float32(1e4))[..., None]
            origin = self.center.parent_from_child[:3] * (0, 0, 0, 1)
            points_m = cv2.transform(points_m, view.base_from_camera[:3] - origin).reshape(-1, 3)
            range_m = np.sqrt(np.einsum("ij,ij->i", points_m, points_m))
            range_m = np.where(is_finite.ravel(), range_m, depth_m.ravel())
            yield points_m[is_known], range_m[is_known]


class SurroundViewFusion:
    def __init__(self, rig_odometry: RigOdometry) -> None:
        self.late_cameras: set[int] = set()  # whose results arrive too late to be fused
        self._rig_odometry = rig_odometry
        # By camera index:
        self._latest: dict[int, tuple[DepthResult, ObstacleScan | None]] = {}
        self._positions_m: dict[int, Array] = {}
        self._updated: set[int] = set()  # since the last view
        self._center: Transform | None = None
        self._view_ns = -MAX_AGE_NS

    def add_result(self, result: DepthResult, scan: ObstacleScan | None) -> None:
        index, extrinsics = result.frame.camera_index, result.frame.base_from_camera
        self._latest.pop(index, None)
        self.late_cameras.discard(index)
        if MAX_AGE_NS <= self._view_ns - result.stamp_ns <= CLOCK_RESET_NS:
            self.late_cameras.add(index)
            return
        if not isinstance(extrinsics, Status) and index not in self._positions_m:
            self._positions_m[index], self._center = extrinsics[:3, 3], None
        if not isinstance(result.metric_depth, Status):
            self._latest[index] = result, scan
            self._updated.add(index)

    def pop_view(self) -> SurroundView | None:
        """Return a view once all cameras are updated, or some are and MIN_PERIOD_NS has passed."""
        updated = [self._latest[index][0].frame for index in self._updated & self._latest.keys()]
        if not updated:
            return None
        newest = max(updated, key=lambda frame: frame.stamp_ns)
        stamp_ns = newest.stamp_ns
        self._latest = {
            index: (result, scan)
            for index, (result, scan) in self._latest.items()
            if abs(stamp_ns - result.stamp_ns) <= MAX_AGE_NS
        }
        elapsed_ns, is_complete = stamp_ns - self._view_ns, self._latest.keys() <= self._updated
        if -MAX_AGE_NS < elapsed_ns <= 0 or (0 < elapsed_ns < MIN_PERIOD_NS and not is_complete):
            return None
        self._view_ns, self._updated = stamp_ns, set()
        if self._center is None or self._center.parent_frame != newest.base_frame:
            pose = make_pose(np.eye(3), np.mean(list(self._positions_m.values()), axis=0))
            self._center = Transform(None, newest.base_frame, f"{newest.base_frame}_rig", pose)
        views = []
        for result, scan in self._latest.values():
            compensation = self._rig_odometry.lookup_relative_pose(stamp_ns, result.stamp_ns)
            if compensation is not None:
                views.append(_CameraView(result, scan, compensation))
        return SurroundView(stamp_ns, self._center, views)
