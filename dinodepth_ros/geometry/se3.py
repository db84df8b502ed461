"""Rigid transforms as 4x4 matrices."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose

IDENTITY = np.eye(4)
IDENTITY.flags.writeable = False
# `vector @ SKEW_BASIS` is the skew-symmetric matrix of `vector`, flattened in row-major order.
SKEW_BASIS = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(0, 2, 1).reshape(3, 9)


def make_pose(rotation: Array, translation_m: Array | Sequence[float]) -> Pose:
    pose = IDENTITY.copy()
    pose[:3, :3], pose[:3, 3] = rotation, translation_m
    return pose


# REP 103: a body frame is x forward, y left, z up; an optical frame is x right, y down, z forward.
BODY_FROM_OPTICAL = make_pose(np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]), (0, 0, 0))


def from_quaternion(xyzw: Sequence[float], translation_m: Sequence[float]) -> Pose:
    x, y, z, w = xyzw
    sine = math.hypot(x, y, z)
    factor = 2 * math.atan2(sine, w) / (sine or 1)
    return from_vector(np.array([*translation_m, x * factor, y * factor, z * factor]))


def to_quaternion(pose: Pose) -> Array:
    """Return the rotation as x, y, z, w."""
    rotation_vector = to_vector(pose)[3:]
    angle = math.hypot(*rotation_vector)
    return np.array([*rotation_vector * (math.sin(angle / 2) / (angle or 1)), math.cos(angle / 2)])


def from_xyz_rpy(values: Sequence[float]) -> Pose:
    """`values` are x y z roll pitch yaw as in URDF: meters, and radians about fixed axes."""
    roll, pitch, yaw = (cv2.Rodrigues(row)[0] for row in np.diag(np.array(values[3:], float)))
    return make_pose(yaw @ pitch @ roll, values[:3])


def from_vector(vector: Array) -> Pose:
    """Build a pose from a translation followed by a rotation vector."""
    return make_pose(cv2.Rodrigues(vector[3:])[0], vector[:3])


def to_vector(pose: Pose) -> Array:
    """Return the translation followed by the rotation vector."""
    (xx, xy, xz, x), (yx, yy, yz, y), (zx, zy, zz, z), _ = pose.tolist()  # faster than NumPy
    if (cosine := (xx + yy + zz - 1) / 2) < 0:  # the formula below is singular at 180 degrees
        return np.array([x, y, z, *cv2.Rodrigues(pose[:3, :3])[0].ravel()])
    sine = math.hypot(zy - yz, xz - zx, yx - xy) / 2
    factor = math.atan2(sine, cosine) / max(2 * sine, 1e-30)
    return np.array([x, y, z, (zy - yz) * factor, (xz - zx) * factor, (yx - xy) * factor])


def compute_motion_norms(vector: Array) -> Array:
    """Return the translation norm and the rotation angle of a `vector` from `to_vector`."""
    values = vector.tolist()
    return np.array([math.hypot(*values[:3]), math.hypot(*values[3:])])


def compute_rotation_angles(rotations: Array) -> Array:
    """Return the (K,) angles, in radians, of (K, 3, 3) `rotations`."""
    return np.asarray(np.arccos(((rotations.trace(0, 1, 2) - 1) / 2).clip(-1, 1)))


def invert_pose(pose: Pose) -> Pose:
    rotation = pose[:3, :3].T
    return make_pose(rotation, -rotation @ pose[:3, 3])


def transform_points(target_from_source: Pose, points: Array) -> Array:
    return np.asarray(points @ target_from_source[:3, :3].T + target_from_source[:3, 3])


def orthonormalize_rotation(matrix: Array) -> Array:
    """Return the orthogonal float64 matrix nearest to `matrix`, to remove float32 rounding."""
    left, _, right = np.linalg.svd(matrix.astype(float))
    return np.asarray(left @ right)


def interpolate_pose(start: Pose, end: Pose, fraction: float) -> Pose:
    return np.asarray(start @ from_vector(to_vector(invert_pose(start) @ end) * fraction))


def to_skew_matrix(vector: Array) -> Array:
    """Return the cross product matrix of `vector`, which may have leading batch dimensions."""
    return np.asarray(vector @ SKEW_BASIS).reshape(*vector.shape, 3)


def compute_adjoint(target_from_source: Pose) -> Array:
    """Return the 6x6 matrix that maps a twist (translation, rotation) from source to target."""
    rotation = target_from_source[:3, :3]
    matrix = np.zeros((6, 6))
    matrix[:3, :3] = matrix[3:, 3:] = rotation
    matrix[:3, 3:] = to_skew_matrix(target_from_source[:3, 3]) @ rotation
    return matrix
