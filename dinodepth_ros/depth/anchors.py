"""Metric anchors that need no motion: from the ground plane, and from a range sensor."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.depth.parameters import GROUND_ANCHORS, GROUND_NORMAL, RANGE_ANCHORS
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.geometry.rectification import get_image_size, sample_bilinear
from dinodepth_ros.geometry.robust import (
    compute_median,
    compute_quantile,
    solve_robust_least_squares,
    subsample_uniformly,
)
from dinodepth_ros.models.spec import INVALID_DEPTH_SENTINEL

NO_GROUND = Status(StatusCode.NO_GROUND, "a floor in view")
GROUND_TILT_MISMATCH = Status(
    StatusCode.GROUND_TILTED,
    "a floor that lies as the mount says: check the camera's pitch and roll",
)
NO_RANGE_READINGS = Status(
    StatusCode.NO_RANGE_READINGS, "range readings of things that the camera sees"
)


@dataclass(frozen=True)
class GroundObservation:
    """The ground of a robot that drives on it, in one frame."""

    down: Array  # (3,) unit vector in the optical frame
    anchors: Anchors | Status  # in camera heights
    height_m: float  # `camera_height`, else the camera's height in TF; 0 if that is too small
    probability: float  # the prior, that `height_m` is the height above the ground

    @property
    def is_configured(self) -> bool:
        return self.probability == 1

    @cached_property
    def normal(self) -> Array:
        """`down`, with this frame's roll: a ray's inverse range on the ground is ray @ normal."""
        if isinstance(self.anchors, Status):
            return self.down
        return np.linalg.lstsq(self.anchors.rays, self.anchors.inverse_range, rcond=None)[0]


class GroundNormalEstimator:
    """The direction orthogonal to recent translations, with the base's -z axis as the prior."""

    def __init__(self) -> None:
        self._scatter = np.zeros((3, 3))  # in the base frame, over the prior's weight
        self._climb = np.zeros(2)  # decaying sums of the vertical parallax and of the total

    @property
    def is_driving(self) -> bool:
        """Whether the base has moved in its own xy plane, unlike a hand or a drone."""
        return bool(self._climb[0] < GROUND_NORMAL.max_climb_rad * self._climb[1])

    @property
    def is_converged(self) -> bool:
        """Whether the translations confirm the extrinsics' tilt, or have corrected it."""
        vectors = np.array([[0, 0, -1], self.compute_down_vector()])
        residuals = np.linalg.norm((vectors @ self._scatter)[:, :2], axis=1)
        limits_rad = GROUND_NORMAL.max_initial_residual_rad, GROUND_NORMAL.max_residual_rad
        return bool((residuals < np.multiply(limits_rad, self._scatter.trace())).any())

    def add_translation(self, parallax: Array) -> None:
        """`parallax` is the camera's translation in the base frame, over the median range."""
        length = np.linalg.norm(parallax)
        self._climb *= np.exp(-length / GROUND_NORMAL.decay_parallax)
        self._climb += abs(parallax[2]), length
        if length > 0 and abs(parallax[2]) < GROUND_NORMAL.max_climb_rad * length:
            self._scatter *= np.exp(-length / GROUND_NORMAL.decay_parallax)
            self._scatter += np.outer(parallax, parallax) / length / GROUND_NORMAL.prior_parallax

    def compute_down_vector(self) -> Array:
        down = np.linalg.solve(np.eye(3) + self._scatter, [0, 0, -1])
        return np.asarray(down / np.linalg.norm(down))


def compute_ground_anchors(relative: RelativeDepth, down: Array) -> Anchors | Status:
    """Intersect ground pixels with the plane at distance 1 along `down`, an optical unit vector."""
    parameters, probability = GROUND_ANCHORS, relative.ground_probability
    width, height = size_px = get_image_size(probability)
    stride_px = parameters.stride_px
    rows, columns = np.mgrid[:height:stride_px, :width:stride_px].reshape(2, -1)
    camera_model = relative.camera_model.resize_to(size_px)
    rays = camera_model.unproject_pixels(np.column_stack([columns, rows]))
    depth_per_range = camera_model.compute_depth_per_range(rays)
    depression = rays @ down / depth_per_range  # on the ground, height over depth
    is_below_horizon = depression > parameters.min_depression
    eroded = cv2.erode(probability, np.ones((3, 3), np.uint8))
    is_ground = eroded[rows, columns] > parameters.min_probability
    is_confident = is_ground & is_below_horizon
    min_count = parameters.min_image_fraction * len(rays)
    if is_confident.sum() < min_count:
        is_tilted = is_ground.sum() > parameters.mismatch_count_factor * min_count
        return GROUND_TILT_MISMATCH if is_tilted else NO_GROUND

    # The predicted ground must be a plane, with approximately the configured tilt.
    predicted = relative.inverse_depth[rows, columns]
    predicted = predicted / compute_median(predicted[is_confident] / depression[is_confident])
    mean_depression = depression[is_confident].mean()
    lateral = rays @ np.array([down[1], -down[0], 0]) / depth_per_range
    forward = rays[:, 2] / depth_per_range
    design = np.column_stack([depression - mean_depression * forward, lateral, forward])
    # A narrow strip of ground barely constrains the tilt, so the configured tilt is the prior.
    prior_weight = is_confident.sum() * (parameters.slope_regularization * mean_depression) ** 2
    tilt = solve_robust_least_squares(
        design[is_confident],
        (predicted - depression)[is_confident],
        variance=1.0,
        iteration_count=1,  # no reweighting: the checks below must detect outliers
        prior_information=prior_weight * np.array([1, 1, 0]),
    ).solution
    pitch_error, roll_error_rad, _ = tilt
    plane = depression + design @ tilt
    roughness = np.abs(plane / predicted - 1)
    is_below_plane = is_below_horizon & (predicted < parameters.below_plane_ratio * plane)
    is_below_plane &= relative.sky_probability[rows, columns] != INVALID_DEPTH_SENTINEL
    is_table = is_below_plane.mean() > parameters.max_below_plane_fraction
    if compute_median(roughness[is_confident]) > parameters.max_roughness or is_table:
        return NO_GROUND
    is_outlier = is_ground & (roughness > parameters.max_pitch_error)
    is_outlier &= predicted > parameters.outlier_depression_factor * parameters.min_depression
    if (
        is_outlier.sum() > parameters.max_outlier_fraction * is_confident.sum()
        or abs(pitch_error) > parameters.max_pitch_error
        or abs(roll_error_rad) > parameters.max_roll_error_rad
    ):
        return GROUND_TILT_MISMATCH

    max_roughness = parameters.max_roughness * np.where(
        is_confident, parameters.confident_roughness_factor, parameters.coplanar_roughness_factor
    )
    is_inlier = is_below_horizon & (roughness < max_roughness)
    is_inlier &= probability[rows, columns] > parameters.min_coplanar_probability
    indices = subsample_uniformly(np.flatnonzero(is_inlier), parameters.max_anchor_count)
    # Unlike pitch, roll is distinguishable from a disparity shift, and roads have camber.
    corrected = depression + parameters.roll_weight * roll_error_rad * lateral
    corrected = np.maximum(corrected, parameters.min_depression / 2)
    inverse_range = corrected * depth_per_range
    roll_sigma = parameters.roll_sigma_rad * lateral * depth_per_range
    tilt_variance = parameters.tilt_sigma_rad**2 + roll_sigma**2
    variance = (parameters.flatness_sigma * inverse_range) ** 2 + tilt_variance
    return Anchors(rays, inverse_range, variance)[indices]


def fit_ground_normal(relative: RelativeDepth) -> Array | None:
    """Return the upward unit normal in the optical frame, or None if ground pixels are too few."""
    is_ground = relative.ground_probability > GROUND_ANCHORS.min_probability
    if is_ground.mean() < GROUND_ANCHORS.min_image_fraction:
        return None
    rays = get_unit_depth_rays(relative.camera_model.resize_to(get_image_size(is_ground)))
    points = rays[is_ground] / relative.inverse_depth[is_ground, None]
    points = points[:: GROUND_NORMAL.point_stride]
    plane = solve_robust_least_squares(  # on the ground, points @ plane is 1
        points, np.ones(len(points)), GROUND_ANCHORS.max_roughness**2, GROUND_NORMAL.iteration_count
    ).solution
    return np.asarray(-plane / np.linalg.norm(plane))


def compute_range_anchors(
    points_m: Array, relative: RelativeDepth, *, is_single_beam: bool
) -> Anchors | Status:
    """`points_m` are in the optical frame. If `is_single_beam`, they span the sensor's cone."""
    parameters = RANGE_ANCHORS
    pixels, is_visible = relative.project_points(points_m)
    # The sentinel marks the robot's own body, for example.
    is_visible &= sample_bilinear(relative.sky_probability, pixels) != INVALID_DEPTH_SENTINEL
    min_count = parameters.min_beam_visible_fraction * len(points_m) if is_single_beam else 0
    if is_visible.sum() < max(parameters.min_anchor_count, min_count):
        return NO_RANGE_READINGS
    pixels, points_m = pixels[is_visible], points_m[is_visible]
    range_m = np.linalg.norm(points_m, axis=1)
    predicted = relative.sample_inverse_range(pixels, points_m / range_m[:, None])
    if is_single_beam:  # it measures the nearest surface, except the ground at grazing incidence
        ground_probability = sample_bilinear(relative.ground_probability, pixels)
        predicted *= ground_probability < parameters.max_beam_ground_probability
        mask = predicted > parameters.min_beam_surface_ratio * predicted.max()
    else:  # the sensor is offset from the camera, so some of its points are occluded in the image
        scales = predicted * range_m
        unoccluded_scale = compute_quantile(scales, parameters.occlusion_quantile)
        mask = scales < parameters.occlusion_ratio * unoccluded_scale
    indices = subsample_uniformly(np.flatnonzero(mask), parameters.max_anchor_count)
    if len(indices) < parameters.min_anchor_count:
        return NO_RANGE_READINGS
    inverse_range = 1 / range_m[indices]
    sensor_sigma = parameters.beam_sigma if is_single_beam else parameters.sigma
    sigma = np.hypot(sensor_sigma, parameters.sigma_m * inverse_range) * inverse_range
    return Anchors(points_m[indices] * inverse_range[:, None], inverse_range, sigma**2)
