"""Aligns and blends the network's outputs for several tiles into one map per output.

Each tile has a shift and a log scale that is quadratic in position. They are estimated jointly,
so that the tiles agree in their overlaps and their ground is coplanar.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.depth.parameters import STITCHING
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.rectification import (
    get_image_size,
    remap_bilinear,
    resize_image,
    resize_mask,
)
from dinodepth_ros.geometry.robust import solve_robust_least_squares
from dinodepth_ros.geometry.tiling import TileLayout
from dinodepth_ros.models.spec import (
    DEFAULT_FAR_DISPARITY_FRACTION,
    INVALID_DEPTH_SENTINEL,
    INVERSE_DEPTH,
    MAP_OUTPUTS,
)


def stitch_tiles(
    outputs: Mapping[str, Array], tiles: TileLayout, image: Array, *, is_disparity: bool
) -> RelativeDepth:
    """`outputs` holds the (tiles, h, w) MAP_OUTPUTS for the rectified `image`."""
    rectification_map = tiles.rectification_map
    camera_model = rectification_map.camera_model
    if tiles.is_resize_only:
        inverse_depth, sky, ground, error = (outputs[name][0] for name in MAP_OUTPUTS)
        if rectification_map.has_robot_mask:
            mask = resize_mask(rectification_map.valid_mask, get_image_size(ground))
            sky, ground = np.where(mask, sky, np.float32(INVALID_DEPTH_SENTINEL)), ground * mask
        return RelativeDepth(inverse_depth, sky, ground, error, camera_model)
    coordinates, depth_ratios = tiles.stitching_tables
    size_px = np.array(get_image_size(outputs[INVERSE_DEPTH][0]), np.float32)
    remapped = [
        remap_bilinear(cv2.merge([outputs[name][index] for name in MAP_OUTPUTS]), table)
        for index, table in enumerate((coordinates + 1) * size_px / 2 - 0.5)
    ]
    inverse_depth, sky, ground, error = np.array([cv2.split(m) for m in remapped]).swapaxes(0, 1)
    window = np.maximum(1 - coordinates * coordinates, 0)
    weights = window[..., 0] * window[..., 1]
    mask = (weights.sum(axis=0) > 0) & tiles.valid_mask
    if camera_model.is_fisheye:
        mask &= ~_detect_vignette(image, tiles.stitched_camera_model)
    if len(coordinates) > 1:
        solid_weights = weights * (sky < STITCHING.max_sky_probability) * mask
        shift_sigma = STITCHING.disparity_shift_sigma if is_disparity else STITCHING.shift_sigma
        inverse_depth = _align_tiles(inverse_depth, ground, solid_weights, tiles, shift_sigma)

    weights = weights**2 + np.float32(1e-12)
    weights /= weights.sum(axis=0)
    log_inverse_depth = np.log(inverse_depth * depth_ratios)
    mean, sky, ground, error = (
        (weights * maps).sum(axis=0) for maps in (log_inverse_depth, sky, ground, error)
    )
    error = np.sqrt(error**2 + (weights * (log_inverse_depth - mean) ** 2).sum(axis=0))
    sky[~mask], ground[~mask] = INVALID_DEPTH_SENTINEL, 0
    inverse_depth = np.exp(mean)
    if is_disparity:  # restore the normalization of the network's output
        disparity = inverse_depth - inverse_depth[mask].min(initial=inverse_depth.max())
        factor = (1 - DEFAULT_FAR_DISPARITY_FRACTION) / (disparity.mean() + 1e-9)
        inverse_depth = DEFAULT_FAR_DISPARITY_FRACTION + disparity.clip(0) * factor
    return RelativeDepth(inverse_depth.astype(np.float32), sky, ground, error, camera_model)


def _detect_vignette(image: Array, fisheye: CameraModel) -> Array:
    brightness = np.maximum.reduce(cv2.split(resize_image(image, fisheye.size_px)))
    is_dark = cv2.blur(brightness, (3, 3)) < STITCHING.max_vignette_brightness
    is_dark &= get_unit_depth_rays(fisheye)[..., 2] < STITCHING.rim_cosine
    kernel = np.ones((STITCHING.vignette_dilation_px,) * 2, np.uint8)
    return cv2.dilate(is_dark.view(np.uint8), kernel) > 0


def _compute_quadratic_basis(coordinates: Array) -> Array:
    u, v = np.moveaxis(coordinates.clip(-1, 1), -1, 0)
    return np.stack([np.ones_like(u), u, v, u * v, u * u - 1 / 3, v * v - 1 / 3], -1)


def _align_tiles(
    inverse_depth: Array, ground: Array, weights: Array, tiles: TileLayout, shift_sigma: float
) -> Array:
    """Gauss-Newton with a Cauchy loss, on a subgrid of the (tiles, h, w) maps."""
    coordinates, depth_ratios = tiles.stitching_tables
    stride_px, min_ratio = STITCHING.stride_px, STITCHING.min_shifted_ratio
    cells = np.s_[:, stride_px // 2 :: stride_px, stride_px // 2 :: stride_px]
    mask = weights[cells].any(axis=0)
    values, ground, weights, depth_ratios, cell_coordinates = (
        grid[cells][:, mask] for grid in (inverse_depth, ground, weights, depth_ratios, coordinates)
    )
    rays = get_unit_depth_rays(tiles.stitched_camera_model)[cells[1:]][mask]
    basis = _compute_quadratic_basis(cell_coordinates)
    tile_means = ((values * weights).sum(axis=1) / (weights.sum(axis=1) + 1e-9))[:, None]
    fractions = weights / (weights.sum(axis=0) + 1e-12)
    threshold = STITCHING.min_ground_probability
    is_ground = ((ground > threshold) * fractions).sum(axis=0) > threshold
    tile, cell = np.nonzero((fractions > 0) & (fractions < STITCHING.max_blend_fraction))
    confidence = np.minimum(weights[tile, cell] / STITCHING.full_confidence_weight, 1)
    prior = np.tile(np.array([*STITCHING.log_scale_sigmas, shift_sigma]) ** -2.0, len(values))
    solution = np.zeros((len(values), len(STITCHING.log_scale_sigmas) + 1))
    for iteration in range(STITCHING.iteration_count):
        shifted = np.maximum(values + solution[:, -1:] * tile_means, values * min_ratio)
        log_values = np.log(shifted * depth_ratios) + (basis @ solution[:, :-1, None])[..., 0]
        tile_jacobian = np.concatenate([basis, (tile_means / shifted)[..., None]], -1)
        mean = (fractions * log_values).sum(axis=0)
        mean_jacobian = (fractions[..., None] * tile_jacobian).swapaxes(0, 1)  # (N, tiles, 7)
        jacobian = -mean_jacobian[cell]
        jacobian[np.arange(len(tile)), tile] += tile_jacobian[tile, cell]
        jacobian, residual = jacobian.reshape(-1, len(prior)), log_values[tile, cell] - mean[cell]
        sigma = STITCHING.overlap_sigma * (1 if iteration else STITCHING.initial_sigma_factor)
        terms = [(jacobian, residual, np.full(len(residual), sigma**2), confidence)]
        if iteration and is_ground.sum() >= STITCHING.min_ground_cell_count:
            ground_jacobian = mean_jacobian[is_ground].reshape(-1, len(prior))
            terms.append(_linearize_coplanarity(mean[is_ground], ground_jacobian, rays[is_ground]))
        jacobian, residual, variance, row_weights = map(np.concatenate, zip(*terms, strict=True))
        independent_fraction = min(1, STITCHING.independent_cell_count / max(len(residual), 1))
        solution = solve_robust_least_squares(
            jacobian,
            jacobian @ solution.ravel() - residual,
            variance,
            iteration_count=1,  # per linearization
            initial=solution.ravel() if iteration else None,
            prior_information=prior,
            row_weights=row_weights * independent_fraction,
        ).solution.reshape(solution.shape)

    # The scale is smooth, so it is interpolated from 9x9 samples per tile.
    axis = np.linspace(-1, 1, 9)
    basis = _compute_quadratic_basis(np.stack(np.meshgrid(axis, axis), -1))
    samples = np.exp(basis @ solution[:, :-1].T).astype(np.float32)
    tables = (coordinates + 1) * (len(axis) // 2)
    scale = np.array([remap_bilinear(samples[..., i].copy(), t) for i, t in enumerate(tables)])
    shift = (solution[:, -1:] * tile_means).astype(np.float32)[..., None]
    return np.asarray(np.maximum(inverse_depth + shift, inverse_depth * min_ratio) * scale)


def _linearize_coplanarity(
    log_inverse_depth: Array, jacobian: Array, rays: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the Jacobian with the plane eliminated, the residuals, variances and row weights."""
    points, ones = rays * np.exp(-log_inverse_depth)[:, None], np.ones(len(rays))
    variance = STITCHING.ground_sigma**2 * ones
    plane, covariance, weights = solve_robust_least_squares(
        points, ones, variance, STITCHING.plane_iteration_count
    )
    plane_jacobian = covariance @ (points.T * weights) @ jacobian
    return jacobian - points @ plane_jacobian, 1 - points @ plane, variance, ones
