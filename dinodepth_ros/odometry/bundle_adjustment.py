"""Robust sliding-window bundle adjustment on bearing vectors.

Gauss-Newton, with the landmarks eliminated by the Schur complement (Triggs et al., 2000).
There are K keyframes and N landmarks. The current frame is fixed.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import from_vector
from dinodepth_ros.odometry.odometry_factors import OdometryFactors
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.parameters import ADJUSTMENT, LANDMARK
from dinodepth_ros.odometry.sliding_window import SlidingWindow


@dataclass(frozen=True)
class _Linearization:
    residual: Array  # (K, 3, N) predicted minus observed bearing vectors
    pose_jacobian: Array  # (K, 6, 3, N)
    inverse_range_jacobian: Array  # (K, 3, N)
    squared_error: Array  # (K, N) in squared sigmas
    weight: Array  # (K, 1, N)


@dataclass(frozen=True)
class _GaussNewtonStep:
    pose_update: Array  # (6K,)
    inverse_range_update: Array  # (N,)
    cost_reduction: float  # predicted, in squared sigmas
    pose_covariance: Array  # (6K, 6K)
    elimination: Array  # (6K, N) the pose-landmark block over `landmark_hessian`
    landmark_hessian: Array  # (N,)
    parallax_information: Array  # (N,) the observations' part of it


@dataclass(frozen=True)
class BundleSolution:
    window: SlidingWindow  # a copy, with refined poses
    inverse_range: Array  # (N,)
    observation_count: Array  # (N,) at least 1
    bearings: Array  # (K + 1, 3, N) corrected for rolling shutter
    readout_jacobian: Array  # (K + 1, 3, N)
    linearization: _Linearization
    step: _GaussNewtonStep  # the last

    def compute_track_errors(self) -> Array:
        """Return each landmark's RMS residual, in sigmas."""
        squared_error = self.linearization.squared_error.sum(axis=0)
        return np.asarray(np.sqrt(squared_error / self.observation_count))

    def compute_cost(self) -> float:
        """Return the Cauchy cost of the observations. A point behind the camera is an outlier."""
        squared_error = self.linearization.squared_error
        is_behind = self.inverse_range < 0
        floor = ADJUSTMENT.max_track_error_sigmas**2 * self.window.visibility_mask * is_behind
        return float(
            np.log1p(np.maximum(squared_error, floor) / ADJUSTMENT.cauchy_scale_sigmas**2).sum()
        )

    def compute_covariances(self) -> tuple[Array, Array]:
        """Return the (N,) landmark variances and the (K, 6, 6) relative pose covariances."""
        step, landmarks, size = self.step, self.window.landmarks, len(self.step.pose_update)
        # The dynamic weight limits a track's influence on the poses, not its own parallax.
        variance = (
            np.maximum(self.observation_count / ADJUSTMENT.observations_per_independent, 1)
            * (1 - ADJUSTMENT.dynamic_weight_reduction * landmarks.dynamic_probability)
            / (step.parallax_information + 1e-9)
        )
        # The landmarks define the map unit, so project the scale gauge out of the covariance.
        min_variance = (LANDMARK.min_sigma * landmarks.prior_inverse_range) ** 2
        weight = self.inverse_range / (variance + min_variance)
        scale_jacobian = step.elimination @ weight / (weight @ self.inverse_range + 1e-12)  # (6K,)
        landmark_jacobian = step.elimination - np.outer(scale_jacobian, self.inverse_range)
        translations = (self.window.keyframe_from_camera[:, :3, 3] @ np.eye(3, 6)).ravel()
        projection = np.eye(size) - np.outer(translations, scale_jacobian)
        pose_jacobian = ((np.eye(size) - np.eye(size, k=6)) @ projection).reshape(-1, 6, size)
        return (
            variance + ((step.pose_covariance @ landmark_jacobian) * landmark_jacobian).sum(axis=0),
            pose_jacobian @ step.pose_covariance @ pose_jacobian.transpose(0, 2, 1),
        )

    def compute_readout_normal_equation(self) -> tuple[float, float]:
        """Return the readout time's Hessian and gradient, with poses and landmarks eliminated."""
        linear, step, observed = self.linearization, self.step, self.bearings[:-1]
        rotations = self.window.keyframe_from_camera[:, :3, :3]
        jacobian = rotations @ self.readout_jacobian[-1] - self.readout_jacobian[:-1]
        jacobian -= observed * (observed * jacobian).sum(axis=1, keepdims=True)
        weighted = jacobian * linear.weight
        pose_block = np.einsum("kin,kpin->kp", weighted, linear.pose_jacobian).ravel()
        landmark_block = (weighted * linear.inverse_range_jacobian).sum(axis=(0, 1))
        gradient = (weighted * linear.residual).sum()
        gradient += pose_block @ step.pose_update + landmark_block @ step.inverse_range_update
        pose_block -= step.elimination @ landmark_block
        hessian = (weighted * jacobian).sum()
        hessian -= landmark_block / step.landmark_hessian @ landmark_block
        return float(hessian - pose_block @ step.pose_covariance @ pose_block), float(gradient)


def adjust_bundle(
    window: SlidingWindow,
    factors: OdometryFactors,
    rolling_shutter: RollingShutterEstimator,
    twist: Array,
    sigma_rad: float,
) -> BundleSolution:
    """Leave `window` unchanged. `twist` is the current frame's, `sigma_rad` an observation's."""
    window, landmarks = copy(window), window.landmarks
    bearings = np.concatenate([window.observed_bearings, landmarks.rays[None]])
    bearings = bearings.transpose(0, 2, 1).copy()
    twists = np.array([*(keyframe.twist for keyframe in window.keyframes), twist])
    jacobian = rolling_shutter.compute_readout_jacobian(bearings, landmarks.inverse_range, twists)
    bearings += rolling_shutter.readout_s * jacobian
    bearings /= np.sqrt((bearings**2).sum(axis=1, keepdims=True) + 1e-18)
    counts = np.maximum(window.visibility_mask.sum(axis=0), 1)
    inverse_range = landmarks.window_inverse_range
    for _ in range(ADJUSTMENT.max_iteration_count):
        linear = _linearize_observations(window, bearings, inverse_range, sigma_rad)
        step = _solve_normal_equations(window, factors, linear, inverse_range)
        inverse_range = inverse_range + step.inverse_range_update
        updates = np.stack([from_vector(vector) for vector in step.pose_update.reshape(-1, 6)])
        window.keyframe_from_camera = updates @ window.keyframe_from_camera
        if step.cost_reduction < ADJUSTMENT.convergence_per_observation * counts.sum():
            break
    return BundleSolution(window, inverse_range, counts, bearings, jacobian, linear, step)


def _linearize_observations(
    window: SlidingWindow, bearings: Array, inverse_range: Array, sigma_rad: float
) -> _Linearization:
    poses, landmarks = window.keyframe_from_camera, window.landmarks
    translation, dynamic = poses[:, :3, 3:], landmarks.dynamic_probability
    points = poses[:, :3, :3] @ bearings[-1] + translation * inverse_range
    length = np.maximum(np.sqrt((points**2).sum(axis=1, keepdims=True)), 1e-3)
    predicted = points / length
    residual = predicted - bearings[:-1]
    radial = (predicted * translation).sum(axis=1, keepdims=True)
    inverse_range_jacobian = (translation - predicted * radial) / length

    pose_jacobian = np.zeros((len(poses), 6, 3, len(inverse_range)))
    projection = np.eye(3)[:, :, None] - predicted[:, :, None] * predicted[:, None]
    pose_jacobian[:, :3] = projection * (inverse_range / length)[:, None]
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):  # axis i, cross the bearing vector
        pose_jacobian[:, 3 + i, j], pose_jacobian[:, 3 + i, k] = -predicted[:, k], predicted[:, j]

    squared_error = (residual**2).sum(axis=1) * window.visibility_mask / sigma_rad**2
    # Widen the Cauchy kernel after a poor initialization, or every track would be an outlier.
    median = compute_median(squared_error[-1, dynamic <= (1 + dynamic.min()) / 2])
    kernel_scale = max(ADJUSTMENT.cauchy_scale_sigmas**2, ADJUSTMENT.cauchy_median_factor * median)
    # A point that recedes faster than the camera advances triangulates behind the camera.
    negative = np.minimum(inverse_range / landmarks.prior_inverse_range, 0)
    weight = (
        window.visibility_mask
        * (1 - ADJUSTMENT.dynamic_weight_reduction * dynamic)
        / (1 + (negative / ADJUSTMENT.negative_inverse_range_scale) ** 2)
        / sigma_rad**2
        / (1 + squared_error / kernel_scale)
    )[:, None]
    return _Linearization(residual, pose_jacobian, inverse_range_jacobian, squared_error, weight)


def _solve_normal_equations(
    window: SlidingWindow, factors: OdometryFactors, linear: _Linearization, inverse_range: Array
) -> _GaussNewtonStep:
    landmarks, weight, jacobian = window.landmarks, linear.weight, linear.inverse_range_jacobian
    hessian, gradient = factors.build_normal_equations(window.compute_relative_poses())
    weighted = linear.pose_jacobian * weight[:, None]  # (K, 6, 3, N)
    flat = weighted.reshape(len(weight), 6, -1)
    for k, block in enumerate(flat @ linear.pose_jacobian.reshape(flat.shape).transpose(0, 2, 1)):
        hessian[6 * k : 6 * k + 6, 6 * k : 6 * k + 6] += block
    gradient += (flat @ linear.residual.reshape(len(flat), -1, 1)).ravel()
    coupling = np.einsum("kpin,kin->kpn", weighted, jacobian).reshape(len(hessian), -1)

    prior = landmarks.prior_inverse_range
    prior_residual = inverse_range - prior
    sigma = ADJUSTMENT.prior_sigma if window.has_depth_prior else ADJUSTMENT.uninformed_prior_sigma
    prior_weight = 1 / (
        (sigma * prior) ** 2 + (ADJUSTMENT.prior_kernel_factor * prior_residual) ** 2
    )
    filter_weight = 1 / (ADJUSTMENT.filter_variance_inflation * landmarks.variance)
    information = (weight * jacobian**2).sum(axis=(0, 1))
    landmark_hessian = information + prior_weight + filter_weight
    landmark_gradient = (weight * jacobian * linear.residual).sum(axis=(0, 1))
    landmark_gradient += prior_weight * prior_residual
    landmark_gradient += filter_weight * (inverse_range - landmarks.inverse_range)

    elimination = coupling / landmark_hessian
    hessian += ADJUSTMENT.pose_damping * np.eye(len(hessian)) - elimination @ coupling.T
    covariance = np.linalg.inv(hessian)
    pose_update = -covariance @ (gradient - elimination @ landmark_gradient)
    range_update = -landmark_gradient / landmark_hessian - pose_update @ elimination
    reduction = float(-pose_update @ gradient - range_update @ landmark_gradient)
    return _GaussNewtonStep(
        pose_update, range_update, reduction, covariance, elimination, landmark_hessian, information
    )
