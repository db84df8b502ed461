"""Sparse-to-dense fusion: robust scale-and-shift alignment, then a smooth residual correction."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from dinodepth_ros.core.status import NO_PARALLAX, Status, StatusCode
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.gaussian_process import ResidualGaussianProcess, fit_gaussian_process
from dinodepth_ros.depth.parameters import ALIGNMENT, DISPARITY_SHIFT
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size, sample_bilinear
from dinodepth_ros.geometry.robust import (
    compute_median,
    compute_quantile,
    solve_robust_least_squares,
)
from dinodepth_ros.models.spec import DEFAULT_FAR_DISPARITY_FRACTION, INVALID_DEPTH_SENTINEL

ANCHOR_MISMATCH = Status(
    StatusCode.ALIGNMENT_FAILED, "landmarks that agree with the network's shape"
)
_FAR_FRACTIONS = np.linspace(*DISPARITY_SHIFT.root_far_fraction_grid) ** 2
_ONE_SIGMA_COVERAGE, _ONE_SIGMA_QUANTILES = 0.68, (0.16, 0.5, 0.84)


@dataclass(frozen=True)
class RelativeDepth:
    """The network's (h, w) outputs, and the camera model of the field of view that they cover."""

    inverse_depth: Array  # up to scale and a small shift
    sky_probability: Array
    ground_probability: Array
    relative_error: Array  # as the network predicts it
    camera_model: CameraModel

    def is_valid(self) -> bool:
        maps = self.sky_probability, self.ground_probability, self.relative_error
        is_finite = np.isfinite(sum(values.sum() for values in maps))
        return bool(is_finite and 0 < self.inverse_depth.min() <= self.inverse_depth.max() < np.inf)

    def project_points(self, rays: Array) -> tuple[Array, Array]:
        return self.camera_model.resize_to(get_image_size(self.inverse_depth)).project_points(rays)

    def sample_inverse_range(self, pixels: Array, rays: Array) -> Array:
        """Return the inverse range, up to scale, along unit `rays` that project to `pixels`."""
        depth_per_range = self.camera_model.compute_depth_per_range(rays)
        return np.asarray(sample_bilinear(self.inverse_depth, pixels) * depth_per_range)


@dataclass(frozen=True)
class DepthAlignment:
    relative_depth: RelativeDepth
    scale: float
    shift: float
    inlier_count: int
    residual_model: ResidualGaussianProcess
    variance_inflation: float  # on the network's predicted variance; at least 1

    def predict_inverse_range(self, rays: Array) -> tuple[Array, Array]:
        """Return the inverse range along `rays`, and its relative sigma."""
        relative = self.relative_depth
        pixels = relative.project_points(rays)[0]
        predicted = sample_bilinear(relative.inverse_depth, pixels)
        aligned = _apply_scale_and_shift(predicted, self.scale, self.shift)
        correction, variance_fraction = self.residual_model.predict_points(pixels, np.log(aligned))
        return (
            aligned * np.exp(correction) * relative.camera_model.compute_depth_per_range(rays),
            ALIGNMENT.network_sigma * np.sqrt(variance_fraction),
        )


@dataclass(frozen=True)
class MetricDepth:
    inverse_depth: Array  # (h, w) in 1/m, on the network's output grid
    sigma: Array  # (h, w) relative
    sky_probability: Array
    ground_probability: Array  # zero from a model without ground segmentation
    anchor_count: int  # inliers
    scale_sigma: float
    source: str = ""
    age_s: float = 0.0  # of the network's frame, if this is propagated from it


def fuse_sparse_depth(
    relative: RelativeDepth, anchors: Anchors, scale_sigma: float, rejected_fraction: float = 0.0
) -> MetricDepth | Status:
    fit = align_depth(relative, anchors)
    if isinstance(fit, Status):
        return fit
    aligned = _apply_scale_and_shift(fit.relative_depth.inverse_depth, fit.scale, fit.shift)
    correction, unobserved = fit.residual_model.predict_grid(np.log(aligned))
    # Tracks that have no range move or contradict the network, which is then less reliable.
    base = ALIGNMENT.base_variance_factor + ALIGNMENT.rejected_variance_factor * rejected_fraction
    factor = base + ALIGNMENT.unobserved_variance_factor * unobserved
    variance = relative.relative_error**2 * factor * np.float32(fit.variance_inflation)
    return MetricDepth(
        aligned * np.exp(correction),
        np.sqrt(variance + np.float32((ALIGNMENT.scale_sigma_factor * scale_sigma) ** 2)),
        relative.sky_probability,
        relative.ground_probability,
        fit.inlier_count,
        scale_sigma,
    )


def has_precise_anchors(relative: RelativeDepth, anchors: Anchors) -> bool:
    """Whether enough `anchors` are precise and in the image for `align_depth`."""
    pixels, mask = relative.project_points(anchors.select_precise(ALIGNMENT.max_precise_sigma).rays)
    mask &= sample_bilinear(relative.sky_probability, pixels) < ALIGNMENT.max_sky_probability
    return bool(mask.sum() >= ALIGNMENT.min_anchor_count)


def align_depth(relative: RelativeDepth, anchors: Anchors) -> DepthAlignment | Status:
    pixels, in_image = relative.project_points(anchors.rays)
    pixels, anchors = pixels[in_image], anchors[in_image]
    depth_per_range = relative.camera_model.compute_depth_per_range(anchors.rays)
    measured = anchors.inverse_range / depth_per_range
    is_solid = sample_bilinear(relative.sky_probability, pixels) < ALIGNMENT.max_sky_probability
    sigma = np.where(is_solid, np.sqrt(anchors.variance) / depth_per_range, np.inf)
    is_precise = sigma < ALIGNMENT.max_precise_sigma * measured
    if is_precise.sum() < ALIGNMENT.min_anchor_count:
        return NO_PARALLAX

    relative = _correct_ground_offset(relative, pixels[is_precise], measured[is_precise])
    predicted = sample_bilinear(relative.inverse_depth, pixels)
    scale, shift = _fit_scale_and_shift(predicted, measured, sigma, is_precise)
    # A corner at a depth discontinuity belongs to the foreground, whose predicted edge is inexact.
    window = np.ones((ALIGNMENT.edge_window_px,) * 2, np.uint8)
    foreground = sample_bilinear(cv2.dilate(relative.inverse_depth, window), pixels)
    is_edge = foreground > ALIGNMENT.min_edge_ratio * predicted
    clamped = np.clip((measured - shift) / scale, predicted, foreground)
    predicted = np.where(is_edge, clamped, predicted)
    scale, shift = _fit_scale_and_shift(predicted, measured, sigma, is_precise)
    aligned = _apply_scale_and_shift(predicted, scale, shift)

    # A threshold relative to `measured` would select the anchors that err toward the camera.
    is_precise = sigma < ALIGNMENT.max_precise_sigma * aligned
    residual = np.log(np.maximum(measured / aligned, ALIGNMENT.min_residual_ratio))
    precise_residual, precise_count = residual[is_precise], is_precise.sum()
    inlier_count = int((np.abs(precise_residual) < ALIGNMENT.max_inlier_log_error).sum())
    min_inlier_count = ALIGNMENT.min_inlier_fraction * precise_count
    if inlier_count < max(ALIGNMENT.min_anchor_count, min_inlier_count):
        is_sparse = precise_count < ALIGNMENT.min_mismatch_anchor_count
        return NO_PARALLAX if is_sparse else ANCHOR_MISMATCH
    # Many near outliers are the static scene: the fit has converged to traffic ahead.
    is_near_outlier = precise_residual > ALIGNMENT.near_outlier_log_error
    if is_near_outlier.mean() > ALIGNMENT.max_near_outlier_fraction:
        return ANCHOR_MISMATCH

    mask, sigma = sigma < ALIGNMENT.max_residual_sigma * aligned, sigma / aligned
    size_px = get_image_size(relative.inverse_depth)
    model = fit_gaussian_process(
        size_px, pixels[mask], np.log(aligned[mask]), residual[mask], sigma[mask]
    )
    is_inlier = np.abs(model.leave_one_out_residual) < ALIGNMENT.max_inlier_log_error
    if is_inlier[is_precise[mask]].mean() < ALIGNMENT.min_leave_one_out_inlier_fraction:
        return ANCHOR_MISMATCH
    expected = np.hypot(sample_bilinear(relative.relative_error, pixels), sigma)[is_precise]
    error_ratio = compute_quantile(np.abs(precise_residual) / expected, _ONE_SIGMA_COVERAGE)
    return DepthAlignment(relative, scale, shift, inlier_count, model, max(error_ratio, 1.0))


def _correct_ground_offset(
    relative: RelativeDepth, pixels: Array, measured: Array
) -> RelativeDepth:
    """Reduce the log depth error that all objects in a scene share relative to the ground."""
    factor = np.float32(ALIGNMENT.ground_probability_factor)
    membership = np.minimum(relative.ground_probability * factor, 1)
    anchor_membership = sample_bilinear(membership, pixels)
    residual = np.log(measured / sample_bilinear(relative.inverse_depth, pixels))
    ground = residual[anchor_membership > ALIGNMENT.min_ground_membership]
    objects = residual[anchor_membership < ALIGNMENT.max_object_membership]
    if not (len(ground) and len(objects)):
        return relative
    prior_count, limit = ALIGNMENT.ground_prior_anchor_count, ALIGNMENT.max_ground_log_offset
    shrinkage = 1 + prior_count / len(ground) + prior_count / len(objects)
    offset = np.clip((compute_median(ground) - compute_median(objects)) / shrinkage, -limit, limit)
    inverse_depth = relative.inverse_depth * np.exp(np.float32(offset) * membership)
    return replace(relative, inverse_depth=inverse_depth)


def _apply_scale_and_shift(inverse_depth: Array, scale: float, shift: float) -> Array:
    """The result is clamped, so that a negative `shift` leaves all depths finite."""
    scaled = inverse_depth * np.float32(scale)
    return np.asarray(np.maximum(scaled + np.float32(shift), ALIGNMENT.min_shifted_ratio * scaled))


def _fit_scale_and_shift(
    predicted: Array, measured: Array, sigma: Array, is_precise: Array
) -> tuple[float, float]:
    """Robust regression of `measured` on `predicted`, with a zero-mean prior on the shift."""
    median = compute_median(measured[is_precise])
    initial_scale = compute_median(measured[is_precise] / predicted[is_precise])
    predicted = predicted.astype(float)
    (_, shift), _, weights = solve_robust_least_squares(
        np.column_stack([predicted, np.ones_like(predicted)]),
        measured,
        lambda aligned: sigma**2 + (ALIGNMENT.network_sigma * aligned) ** 2,
        ALIGNMENT.iteration_count,
        initial=np.array([initial_scale, 0]),
        predict=lambda solution: _apply_scale_and_shift(predicted, *solution),
        prior_information=np.array([0, (ALIGNMENT.shift_sigma * median) ** -2]),
        cauchy_scale_squared=ALIGNMENT.cauchy_scale_squared,
    )
    # Clamp the shift, and take the least-squares scale for the clamped value.
    max_shift, max_ratio = ALIGNMENT.max_shift * median, ALIGNMENT.max_scale_ratio
    shift = float(np.clip(shift, -max_shift, max_shift))
    scale = (weights * predicted) @ (measured - shift) / ((weights * predicted) @ predicted)
    return float(np.clip(scale, initial_scale / max_ratio, initial_scale * max_ratio)), shift


def estimate_disparity_shift(relative: RelativeDepth, sources: Iterable[Anchors]) -> RelativeDepth:
    """Resolve a disparity model's unknown shift with a posterior over a grid of hypotheses.

    The unknown is the far fraction: the farthest point's inverse depth over the mean. Only anchors
    at different depths constrain it, and pixels that it leaves uncertain are marked invalid.
    Each of the `sources` may have its own scale.
    """
    default, invalid = DEFAULT_FAR_DISPARITY_FRACTION, np.float32(INVALID_DEPTH_SENTINEL)
    # Its minimum is 0 and its mean is 1.
    disparity = (relative.inverse_depth - np.float32(default)) / np.float32(1 - default)
    terms = [term for a in sources if (term := _compute_shift_cost(relative, disparity, a))]
    if not terms:
        return replace(relative, sky_probability=np.full_like(relative.sky_probability, invalid))
    costs, anchor_disparities = zip(*terms, strict=True)
    cost, bin_widths = sum(costs), np.gradient(_FAR_FRACTIONS)
    cumulative = np.cumsum(np.exp(np.min(cost) - cost) * bin_widths)
    low, median, high = np.interp(
        _ONE_SIGMA_QUANTILES, cumulative / cumulative[-1], _FAR_FRACTIONS + bin_widths / 2
    ).astype(np.float32)
    pixel_error, anchor_error = (
        np.log(_shift_disparity(values, high) / _shift_disparity(values, low)) / 2
        for values in (disparity, np.concatenate(anchor_disparities))
    )
    sigma = np.abs(pixel_error - np.float32(np.median(anchor_error)))
    is_uncertain = sigma > DISPARITY_SHIFT.max_sigma
    return replace(
        relative,
        inverse_depth=_shift_disparity(disparity, median),
        sky_probability=np.where(is_uncertain, invalid, relative.sky_probability),
        relative_error=np.hypot(relative.relative_error, sigma),
    )


def _shift_disparity(disparity: Array, far_fraction: Array | np.float32) -> Array:
    return np.asarray(far_fraction + (1 - far_fraction) * disparity)


def _compute_shift_cost(
    relative: RelativeDepth, disparity: Array, anchors: Anchors
) -> tuple[Array, Array] | None:
    """Return each far fraction's negative log likelihood, and the precise anchors' disparities."""
    pixels, mask = relative.project_points(anchors.rays)
    mask &= np.isfinite(anchors.variance) & (sample_bilinear(relative.sky_probability, pixels) == 0)
    values, anchors = sample_bilinear(disparity, pixels[mask]), anchors[mask]
    depth_per_range = relative.camera_model.compute_depth_per_range(anchors.rays)
    measured = anchors.inverse_range / depth_per_range
    variance = anchors.variance / depth_per_range**2
    # Far anchors are imprecise, but enter the cost: they constrain the shift most.
    is_precise = np.sqrt(variance) < ALIGNMENT.max_precise_sigma * measured
    if is_precise.sum() < ALIGNMENT.min_anchor_count:
        return None
    predicted = _shift_disparity(values, _FAR_FRACTIONS[:, None])  # (hypotheses, anchors)
    predicted *= np.median(measured[is_precise] / predicted[:, is_precise], axis=1, keepdims=True)
    variance = variance + (DISPARITY_SHIFT.network_sigma * measured) ** 2
    degrees = DISPARITY_SHIFT.degrees_of_freedom
    cost = (degrees + 1) / 2 * np.log1p((measured - predicted) ** 2 / (degrees * variance))
    independent_fraction = min(1, DISPARITY_SHIFT.independent_anchor_count / is_precise.sum())
    return cost.sum(axis=1) * independent_fraction, values[is_precise]
