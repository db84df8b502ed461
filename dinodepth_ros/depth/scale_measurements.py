"""Measurements of the map's scale from one frame's landmarks, ground plane and metric anchors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import Anchors, MotionEstimate
from dinodepth_ros.depth.fusion import DepthAlignment, RelativeDepth
from dinodepth_ros.depth.gaussian_process import compute_kernel
from dinodepth_ros.depth.parameters import ALIGNMENT, GROUND_ANCHORS, GROUND_SCALE, SCALE
from dinodepth_ros.depth.scale_filter import Sensor
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import sample_bilinear
from dinodepth_ros.geometry.robust import (
    compute_median,
    compute_quantile,
    compute_weighted_median,
    solve_robust_least_squares,
)

_GRID = np.linspace(*GROUND_SCALE.log_scale_grid)[:, None]


@dataclass(frozen=True)
class LandmarkSamples:
    """A frame's precise landmarks, with the network's outputs at their pixels."""

    down: Array  # (3,)
    rays: Array  # (N, 3)
    inverse_range: Array  # in inverse map units
    sigma: Array  # relative
    predicted: Array  # the network's inverse range, up to scale
    is_ground: Array
    is_triangulated: Array  # otherwise its range is the network's
    weights: Array  # those on one surface sum to about 1, since they may move together

    def count_scenery_surfaces(self) -> float:
        """Return the weight of the landmarks that are not on the dominant upright plane."""
        design, limit = self.rays / self.inverse_range[:, None], GROUND_SCALE.max_plane_residual
        fit = solve_robust_least_squares(
            design, np.ones(len(design)), (limit / 4) ** 2, GROUND_SCALE.plane_iteration_count
        )
        is_off_plane = np.abs(design @ fit.solution - 1) > limit
        is_level = fit.solution @ self.down > np.linalg.norm(fit.solution) / np.sqrt(2)
        return float(self.weights @ (is_off_plane | is_level))

    @cached_property
    def depression(self) -> Array:
        """The sine of the angle below the horizon."""
        return np.asarray(self.rays @ self.down)

    def compute_min_height(self) -> float:
        """Return a lower bound on the camera's height, in map units: nothing is under ground."""
        return compute_quantile(self.depression / self.inverse_range, GROUND_SCALE.lowest_quantile)


def sample_landmarks(
    relative: RelativeDepth, estimate: MotionEstimate, down: Array
) -> LandmarkSamples:
    anchors = estimate.filtered_anchors
    pixels, mask = relative.project_points(anchors.rays)
    mask &= np.sqrt(anchors.variance) < ALIGNMENT.max_precise_sigma * anchors.inverse_range
    mask &= sample_bilinear(relative.sky_probability, pixels) < ALIGNMENT.max_sky_probability
    pixels, anchors = pixels[mask], anchors[mask]
    predicted = relative.sample_inverse_range(pixels, anchors.rays)
    features = np.column_stack(
        [
            anchors.rays / GROUND_SCALE.surface_angle_rad,
            np.log(predicted) / GROUND_SCALE.surface_log_range,
        ]
    )
    density = compute_kernel(features, features).sum(axis=1) if len(features) else np.zeros(0)
    return LandmarkSamples(
        down,
        anchors.rays,
        anchors.inverse_range,
        np.sqrt(anchors.variance) / anchors.inverse_range,
        predicted,
        sample_bilinear(relative.ground_probability, pixels) > GROUND_SCALE.min_ground_probability,
        (estimate.triangulated_anchors.variance <= estimate.filtered_anchors.variance)[mask],
        1 / density,
    )


def measure_ground(
    samples: LandmarkSamples, relative: RelativeDepth, ground: Anchors | Status
) -> dict[Sensor, ScaleEstimate]:
    """Return the measurements of camera heights per map unit."""
    if isinstance(ground, Status):
        return {}
    estimates = {
        Sensor.GROUND_LANDMARKS: _measure_ground_landmarks(samples),
        Sensor.GROUND_NETWORK: _measure_ground_network(samples, relative, ground),
    }
    return {sensor: value for sensor, value in estimates.items() if value is not UNKNOWN_SCALE}


def _measure_ground_landmarks(samples: LandmarkSamples) -> ScaleEstimate:
    """Return camera heights per map unit, from the landmarks that lie on the ground."""
    mask = samples.is_ground & samples.is_triangulated
    mask &= samples.depression > GROUND_ANCHORS.min_depression
    if mask.sum() < GROUND_SCALE.min_landmark_count:
        return UNKNOWN_SCALE
    depression, weights = samples.depression[mask], samples.weights[mask]
    tilt_sigma = GROUND_ANCHORS.tilt_sigma_rad / depression
    estimate = _estimate_location(
        np.log(samples.inverse_range[mask] / depression),
        np.hypot(np.hypot(samples.sigma[mask], tilt_sigma), GROUND_SCALE.landmark_sigma),
        weights * GROUND_SCALE.ground_weight,
    )
    if estimate.sigma > GROUND_SCALE.max_landmark_sigma:
        return UNKNOWN_SCALE
    return estimate.add_variance(GROUND_SCALE.landmark_sigma**2 + compute_median(tilt_sigma) ** 2)


def _measure_ground_network(
    samples: LandmarkSamples, relative: RelativeDepth, ground: Anchors
) -> ScaleEstimate:
    """Return camera heights per map unit, through the network's depth. `ground` is 1 below."""
    if len(samples.weights) < ALIGNMENT.min_anchor_count:
        return UNKNOWN_SCALE
    predicted = relative.sample_inverse_range(relative.project_points(ground.rays)[0], ground.rays)
    inverse_range = samples.predicted * compute_median(ground.inverse_range / predicted)
    # Many camera heights away, the network's depth is less certain, and mostly too near.
    sigma = GROUND_SCALE.network_sigma + GROUND_SCALE.network_sigma_per_height / inverse_range
    excess = np.maximum(1 / inverse_range - GROUND_SCALE.max_unbiased_heights, 0)
    estimate = _estimate_location(
        np.log(samples.inverse_range / inverse_range) + GROUND_SCALE.bias_per_height * excess,
        np.hypot(samples.sigma, sigma),
        samples.weights,
    )
    weights = samples.weights / sigma**2
    return estimate.add_variance(compute_weighted_median(sigma, weights) ** 2)


def measure_metric_anchors(alignment: DepthAlignment, anchors: Anchors) -> ScaleEstimate:
    """Return the weighted median of metric range over map range, at the `anchors`."""
    inverse_range, sigma = alignment.predict_inverse_range(anchors.rays)
    log_ratio = np.log(inverse_range / anchors.inverse_range)
    anchor_variance = anchors.variance / anchors.inverse_range**2
    weights = (sigma**2 + SCALE.anchor_variance_weight * anchor_variance) ** -2
    log_scale = compute_weighted_median(log_ratio, weights)
    deviation = compute_weighted_median(np.abs(log_ratio - log_scale), weights)
    # The errors of one source's anchors are fully correlated, and so do not average out.
    source_sigma = compute_median(np.sqrt(anchors.variance) / anchors.inverse_range)
    variance = source_sigma**2 + SCALE.network_sigma**2 + (SCALE.deviation_factor * deviation) ** 2
    return ScaleEstimate(log_scale, variance)


def _estimate_location(log_scales: Array, sigma: Array, weights: Array) -> ScaleEstimate:
    """Return the posterior's moments on a grid, for a mixture of inliers and uniform outliers.

    Reflections and objects that move ahead triangulate too far, and so give smaller `log_scales`.
    """
    center = compute_weighted_median(log_scales, weights)
    residual = (log_scales - center - _GRID).astype(np.float32)  # (hypotheses, N)
    sigma = sigma.astype(np.float32)
    inlier = np.exp(np.maximum(-0.5 * (residual / sigma) ** 2, -30)) / sigma
    outlier = np.where(residual < 0, *GROUND_SCALE.outlier_densities).astype(np.float32)
    log_likelihood = np.log(inlier + outlier) @ weights
    posterior = np.exp(log_likelihood - log_likelihood.max())
    posterior /= posterior.sum()
    mean = posterior @ _GRID[:, 0]
    return ScaleEstimate(float(center + mean), float(posterior @ (_GRID[:, 0] - mean) ** 2))
