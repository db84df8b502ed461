"""Wheel odometry's constraints on the rotation and heading between keyframes, and their noise.

Length is unconstrained, so slip cannot distort the map. Published covariances are usually zero or
arbitrary, so the noise is estimated from the residuals.
"""

from collections.abc import Sequence

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import invert_pose, to_skew_matrix, to_vector
from dinodepth_ros.odometry.parameters import ADJUSTMENT
from dinodepth_ros.odometry.parameters import ODOMETRY_NOISE as NOISE


class OdometryFactors:
    """One factor per relative pose of a window. A delta of None has zero weight."""

    def __init__(self, deltas: Sequence[Pose | None], sigmas_rad: Array) -> None:
        poses = np.array([np.eye(4) if delta is None else delta for delta in deltas])
        self.poses, self.has_delta = poses, np.array([delta is not None for delta in deltas])
        self._inverse_rotation = poses[:, :3, :3].transpose(0, 2, 1)
        distance_m = np.linalg.norm(poses[:, :3, 3], axis=1, keepdims=True)
        angle = np.linalg.norm(_to_rotation_vectors(poses[:, :3, :3]), axis=1, keepdims=True)
        sigma_m = sigmas_rad[0] * distance_m + NOISE.min_sigma_m + NOISE.sigma_m_per_rad * angle
        rotation_sigmas = sigmas_rad[1:] + NOISE.rotation_sigma_per_rad * angle
        self._whitening = np.zeros((len(poses), 6, 6))
        self._whitening[:, :3, :3] = to_skew_matrix(poses[:, :3, 3] / sigma_m)
        self._whitening[:, 3:, 3:] = np.eye(3) / rotation_sigmas[:, None]
        self._whitening[~self.has_delta] = 0

    def linearize_residuals(self, older_from_newer: Array) -> tuple[Array, Array]:
        """Return whitened (K, 6) residuals of (K, 4, 4) poses, and their (K, 6, 12) Jacobians.

        Those are with respect to older_from_camera and newer_from_camera.
        """
        rotation, translation = older_from_newer[:, :3, :3], older_from_newer[:, :3, 3]
        length = np.linalg.norm(translation, axis=1, keepdims=True) + NOISE.heading_regularization
        heading = translation / length
        rotation_error = _to_rotation_vectors(rotation @ self._inverse_rotation)
        residual = np.concatenate([heading, rotation_error], axis=1)
        jacobian = np.tile(np.eye(6, 12), (len(rotation), 1, 1))
        jacobian[:, :3, 3:6] = -to_skew_matrix(translation)
        jacobian[:, :3, 6:9] = jacobian[:, 3:, 9:] = -rotation
        projection = (np.eye(3) - heading[:, :, None] * heading[:, None]) / length[:, None]
        jacobian[:, :3] = projection @ jacobian[:, :3]
        return (self._whitening @ residual[..., None])[..., 0], self._whitening @ jacobian

    def compute_outlier_mask(self, older_from_newer: Array) -> Array:
        """Return which of the (K, 4, 4) poses are beyond the kernel's scale, or reversed."""
        squared = (self.linearize_residuals(older_from_newer)[0] ** 2).sum(axis=1)
        product = (older_from_newer[:, :3, 3] * self.poses[:, :3, 3]).sum(axis=1)
        return np.asarray((squared > ADJUSTMENT.odometry_kernel_sigmas**2) | (product < 0))

    def build_normal_equations(self, older_from_newer: Array) -> tuple[Array, Array]:
        """Return the (6K, 6K) Hessian and (6K,) gradient for the keyframe poses.

        The kernel (Geman and McClure, 1987) is redescending, and so rejects an odometry jump.
        """
        residuals, blocks = self.linearize_residuals(older_from_newer)
        squared = (residuals**2).sum(axis=1, keepdims=True)
        root_weight = 1 / (1 + squared / ADJUSTMENT.odometry_kernel_sigmas**2)
        jacobian = np.zeros((residuals.size, residuals.size + 6))
        for k, block in enumerate(blocks * root_weight[..., None]):
            jacobian[6 * k : 6 * k + 6, 6 * k : 6 * k + 12] = block
        jacobian = jacobian[:, :-6]  # the current frame is fixed
        return jacobian.T @ jacobian, jacobian.T @ (residuals * root_weight).ravel()


class OdometryNoiseModel:
    def __init__(self) -> None:
        self._variance = np.array(NOISE.initial_sigmas_rad) ** 2
        self._yaw_system = np.zeros((2, 3))  # normal equations of the scale error and the drift

    @property
    def yaw_scale_error(self) -> float:
        """The fraction by which odometry's yaw exceeds the camera's, apart from constant drift."""
        hessian = self._yaw_system[:, :2] + np.diag(NOISE.yaw_regularization)
        return float(np.linalg.solve(hessian, self._yaw_system[:, 2])[0])

    @property
    def sigmas_rad(self) -> Array:
        return np.asarray(np.maximum(np.sqrt(self._variance), NOISE.min_sigmas_rad))

    def update_estimate(self, visual: Pose, odometry: Pose, up: Array, elapsed_s: float) -> None:
        """Add both sensors' relative pose between two keyframes that have parallax."""
        yaw, odometry_yaw = (to_vector(pose)[3:] @ up for pose in (visual, odometry))
        row = np.array([yaw, elapsed_s, odometry_yaw - yaw])
        self._yaw_system *= NOISE.yaw_forgetting_factor
        self._yaw_system += np.outer(row[:2], row) / elapsed_s
        a, b = visual[:3, 3], odometry[:3, 3]
        heading_error = np.arctan2(np.linalg.norm(to_skew_matrix(a) @ b), a @ b)
        residual = np.array([heading_error, *to_vector(visual @ invert_pose(odometry))[3:]])
        limit = NOISE.max_residual_sigmas**2 * self.sigmas_rad**2
        squared = np.minimum((NOISE.residual_inflation * residual) ** 2, limit)
        self._variance += NOISE.learning_rate * (squared - self._variance)


def _to_rotation_vectors(rotations: Array) -> Array:
    """Return twice each quaternion's vector part: the rotation vector, for a small angle."""
    axis = (rotations - rotations.transpose(0, 2, 1))[:, (2, 0, 1), (1, 2, 0)]
    return np.asarray(axis / np.sqrt(np.maximum(1 + np.trace(rotations, 0, 1, 2), 1e-12))[:, None])
