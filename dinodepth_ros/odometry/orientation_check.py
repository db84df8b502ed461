"""Detects an image that is mirrored, flipped or rotated relative to its extrinsics.

Each symmetry of the pixel grid predicts a visual motion from odometry's. A step votes where these
predictions differ, and a clamped sum of the votes decides (CUSUM; Page, 1954).
"""

import numpy as np

from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import to_vector
from dinodepth_ros.odometry.parameters import ODOMETRY_NOISE, ORIENTATION

IMAGE_ORIENTATION_CONFLICT = Status(
    StatusCode.IMAGE_ORIENTATION_CONFLICT,
    "an image that moves as the odometry does: it is mirrored, flipped or rotated, so check the "
    "driver's flip settings and the mount",
)
_SIGN_FLIPS = np.array([np.diag([x, y, 1.0]) for x in (1, -1) for y in (1, -1)])
_SYMMETRIES = np.concatenate([_SIGN_FLIPS, _SIGN_FLIPS[:, [1, 0, 2]]])  # (8, 3, 3), identity first
_AXIAL_SYMMETRIES = _SYMMETRIES * np.linalg.det(_SYMMETRIES)[:, None, None]  # of rotation vectors


class OrientationCheck:
    def __init__(self) -> None:
        self.conflict: Status | None = None
        self._votes = np.zeros(len(_SYMMETRIES) - 1)  # for each symmetry, against the identity

    def add_step(
        self, visual: Pose, odometry: Pose, elapsed_s: float, *, has_parallax: bool
    ) -> None:
        """Add both sensors' relative pose of the camera between two keyframes."""
        visual_vector, vector = to_vector(visual), to_vector(odometry)
        length_m, angle_rad = np.linalg.norm(vector[:3]), np.linalg.norm(vector[3:])
        rotation_sigma = (
            ORIENTATION.min_rotation_sigma_rad
            + ORIENTATION.drift_sigma_rad_per_s * elapsed_s
            + ORIENTATION.rotation_sigma_per_rad * angle_rad
        )
        residuals = (_AXIAL_SYMMETRIES @ vector[3:] - visual_vector[3:]) / rotation_sigma
        if has_parallax:
            heading = visual_vector[:3] / np.linalg.norm(visual_vector[:3])
            sigma_m = ORIENTATION.heading_sigma_rad * length_m + ODOMETRY_NOISE.min_sigma_m
            sigma_m += ODOMETRY_NOISE.sigma_m_per_rad * angle_rad
            lateral = (_SYMMETRIES @ vector[:3] - length_m * heading) / sigma_m
            residuals = np.concatenate([residuals, lateral], axis=1)
        identity, *others = np.linalg.norm(residuals, axis=1)
        distances = np.array(others)
        worse, better = np.maximum(identity, distances), np.minimum(identity, distances)
        is_decisive = worse > np.maximum(ORIENTATION.gate_sigmas, ORIENTATION.min_ratio * better)
        self._votes += is_decisive * np.sign(identity - distances)
        self._votes = self._votes.clip(-ORIENTATION.conflict_votes, ORIENTATION.max_votes)
        if self._votes.max() >= ORIENTATION.conflict_votes:
            self.conflict = IMAGE_ORIENTATION_CONFLICT
        elif self._votes.max() <= 0:
            self.conflict = None
