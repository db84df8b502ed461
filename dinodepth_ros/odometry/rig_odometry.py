"""One ego-motion from all of a rig's cameras, and the transfer of metric scale between them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import MetricStep, MotionResult, TrackedFrame
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import IDENTITY, from_vector, invert_pose, to_vector
from dinodepth_ros.geometry.transform_buffer import CLOCK_RESET_NS, TransformBuffer
from dinodepth_ros.odometry.parameters import ADJUSTMENT, RIG_ODOMETRY
from dinodepth_ros.odometry.trajectory import Trajectory

_LINK = "world", "base"


class RigOdometry:
    def __init__(self, camera_count: int) -> None:
        self._camera_count = camera_count
        self._trajectory, self._history = Trajectory(), TransformBuffer()
        self._frames: dict[int, TrackedFrame] = {}  # each camera's latest, if it has a motion
        self._result: MotionResult | None = None
        self._stamp_ns = -RIG_ODOMETRY.min_step_ns

    @profile_stage("motion")
    def fuse_motion(self, frames: Sequence[TrackedFrame]) -> MotionResult | None:
        """Return the base's motion at the newest stamp of `frames`."""
        if self._camera_count == 1:
            return frames[0].motion
        if max(frame.stamp_ns for frame in frames) < self._stamp_ns - CLOCK_RESET_NS:
            self._frames, self._stamp_ns, self._result = {}, -RIG_ODOMETRY.min_step_ns, None
        for frame in frames:
            self._frames.pop(frame.camera_index, None)
        self._frames |= {frame.camera_index: frame for frame in frames if frame.motion}
        stamp_ns = max((frame.stamp_ns for frame in frames if frame.motion), default=None)
        if stamp_ns is None or stamp_ns < self._stamp_ns + RIG_ODOMETRY.min_step_ns:
            return None
        elapsed_s, self._stamp_ns = (stamp_ns - self._stamp_ns) / 1e9, stamp_ns
        motions = [frame.motion for frame in self.get_current_frames(stamp_ns) if frame.motion]
        step: MetricStep | None = fuse_twists(motions, elapsed_s if self._result else 0.0)
        gap_s = elapsed_s - max(motion.elapsed_s for motion in motions)
        if self._result and gap_s > RIG_ODOMETRY.max_gap_ns / 1e9:
            step = None  # no camera observed that interval
        result = self._trajectory.integrate_step(stamp_ns, motions[0].base_frame, IDENTITY, step)
        if result is None:
            self._history = TransformBuffer()
        else:
            self._history.add_transform(*_LINK, result.world_from_base, stamp_ns)
            self._result = result
        return result

    def get_current_frames(self, stamp_ns: int) -> list[TrackedFrame]:
        """Return the cameras' latest frames whose twist is still valid at `stamp_ns`."""
        max_age_ns_per_s = RIG_ODOMETRY.max_age_fraction * 1e9
        return [
            frame
            for frame in self._frames.values()
            if frame.motion
            and abs(stamp_ns - frame.stamp_ns)
            <= min(max_age_ns_per_s * frame.motion.elapsed_s, RIG_ODOMETRY.max_gap_ns)
        ]

    def lookup_relative_pose(self, target_ns: int, source_ns: int) -> Pose | None:
        """Return the base at `target_ns` from the base at `source_ns`, if both are known."""
        if target_ns == source_ns:
            return IDENTITY
        target, source = map(self._lookup_pose, (target_ns, source_ns))
        return None if target is None or source is None else invert_pose(target) @ source

    def _lookup_pose(self, stamp_ns: int) -> Pose | None:
        pose, newest = self._history.lookup_transform(*_LINK, stamp_ns), self._result
        if pose is None and newest and abs(stamp_ns - newest.stamp_ns) <= RIG_ODOMETRY.min_step_ns:
            return self._history.lookup_transform(*_LINK, newest.stamp_ns)
        return pose


def fuse_twists(motions: Sequence[MotionResult], elapsed_s: float) -> MetricStep:
    """Return the inverse-covariance weighted mean of the twists, as a step over `elapsed_s`.

    It is a Cauchy M-estimate (Holland and Welsch, 1977), initialized at the medoid, so a camera
    that tracks a moving vehicle is rejected.
    """
    twists = np.array([motion.twist for motion in motions])  # (K, 6)
    precisions = np.linalg.inv([motion.twist_covariance for motion in motions])  # (K, 6, 6)

    def compute_residuals(twist: Array) -> Array:
        squared = np.einsum("ki,kij,kj->k", twists - twist, precisions, twists - twist)
        return np.asarray(squared / RIG_ODOMETRY.cauchy_scale_squared)

    twist = min(twists, key=lambda candidate: np.log1p(compute_residuals(candidate)).sum())
    for _ in range(RIG_ODOMETRY.reweighting_iteration_count):
        weights = precisions / (1 + compute_residuals(twist))[:, None, None]
        weights = np.linalg.solve(weights.sum(axis=0), weights)
        twist = np.einsum("kij,kj->i", weights, twists)
    noise = np.array([m.step.covariance * (elapsed_s / m.elapsed_s) ** 2 for m in motions])
    scatter = np.einsum("kij,kj->ki", weights, twists - twist) * elapsed_s
    covariance = (weights @ noise @ weights.transpose(0, 2, 1)).sum(axis=0) + scatter.T @ scatter
    dominant = motions[int(weights[:, :3, :3].trace(0, 1, 2).argmax())].step
    return replace(
        dominant, previous_from_camera=from_vector(twist * elapsed_s), covariance=covariance
    )


def measure_rig_scale(
    frame: TrackedFrame, references: Sequence[MotionResult]
) -> tuple[ScaleEstimate, float] | None:
    """Measure the map unit of `frame` by the metric translation of the reference cameras.

    Return the measurement, and the part of its variance that successive ones share.
    """
    estimate = frame.motion_estimate
    if not references or isinstance(estimate, Status) or not estimate.parallax.any():
        return None
    elapsed_s, extrinsics = references[0].elapsed_s, frame.extrinsics
    step = fuse_twists(references, elapsed_s)
    translation_m = (invert_pose(extrinsics) @ step.previous_from_camera @ extrinsics)[:3, 3]
    translation = from_vector(estimate.twist * elapsed_s)[:3, 3]
    length_m, length = np.linalg.norm(translation_m), np.linalg.norm(translation)
    if not translation_m @ translation > RIG_ODOMETRY.min_heading_cosine * length_m * length:
        return None
    angle_rad = np.linalg.norm(to_vector(step.previous_from_camera)[3:])
    parallax_sigma = RIG_ODOMETRY.parallax_sigma + ADJUSTMENT.false_parallax_per_rad * angle_rad
    noise_variance = step.covariance[:3, :3].trace() / length_m**2
    noise_variance += parallax_sigma**2 / np.linalg.norm(estimate.parallax) ** 2
    reference_sigma = min(reference.step.scale_sigma for reference in references)
    bias_variance = reference_sigma**2 + RIG_ODOMETRY.transfer_sigma**2
    return ScaleEstimate(math.log(length_m / length), bias_variance + noise_variance), bias_variance
