"""A sliding window of keyframes and landmarks, expressed in the current camera frame.

Only active tracks are kept, so each landmark is a bearing vector of the current frame and an
inverse range (Civera et al., 2008). Lengths are in map units, which odometry does not affect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from dinodepth_ros.core.types import Anchors
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import IDENTITY, compute_rotation_angles, invert_pose
from dinodepth_ros.odometry.landmarks import Landmarks
from dinodepth_ros.odometry.parameters import TRACKER, WINDOW


@dataclass
class Keyframe:
    stamp_ns: int
    base_from_camera: Pose
    odom_from_camera: Pose | None = None
    speed_m_per_s: float = np.nan  # from odometry
    odometry_jump_count: int = 0  # cumulative
    stationary_duration_s: float = 0.0  # from odometry
    twist: Array = field(default_factory=lambda: np.zeros(6))  # visual, in map units/s and rad/s

    def compute_elapsed_s(self, older: "Keyframe") -> float:
        return (self.stamp_ns - older.stamp_ns) / 1e9


def compute_odometry_delta(older: Keyframe, newer: Keyframe) -> Pose | None:
    """Return older_from_newer in meters, or None if odometry is missing or has jumped."""
    if older.odom_from_camera is None or newer.odom_from_camera is None:
        return None
    if older.odometry_jump_count != newer.odometry_jump_count:
        return None
    return np.asarray(invert_pose(older.odom_from_camera) @ newer.odom_from_camera)


def compute_odometry_deltas(frames: Sequence[Keyframe]) -> list[Pose | None]:
    return [compute_odometry_delta(older, newer) for older, newer in pairwise(frames)]


class SlidingWindow:
    """Its arrays and lists are replaced, never mutated, so a shallow copy is a snapshot."""

    def __init__(self, *, has_depth_prior: bool = False) -> None:
        self.keyframes: list[Keyframe] = []  # oldest first
        self.keyframe_from_camera = np.zeros((0, 4, 4))
        self.observed_bearings = np.zeros((0, 0, 3))  # (K, N, 3) in each keyframe
        self.observed_inverse_range = np.zeros((0, 0))  # (K, N) there; 0 unless triangulated then
        self.visibility_mask: Array = np.zeros((0, 0), dtype=bool)  # (K, N)
        self.landmarks = Landmarks.from_priors(np.zeros((0, 2)), np.zeros((0, 3)), np.zeros(0))
        self.has_depth_prior = has_depth_prior  # the priors come from the network

    def compute_median_inverse_range(self) -> float:
        return compute_median(self.landmarks.prior_inverse_range) if len(self.landmarks) else 1.0

    def build_anchors(self) -> tuple[Anchors, Anchors]:
        """Return the landmarks with their triangulation variance, and with the prior's if lower.

        The prior's variance grows with the number of triangulated landmarks.
        """
        landmarks, variance = self.landmarks, self.landmarks.variance
        triangulated = Anchors(landmarks.rays, landmarks.inverse_range, variance)
        redundancy = landmarks.is_triangulated.sum() // TRACKER.min_track_count
        prior_variance = (WINDOW.prior_anchor_sigma * landmarks.prior_inverse_range) ** 2
        prior_variance = prior_variance * (1 + WINDOW.prior_anchor_inflation * redundancy)
        has_prior = (landmarks.track_length > 0) & landmarks.is_static & self.has_depth_prior
        variance = np.where(has_prior, np.minimum(variance, prior_variance), variance)
        return triangulated, replace(triangulated, variance=variance)

    def compute_relative_poses(self) -> Array:
        """Return (K, 4, 4) older_from_newer; the last one ends at the current frame."""
        newer = np.concatenate([self.keyframe_from_camera[1:], IDENTITY[None]])
        return np.asarray(self.keyframe_from_camera @ np.linalg.inv(newer))

    def compute_path_ratio(self, other: "SlidingWindow", covariances: Array) -> float | None:
        """Return the length of the keyframes' path over that in `other`, which has the same ones.

        The path is in the past, so a ratio other than 1 is a change of the map unit. Each step is
        weighted by its (K, 6, 6) `covariances`. Return None if there is no such step.
        """
        lengths, other_lengths = (
            np.linalg.norm(window.compute_relative_poses()[:-1, :3, 3], axis=1)
            for window in (self, other)
        )
        weight = other_lengths / covariances[:-1, :3, :3].trace(0, 1, 2)
        total = weight @ other_lengths
        return float(weight @ lengths / total) if total > WINDOW.min_path_sigmas**2 else None

    def has_keyframe_baseline(self) -> bool:
        """The threshold is lower in a short window, as the odometry gate needs several steps."""
        *earlier, last = self._compute_parallaxes()
        limits = WINDOW.min_keyframe_parallax, WINDOW.max_keyframe_parallax
        return bool(last > np.clip(sum(earlier) / WINDOW.parallax_divisor, *limits))

    def compute_rotation_per_baseline(self) -> Array:
        """Return each landmark's minimum over the keyframes that observe it."""
        poses = self.keyframe_from_camera
        angle = compute_rotation_angles(poses[:, :3, :3])
        ratio = angle / (np.linalg.norm(poses[:, :3, 3], axis=1) + 1e-9)
        return np.asarray(np.where(self.visibility_mask, ratio[:, None], np.inf).min(axis=0))

    def filter_landmarks(self, mask: Array) -> None:
        if not mask.all():
            self.observed_bearings = self.observed_bearings[:, mask]
            self.observed_inverse_range = self.observed_inverse_range[:, mask]
            self.visibility_mask = self.visibility_mask[:, mask]
            self.landmarks = self.landmarks[mask]

    def mark_moving_landmarks(self, mask: Array) -> None:
        """Keep only their newest observation, since the earlier ones fit no single range."""
        is_valid = (np.arange(len(self.keyframes))[:, None] == len(self.keyframes) - 1) | ~mask
        self.visibility_mask = self.visibility_mask & is_valid
        self.observed_bearings = self.observed_bearings * is_valid[..., None]
        self.observed_inverse_range = self.observed_inverse_range * ~mask
        self.landmarks = self.landmarks.mark_moving(mask)

    def add_keyframe(self, keyframe: Keyframe, new_landmarks: Landmarks) -> None:
        """Append the current frame, and remove obsolete keyframes."""
        old_count = len(self.landmarks)
        self.landmarks += new_landmarks
        bearings = np.zeros((len(self.keyframes) + 1, len(self.landmarks), 3))
        bearings[:-1, :old_count], bearings[-1] = self.observed_bearings, self.landmarks.rays
        self.observed_bearings, self.visibility_mask = bearings, np.asarray(bearings.any(axis=2))
        inverse_range = np.zeros(bearings.shape[:2])
        inverse_range[:-1, :old_count] = self.observed_inverse_range
        inverse_range[-1] = self.landmarks.inverse_range * self.landmarks.is_triangulated
        self.keyframes, self.observed_inverse_range = [*self.keyframes, keyframe], inverse_range
        self.keyframe_from_camera = np.concatenate([self.keyframe_from_camera, IDENTITY[None]])
        min_count = WINDOW.min_shared_track_count
        while len(self.keyframes) > 1 and self.visibility_mask[0].sum() < min_count:
            self._remove_keyframe(0)
        if len(self.keyframes) > WINDOW.max_keyframe_count:
            # Remove the oldest, unless another is redundant because its neighbors are close.
            parallaxes = self._compute_parallaxes()[:-1]
            merged = parallaxes[:-1] + parallaxes[1:]
            is_redundant = merged.min() < WINDOW.max_keyframe_parallax
            self._remove_keyframe(int(merged.argmin()) + 1 if is_redundant else 0)

    def _compute_parallaxes(self) -> Array:
        lengths = np.linalg.norm(self.compute_relative_poses()[:, :3, 3], axis=1)
        return np.asarray(lengths * self.compute_median_inverse_range())

    def _remove_keyframe(self, index: int) -> None:
        self.keyframes = self.keyframes[:index] + self.keyframes[index + 1 :]
        self.keyframe_from_camera = np.delete(self.keyframe_from_camera, index, axis=0)
        self.observed_bearings = np.delete(self.observed_bearings, index, axis=0)
        self.observed_inverse_range = np.delete(self.observed_inverse_range, index, axis=0)
        self.visibility_mask = np.delete(self.visibility_mask, index, axis=0)
