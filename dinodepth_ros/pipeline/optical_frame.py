"""Finds the camera's optical frame (REP 103) in TF, whichever frame id its driver sends."""

import numpy as np

from dinodepth_ros.core.types import Transform
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL
from dinodepth_ros.geometry.transform_buffer import TransformBuffer

MIN_AXIS_COSINE = 0.7  # between two axes that count as aligned
_ADDED_SUFFIX = "_dinodepth_optical"


class OpticalFrameResolver:
    def __init__(self, tf: TransformBuffer) -> None:
        self.added_transform: Transform | None = None  # TF lacks it, so it must be published
        self._tf = tf
        self._cache: dict[str, str] = {}  # a pan-tilt camera may later point in any direction

    def invalidate_frame(self, frame_id: str) -> None:
        self._cache.pop(frame_id, None)

    def resolve_frame(
        self,
        frame_ids: list[str],
        base_frame: str,
        stamp_ns: int,
        configured_extrinsics: Pose | None,
        up: Array,
    ) -> str:
        """`frame_ids` are the image's, then the calibration's. `up` is in the base frame."""
        image_frame = frame_ids[0]
        if image_frame in self._cache:
            return self._cache[image_frame]
        for frame_id in frame_ids:
            if (pose := self._tf.lookup_transform(base_frame, frame_id, stamp_ns)) is None:
                continue
            is_body = up @ pose[:3, 2] > MIN_AXIS_COSINE and "optical" not in frame_id.lower()
            # An external visual odometry may use the optical frame as its base.
            is_body &= frame_id != base_frame or "base" in frame_id
            if configured_extrinsics is not None:  # whose z is the optical axis
                is_body = configured_extrinsics[:3, 2] @ pose[:3, 0] > MIN_AXIS_COSINE
            self.added_transform = None
            child = self._find_optical_child(frame_id, stamp_ns)
            optical_frame = child or (self._add_optical_child(frame_id) if is_body else frame_id)
            self._cache = {image_frame: optical_frame}
            return optical_frame
        return image_frame

    def _find_optical_child(self, frame_id: str, stamp_ns: int) -> str:
        for child, parent in sorted(self._tf.get_parent_frames().items()):
            if parent == frame_id and not child.endswith(_ADDED_SUFFIX):
                pose = self._tf.lookup_transform(frame_id, child, stamp_ns)
                if pose is not None and np.allclose(pose, BODY_FROM_OPTICAL, atol=0.005):
                    return child
        return ""

    def _add_optical_child(self, body_frame: str) -> str:
        child = body_frame + _ADDED_SUFFIX
        self.added_transform = Transform(None, body_frame, child, BODY_FROM_OPTICAL)
        self._tf.add_transform(body_frame, child, BODY_FROM_OPTICAL, None)
        return child
