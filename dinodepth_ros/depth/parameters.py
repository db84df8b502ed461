"""The tuned constants of depth estimation, in one frozen class per stage.

Sigmas are relative to the depth unless a unit is given.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StitchingParameters:
    # Priors on a tile's log scale: the constant, two linear and three quadratic coefficients.
    log_scale_sigmas: tuple[float, ...] = (3.0, 0.15, 0.15, 0.08, 0.08, 0.08)
    shift_sigma: float = 0.1  # over the tile's mean inverse depth
    disparity_shift_sigma: float = 0.6
    min_shifted_ratio: float = 0.5  # of inverse depth after a shift to that before
    overlap_sigma: float = 0.06
    initial_sigma_factor: float = 3  # on `overlap_sigma`, in the first iteration
    ground_sigma: float = 0.04
    full_confidence_weight: float = 0.25  # blending weight below which a residual counts less
    max_blend_fraction: float = 0.999  # above it, a cell is outside the overlaps
    independent_cell_count: int = 150  # adjacent cells have correlated errors
    max_sky_probability: float = 0.3
    min_ground_probability: float = 0.7
    min_ground_cell_count: int = 40
    # Dark pixels at the rim of a fisheye image show the lens barrel.
    rim_cosine: float = 0.26
    max_vignette_brightness: int = 24
    vignette_dilation_px: int = 9
    stride_px: int = 6
    iteration_count: int = 4
    plane_iteration_count: int = 3


@dataclass(frozen=True)
class DisparityShiftParameters:
    root_far_fraction_grid: tuple[float, float, int] = (0.04, 0.98, 40)  # start, stop, count
    network_sigma: float = 0.08
    degrees_of_freedom: int = 4  # of the Student's t likelihood
    independent_anchor_count: int = 25  # adjacent anchors have correlated errors
    max_sigma: float = 0.15  # due to the shift; a pixel above it gets no depth


@dataclass(frozen=True)
class GroundAnchorParameters:
    min_probability: float = 0.7
    min_coplanar_probability: float = 0.1  # for a cell in the plane of the confident cells
    min_image_fraction: float = 0.025
    mismatch_count_factor: float = 4  # on the minimum count, for ground above the horizon
    min_depression: float = 0.06  # height over depth; below it, the tilt error dominates
    flatness_sigma: float = 0.02
    tilt_sigma_rad: float = 0.008
    roll_sigma_rad: float = 0.02
    slope_regularization: float = 0.04  # over the mean depression
    max_pitch_error: float = 0.35  # relative, in inverse depth
    max_roll_error_rad: float = 0.2
    roll_weight: float = 0.7  # of the network's roll, against the configured roll
    max_roughness: float = 0.08  # median relative distance from the plane
    # The inlier thresholds, over `max_roughness`.
    confident_roughness_factor: float = 2
    coplanar_roughness_factor: float = 0.6
    outlier_depression_factor: float = 1.5  # on `min_depression`
    max_outlier_fraction: float = 0.05
    # Many cells below the plane indicate a table top.
    below_plane_ratio: float = 0.7  # over the plane's inverse depth
    max_below_plane_fraction: float = 0.04  # of the image
    stride_px: int = 4
    max_anchor_count: int = 80


@dataclass(frozen=True)
class GroundNormalParameters:
    max_climb_rad: float = 0.15
    # Between the mean translation and the plane: of the extrinsics, and as estimated.
    max_initial_residual_rad: float = 0.07
    max_residual_rad: float = 0.02
    prior_parallax: float = 0.1  # the weight of the configured extrinsics
    decay_parallax: float = 3.0
    point_stride: int = 7
    iteration_count: int = 5


@dataclass(frozen=True)
class RangeAnchorParameters:
    min_anchor_count: int = 20
    max_anchor_count: int = 120
    sigma: float = 0.02
    sigma_m: float = 0.015
    # For a sensor with one reading for its whole cone.
    beam_sigma: float = 0.06
    min_beam_visible_fraction: float = 0.8
    max_beam_ground_probability: float = 0.5
    min_beam_surface_ratio: float = 0.9  # over the largest inverse range in the cone
    # A point is occluded if its scale exceeds this quantile of all points' by this ratio.
    occlusion_quantile: float = 0.2
    occlusion_ratio: float = 1.35


@dataclass(frozen=True)
class StereoMatchingParameters:
    min_baseline_m: float = 0.01
    min_overlap_fraction: float = 0.01  # of the first image
    cell_px: int = 4  # the resolution of the sweep and the warp
    min_side_cell_count: int = 4
    min_scene_cell_count: int = 32
    max_sky_probability: float = 0.5
    # The sweep's hypotheses, for the parallax at `sweep_quantile` of inverse range.
    linear_parallaxes_rad: tuple[float, float, float] = (0.004, 0.1, 0.006)  # start, stop, step
    geometric_parallaxes_rad: tuple[float, float, int] = (0.1, 0.8, 30)  # start, stop, count
    sweep_quantile: float = 0.7
    sweep_point_count: int = 700
    min_correlation: float = 0.12
    # Local contrast normalization.
    sweep_window_cell_count: int = 9
    match_window_px: int = 15
    contrast_offset: float = 2  # gray levels
    min_match_count: int = 8
    max_match_count: int = 150
    match_sigma_px: float = 0.3
    max_epipolar_error_px: float = 1.2
    max_parallax_ratio: float = 2.2  # between a match and the network's prediction
    calibration_sigma_rad: float = 0.002
    max_bias_rad: float = 0.01
    # For the parallax offset at infinity.
    max_quartile_ratio: float = 0.8  # far over near parallax; above it, the offset is unobservable
    far_network_error: float = 0.35
    offset_factor: float = 2


@dataclass(frozen=True)
class StereoAnchorParameters:
    border_scale_sigma: float = 0.07  # of the network's scale in an overlap, against the image's
    log_scale_information: float = 1e-6  # an uninformative prior
    max_sigma: float = 0.13
    iteration_count: int = 3


@dataclass(frozen=True)
class ScaleFilterParameters:
    """Sigmas are of logarithms. Parallax is translation over the median range."""

    unknown_sigma: float = 100.0  # an uninformative prior
    wheel_bias_sigma: float = 0.05
    network_bias_sigma: float = 0.13
    slip_sigma: float = 0.007
    slip_growth: float = 6.0  # of the slip's sigma, per slip
    # Over which each error decays by a factor of e.
    slip_parallax: float = 2.0
    error_parallax: float = 0.5
    network_error_parallax: float = 3.0
    error_time_constant_s: float = 20.0
    white_noise_fraction: float = 0.3  # of a measurement's variance
    mount_height_sigma: float = 0.02  # of the height in TF, if the base is on the ground
    # The true height over that in TF, if the base is above the ground.
    raised_base_log_ratio: float = 0.45
    raised_base_sigma: float = 0.25
    too_far_loss_ratio: float = 2.5  # of a distance that is too far, to one that is too near


@dataclass(frozen=True)
class GroundScaleParameters:
    log_scale_grid: tuple[float, float, int] = (-0.9, 0.9, 91)  # start, stop, count
    outlier_densities: tuple[float, float] = (1.6, 0.2)  # too far, too near; times sqrt(2 pi)
    # Landmarks within these distances count as one surface.
    surface_angle_rad: float = 0.35
    surface_log_range: float = 0.25
    ground_weight: float = 3.0  # the ground is static, so its landmarks are less correlated
    min_ground_probability: float = 0.6
    min_landmark_count: int = 4
    landmark_sigma: float = 0.02
    max_landmark_sigma: float = 0.08  # above it, they are reflections or moving feet
    network_sigma: float = 0.08
    network_sigma_per_height: float = 0.015  # of range
    max_unbiased_heights: float = 8.0
    bias_per_height: float = 0.022  # in log range
    max_plane_residual: float = 0.2  # relative
    plane_iteration_count: int = 6
    lowest_quantile: float = 0.95


@dataclass(frozen=True)
class ScaleParameters:
    gate_sigmas: float = 3.0  # Mahalanobis distance at which a measurement is an outlier
    height_sigma: float = 0.02  # of `camera_height`
    max_measured_sigma_ratio: float = 0.9  # of the wheel factor's posterior to its prior
    max_known_sigma: float = 1.0
    max_odometry_sigma: float = 0.2  # with the wheels' own error, once their gate has converged
    max_anchor_height_sigma: float = 0.08  # in a ground anchor's variance; all share that error
    ground_only_sigma: float = 0.03  # added to the height's, for depth that the ground anchors
    configured_network_sigma: float = 0.17  # of its ground at `camera_height`, against odometry
    max_configured_log_ratio: float = 0.55  # the network's ground is seldom further off
    # Over this parallax, slip cannot have biased all of a learned height.
    min_confirmed_parallax: float = 2.0
    max_nominal_error: float = 0.12  # of a learned height that confirms the one in TF
    min_conflict_log_ratio: float = 0.22
    conflict_timeout_ns: int = 10_000_000_000
    max_uneven_parallax: float = 3.0  # a ramp or step lasts no longer; a wrong height does
    network_sigma: float = 0.03  # added to a scale that is measured through the network's depth
    anchor_variance_weight: float = 0.25  # in an anchor's weight, against the alignment's variance
    deviation_factor: float = 0.5  # from the anchors' median absolute deviation to a sigma
    inflation_per_s: float = 4  # of a variance that outliers contradict
    # Process noise, as log variance, of a scale whose measurements are gated as too large.
    variance_per_s: float = 0.005
    variance_per_parallax: float = 0.15
    max_stationary_sigma: float = 0.3  # `variance_per_s` stops here
    # A leading object that holds all tracks appears to reach below the ground.
    max_height_ratio: float = 1.25
    min_static_surface_count: float = 1.0


@dataclass(frozen=True)
class ContactParameters:
    """Relief and sigmas are in log range, and slopes in log range per radian."""

    max_height_sigma: float = 0.5  # if TF or `camera_height` gives a nominal height
    tilt_step_rad: float = 0.04  # to which the grid's vertical is rounded
    min_ground_probability: float = 0.95
    foreground_width_rad: float = 0.6
    min_foreground_relief: float = 0.3
    min_object_relief: float = 0.15
    # From the edge of the network's ground down to the contact; more under a narrow object.
    offset_rad: float = 0.003
    narrow_offset_rad: float = 0.025
    border_offset: float = 0.33  # per squared depression, if the image's border hides the contact
    narrow_width_rad: float = 0.15
    narrow_relief: float = 0.1
    narrow_row_count: int = 15
    # Where a surface recedes faster than its slope, the bound grows by `edge_factor` times that.
    slope: float = 4.0
    foreground_slope: float = 15.0
    horizontal_slope_fraction: float = 0.55  # of a level surface's slope; it limits `slope`
    edge_factor: float = 2.5
    lateral_slope: float = 0.05
    lateral_edge_factor: float = 1.0
    sigma: float = 0.05
    tilt_sigma_rad: float = 0.005
    max_range_m: float = 6.8  # sigma is 1 here: farther contacts are hidden, or on other slopes
    foreground_sigma_factor: float = 0.4
    landmark_sigmas: float = 1.5  # beyond which a landmark is removed
    sigma_per_correction: float = 0.5  # added to the depth's sigma, in quadrature


@dataclass(frozen=True)
class ModelScaleParameters:
    prior_sigma: float = 0.4  # such models do not receive the focal length
    initial_scatter: float = 0.15  # sigma of the model's scale between scenes
    min_scatter: float = 0.05
    scatter_time_constant_s: float = 2.0
    max_scatter_step_s: float = 0.2
    decorrelation_s: float = 1.0  # between independent measurements
    variance_per_s: float = 0.02**2
    stride_px: int = 4


@dataclass(frozen=True)
class AlignmentParameters:
    min_anchor_count: int = 15  # of precise anchors
    max_precise_sigma: float = 0.15  # other anchors enter the fit, but do not validate it
    max_sky_probability: float = 0.5
    network_sigma: float = 0.12  # after scale-and-shift alignment
    shift_sigma: float = 0.06  # over the anchors' median inverse depth
    max_shift: float = 0.6  # likewise
    min_shifted_ratio: float = 0.6  # of inverse depth after a shift to that before
    max_scale_ratio: float = 16  # between the fitted scale and the median ratio
    cauchy_scale_squared: float = 2  # in variances
    iteration_count: int = 4
    edge_window_px: int = 3
    min_edge_ratio: float = 1.12
    min_residual_ratio: float = 0.05  # of measured to aligned inverse depth
    max_inlier_log_error: float = 0.3
    min_inlier_fraction: float = 0.35
    min_leave_one_out_inlier_fraction: float = 0.6
    min_mismatch_anchor_count: int = 30  # with fewer, a failed fit is reported as lack of parallax
    near_outlier_log_error: float = 1.0
    max_near_outlier_fraction: float = 0.1
    max_residual_sigma: float = 0.5  # of an anchor that enters the Gaussian process
    # The log depth offset between the ground and everything else.
    ground_probability_factor: float = 3  # from probability to membership, which saturates at 1
    min_ground_membership: float = 0.7
    max_object_membership: float = 0.3
    ground_prior_anchor_count: int = 60  # with this many in each class, a third is corrected
    max_ground_log_offset: float = 0.3
    # The output's sigma: factors on the network's variance, and on the scale's sigma.
    base_variance_factor: float = 0.24
    rejected_variance_factor: float = 3.5  # per fraction of the tracks that have no range
    unobserved_variance_factor: float = 1.1  # added far from all anchors
    scale_sigma_factor: float = 0.58


@dataclass(frozen=True)
class GaussianProcessParameters:
    length_scale: float = 0.16  # over the geometric mean of the image's sides
    log_depth_length_scale: float = 0.35
    prior_sigma: float = 0.16
    noise_sigma: float = 0.05
    cauchy_scale_squared: float = 2  # in variances
    # In log depth. Objects that move with the camera triangulate too far, hence the asymmetry.
    max_decrease: float = 1.2
    max_increase: float = 0.25
    decrease_outlier_scale: float = 0.6
    increase_outlier_scale: float = 0.22
    cells_per_length_scale: float = 2.5
    depth_bin_count: int = 14
    depth_margin: float = 3  # of the grid beyond the anchors, in length scales


@dataclass(frozen=True)
class ConsistencyParameters:
    sample_count: int = 80
    min_sample_count: int = 10
    max_log_difference: float = 0.9  # above it, one view is occluded
    min_conflict_log_difference: float = 0.05
    max_log_depth_increase: float = 0.08
    correction_sigma: float = 0.03
    sigma_per_correction: float = 0.7  # added to the depth's sigma, in quadrature


@dataclass(frozen=True)
class TwoViewParameters:
    max_flow_interval_ns: int = 500_000_000
    median_stride_px: int = 8


@dataclass(frozen=True)
class PropagationParameters:
    max_age_s: float = 0.5
    max_color_change: float = 12  # gray levels
    color_change_per_contrast: float = 0.3
    # Wider limits would explain an object that covers half the image as an exposure change.
    exposure_ratio_limits: tuple[float, float] = (0.8, 1.25)
    exposure_stride_px: int = 6
    max_static_flow_px: float = 1.5
    max_forward_backward_error_px: float = 1.0
    min_obstacle_ratio: float = 1.25  # of inverse depth, to the background on both sides
    max_expansion: float = 0.08  # relative growth in the image of an approaching object
    expansion_window_px: int = 9
    failure_closing_px: int = 7  # smaller gaps between failed pixels belong to one object
    min_lost_width_px: int = 13  # parallax alone invalidates narrower strips along edges
    max_lost_fraction: float = 0.015  # of the image
    max_invalid_fraction: float = 0.6
    min_depth_ratio: float = 0.05  # for a point that the camera has passed
    sigma_per_s: float = 0.05
    object_speed_m_per_s: float = 0.3


@dataclass(frozen=True)
class PostprocessingParameters:
    min_sky_probability: float = 0.9
    max_solid_sky_probability: float = 0.3  # between the two, the depth is unknown
    max_edge_ratio: float = 1.25  # of depth, within 3x3 cells of the network's output
    target_point_count: int = 160 * 120  # about as many as the network resolves


@dataclass(frozen=True)
class PreviewParameters:
    max_sky_probability: float = 0.5
    stride_px: int = 4
    tail_divisor: int = 50  # one in this many samples saturates at each end of the palette
    min_log_depth_span: float = 0.1
    palette_offset: int = 15
    palette_span: int = 235


STITCHING = StitchingParameters()
DISPARITY_SHIFT = DisparityShiftParameters()
GROUND_ANCHORS = GroundAnchorParameters()
GROUND_NORMAL = GroundNormalParameters()
RANGE_ANCHORS = RangeAnchorParameters()
STEREO_MATCHING = StereoMatchingParameters()
STEREO_ANCHORS = StereoAnchorParameters()
SCALE = ScaleParameters()
SCALE_FILTER = ScaleFilterParameters()
GROUND_SCALE = GroundScaleParameters()
CONTACT = ContactParameters()
MODEL_SCALE = ModelScaleParameters()
ALIGNMENT = AlignmentParameters()
GAUSSIAN_PROCESS = GaussianProcessParameters()
CONSISTENCY = ConsistencyParameters()
TWO_VIEW = TwoViewParameters()
PROPAGATION = PropagationParameters()
POSTPROCESSING = PostprocessingParameters()
PREVIEW = PreviewParameters()
