"""What follows from a rig's extrinsics: each camera's height, and a stereo pair's TF frames."""

from dataclasses import replace

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame, Transform
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import IDENTITY, invert_pose
from dinodepth_ros.pipeline.transforms import RobotTransforms


class RigExtrinsics:
    def __init__(self, settings: Settings) -> None:
        self._camera_names = settings.camera_names
        self._base_frame = ""
        # By camera index:
        self.added_transforms: dict[int, Transform] = {}  # which TF lacks
        self._frame_ids: dict[int, str] = {}  # from the driver
        self._pair_from_camera: dict[int, Pose | None] = {}  # from the calibration
        self._z_m: dict[int, float] = {}  # in the base frame

    @property
    def warnings(self) -> list[str]:
        ids = {i: name for i, name in self._frame_ids.items() if i not in self.added_transforms}
        return [
            f"{self._camera_names[index]} has the frame {frame_id}, as another camera has: give "
            "each its own"
            for index, frame_id in ids.items()
            if list(ids.values()).count(frame_id) > 1
        ]

    def get_camera_settings(self, camera_index: int, settings: Settings) -> Settings:
        """`camera_height` is the first camera's. Another's is 0 until both extrinsics are known."""
        if not camera_index or not settings.camera_height:
            return settings
        offset_m = self._z_m.get(camera_index, np.nan) - self._z_m.get(0, np.nan)
        height_m = settings.camera_height + offset_m
        return replace(settings, camera_height=height_m if 0 < height_m < 100 else 0.0)

    def update_height(self, frame: Frame, transforms: RobotTransforms) -> bool:
        """Return whether any camera's height has changed."""
        has_changed = transforms.base_frame != self._base_frame  # as when odometry first names it
        if has_changed:
            self._base_frame, self._z_m = transforms.base_frame, {}
        if frame.camera_index not in self._z_m:
            frame_id = transforms.resolve_optical_frame(frame.optical_frame, frame.stamp_ns)
            if (extrinsics := transforms.lookup_extrinsics(frame_id, frame.stamp_ns)) is not None:
                self._z_m[frame.camera_index], has_changed = float(extrinsics[2, 3]), True
        return has_changed

    def resolve_stereo_frame(self, frame: Frame) -> Transform | None:
        """Return a TF frame for the second camera of a stereo pair, which names the first's."""
        index, parent = frame.camera_index, frame.optical_frame
        self._frame_ids[index], self._pair_from_camera[index] = parent, frame.pair_from_camera
        if (pose := self._compute_shared_from_camera(index)) is None:
            if self.added_transforms.pop(index, None):
                self._z_m.pop(index, None)
            return None
        child = f"{parent}_{self._camera_names[index].replace('/', '_')}"
        old = self.added_transforms.get(index)
        if old is None or old.child_frame != child or not np.allclose(old.parent_from_child, pose):
            self.added_transforms[index] = Transform(None, parent, child, pose)
            self._z_m.pop(index, None)
        return self.added_transforms[index]

    def _compute_shared_from_camera(self, camera_index: int) -> Pose | None:
        """Return None unless the camera shares its frame id, and its calibration has a baseline."""
        pair_from_camera = self._pair_from_camera[camera_index]
        others = [
            pose
            for index, pose in self._pair_from_camera.items()
            if index != camera_index and self._frame_ids[index] == self._frame_ids[camera_index]
            if pose is not None
        ]
        if pair_from_camera is None or not pair_from_camera[:3, 3].any() or not others:
            return None
        # The frame is the first camera's raw one; if that camera is not read, its rectified one.
        pair_from_shared = next((pose for pose in others if not pose[:3, 3].any()), IDENTITY)
        return np.asarray(invert_pose(pair_from_shared) @ pair_from_camera)
