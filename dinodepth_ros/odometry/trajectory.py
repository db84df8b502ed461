"""Dead reckoning of the robot's base, with first-order covariance propagation on SE(3).

See Barfoot and Furgale, "Associating Uncertainty With Three-Dimensional Poses" (2014).
"""

from dataclasses import replace

import numpy as np

from dinodepth_ros.core.types import MetricStep, MotionResult
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import (
    compute_adjoint,
    compute_motion_norms,
    invert_pose,
    to_skew_matrix,
    to_vector,
)
from dinodepth_ros.odometry.parameters import MOTION_NOISE


class Trajectory:
    def __init__(self) -> None:
        self._world_from_base = np.eye(4)
        self._covariance = np.zeros((6, 6))  # of the random errors, in the base frame
        self._bias = np.zeros((6, 5))  # see _compute_bias; these add linearly
        self._previous: tuple[int, Pose] | None = None  # stamp_ns, base_from_camera
        self._has_started = False

    def integrate_step(
        self, stamp_ns: int, base_frame: str, base_from_camera: Pose, step: MetricStep | None
    ) -> MotionResult | None:
        """Without a `step`, return None and inflate the covariance by the unknown motion."""
        previous_ns, previous_extrinsics = self._previous or (stamp_ns, base_from_camera)
        self._previous = stamp_ns, base_from_camera
        elapsed_s = max((stamp_ns - previous_ns) / 1e9, 1e-6)  # the first twist is unknown
        if step is None:
            if self._has_started:
                self._inflate_covariance(elapsed_s)
            return None
        self._has_started = True
        delta = previous_extrinsics @ step.previous_from_camera @ invert_pose(base_from_camera)
        self._world_from_base = self._world_from_base @ delta
        vector = to_vector(delta)
        bias = _compute_bias(vector, step.scale_sigma)

        to_base, transition = compute_adjoint(base_from_camera), compute_adjoint(invert_pose(delta))
        noise = to_base @ step.covariance @ to_base.T
        self._covariance = transition @ self._covariance @ transition.T + step.is_cumulative * noise
        self._bias = transition @ self._bias + bias
        covariance = self._covariance + (1 - step.is_cumulative) * noise + self._bias @ self._bias.T
        jitter = (
            np.repeat(compute_motion_norms(vector), 3) * MOTION_NOISE.stamp_jitter_s / elapsed_s
        )
        to_world = np.kron(np.eye(2), self._world_from_base[:3, :3])
        return MotionResult(
            stamp_ns,
            base_frame,
            self._world_from_base,
            to_world @ covariance @ to_world.T,
            vector / elapsed_s,
            (noise + bias @ bias.T + np.diag(jitter**2)) / elapsed_s**2,
            replace(step, previous_from_camera=delta, covariance=noise),
            elapsed_s,
        )

    def _inflate_covariance(self, elapsed_s: float) -> None:
        rates = MOTION_NOISE.unknown_speed_m_per_s, MOTION_NOISE.unknown_rate_rad_per_s
        sigmas = np.sqrt(np.diag(self._covariance))
        self._covariance += np.diag((sigmas + np.repeat(rates, 3) * elapsed_s) ** 2 - sigmas**2)


def _compute_bias(motion: Array, scale_sigma: float) -> Array:
    """Return (6, 5) one-sigma calibration errors: of scale, heading (3) and rotation scale."""
    bias = np.zeros((6, 5))
    bias[:3, 0] = max(scale_sigma, MOTION_NOISE.length_sigma) * motion[:3]
    bias[:3, 1:4] = MOTION_NOISE.heading_sigma_rad * to_skew_matrix(motion[:3])
    bias[3:, 4] = MOTION_NOISE.rotation_sigma * motion[3:]
    return bias
