"""Looks up the robot's odometry and one camera's extrinsics, in TF, messages and the settings."""

from difflib import get_close_matches

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import Frame, OdometrySample, Transform, normalize_frame_id
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import IDENTITY
from dinodepth_ros.geometry.tiling import DEFAULT_UP_VECTOR
from dinodepth_ros.geometry.transform_buffer import TransformBuffer
from dinodepth_ros.pipeline.odometry_buffer import OdometryBuffer
from dinodepth_ros.pipeline.optical_frame import MIN_AXIS_COSINE, OpticalFrameResolver

DEFAULT_BASE_FRAME = "base_link"


class RobotTransforms:
    def __init__(self, settings: Settings) -> None:
        self._tf = TransformBuffer()
        self.odometry = OdometryBuffer(settings, self._tf)
        self.optical = OpticalFrameResolver(self._tf)
        self._camera_frames = [DEFAULT_BASE_FRAME]  # of the last image, then of its calibration
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = self.odometry.settings = settings
        self._configured_extrinsics = settings.parse_extrinsics()
        self.optical.invalidate_frame(self._camera_frames[0])

    @property
    def base_frame(self) -> str:
        configured = normalize_frame_id(self._settings.base_frame)
        return configured or self.odometry.child_frame or DEFAULT_BASE_FRAME

    def add_event(self, event: Frame | OdometrySample | Transform) -> None:
        if isinstance(event, OdometrySample):
            self.odometry.add_sample(event)
        elif isinstance(event, Frame):
            self._camera_frames = list(filter(None, (event.optical_frame, event.calibration_frame)))
            self.odometry.search_tf([*self._camera_frames, self.base_frame])
            self.odometry.record_image_stamp(event.stamp_ns)
        else:
            link, pose = (event.parent_frame, event.child_frame), event.parent_from_child
            is_odometry = self._settings.is_odom_frame(event.parent_frame)
            self._tf.add_transform(*link, pose, event.stamp_ns, may_be_static=not is_odometry)
            if is_odometry:
                self.odometry.search_tf([*self._camera_frames, self.base_frame])
                self.odometry.record_transform(event)
            elif event.stamp_ns is None and event.child_frame in self._camera_frames:
                self.optical.invalidate_frame(self._camera_frames[0])

    def lookup_odometry(self, stamp_ns: int) -> Pose | Status:
        """Return odom_from_base."""
        odom_from_child = self.odometry.lookup_pose(stamp_ns)
        if isinstance(odom_from_child, Status):
            return odom_from_child
        child_frame = self.odometry.child_frame or self.base_frame
        child_from_base = self._tf.lookup_transform(child_frame, self.base_frame, stamp_ns)
        if child_from_base is None:
            reason = f"TF from {child_frame} to {self.base_frame}: publish it, or set base_frame"
            return Status(StatusCode.NO_TRANSFORM, reason, is_setup_error=True)
        return np.asarray(odom_from_child @ child_from_base)

    def lookup_base_transform(self, frame_id: str, stamp_ns: int) -> Pose | None:
        return self._tf.lookup_transform(self.base_frame, frame_id, stamp_ns)

    def lookup_extrinsics(self, optical_frame: str, stamp_ns: int) -> Pose | None:
        """Return base_from_camera. The `mount` setting overrides TF."""
        if self._configured_extrinsics is not None:
            return self._configured_extrinsics
        return self.lookup_base_transform(optical_frame, stamp_ns)

    def resolve_optical_frame(self, image_frame: str, stamp_ns: int) -> str:
        frame_ids, up = [image_frame, *self._camera_frames[1:]], self._lookup_base_up_vector()
        return self.optical.resolve_frame(
            frame_ids, self.base_frame, stamp_ns, self._configured_extrinsics, up
        )

    def compute_up_vector(self, base_from_camera: Pose) -> Array:
        """Return the base's z axis in the optical frame.

        If the base is a tilted IMU or the camera itself, the image is assumed to be upright.
        """
        is_tilted = self._lookup_base_up_vector()[2] < MIN_AXIS_COSINE
        is_camera = np.allclose(base_from_camera[:3, :3], np.eye(3))
        return DEFAULT_UP_VECTOR if is_tilted or is_camera else base_from_camera[2, :3]

    def diagnose_missing_extrinsics(self, optical_frame: str, stamp_ns: int) -> Status:
        needs_odometry = not (
            self._settings.has_motion_independent_scale or self._settings.uses_pose_network_scale
        )
        if self.odometry.newest_ns is None and needs_odometry:
            status = self.lookup_odometry(stamp_ns)  # odometry would name the base frame
            assert isinstance(status, Status)
            return status
        link = f"TF from {self.base_frame} to {optical_frame}"
        ancestors = self._tf.get_ancestor_frames(optical_frame)
        if ancestors[-1] == self._tf.get_ancestor_frames(self.base_frame)[-1]:
            dynamic = [name for name in ancestors if self._tf.get_latest_stamp_ns(name) is not None]
            reason = f"{link} at the image's time: check what publishes {', '.join(dynamic)}"
        else:
            parents = self._tf.get_parent_frames()
            similar = get_close_matches(optical_frame, {*parents, *parents.values()}, 5, 0)
            reason = (
                f"{link}: publish it, or set mount (TF has {', '.join(similar) or 'no frames'})"
            )
        return Status(StatusCode.NO_TRANSFORM, reason, is_setup_error=True)

    def _lookup_base_up_vector(self) -> Array:
        """Return the odometry frame's z axis in the base frame; without odometry, the base's."""
        pose = self.lookup_odometry(self.odometry.newest_ns or 0)
        return (IDENTITY if isinstance(pose, Status) else pose)[2, :3]
