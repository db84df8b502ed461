"""Keyframe-based monocular visual odometry for one camera, loosely coupled to wheel odometry."""

from dataclasses import replace

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import NO_ANCHORS, MetricStep, MotionEstimate, RectifiedFrame
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.se3 import to_vector
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.odometry import tracker
from dinodepth_ros.odometry.focal_length_check import FocalLengthCheck
from dinodepth_ros.odometry.metric_step import (
    STATIONARY_STEP,
    compute_odometry_step,
    compute_visual_step,
    get_odometry_sigma,
)
from dinodepth_ros.odometry.odometry_gate import OdometryGate
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.orientation_check import OrientationCheck
from dinodepth_ros.odometry.parameters import TRACKER, VISUAL_ODOMETRY
from dinodepth_ros.odometry.pose_cnn import PoseCnn
from dinodepth_ros.odometry.pose_initialization import PoseInitializer
from dinodepth_ros.odometry.relocalization import Relocalizer
from dinodepth_ros.odometry.sliding_window import Keyframe, compute_odometry_delta
from dinodepth_ros.odometry.sliding_window_estimator import SlidingWindowEstimator, TrackingResult
from dinodepth_ros.odometry.submap import Submap
from dinodepth_ros.odometry.wheel_odometry import STATE_CONSISTENT, OdometryLookup, OdometryMonitor

IMAGE_DARK = Status(StatusCode.IMAGE_DARK, "light: the lens is covered, or the scene is dark")
NO_TEXTURE = Status(StatusCode.NO_TEXTURE, "texture to track: the camera faces something blank")
TRACKING_LOST = Status(
    StatusCode.TRACKING_LOST, "tracks that last: the picture is blurred, noisy or all new"
)
IMAGE_FROZEN = Status(
    StatusCode.IMAGE_FROZEN, "a live picture: the camera repeats one image while the robot moves"
)


class VisualOdometry:
    def __init__(
        self, rectifier: Rectifier, lookup_odometry: OdometryLookup, initializer: PoseInitializer
    ) -> None:
        self.rectifier, self._initializer = rectifier, initializer
        self._pose_cnn = initializer if isinstance(initializer, PoseCnn) else None
        self.odometry_monitor = OdometryMonitor(lookup_odometry)
        self.rolling_shutter = RollingShutterEstimator(rectifier.full_fov_map.camera_model)
        self._relocalizer, self._orientation_check = Relocalizer(), OrientationCheck()
        self._focal_length_check = FocalLengthCheck(rectifier.full_fov_map.camera_model)
        self._submap: Submap | None = None
        self._previous: Keyframe | None = None  # whether or not it was tracked
        self._gray = np.zeros(0)
        self._gray_keyframe: Keyframe | None = None  # the first frame that showed `_gray`

    @property
    def submap_id(self) -> int | None:
        return self._submap.submap_id if self._submap else None

    def set_depth_prior(self, inverse_depth: Array, estimate: MotionEstimate) -> None:
        """Take the network's relative inverse depth for the frame of `estimate`."""
        if self._submap and self._submap.map_id == estimate.map_id:
            self._submap.estimator.set_depth_prior(inverse_depth, estimate.map_from_camera)

    def track_frame(
        self, frame: RectifiedFrame, base_from_camera: Pose, external_scale: ScaleEstimate
    ) -> tuple[MetricStep | None, MotionEstimate | Status]:
        """`external_scale` is what sources other than odometry know of the current submap.

        While the inputs contradict each other, tracking continues only to detect the end of that.
        """
        previous_conflict = self._input_conflict
        odometry_step, step, estimate = self._estimate_motion(
            frame, base_from_camera, external_scale
        )
        conflict = self._input_conflict
        if previous_conflict and not conflict:  # the map and its scales date from the conflict
            self._submap, self._relocalizer = None, Relocalizer()
        if status := conflict or previous_conflict:
            return odometry_step, status
        return step or odometry_step, estimate

    @property
    def _input_conflict(self) -> Status | None:
        return self._orientation_check.conflict or self._focal_length_check.conflict

    def _estimate_motion(
        self, frame: RectifiedFrame, base_from_camera: Pose, external_scale: ScaleEstimate
    ) -> tuple[MetricStep | None, MetricStep | None, MotionEstimate | Status]:
        """Return odometry's step, the visual step, and the estimate."""
        submap, previous, monitor = self._submap, self._previous, self.odometry_monitor
        current = self._previous = Keyframe(frame.stamp_ns, base_from_camera)
        keyframes = submap.estimator.window.keyframes if submap else []
        monitor.assign_odometry(current, [*keyframes, previous] if previous else [])
        odometry_step = compute_odometry_step(
            compute_odometry_delta(previous or current, current),
            is_unreliable=bool(submap and submap.odometry_gate.is_unreliable),
        )
        if self._detect_frozen_image(frame.full_image, current):
            return odometry_step, None, IMAGE_FROZEN
        if self._pose_cnn:
            with profile_stage("pose net"):
                self._pose_cnn.add_image(
                    PosedImage(frame.rgb, self.rectifier.pinhole_model, self.rectifier.valid_mask)
                )

        tracked = self._track_or_relocalize(current, external_scale)
        if tracked is None:
            estimate = self._initialize_map(current, frame.rgb, is_first=not previous)
            return odometry_step, None, estimate
        submap, result, reference = tracked
        with profile_stage("motion"):
            if reference is not previous:
                monitor.time_offset_estimator.clear_samples()
            monitor.check_consistency(submap, result, reference)
            estimate = self._build_estimate(submap, result)
            if self._pose_cnn:
                self._pose_cnn.update_scale(submap)
            is_keyframe = submap.estimator.needs_keyframe() or monitor.needs_keyframe(submap)
            visual_step = self._compute_step(submap, result, is_keyframe)
        if is_keyframe:
            self._check_inputs(submap)
            monitor.update_noise_model(submap.estimator.window, current)
            submap.estimator.add_keyframe(current)
            median_inverse_range = submap.estimator.window.compute_median_inverse_range()
            estimate = replace(estimate, median_inverse_range=median_inverse_range)
        self._relocalizer.update_snapshot(submap)
        # After untracked frames, the visual step would count their odometry steps twice.
        return odometry_step, visual_step if reference is previous else None, estimate

    def _check_inputs(self, submap: Submap) -> None:
        """Add the step that ends at a new keyframe to the evidence of a contradiction."""
        window, current = submap.estimator.window, submap.current_frame
        keyframe, visual = window.keyframes[-1], window.keyframe_from_camera[-1]
        if (delta := compute_odometry_delta(keyframe, current)) is not None:
            elapsed_s = current.compute_elapsed_s(keyframe)
            has_parallax = window.has_keyframe_baseline()
            self._orientation_check.add_step(visual, delta, elapsed_s, has_parallax=has_parallax)
        if window.has_depth_prior:
            self._focal_length_check.add_window(window, current)

    def _track_or_relocalize(
        self, current: Keyframe, external_scale: ScaleEstimate
    ) -> tuple[Submap, TrackingResult, Keyframe] | None:
        """Return the submap that tracks `current`, its result, and the frame it tracked from."""
        tracked, noise = None, self.odometry_monitor.noise_model
        if submap := self._submap:
            submap.external_scale = external_scale
            if submap.estimator.reinitialize_with_depth_prior():
                map_id, submap = submap.map_id, self._start_submap(submap.estimator)
                submap.map_id = map_id
            reference = submap.current_frame
            if result := submap.track_frame(current, self._gray, noise):
                tracked = submap, result, reference
        candidate = submap if tracked else None
        if relocalized := self._relocalizer.try_relocalize(candidate, current, self._gray, noise):
            self._submap = relocalized[0]
        return relocalized or tracked

    def _initialize_map(
        self, current: Keyframe, rgb: Array, *, is_first: bool
    ) -> MotionEstimate | Status:
        is_dark = rgb[::8, ::8].mean() < VISUAL_ODOMETRY.min_brightness
        estimator = SlidingWindowEstimator(
            self.rectifier.full_fov_map,
            self._initializer,
            self.rolling_shutter,
            current,
            self._gray,
        )
        if len(estimator.window.landmarks) < TRACKER.min_track_count:  # keep the old submap
            return IMAGE_DARK if is_dark else NO_TEXTURE
        submap = self._start_submap(estimator)
        if is_dark or not is_first:
            return IMAGE_DARK if is_dark else TRACKING_LOST
        return self._build_estimate(submap, TrackingResult(np.eye(4), None, 0.0, 0.0))

    def _start_submap(self, estimator: SlidingWindowEstimator) -> Submap:
        gate = (
            self._submap.odometry_gate.create_for_new_submap() if self._submap else OdometryGate()
        )
        self._submap = Submap(estimator, gate)
        self.odometry_monitor.time_offset_estimator.clear_samples()
        return self._submap

    @profile_stage("track")
    def _detect_frozen_image(self, image: Array, current: Keyframe) -> bool:
        """Store `image`, and return whether it has stayed the same while the camera moved."""
        gray, first = tracker.preprocess_tracking_image(image), self._gray_keyframe
        if first is None or not np.array_equal(gray, self._gray):
            self._gray, self._gray_keyframe = gray, current
            return False
        elapsed_s = current.compute_elapsed_s(first)
        if (delta := compute_odometry_delta(first, current)) is not None:
            motion = to_vector(delta)
        else:  # assume a constant velocity
            window = self._submap and self._submap.estimator.window
            inverse_range = window.compute_median_inverse_range() if window else 0
            motion = first.twist * np.repeat([inverse_range, 1], 3) * elapsed_s
        duration_s = max(elapsed_s, VISUAL_ODOMETRY.min_frozen_duration_s)
        return bool(np.linalg.norm(motion) > VISUAL_ODOMETRY.max_frozen_speed * duration_s)

    def _compute_step(
        self, submap: Submap, result: TrackingResult, is_keyframe: bool
    ) -> MetricStep | None:
        scale, monitor = submap.scale, self.odometry_monitor
        if not np.isfinite(scale.variance):
            return None
        if result.relative_pose_covariances is None:
            return STATIONARY_STEP
        # Wheels at rest may be right, and one moving object may fill the image.
        slip_sigma = get_odometry_sigma(
            is_unreliable=bool(submap.current_frame.stationary_duration_s)
        )
        variance = max(scale.variance, submap.odometry_gate.is_inconsistent * slip_sigma**2)
        return compute_visual_step(
            result.previous_from_camera,
            result.relative_pose_covariances[-1],
            ScaleEstimate(
                scale.log_scale + np.log(monitor.compute_translation_scale(submap)), variance
            ),
            rotation_bias=monitor.noise_model.yaw_scale_error,
            is_cumulative=is_keyframe,
        )

    def _build_estimate(self, submap: Submap, result: TrackingResult) -> MotionEstimate:
        estimator, gate, scale = submap.estimator, submap.odometry_gate, submap.scale
        window, twist = estimator.window, estimator.current_frame.twist
        # Without a depth prior or odometry, translation and rotation are ambiguous.
        is_constrained = window.has_depth_prior or gate.scale.is_converged
        triangulated, filtered = (
            window.build_anchors() if is_constrained else (NO_ANCHORS, NO_ANCHORS)
        )
        median_inverse_range = window.compute_median_inverse_range()
        return MotionEstimate(
            map_id=submap.map_id,
            submap_id=submap.submap_id,
            map_from_camera=estimator.map_from_camera,
            twist=twist,
            metric_twist=twist * np.repeat([scale.meters_per_unit * scale.is_converged, 1], 3),
            parallax=result.previous_from_camera[:3, 3] * median_inverse_range,
            triangulated_anchors=triangulated,
            filtered_anchors=filtered,
            median_inverse_range=median_inverse_range,
            has_tracks=bool(window.landmarks.track_length.any()),
            odometry_scale=gate.rejection_reason or gate.scale,
            is_odometry_consistent=self.odometry_monitor.state == STATE_CONSISTENT,
            drift_variance=result.drift_variance,
        )
