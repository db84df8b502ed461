"""Monocular tracking and mapping, up to scale: KLT, pose initialization and bundle adjustment."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import RectificationMap
from dinodepth_ros.geometry.se3 import invert_pose, make_pose, to_vector
from dinodepth_ros.odometry import tracker
from dinodepth_ros.odometry.bundle_adjustment import adjust_bundle
from dinodepth_ros.odometry.landmarks import (
    Landmarks,
    compute_landmark_loss_drift,
    compute_scale_correction_drift,
    update_depth_priors,
    update_priors_from_triangulation,
)
from dinodepth_ros.odometry.moving_landmarks import adjust_to_scenery
from dinodepth_ros.odometry.odometry_factors import OdometryFactors
from dinodepth_ros.odometry.odometry_hypothesis import adjust_from_odometry
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.parameters import ADJUSTMENT, POSE_INIT, TRACKER, WINDOW
from dinodepth_ros.odometry.pose_initialization import (
    PoseInitializer,
    detect_stationary_tracks,
    initialize_pose,
    is_consistent_with_tracks,
)
from dinodepth_ros.odometry.sliding_window import Keyframe, SlidingWindow, compute_odometry_delta


@dataclass(frozen=True)
class TrackingResult:
    previous_from_camera: Pose
    relative_pose_covariances: Array | None  # (K, 6, 6); None while the camera is stationary
    landmark_loss_fraction: float  # of `scale_weight`
    drift_variance: float  # of the log scale


class SlidingWindowEstimator:
    def __init__(
        self,
        rectification: RectificationMap,
        initializer: PoseInitializer,
        rolling_shutter: RollingShutterEstimator,
        frame: Keyframe,
        image: Array,
    ) -> None:
        self.window, self.map_from_camera = SlidingWindow(), np.eye(4)
        self.current_frame, self._image = frame, image
        self._initializer, self._rolling_shutter = initializer, rolling_shutter
        self._camera_model = rectification.camera_model
        self._pixel_rad = 1 / self._camera_model.focal_px[0]
        self._mask = tracker.compute_trackable_mask(rectification.valid_mask)
        self._depth_prior: tuple[Array, Pose] | None = None  # with its map_from_camera
        self._initialized_ns = frame.stamp_ns - POSE_INIT.min_period_ns
        self._log_scale_correction = 0.0
        self._are_priors_stale, self._keyframe_track_count = False, 0
        self.add_keyframe(frame)

    def copy(self) -> "SlidingWindowEstimator":
        other = copy(self)
        other.window = copy(self.window)
        return other

    def set_depth_prior(self, inverse_depth: Array, map_from_camera: Pose) -> None:
        """Take the network's relative inverse depth for the current frame or an earlier one."""
        self._depth_prior, self._are_priors_stale = (inverse_depth, map_from_camera), True

    def reinitialize_with_depth_prior(self) -> bool:
        """Restart the window from the active tracks if the first depth prior has just arrived.

        Without a prior, rotation and lateral translation are ambiguous, so the map is discarded.
        """
        if self.window.has_depth_prior:
            return False
        self._update_priors()
        old = self.window.landmarks
        if not (self.window.has_depth_prior and old.track_length.any()):
            return False
        self.window, self._log_scale_correction = SlidingWindow(has_depth_prior=True), 0.0
        landmarks = Landmarks.from_priors(old.pixels, old.rays, old.prior_inverse_range)
        self.window.add_keyframe(self.current_frame, landmarks)
        return True

    def needs_keyframe(self) -> bool:
        min_count = WINDOW.min_surviving_fraction * self._keyframe_track_count
        return len(self.window.landmarks) < min_count or self.window.has_keyframe_baseline()

    @profile_stage("track")
    def add_keyframe(self, keyframe: Keyframe) -> None:
        old = self.window.landmarks
        pixels = tracker.detect_corners(self._image, old.pixels, self._mask)
        rays, prior = self._camera_model.unproject_pixels(pixels), np.ones(len(pixels))
        if len(old) and len(pixels):  # the nearest neighbor's
            prior = old.prior_inverse_range[(rays @ old.rays.T).argmax(axis=1)]
        self.window.add_keyframe(keyframe, Landmarks.from_priors(pixels, rays, prior))
        self._are_priors_stale, self._keyframe_track_count = True, len(self.window.landmarks)

    def track_frame(
        self,
        frame: Keyframe,
        image: Array,
        predictions: Sequence[Pose],
        factors: OdometryFactors,
        odometry_scale: ScaleEstimate,
    ) -> TrackingResult | None:
        """Return None, and keep `current_frame`, if fewer than `min_track_count` tracks remain.

        `predictions` are hypotheses for previous_from_camera, most probable first.
        """
        has_odometry = bool(factors.has_delta[-1])
        pixels, is_tracked = self._track_features(image, predictions, has_odometry=has_odometry)
        if is_tracked.sum() < TRACKER.min_track_count:
            return None
        with profile_stage("motion"):
            self._update_priors()
        old, elapsed_s = self.window.landmarks, frame.compute_elapsed_s(self.current_frame)
        is_static = detect_stationary_tracks(old, pixels, is_tracked, frame, elapsed_s)
        result = (
            self._update_moving(frame, pixels, is_tracked, predictions, factors, odometry_scale)
            if is_static is None
            else self._update_stationary(pixels, is_static)
        )
        if result is None:
            return None
        new, stationary_s = self.window.landmarks, frame.stationary_duration_s
        self.window.landmarks = replace(
            new,
            stationary_pixels=new.stationary_pixels if stationary_s else new.pixels,
            stationary_duration_s=np.minimum(new.stationary_duration_s + elapsed_s, stationary_s),
        )
        self._image, self.current_frame = image, frame
        return result

    @profile_stage("track")
    def _track_features(
        self, image: Array, predictions: Sequence[Pose], *, has_odometry: bool
    ) -> tuple[Array, Array]:
        # Half-resolution tracks are less precise, and need odometry to constrain the pose.
        track = tracker.track_features_multiscale if has_odometry else tracker.track_features
        old, attempts = self.window.landmarks, []
        for pose in predictions:
            pixels, in_image = self._camera_model.project_points(old.propagate_landmarks(pose).rays)
            pixels = np.where(in_image[:, None], pixels, old.pixels)
            attempt = track(self._image, image, old.pixels, pixels, self._mask)
            attempts.append(attempt)
            if attempt[1].sum() > WINDOW.sufficient_tracked_fraction * len(old):
                break
        return max(attempts, key=lambda attempt: attempt[1].sum())

    def _update_priors(self) -> None:
        if self._depth_prior is None or not self._are_priors_stale:
            return
        (inverse_depth, map_from_source), self._are_priors_stale = self._depth_prior, False
        window, pose = self.window, invert_pose(self.map_from_camera) @ map_from_source
        landmarks = update_depth_priors(window.landmarks, inverse_depth, self._camera_model, pose)
        if landmarks is not None:
            window.landmarks, window.has_depth_prior = landmarks, True

    def _update_stationary(self, pixels: Array, is_static: Array) -> TrackingResult:
        window, old = self.window, self.window.landmarks
        new = replace(old, pixels=pixels).update_dynamic_probability(np.zeros(len(old)))
        window.landmarks = new.fuse_triangulation(
            new.window_inverse_range, new.window_variance, has_depth_prior=window.has_depth_prior
        )
        window.filter_landmarks(is_static)
        return TrackingResult(np.eye(4), None, *compute_landmark_loss_drift(old, is_static))

    def _update_moving(
        self,
        frame: Keyframe,
        pixels: Array,
        is_tracked: Array,
        predictions: Sequence[Pose],
        factors: OdometryFactors,
        odometry_scale: ScaleEstimate,
    ) -> TrackingResult | None:
        old, window, previous = self.window.landmarks, copy(self.window), self.current_frame
        has_prior, elapsed_s = window.has_depth_prior, frame.compute_elapsed_s(previous)
        with profile_stage("pose net"):
            window.filter_landmarks(is_tracked)
            tracked, pixels = window.landmarks, pixels[is_tracked]
            rays = self._camera_model.unproject_pixels(pixels)
            step, probability = self._initialize_pose(frame, tracked, rays, predictions)
        with profile_stage("motion"):
            unclassified = tracked
            if has_prior:
                tracked = tracked.update_dynamic_probability(probability)
            twist = to_vector(step) / elapsed_s
            # The central difference is a better estimate of the previous frame's twist.
            previous.twist = (previous.twist + twist) / 2 if previous.twist.any() else twist
            window.landmarks = replace(tracked.propagate_landmarks(step), rays=rays)
            window.keyframe_from_camera = window.keyframe_from_camera @ step
            adjust_window = partial(
                adjust_bundle,
                factors=factors,
                rolling_shutter=self._rolling_shutter,
                twist=twist,
                sigma_rad=ADJUSTMENT.track_sigma_px * self._pixel_rad,
            )
            solution = adjust_window(window)
            if has_prior and (
                other := adjust_from_odometry(
                    solution, factors, unclassified.dynamic_probability, adjust_window
                )
            ):
                solution, tracked = other, unclassified
            if scenery := adjust_to_scenery(
                solution, frame, odometry_scale, self._pixel_rad, adjust_window
            ):
                solution, tracked = scenery, tracked.mark_moving(scenery.window.landmarks.has_moved)
            window, inverse_range = copy(solution.window), solution.inverse_range
            variance, covariances = solution.compute_covariances()
            min_inverse_range = -ADJUSTMENT.max_negative_inverse_range_sigmas * np.sqrt(variance)
            is_inlier = solution.compute_track_errors() < ADJUSTMENT.max_track_error_sigmas
            is_inlier &= ~(inverse_range < min_inverse_range)
            if is_inlier.sum() < TRACKER.min_track_count:
                return None

            # Bundle adjustment constrains the scale gauge only weakly, so restore the map unit.
            factor = window.landmarks[is_inlier].estimate_scale_factor(inverse_range[is_inlier])
            window.keyframe_from_camera[:, :3, 3] /= factor
            previous_from_keyframe = invert_pose(self.window.keyframe_from_camera[-1])
            step = previous_from_keyframe @ window.keyframe_from_camera[-1]
            bias = ADJUSTMENT.false_parallax_per_rad * window.compute_rotation_per_baseline()
            new = replace(tracked.propagate_landmarks(step), pixels=pixels, rays=rays)
            new = new.fuse_triangulation(
                factor * inverse_range, factor**2 * variance + bias**2, has_depth_prior=has_prior
            )
            window.landmarks = new if has_prior else update_priors_from_triangulation(new)
            window.filter_landmarks(is_inlier)

            # Measured against a leading vehicle, the path shrinks while the map unit is intact.
            rescaling = 1.0
            if unclassified.is_static.mean() > WINDOW.min_static_fraction:
                rescaling = window.compute_path_ratio(self.window, covariances) or factor
            self.window, frame.twist = window, to_vector(step) / elapsed_s
            self.map_from_camera = self.map_from_camera @ step
            if self.needs_keyframe():
                self._rolling_shutter.update_estimate(*solution.compute_readout_normal_equation())
            retained = np.flatnonzero(is_tracked)[is_inlier]
            loss_fraction, loss_drift = compute_landmark_loss_drift(old, retained)
            self._log_scale_correction, correction_drift = compute_scale_correction_drift(
                self._log_scale_correction, rescaling, elapsed_s
            )
            return TrackingResult(step, covariances, loss_fraction, loss_drift + correction_drift)

    def _initialize_pose(
        self, frame: Keyframe, landmarks: Landmarks, rays: Array, predictions: Sequence[Pose]
    ) -> tuple[Pose, Array]:
        """Return previous_from_camera, and each track's dynamic probability."""
        step, probability = predictions[0], landmarks.dynamic_probability
        pixel_rad = self._pixel_rad
        is_due = not 0 < frame.stamp_ns - self._initialized_ns < POSE_INIT.min_period_ns
        if is_due or not is_consistent_with_tracks(step, landmarks, rays, pixel_rad):
            self._initialized_ns = frame.stamp_ns
            is_driving = frame.speed_m_per_s > POSE_INIT.min_driving_speed_m_per_s
            step, probability = initialize_pose(
                self._initializer, landmarks, rays, predictions, pixel_rad, is_driving=is_driving
            )
        # Without a prior, rotation and lateral translation are ambiguous: keep only the length.
        delta = compute_odometry_delta(self.current_frame, frame)
        if not self.window.has_depth_prior and delta is not None:
            units_per_m = np.linalg.norm(step[:3, 3]) / (np.linalg.norm(delta[:3, 3]) + 1e-9)
            step = make_pose(delta[:3, :3], delta[:3, 3] * units_per_m)
        return step, probability
