"""Fits the ground plane, and segments each azimuth of a frame into ground, obstacles and drops.

All maps are on a `PolarGrid`: one column per azimuth, and rows from near to far.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.parameters import POSTPROCESSING
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.robust import (
    compute_median,
    compute_quantile,
    solve_robust_least_squares,
)
from dinodepth_ros.mapping.polar_grid import PolarGrid
from dinodepth_ros.models.spec import INVALID_DEPTH_SENTINEL

# Of ground probability. A model without ground segmentation lies between them.
GROUND_THRESHOLD, NON_GROUND_THRESHOLD = 0.6, 0.4

# The plane fit.
PLANE_STRIDE, PLANE_ITERATION_COUNT = 3, 4
MIN_DEPRESSION_TANGENT = 0.07
MIN_PLANE_FRACTION, MIN_PLANE_CELL_COUNT = 0.015, 10  # of the grid's cells
FAR_QUANTILE = 0.35  # farther cells are excluded, so that a ramp does not tilt the plane
INDEPENDENT_CELL_COUNT = 30  # adjacent cells have correlated errors
MAX_INLIER_SLOPE, MAX_PLANE_SLOPE, PLANE_SLOPE_SIGMA = 0.35, 0.25, 0.05
ROUGHNESS = 0.04  # over the camera's height

# Obstacles.
MAX_TRAVERSABLE_SLOPE = 0.12  # a wheelchair ramp has 0.083
HEIGHT_SIGMAS = 1.5
GROUND_HEIGHT_FACTOR = 2.0  # on the height threshold, for cells that are classified as ground
MAX_CHANGED_FRACTION = 0.06  # of an azimuth's cells
RANGE_BIN_COUNT = 160
FRONT_RANGE_RATIO = 1.2  # over an azimuth's nearest range, for the cells of its nearest obstacle
# Small obstacles. The network underestimates their height, and only lowers the ground probability.
MIN_PREDICTED_HEIGHT_RATIO = 0.2
SMALL_HEIGHT_FACTOR = 0.8  # on the height threshold
MIN_LOCAL_PROBABILITY_RATIO = 0.9
# An obstacle's range over its ground contact point's: to be associated, and after clamping.
MAX_CONTACT_RATIO, CLAMPED_CONTACT_RATIO = 1.25, 1.03

# Negative obstacles.
MIN_DROP_M = 0.07
MIN_DROP_RANGE_RATIO = 1.5  # of the range discontinuity, within three rows
MAX_EDGE_RANGE_RATIO = 1.15  # of the edge's range over the plane's
MAX_DROP_RANGE = 7.5  # in camera heights; beyond it, the crest of a ramp occludes as much

_NEIGHBOR_KERNEL, _SMALL_OBSTACLE_KERNEL = np.ones((3, 3), np.uint8), np.ones((15, 25), np.uint8)


@dataclass(frozen=True)
class GroundPlane:
    """z = slope_x * x + slope_y * y - height_m, in the horizontal frame."""

    height_m: float
    slope_x: float = 0.0
    slope_y: float = 0.0

    def compute_z_m(self, points_m: Array) -> Array:
        x_m, y_m = points_m[:, 0], points_m[:, 1]
        return np.asarray(self.slope_x * x_m + self.slope_y * y_m - self.height_m)

    def compute_radial_slopes(self, grid: PolarGrid) -> Array:
        return np.asarray(self.slope_x * grid.cos_azimuth + self.slope_y * grid.sin_azimuth)

    def compute_points(self, grid: PolarGrid, columns: Array, range_m: Array) -> Array:
        """Return the plane's (N, 3) points at horizontal `range_m` in the grid's `columns`."""
        z_m = self.compute_radial_slopes(grid)[columns] * range_m - self.height_m
        return grid.to_cartesian(columns, range_m, z_m)


def fit_ground_plane(
    grid: PolarGrid, range_m: Array, ground_probability: Array, valid_mask: Array
) -> GroundPlane | None:
    """Return None if too few cells are horizontal ground, or if they fit no plausible plane."""
    cells = np.s_[::PLANE_STRIDE, ::PLANE_STRIDE]
    range_m, depression = range_m[cells], grid.depression_tangent[::PLANE_STRIDE]
    below_m = depression * range_m
    mask = np.abs(np.diff(below_m, axis=0)) < MAX_INLIER_SLOPE * np.diff(range_m, axis=0)
    mask &= (valid_mask[cells] & (depression > MIN_DEPRESSION_TANGENT))[:-1]
    ground_mask = mask & (ground_probability[cells][:-1] > GROUND_THRESHOLD)
    rows, columns = np.nonzero(ground_mask if ground_mask.any() else mask)
    if len(rows) < max(MIN_PLANE_FRACTION * mask.size, MIN_PLANE_CELL_COUNT):
        return None
    is_near = depression[rows, 0] >= compute_quantile(depression[rows, 0], FAR_QUANTILE)
    rows, columns = rows[is_near], columns[is_near]
    below_m, range_m = below_m[rows, columns].astype(float), range_m[rows, columns]
    x_m = range_m * grid.cos_azimuth[columns * PLANE_STRIDE]
    y_m = range_m * grid.sin_azimuth[columns * PLANE_STRIDE]
    design = np.column_stack([np.ones(len(rows)), -x_m, -y_m])
    height_m = compute_median(below_m)
    sigma_m = ROUGHNESS * height_m
    slope_information = len(rows) / INDEPENDENT_CELL_COUNT / PLANE_SLOPE_SIGMA**2
    solution = solve_robust_least_squares(
        design,
        below_m,
        sigma_m**2,
        PLANE_ITERATION_COUNT,
        initial=np.array([height_m, 0, 0]),
        prior_information=slope_information * np.array([0, 1, 1]),
    ).solution
    is_planar = compute_median(np.abs(below_m - design @ solution)) < 2 * sigma_m
    is_plausible = solution[0] > 0 and np.abs(solution[1:]).max() < MAX_PLANE_SLOPE
    return GroundPlane(*solution.tolist()) if is_planar and is_plausible else None


@dataclass(frozen=True)
class PolarDepth:
    range_m: Array  # horizontal
    sigma: Array
    ground_probability: Array
    valid_mask: Array
    changed_mask: Array  # since the network's frame, from which these maps were propagated
    flying_pixel_mask: Array

    @staticmethod
    def from_metric_depth(grid: PolarGrid, depth: MetricDepth) -> "PolarDepth":
        inverse_range = grid.remap_nearest(depth.inverse_depth) * grid.depth_per_range
        foreground = cv2.dilate(inverse_range, _NEIGHBOR_KERNEL)
        sky = grid.remap_nearest(depth.sky_probability)
        ground = grid.remap_nearest(depth.ground_probability)
        # The ground's probability is smooth, so a local minimum indicates a small obstacle.
        closed = cv2.morphologyEx(ground, cv2.MORPH_CLOSE, _SMALL_OBSTACLE_KERNEL)
        ground[(ground < MIN_LOCAL_PROBABILITY_RATIO * closed) & (closed > GROUND_THRESHOLD)] = 0
        return PolarDepth(
            range_m=1 / inverse_range,
            sigma=grid.remap_nearest(depth.sigma),
            ground_probability=ground,
            valid_mask=grid.valid_mask & (sky < POSTPROCESSING.max_solid_sky_probability),
            changed_mask=grid.valid_mask & (sky == INVALID_DEPTH_SENTINEL) & (depth.age_s > 0),
            flying_pixel_mask=foreground > POSTPROCESSING.max_edge_ratio * inverse_range,
        )


@dataclass(frozen=True)
class GroundSegmentation:
    points_m: Array  # (N, 3) obstacle points within the height limits
    nearest_points_m: Array  # (M, 3) per azimuth with an obstacle, nearest to the image's center
    negative_obstacles_m: Array  # (K, 3) on the edges of drops
    free_range_m: Array  # per azimuth: the extent of contiguous, unobstructed ground
    above_ground_mask: Array  # includes cells outside the height limits


@dataclass(frozen=True)
class HeightProfile:
    """Cell heights over a ground that may slope by MAX_TRAVERSABLE_SLOPE from any nearer cell."""

    depression: Array  # tangent, relative to the plane
    plane_range_m: Array  # at which each ray intersects the plane
    above_plane_m: Array
    above_ground_m: Array
    threshold_m: Array  # the minimum height of an obstacle
    is_ground: Array  # by the network's probability
    is_raised: Array
    is_sunken: Array


def _compute_height_profile(
    grid: PolarGrid, depth: PolarDepth, plane: GroundPlane, min_height_m: float
) -> HeightProfile:
    height_m, slopes = np.float32(plane.height_m), plane.compute_radial_slopes(grid)
    depression, is_valid = grid.depression_tangent + slopes, depth.valid_mask
    above_plane_m = height_m - depression * depth.range_m
    threshold_m = HEIGHT_SIGMAS * depth.sigma * np.abs(height_m - above_plane_m)
    threshold_m = np.maximum(threshold_m, min_height_m)
    is_ground = is_valid & (depth.ground_probability > GROUND_THRESHOLD)

    # The height change that the maximum slope allows up to each cell, and up to the bottom row.
    margin_m = MAX_TRAVERSABLE_SLOPE * depth.range_m
    bottom_depression = np.maximum(grid.bottom_depression_tangent + slopes, 1e-3).astype(np.float32)
    start_m = MAX_TRAVERSABLE_SLOPE * height_m / bottom_depression
    lowest_m = np.minimum.accumulate(np.where(is_valid, above_plane_m - margin_m, -start_m))
    above_ground_m = above_plane_m - np.maximum(np.minimum(lowest_m, -start_m) + margin_m, 0)
    highest_m = np.where(is_valid, np.minimum(above_plane_m, 0) + margin_m, start_m)
    highest_m = np.maximum(np.maximum.accumulate(highest_m), start_m)
    below_ground_m = np.minimum(highest_m - margin_m, 0) - above_plane_m
    raised_threshold_m = np.where(is_ground, GROUND_HEIGHT_FACTOR * threshold_m, threshold_m)
    return HeightProfile(
        depression,
        height_m / np.maximum(depression, np.float32(1e-3)),
        above_plane_m,
        above_ground_m,
        threshold_m,
        is_ground,
        is_raised=is_valid & (above_ground_m > raised_threshold_m),
        is_sunken=is_valid & (below_ground_m > np.maximum(threshold_m, MIN_DROP_M)),
    )


def _apply_ground_contacts(
    depth: PolarDepth, profile: HeightProfile, max_height_m: float
) -> tuple[Array, Array]:
    """Return the mask of small obstacles, and each cell's corrected range.

    An obstacle's contact point is the last ground cell below it. That gives its range and height
    more accurately than its own predicted depth does.
    """
    rows = np.arange(len(profile.depression))[:, None]
    contact_rows = np.maximum.accumulate(np.where(profile.is_ground, rows, -1))
    contact = np.maximum(contact_rows, 0), np.arange(contact_rows.shape[1])
    contact_m = depth.range_m[contact]
    has_contact = (contact_rows >= 0) & (depth.range_m < MAX_CONTACT_RATIO * contact_m)
    has_contact &= depth.valid_mask & (depth.ground_probability < NON_GROUND_THRESHOLD)
    height_m = (profile.depression[contact] - profile.depression) * contact_m  # if it is vertical
    predicted_height_m = profile.above_plane_m - profile.above_plane_m[contact]
    is_small = has_contact & (rows < contact_rows[-1]) & (height_m < max_height_m)
    is_small &= height_m > SMALL_HEIGHT_FACTOR * profile.threshold_m
    is_small &= predicted_height_m > MIN_PREDICTED_HEIGHT_RATIO * height_m
    clamped_m = np.minimum(depth.range_m, contact_m * np.float32(CLAMPED_CONTACT_RATIO))
    return is_small, np.where(has_contact, clamped_m, depth.range_m)


def segment_ground(
    grid: PolarGrid,
    depth: PolarDepth,
    plane: GroundPlane,
    height_limits_m: tuple[float, float],
    max_range_m: float,
) -> GroundSegmentation:
    min_height_m, max_height_m = height_limits_m
    profile = _compute_height_profile(grid, depth, plane, min_height_m)
    is_small, range_m = _apply_ground_contacts(depth, profile, max_height_m)
    is_raised = profile.is_raised | is_small
    is_hit = profile.is_raised & ~depth.flying_pixel_mask & (profile.above_ground_m < max_height_m)
    is_hit = (is_hit | is_small) & (range_m < max_range_m)

    z_m = -grid.depression_tangent * range_m
    # A costmap needs only one point per range bin and azimuth.
    bins = np.floor(range_m * np.float32(RANGE_BIN_COUNT / max_range_m))
    is_first = is_hit.copy()
    is_first[1:] &= ~is_hit[:-1] | (bins[1:] != bins[:-1])
    nearest_m = np.where(is_hit, range_m, np.float32(np.inf)).min(axis=0)
    columns = np.flatnonzero(np.isfinite(nearest_m))
    is_front = is_hit & (range_m < FRONT_RANGE_RATIO * nearest_m)
    nearest_z_m = np.clip(
        -grid.center_depression_tangent[columns] * nearest_m[columns],
        np.where(is_front, z_m, np.inf).min(axis=0)[columns],
        np.where(is_front, z_m, -np.inf).max(axis=0)[columns],
    )

    is_low = depth.valid_mask & ~is_raised
    is_ambiguous = is_low & ~profile.is_ground & (profile.above_ground_m > min_height_m)
    is_missing = grid.valid_mask & ~depth.valid_mask
    if grid.camera_model.is_fisheye:  # at steep angles, its image may end before its field of view
        is_missing &= np.maximum.accumulate(depth.valid_mask) | (grid.depression_tangent < 1)
    gaps_m = np.where(is_missing | profile.is_sunken, profile.plane_range_m, np.float32(np.inf))
    gap_m = np.where(is_ambiguous, depth.range_m, gaps_m).min(axis=0)
    gap_m[depth.changed_mask.mean(axis=0) > MAX_CHANGED_FRACTION] = 0
    visible_m = np.where(is_low & (profile.depression > 0), depth.range_m, 0).max(axis=0)
    return GroundSegmentation(
        points_m=grid.to_cartesian(np.nonzero(is_first)[1], range_m[is_first], z_m[is_first]),
        nearest_points_m=grid.to_cartesian(columns, nearest_m[columns], nearest_z_m),
        negative_obstacles_m=_find_drop_edges(grid, depth, profile, is_low, plane),
        free_range_m=np.minimum(gap_m, np.where(np.isfinite(nearest_m), nearest_m, visible_m)),
        above_ground_mask=is_raised,
    )


def _find_drop_edges(
    grid: PolarGrid, depth: PolarDepth, profile: HeightProfile, is_low: Array, plane: GroundPlane
) -> Array:
    """Return each azimuth's nearest edge before an untraversable descent or range discontinuity."""
    plane_range_m = profile.plane_range_m
    range_ratio = np.where(depth.valid_mask, depth.range_m / plane_range_m, np.float32(1))
    before, after = range_ratio[:-3], cv2.erode(range_ratio, _NEIGHBOR_KERNEL)[3:]
    is_discontinuous = after > MIN_DROP_RANGE_RATIO * np.maximum(before, 1)
    is_edge = cv2.erode(profile.is_sunken.view(np.uint8), _NEIGHBOR_KERNEL) > 0
    is_edge[1:-2] |= is_discontinuous & (before < MAX_EDGE_RANGE_RATIO) & is_low[:-3]
    is_edge &= plane_range_m < MAX_DROP_RANGE * plane.height_m
    columns = np.flatnonzero(is_edge.any(axis=0))
    edge_m = plane_range_m[is_edge.argmax(axis=0)[columns], columns]
    return plane.compute_points(grid, columns, edge_m)
