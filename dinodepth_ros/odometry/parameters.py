"""The tuned constants of visual odometry, in one frozen class per stage.

Constants that trained weights depend on stay with their networks. "Parallax" is a translation over
the median range, and a landmark's "prior" is the depth network's inverse range.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrackerParameters:
    max_track_count: int = 300
    min_track_count: int = 20  # tracking fails below it
    high_pass_size_px: tuple[int, int] = (41, 41)
    high_pass_gain: float = 0.8  # fraction of the local mean that is subtracted
    border_px: int = 5
    window_size_px: tuple[int, int] = (9, 9)
    forward_pyramid_level: int = 3
    backward_pyramid_level: int = 1
    max_iteration_count: int = 12
    convergence_px: float = 0.02
    max_forward_backward_px: float = 0.7
    min_correlation: float = 0.7  # noise and occluding edges give less
    patch_offsets_px: tuple[int, ...] = (-5, -3, -1, 1, 3, 5)
    # The second attempt, at half resolution, where noise and motion blur defeat the first.
    coarse_tracked_fraction: float = 0.5  # below which it is made
    # Corner detection, at half resolution.
    cells_per_track: float = 1.25  # low, so that low-contrast ground gets corners too
    min_cell_px: int = 4
    exclusion_radius_cells: float = 0.6  # around an existing track
    suppression_size_px: tuple[int, int] = (7, 7)
    min_eigenvalue: float = 1e-4  # above sensor noise on a textureless surface


@dataclass(frozen=True)
class LandmarkParameters:
    """Sigmas and ratios are relative to the prior."""

    max_triangulated_sigma: float = 0.15
    prior_sigma: float = 0.3
    min_sigma: float = 0.05
    min_inverse_range_ratio: float = 0.05
    min_range_ratio: float = 0.1  # after over before one propagation
    min_depth_per_range: float = 0.05
    min_prior_ratio: float = 0.3  # of a triangulation that replaces the prior
    variance_growth_per_parallax: float = 3.0
    filter_inertia: float = 2.0  # successive windows share keyframes, and so are correlated
    innovation_sigmas: float = 2.0  # above which the variance is inflated
    # The weight in maintaining the map unit.
    mature_track_length: int = 4
    track_length_offset: float = 0.2
    max_static_weight: float = 1.01  # over 1, so that dynamic landmarks retain some
    scale_kernel_log_ratio: float = 0.2
    # A point that moves with the camera triangulates below this ratio.
    dynamic_inverse_range_ratio: float = 0.6
    dynamic_sigmas: float = 2.0
    min_dynamic_update_rate: float = 0.4
    dynamic_threshold: float = 0.5  # probability


@dataclass(frozen=True)
class ScaleDriftParameters:
    # Sigmas of the log scale per replacement of all landmarks: with parallax, and without.
    triangulated_sigma: float = 0.025
    prior_sigma: float = 0.09
    triangulated_count_scale: int = 15  # that reduces the latter's variance by a factor of e
    correction_fraction: float = 0.35  # of the accumulated change of unit, which 3 sigmas cover
    correction_time_constant_s: float = 1.0


@dataclass(frozen=True)
class SlidingWindowParameters:
    max_keyframe_count: int = 8
    min_shared_track_count: int = 8  # between the oldest keyframe and the current frame
    # A new keyframe needs the window's parallax over the divisor, clamped to these limits.
    parallax_divisor: float = 3
    min_keyframe_parallax: float = 0.008
    max_keyframe_parallax: float = 0.08
    min_surviving_fraction: float = 0.7  # of the last keyframe's tracks
    min_path_sigmas: float = 4  # of the keyframes' path length, for it to show the map unit
    min_static_fraction: float = 0.5  # of the tracks, likewise
    prior_anchor_sigma: float = 0.135  # relative, of an anchor without parallax
    prior_anchor_inflation: float = 4  # of its variance, per `min_track_count` triangulated ones
    sufficient_tracked_fraction: float = 0.6  # at which no further motion prediction is tried


@dataclass(frozen=True)
class PoseInitializationParameters:
    # Within this period, the initializer runs only if the prediction does not fit the tracks.
    min_period_ns: int = 90_000_000
    inlier_px: float = 1.0
    min_inlier_fraction: float = 0.9
    min_driving_speed_m_per_s: float = 0.1
    # For a predicted translation to override the initializer's.
    min_translation_difference: float = 0.25  # relative to the prediction
    min_informative_px: float = 1.2  # between the reprojections of two hypotheses
    inlier_residual_fraction: float = 0.3  # of that separation
    dynamic_residual_fraction: float = 0.4
    min_inlier_count: int = 10
    prior_inlier_weight: float = 0.4  # of a landmark that is not triangulated
    # For the predicted heading to override a lateral translation.
    same_heading_cosine: float = 0.985  # 10°
    rotation_iteration_count: int = 3
    min_cauchy_scale_px: float = 0.3
    residual_ratio: float = 2
    vote_margin_px: float = 0.5
    crossing_margin_px: float = 2.0
    min_crossing_count: int = 6


@dataclass(frozen=True)
class MovingLandmarkParameters:
    """Ratios are of the observed parallax or translation to that which odometry predicts."""

    keyframe_count: int = 2  # of the newest, from which parallax is measured
    max_translation_ratio: float = 0.92  # below which a moving group is sought
    min_window_length: int = 5  # the ranges of a shorter window have not settled
    max_rotation_per_parallax: float = 0.5
    min_parallax_px: float = 2.0
    neighbor_count: int = 5
    log_range_weight: float = 0.3  # in the distance between neighbors, relative to radians
    max_scenery_error: float = 0.12
    max_receding_ratio: float = 0.75
    min_group_size: int = 10


@dataclass(frozen=True)
class ZeroVelocityParameters:
    min_duration_s: float = 0.29  # of stationary odometry
    # An inlier was tracked for this fraction of that duration, which is capped.
    min_observed_fraction: float = 0.6
    max_duration_s: float = 5.0
    inlier_px: float = 0.7
    max_displacement_px: float = 1.5  # of a track that is retained
    min_inverse_range_ratio: float = 0.3  # over the median; distant points show no translation


@dataclass(frozen=True)
class BundleAdjustmentParameters:
    max_iteration_count: int = 20  # one or two are usual
    convergence_per_observation: float = 0.03  # predicted cost reduction, in squared sigmas
    pose_damping: float = 1e-2
    track_sigma_px: float = 0.5
    cauchy_scale_sigmas: float = 2.0
    cauchy_median_factor: float = 2  # lower limit of the squared scale, over the median residual's
    odometry_kernel_sigmas: float = 3.0
    # Relative. The network's errors are spatially correlated, so each prior has a low weight.
    prior_sigma: float = 0.7
    uninformed_prior_sigma: float = 5.0  # before the first depth prior
    prior_kernel_factor: float = 3
    filter_variance_inflation: float = 30.0  # the window holds most of the filter's observations
    dynamic_weight_reduction: float = 0.97
    negative_inverse_range_scale: float = 0.2  # relative, of the Cauchy weight behind the camera
    observations_per_independent: float = 2  # a track drifts, so its observations are correlated
    max_track_error_sigmas: float = 4.0
    max_negative_inverse_range_sigmas: float = 3
    max_odometry_cost_ratio: float = 1.1  # up to which a solution that fits odometry is preferred
    # Rolling shutter and calibration errors convert this fraction of a rotation to parallax.
    false_parallax_per_rad: float = 0.02


@dataclass(frozen=True)
class OdometryNoiseParameters:
    min_sigma_m: float = 0.002
    sigma_m_per_rad: float = 0.03  # as from extrinsics that were estimated by eye
    rotation_sigma_per_rad: float = 0.03
    distance_sigma: float = 0.04  # relative, of one step
    # Of the heading, then of the rotation about each camera axis. Wheels do not measure pitch.
    initial_sigmas_rad: tuple[float, ...] = (0.15, 0.006, 0.006, 0.006)
    min_sigmas_rad: tuple[float, ...] = (0.03, 0.002, 0.002, 0.002)
    learning_rate: float = 0.1
    residual_inflation: float = 1.5  # the factors bias the visual pose toward odometry
    max_residual_sigmas: float = 3
    yaw_forgetting_factor: float = 0.997
    yaw_regularization: tuple[float, float] = (0.01, 0.1)  # of the scale error and of the drift
    heading_regularization: float = 1e-3  # map units


@dataclass(frozen=True)
class OdometryGateParameters:
    gate_sigmas: float = 3.0
    min_slip_fraction: float = 0.16  # of a length; valid odometry occasionally has this error
    max_heading_error_rad: float = 0.35
    min_lateral_angle_rad: float = 0.6
    max_ambiguous_rotation_rad: float = 0.015  # that noise exchanges for lateral translation
    max_rotation_error_rad: float = 0.05
    max_rotation_error_fraction: float = 0.5
    max_informative_sigma: float = 0.2  # relative; a noisier step is evidence of nothing
    max_scale_sigma: float = 0.4  # above it, the scale is acquired again
    max_frame_period_s: float = 0.5  # that one frame adds to the durations below
    # A step is above the noise from these multiples of its visual sigma and of `min_sigma_m`.
    min_visual_sigmas: float = 4
    min_odometry_sigmas: float = 3
    # Without such steps, the window is inconsistent if only one of the two sensors moves.
    stationary_visual_sigmas: float = 3
    moving_odometry_m: float = 0.5
    stationary_odometry_m: float = 0.01
    moving_parallax: float = 0.1
    min_step_count: int = 2  # a single step fits any scale
    revalidation_step_count: int = 5
    extra_consensus_step_count: int = 2
    recent_step_count: int = 3
    confirmation_step_count: int = 2
    min_retained_fraction: float = 0.3  # of the landmarks from before an inconsistency
    # A candidate scale replaces the scale after odometry has fitted it for a timeout, in motion.
    min_candidate_sigmas: float = 2
    candidate_timeout_s: float = 8.0
    min_smaller_candidate_timeout_s: float = 2.0
    smaller_candidate_timeout_factor: float = 2  # times the duration that supported the scale


@dataclass(frozen=True)
class OdometryMonitorParameters:
    # Odometry that exceeds one of these limits has jumped.
    max_speed_m_per_s: float = 60.0
    max_acceleration_m_per_s2: float = 8.0
    max_rate_rad_per_s: float = 6.0
    min_derivative_period_s: float = 0.1
    max_acceleration_period_s: float = 0.3
    max_stationary_speed: float = 0.002  # m/s and rad/s
    max_stationary_parallax: float = 2e-4
    max_planar_tilt_rad: float = 1e-3  # odometry with less roll and pitch does not measure them


@dataclass(frozen=True)
class OrientationCheckParameters:
    # Of the difference between a visual step and odometry's.
    min_rotation_sigma_rad: float = 0.002
    drift_sigma_rad_per_s: float = 0.015
    rotation_sigma_per_rad: float = 0.15
    heading_sigma_rad: float = 0.12
    # A step votes if one prediction is outside the gate, and that many times worse than the other.
    gate_sigmas: float = 3.0
    min_ratio: float = 2.5
    conflict_votes: int = 3
    max_votes: int = 6


@dataclass(frozen=True)
class FocalLengthParameters:
    """Sigmas are of the log of the focal length, unless their name says otherwise."""

    # One measurement, from two views.
    min_rotation_rad: float = 0.05
    min_track_count: int = 20
    iteration_count: int = 6
    initial_sigma: float = 0.5
    max_log_factor: float = 1.5
    track_sigma_px: float = 0.5
    depth_sigma: float = 0.2  # relative, of a landmark's prior
    outdated_depth_sigma: float = 2.0
    shift_sigma: float = 0.05  # of all priors, relative to their median
    cauchy_scale_squared: float = 2.0
    independent_track_count: int = 10  # the priors' errors are spatially correlated
    # The comparison of its rotation with odometry's.
    min_axis_cosine: float = 0.9
    min_rotation_sigma_rad: float = 0.004
    drift_sigma_rad_per_s: float = 0.01
    # The fusion of the newest measurements.
    history_length: int = 30
    min_measurement_count: int = 5
    min_measurement_sigma: float = 0.12
    visual_bias_sigma: float = 0.05  # from distortion and rolling shutter
    yaw_scale_sigma: float = 0.12  # of odometry that reads less rotation than the image
    skid_sigma: float = 0.4  # of odometry that reads more, as skidding wheels do
    # A conflict begins this many sigmas beyond the tolerance, and ends within the tolerance.
    gate_sigmas: float = 2.0
    tolerance: float = 0.12
    max_yaw_error: float = 0.25  # to end one, since self-calibration then lacks the network's depth


@dataclass(frozen=True)
class TimeOffsetParameters:
    initial_sigma_s: float = 0.05
    min_sigma_s: float = 0.004
    max_offset_s: float = 0.4
    sample_duration_s: float = 0.08
    sample_count: int = 14
    min_correlation: float = 0.75
    min_twist_change: float = 0.008  # m/s or rad/s per sample
    min_noise: tuple[float, float] = (3e-4, 1e-4)  # m, rad
    variance_inflation: float = 3
    # An innovation over either limit needs confirmation by the next.
    gate_sigmas: float = 3
    max_innovation_s: float = 0.1
    linearization_error: float = 0.25  # relative to the correction


@dataclass(frozen=True)
class RollingShutterParameters:
    initial_sigma_s: float = 0.02
    max_readout_s: float = 0.06
    independent_fraction: float = 0.02  # windows overlap, and a track's errors persist
    forgetting_factor: float = 0.995  # per keyframe


@dataclass(frozen=True)
class RelocalizationParameters:
    max_translation_m: float = 0.03
    max_rotation_rad: float = 0.04
    retry_period_ns: int = 300_000_000
    refresh_period_ns: int = 10_000_000_000
    # Ratios of triangulated landmark counts.
    degraded_ratio: float = 0.6
    min_improvement_ratio: float = 1.2


@dataclass(frozen=True)
class VisualOdometryParameters:
    min_brightness: float = 20  # mean gray level
    # m/s or rad/s above which a repeated image is a fault; a simulated camera at rest repeats too.
    max_frozen_speed: float = 0.02
    min_frozen_duration_s: float = 0.5  # over which that speed is averaged
    max_extrapolation_s: float = 0.5  # at constant velocity
    # Translation hypotheses for a map that starts in motion, while it has few keyframes.
    initial_parallaxes: tuple[float, ...] = (0.05, 0.12, 0.25)
    initial_keyframe_count: int = 3
    # In multiples of MAX_SCALE_SIGMA. A learned scale generalizes poorly, so it never gives depth.
    pose_cnn_sigma_ratio: float = 3


@dataclass(frozen=True)
class MotionNoiseParameters:
    """Sigmas, relative to the motion unless a unit is given."""

    # What calibration errors leave in the camera's motion.
    rotation_sigma: float = 0.02
    length_sigma: float = 0.02
    heading_sigma_rad: float = 0.015
    # Of odometry that the camera could not verify, and of odometry that it has contradicted.
    unverified_odometry_sigma: float = 0.1
    unreliable_odometry_sigma: float = 0.6
    stamp_jitter_s: float = 0.003
    stationary_variance: float = 1e-8  # m² and rad²
    # Of motion that nothing measured.
    unknown_speed_m_per_s: float = 2.0
    unknown_rate_rad_per_s: float = 1.0


@dataclass(frozen=True)
class RigOdometryParameters:
    min_step_ns: int = 5_000_000
    max_gap_ns: int = 250_000_000  # over which a camera's twist is extrapolated
    cauchy_scale_squared: float = 12.0  # squared Mahalanobis distance, in six dimensions
    reweighting_iteration_count: int = 3
    max_age_fraction: float = 0.9  # of a camera's frame period, for its twist to be fused
    parallax_sigma: float = 0.001
    transfer_sigma: float = 0.03  # added to a scale that is transferred between cameras
    min_heading_cosine: float = 0.9  # between a camera's translation and the reference cameras'
    max_reference_sigma: float = 0.1


TRACKER = TrackerParameters()
COARSE_TRACKER = TrackerParameters(
    window_size_px=(15, 15), forward_pyramid_level=2, min_correlation=0.6
)
LANDMARK = LandmarkParameters()
SCALE_DRIFT = ScaleDriftParameters()
WINDOW = SlidingWindowParameters()
POSE_INIT = PoseInitializationParameters()
MOVING_LANDMARKS = MovingLandmarkParameters()
ZERO_VELOCITY = ZeroVelocityParameters()
ADJUSTMENT = BundleAdjustmentParameters()
ODOMETRY_NOISE = OdometryNoiseParameters()
GATE = OdometryGateParameters()
MONITOR = OdometryMonitorParameters()
ORIENTATION = OrientationCheckParameters()
FOCAL_LENGTH = FocalLengthParameters()
TIME_OFFSET = TimeOffsetParameters()
ROLLING_SHUTTER = RollingShutterParameters()
RELOCALIZATION = RelocalizationParameters()
VISUAL_ODOMETRY = VisualOdometryParameters()
MOTION_NOISE = MotionNoiseParameters()
RIG_ODOMETRY = RigOdometryParameters()
