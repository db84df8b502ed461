"""The initial relative pose for bundle adjustment, and zero-velocity detection."""

from collections.abc import Callable, Sequence

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import invert_pose, make_pose, orthonormalize_rotation
from dinodepth_ros.odometry.landmarks import Landmarks
from dinodepth_ros.odometry.parameters import POSE_INIT, TRACKER, ZERO_VELOCITY
from dinodepth_ros.odometry.sliding_window import Keyframe

# (rays before, rays after, inverse ranges before) -> (after_from_before, dynamic probabilities)
PoseInitializer = Callable[[Array, Array, Array], tuple[Pose, Array]]


def is_consistent_with_tracks(
    previous_from_camera: Pose, landmarks: Landmarks, rays: Array, pixel_rad: float
) -> bool:
    pose = invert_pose(previous_from_camera)
    residual = np.linalg.norm(_predict_rays(landmarks, pose[:3, :3], pose[:3, 3]) - rays, axis=1)
    return bool((residual < POSE_INIT.inlier_px * pixel_rad).mean() > POSE_INIT.min_inlier_fraction)


def initialize_pose(
    initializer: PoseInitializer,
    landmarks: Landmarks,
    rays: Array,
    predictions: Sequence[Pose],
    pixel_rad: float,
    *,
    is_driving: bool,
) -> tuple[Pose, Array]:
    """Return previous_from_camera, and each track's dynamic probability.

    A large moving vehicle can dominate `initializer`, whereas wheel slip or a sudden stop leaves a
    prediction without inliers. So the first of `predictions` with enough inliers overrides it.
    """
    pose, probability = initializer(landmarks.rays, rays, landmarks.prior_inverse_range)
    expected = invert_pose(predictions[0])
    parallax = np.linalg.norm(expected[:3, 3]) * compute_median(landmarks.prior_inverse_range)
    has_heading = is_driving or parallax / pixel_rad > POSE_INIT.min_informative_px
    if has_heading and (result := _restore_heading(pose, expected, landmarks, rays, pixel_rad)):
        return result
    rotation, translation = pose[:3, :3], pose[:3, 3]  # wheels do not measure pitch
    hypothesis = _predict_rays(landmarks, rotation, translation)

    def classify_tracks(first: Array, second: Array, fraction: float) -> tuple[Array, Array]:
        """Return which tracks discriminate two reprojections, and which are outliers of `first`."""
        separation = np.linalg.norm(first - second, axis=1)
        is_outlier = np.linalg.norm(rays - first, axis=1) > fraction * separation
        return separation > POSE_INIT.min_informative_px * pixel_rad, is_outlier

    for candidate in (invert_pose(prediction)[:3, 3] for prediction in predictions):
        length = np.linalg.norm(candidate)
        if np.linalg.norm(candidate - translation) > POSE_INIT.min_translation_difference * length:
            predicted = _predict_rays(landmarks, rotation, candidate)
            is_informative, is_outlier = classify_tracks(
                predicted, hypothesis, POSE_INIT.inlier_residual_fraction
            )
            # In a new map, priors suffice if odometry confirms the motion. They do not for a
            # shorter translation, which a leading vehicle would support too.
            use_priors = is_driving and landmarks.is_triangulated.sum() < POSE_INIT.min_inlier_count
            use_priors &= bool(length > np.linalg.norm(translation))
            weight = POSE_INIT.prior_inlier_weight if use_priors else landmarks.is_triangulated
            if ((is_informative & ~is_outlier) * weight).sum() >= POSE_INIT.min_inlier_count:
                translation, hypothesis = candidate, predicted
                is_classified = is_informative & use_priors
                probability = np.where(is_classified, is_outlier, landmarks.dynamic_probability)
                break
    # A landmark of known range that lacks its predicted parallax has started to move.
    is_informative, is_outlier = classify_tracks(
        hypothesis, landmarks.rays @ rotation.T, POSE_INIT.dynamic_residual_fraction
    )
    is_accepted = np.array_equal(translation, pose[:3, 3])  # the initializer's translation
    is_classified = is_informative & (landmarks.is_triangulated | landmarks.is_dynamic)
    updated = np.maximum(is_outlier, probability * is_accepted)
    probability = np.where(is_classified, updated, probability)
    return invert_pose(make_pose(rotation, translation)), probability


def _restore_heading(
    proposed: Pose, expected: Pose, landmarks: Landmarks, rays: Array, pixel_rad: float
) -> tuple[Pose, Array] | None:
    """Return as `initialize_pose` does, if the static landmarks support the `expected` heading.

    An object that crosses nearby resembles a lateral translation, which a false rotation cancels
    for distant points. So the rotation of `expected` is refitted, by iteratively reweighted
    orthogonal Procrustes (Schönemann, 1966). Both poses are camera_from_previous.
    """
    rotation, translation, is_known = expected[:3, :3], expected[:3, 3], landmarks.is_triangulated
    norms = np.linalg.norm(translation) * np.linalg.norm(proposed[:3, 3])
    is_same_heading = translation @ proposed[:3, 3] >= POSE_INIT.same_heading_cosine * norms
    if is_same_heading or is_known.sum() < POSE_INIT.min_inlier_count:
        return None

    def reproject_landmarks(rotation: Array, translation: Array) -> tuple[Array, Array]:
        predicted = _predict_rays(landmarks, rotation, translation)
        return predicted, np.linalg.norm(rays - predicted, axis=1) / pixel_rad

    predicted, error_px = reproject_landmarks(rotation, translation)
    for _ in range(POSE_INIT.rotation_iteration_count):
        scale_px = max(compute_median(error_px[is_known]), POSE_INIT.min_cauchy_scale_px)
        weight = is_known / (scale_px**2 + error_px**2)
        rotation = orthonormalize_rotation(rays.T * weight @ predicted) @ rotation
        predicted, error_px = reproject_landmarks(rotation, translation)
    _, proposed_error_px = reproject_landmarks(proposed[:3, :3], proposed[:3, 3])
    ratio, margin_px = POSE_INIT.residual_ratio, POSE_INIT.vote_margin_px
    expected_votes = (is_known & (proposed_error_px > ratio * error_px + margin_px)).sum()
    proposed_votes = (is_known & (error_px > ratio * proposed_error_px + margin_px)).sum()
    is_crossing = error_px > ratio * proposed_error_px + POSE_INIT.crossing_margin_px
    if not (
        expected_votes >= proposed_votes
        and compute_median(error_px[is_known]) < POSE_INIT.inlier_px
        and is_crossing.sum() >= POSE_INIT.min_crossing_count
    ):
        return None
    probability = np.maximum(is_crossing, landmarks.dynamic_probability)
    return invert_pose(make_pose(rotation, translation)), probability


def _predict_rays(landmarks: Landmarks, rotation: Array, translation: Array) -> Array:
    points = landmarks.rays @ rotation.T + landmarks.inverse_range[:, None] * translation
    return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True))


def detect_stationary_tracks(
    landmarks: Landmarks, pixels: Array, is_tracked: Array, frame: Keyframe, elapsed_s: float
) -> Array | None:
    """Return which tracks are static since odometry stopped, or None if the camera has moved.

    Tracks alone cannot distinguish a departing vehicle from a reversing camera, and odometry alone
    may be frozen. So this requires both stationary odometry and nearby static tracks.
    """
    if frame.stationary_duration_s < ZERO_VELOCITY.min_duration_s:
        return None
    offsets_px, prior = pixels - landmarks.stationary_pixels, landmarks.prior_inverse_range
    displacement_px = np.where(is_tracked, np.linalg.norm(offsets_px, axis=1), np.inf)
    duration_s = min(frame.stationary_duration_s, ZERO_VELOCITY.max_duration_s)
    observed_s = landmarks.stationary_duration_s + elapsed_s
    is_inlier = displacement_px < ZERO_VELOCITY.inlier_px
    is_inlier &= prior > ZERO_VELOCITY.min_inverse_range_ratio * compute_median(prior)
    is_inlier &= observed_s > ZERO_VELOCITY.min_observed_fraction * duration_s
    if is_inlier.sum() < TRACKER.min_track_count:
        return None
    return displacement_px < ZERO_VELOCITY.max_displacement_px
