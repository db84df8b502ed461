"""Decodes Odometry and TFMessage."""

import math
from collections.abc import Iterator
from typing import Any

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.types import OdometrySample, Transform, normalize_frame_id
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import from_quaternion
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns

MAX_DISTANCE_M = 1e8  # from a frame's origin; an Earth-centered frame fits
_INVALID_POSE = "is not finite, or its quaternion is not of unit length"


def decode_odometry(message: Any, stamp_ns: int) -> OdometrySample:
    pose = _decode_pose(message.pose.pose.position, message.pose.pose.orientation)
    if pose is None:
        raise BadMessageError(f"an odometry pose {_INVALID_POSE}")
    return OdometrySample(stamp_ns, normalize_frame_id(message.child_frame_id), pose)


def decode_transforms(message: Any, *, static: bool = False) -> Iterator[Transform]:
    """Yield the valid transforms, as tf2 does, then raise for any other. A zero stamp is static."""
    error = ""
    for item in message.transforms:
        parent, child = map(normalize_frame_id, (item.header.frame_id, item.child_frame_id))
        pose = _decode_pose(item.transform.translation, item.transform.rotation)
        if pose is None or not (parent and child) or parent == child:
            cause = _INVALID_POSE if pose is None else "needs two different frame ids"
            error = f"the transform from {parent!r} to {child!r} {cause}"
        else:
            stamp_ns = None if static else get_header_stamp_ns(item.header) or None
            yield Transform(stamp_ns, parent, child, pose)
    if error:
        raise BadMessageError(error)


def _decode_pose(position: Any, rotation: Any) -> Pose | None:
    xyz = position.x, position.y, position.z
    xyzw = rotation.x, rotation.y, rotation.z, rotation.w
    if math.hypot(*xyz) < MAX_DISTANCE_M and 0.9 < math.hypot(*xyzw) < 1.1:
        return from_quaternion(xyzw, xyz)
    return None
