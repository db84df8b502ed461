"""The camera's relative pose in meters, from visual odometry or from wheel odometry."""

import numpy as np

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.types import MetricStep
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import compute_motion_norms, from_vector, to_vector
from dinodepth_ros.odometry.parameters import MOTION_NOISE, ODOMETRY_NOISE

STATIONARY_STEP = MetricStep(
    np.eye(4), np.eye(6) * MOTION_NOISE.stationary_variance, 0.0, is_cumulative=False
)


def get_odometry_sigma(*, is_unreliable: bool) -> float:
    if is_unreliable:
        return MOTION_NOISE.unreliable_odometry_sigma
    return MOTION_NOISE.unverified_odometry_sigma


def compute_odometry_step(delta: Pose | None, *, is_unreliable: bool) -> MetricStep | None:
    """Return the fallback for a frame that the camera could not track, or has no scale for."""
    if delta is None:
        return None
    norms = compute_motion_norms(to_vector(delta))
    sigmas = ODOMETRY_NOISE.min_sigma_m + MOTION_NOISE.unverified_odometry_sigma * norms
    scale_sigma = get_odometry_sigma(is_unreliable=is_unreliable)
    return MetricStep(delta, np.diag(np.repeat(sigmas, 3) ** 2), scale_sigma, is_cumulative=True)


def compute_visual_step(
    previous_from_camera: Pose,
    covariance: Array,
    scale: ScaleEstimate,
    *,
    rotation_bias: float,
    is_cumulative: bool,
) -> MetricStep:
    """Convert a relative pose and its covariance from map units to meters.

    `rotation_bias` is the fraction by which odometry's rotations exceed the camera's. A bias near
    `rotation_sigma` may be the camera's, and is partly corrected; a larger one is the odometry's.
    """
    variance = MOTION_NOISE.rotation_sigma**2
    rotation_factor = 1 + rotation_bias * variance / (variance + rotation_bias**2)
    factors = np.repeat([scale.meters_per_unit, rotation_factor], 3)
    return MetricStep(
        from_vector(to_vector(previous_from_camera) * factors),
        covariance * np.outer(factors, factors),
        scale.sigma,
        is_cumulative,
    )
