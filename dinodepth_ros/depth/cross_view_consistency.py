"""Corrects two cameras' metric depths toward each other where their views overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.gaussian_process import fit_gaussian_process
from dinodepth_ros.depth.parameters import CONSISTENCY, POSTPROCESSING
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import RectificationMap, get_image_size, sample_bilinear
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import transform_points


@dataclass(frozen=True)
class DepthView:
    depth: MetricDepth
    rectification_map: RectificationMap

    def sample_inverse_range(self, points: Array) -> tuple[Array, Array, Array, Array]:
        """Return the pixels in `depth`, inverse range, relative variance and a validity mask."""
        depth, image_model = self.depth, self.rectification_map.camera_model
        depth_model = image_model.resize_to(get_image_size(depth.sigma))
        rays = points / np.linalg.norm(points, axis=1, keepdims=True)
        pixels, is_valid = depth_model.project_points(rays)
        sky = sample_bilinear(depth.sky_probability, pixels)
        is_valid &= sky < POSTPROCESSING.max_solid_sky_probability
        image_mask = self.rectification_map.valid_mask.view(np.uint8)
        is_valid &= sample_bilinear(image_mask, image_model.project_points(rays)[0]) > 0
        depth_per_range = depth_model.compute_depth_per_range(rays)
        inverse_range = (sample_bilinear(depth.inverse_depth, pixels) * depth_per_range).clip(1e-6)
        return pixels, inverse_range, sample_bilinear(depth.sigma, pixels) ** 2, is_valid


class DepthCorrection(NamedTuple):
    pixels: Array  # (N, 2)
    log_scale_factor: Array  # (N,) on inverse depth


def compute_consistency_corrections(
    first: DepthView,
    second: DepthView,
    rays: Array,
    second_from_first: Pose,
    max_log_depth_increase: float = CONSISTENCY.max_log_depth_increase,
) -> tuple[DepthCorrection, DepthCorrection]:
    """Correct both views to their inverse-variance mean, along the first camera's `rays`."""
    rays = rays[np.linspace(0, len(rays) - 1, CONSISTENCY.sample_count).astype(int)]
    pixels, inverse_range, variance, is_valid = first.sample_inverse_range(rays)
    points_m = transform_points(second_from_first, rays / inverse_range[:, None])
    second_pixels, second_inverse_range, second_variance, is_second_valid = (
        second.sample_inverse_range(points_m)
    )
    # Positive where the second view is nearer.
    difference = np.log(second_inverse_range * np.linalg.norm(points_m, axis=1))
    mask = is_valid & is_second_valid & (np.abs(difference) < CONSISTENCY.max_log_difference)
    correction = difference * variance / (variance + second_variance)
    correction = np.maximum(correction, np.maximum(difference, 0) - max_log_depth_increase)
    return (
        DepthCorrection(pixels[mask], correction[mask]),
        DepthCorrection(second_pixels[mask], (correction - difference)[mask]),
    )


def resolve_depth_conflict(
    first: DepthView, second: DepthView, rays: Array, second_from_first: Pose
) -> tuple[DepthCorrection, ...]:
    """Correct both views to the nearer depth, if their median difference is still large."""
    corrections = compute_consistency_corrections(
        first, second, rays, second_from_first, max_log_depth_increase=0
    )
    difference = compute_median(corrections[0].log_scale_factor + corrections[1].log_scale_factor)
    return corrections if difference > CONSISTENCY.min_conflict_log_difference else ()


def apply_corrections(depth: MetricDepth, corrections: Sequence[DepthCorrection]) -> MetricDepth:
    if sum(len(correction.pixels) for correction in corrections) < CONSISTENCY.min_sample_count:
        return depth
    pixels, residual = map(np.concatenate, zip(*corrections, strict=True))
    log_inverse_depth = np.log(depth.inverse_depth)
    correction, _ = fit_gaussian_process(
        get_image_size(log_inverse_depth),
        pixels,
        sample_bilinear(log_inverse_depth, pixels),
        residual,
        np.full(len(pixels), CONSISTENCY.correction_sigma),
    ).predict_grid(log_inverse_depth)
    # The rounding of cv2.magnitude depends on the buffers' addresses, and so varies between runs.
    sigma = np.sqrt(depth.sigma**2 + (CONSISTENCY.sigma_per_correction * correction) ** 2)
    return replace(depth, inverse_depth=depth.inverse_depth * np.exp(correction), sigma=sigma)
