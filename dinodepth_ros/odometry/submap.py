"""One continuously tracked segment: a sliding window, and the metric scale of its map unit."""

from copy import copy
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import from_vector, make_pose
from dinodepth_ros.odometry.odometry_factors import OdometryFactors, OdometryNoiseModel
from dinodepth_ros.odometry.odometry_gate import OdometryGate
from dinodepth_ros.odometry.parameters import VISUAL_ODOMETRY
from dinodepth_ros.odometry.sliding_window import (
    Keyframe,
    compute_odometry_delta,
    compute_odometry_deltas,
)
from dinodepth_ros.odometry.sliding_window_estimator import SlidingWindowEstimator, TrackingResult

_generate_id = count().__next__


@dataclass
class Submap:
    estimator: SlidingWindowEstimator
    odometry_gate: OdometryGate
    map_id: int = field(default_factory=_generate_id)
    submap_id: int = field(default_factory=_generate_id)
    external_scale: ScaleEstimate = UNKNOWN_SCALE  # from the ground, a range sensor or a rig
    pose_cnn_scale: ScaleEstimate = UNKNOWN_SCALE  # serves the ego-motion, never depth

    @property
    def scale(self) -> ScaleEstimate:
        """The estimate with the lowest variance."""
        scales = self.odometry_gate.scale, self.external_scale, self.pose_cnn_scale
        return min(scales, key=lambda scale: scale.variance)

    @property
    def current_frame(self) -> Keyframe:
        return self.estimator.current_frame

    @property
    def triangulated_count(self) -> int:
        return int(self.estimator.window.landmarks.is_triangulated.sum())

    def copy(self) -> "Submap":
        """The copy has new ids, and only odometry's scale: the others need a single frame."""
        return Submap(self.estimator.copy(), copy(self.odometry_gate))

    def track_frame(
        self, frame: Keyframe, image: Array, noise: OdometryNoiseModel
    ) -> TrackingResult | None:
        """Return None, and keep `current_frame`, if tracking fails."""
        deltas = compute_odometry_deltas([*self.estimator.window.keyframes, frame])
        factors = OdometryFactors(deltas, noise.sigmas_rad)
        predictions, scale = self._predict_motions(frame), self.odometry_gate.scale
        result = self.estimator.track_frame(frame, image, predictions, factors, scale)
        if result is not None:
            drift = result.drift_variance
            self.odometry_gate.scale = self.odometry_gate.scale.add_variance(drift)
            self.external_scale = self.external_scale.add_variance(drift)
            self.pose_cnn_scale = self.pose_cnn_scale.add_variance(drift)
        return result

    def _predict_motions(self, frame: Keyframe) -> list[Pose]:
        """Return previous_from_camera by odometry and by constant velocity, most probable first."""
        previous, window = self.current_frame, self.estimator.window
        elapsed_s = min(frame.compute_elapsed_s(previous), VISUAL_ODOMETRY.max_extrapolation_s)
        extrapolated = from_vector(previous.twist * elapsed_s)
        motions, delta = [extrapolated], compute_odometry_delta(previous, frame)
        has_scale = np.isfinite(self.scale.variance)
        if delta is not None:
            translation = (
                delta[:3, 3] / self.scale.meters_per_unit if has_scale else extrapolated[:3, 3]
            )
            motions.insert(
                int(self.odometry_gate.is_inconsistent), make_pose(delta[:3, :3], translation)
            )
        if not has_scale and len(window.keyframes) < VISUAL_ODOMETRY.initial_keyframe_count:
            # A map that starts in motion knows its heading, but not its speed in map units.
            if delta is None:
                delta = make_pose(np.eye(3), previous.base_from_camera[0, :3])
            length = np.linalg.norm(delta[:3, 3]) * window.compute_median_inverse_range() + 1e-9
            motions += [
                make_pose(delta[:3, :3], delta[:3, 3] * parallax / length)
                for parallax in VISUAL_ODOMETRY.initial_parallaxes
            ]
        return motions
