"""An upper bound on the distance of whatever stands on the ground: its ground contact point.

Unlike triangulation, the bound holds for objects that move. It is computed on a grid of azimuth
and elevation, whose columns are vertical in the world, as stixels are (Badino et al., 2009).
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.fusion import MetricDepth, RelativeDepth
from dinodepth_ros.depth.parameters import ALIGNMENT, CONTACT
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.rectification import get_image_size, sample_bilinear
from dinodepth_ros.models.spec import INVALID_DEPTH_SENTINEL

_UNBOUNDED = np.float32(20)  # as a log range


@dataclass(frozen=True)
class _VerticalGrid:
    """Rows go upward. The grid has the size of the image."""

    pixels: Array  # (2, h, w) of each cell, in the image
    in_image: Array  # (h, w) False in the first row
    cells: Array  # (2, h, w) of each pixel, in the grid
    log_range_per_depth: Array  # (h, w) of each pixel; the range is horizontal
    rays: Array  # (h, w, 3) of each cell, in the optical frame, at a horizontal range of 1
    elevation_step_rad: float
    azimuth_step_rad: float


@dataclass(frozen=True)
class ContactBound:
    log_depth: Array  # (h, w) the maximum, in meters
    sigma: Array  # (h, w)
    height_sigma: float

    def remove_moving_landmarks(self, landmarks: Anchors, relative: RelativeDepth) -> Anchors:
        """Remove those that triangulate beyond the bound."""
        pixels, in_image = relative.project_points(landmarks.rays)
        log_depth = sample_bilinear(self.log_depth, pixels)
        log_depth += CONTACT.landmark_sigmas * sample_bilinear(self.sigma, pixels)
        depth_per_range = relative.camera_model.compute_depth_per_range(landmarks.rays)
        is_nearer = landmarks.inverse_range > depth_per_range * np.exp(-log_depth)
        return landmarks[in_image & is_nearer]

    def limit_depth(self, depth: MetricDepth) -> MetricDepth:
        """An excess within `sigma` is mostly the bound's error, and a larger one the depth's."""
        excess = np.maximum(-np.log(depth.inverse_depth) - self.log_depth, 0)
        squared = excess**2
        weight = squared / (squared + self.sigma**2)
        correction = weight * excess
        # The ground, and what the bound has moved, are as uncertain as the camera's height.
        height_variance = max(self.height_sigma**2 - depth.scale_sigma**2, 0)
        height_variance *= ALIGNMENT.scale_sigma_factor**2
        variance = np.float32(height_variance) * np.maximum(depth.ground_probability, weight)
        variance += depth.sigma**2 + (np.float32(CONTACT.sigma_per_correction) * correction) ** 2
        inverse_depth = depth.inverse_depth * np.exp(correction)
        return replace(depth, inverse_depth=inverse_depth, sigma=np.sqrt(variance))


def compute_contact_bound(
    relative: RelativeDepth, down: Array, height: ScaleEstimate
) -> ContactBound:
    """`down` is the ground's normal in the optical frame."""
    camera_model = relative.camera_model.resize_to(get_image_size(relative.inverse_depth))
    height_m = height.meters_per_unit
    rounded = np.round(down / CONTACT.tilt_step_rad) * CONTACT.tilt_step_rad
    grid = _build_grid(camera_model, tuple(rounded))
    log_range = _resample(grid.log_range_per_depth - np.log(relative.inverse_depth), grid.pixels)
    is_ground = _resample(relative.ground_probability, grid.pixels) > CONTACT.min_ground_probability
    # An object that the border or the robot's mask cuts off stands nearer than that edge.
    is_ground |= ~grid.in_image
    sky = _resample(relative.sky_probability, grid.pixels, cv2.INTER_NEAREST)
    is_ground |= sky == INVALID_DEPTH_SENTINEL
    relief = _compute_relief(log_range, grid, CONTACT.foreground_width_rad)
    is_foreground = relief > CONTACT.min_foreground_relief

    # The network's ground covers the lowest part of an object, and more of a narrow one.
    narrow = _compute_relief(log_range, grid, CONTACT.narrow_width_rad)
    narrow = np.minimum(narrow / np.float32(CONTACT.narrow_relief), 1)
    narrow = cv2.blur(narrow, (1, CONTACT.narrow_row_count))
    offset = np.float32(CONTACT.offset_rad) + np.float32(CONTACT.narrow_offset_rad) * narrow
    depression = grid.rays @ down.astype(np.float32)
    # Legs that the border cuts off stand somewhere in the hidden ground, which matters when near.
    hidden = narrow * ~grid.in_image * np.clip(depression, 0, 1) ** 2
    depression += offset + np.float32(CONTACT.border_offset) * hidden
    log_ground_range = -np.log(np.maximum(depression / np.float32(height_m), np.exp(-_UNBOUNDED)))

    # Upward from the last ground cell, the bound grows only where the surface recedes steeply.
    # A table top or unrecognized ground is level, and does not stand upright on its near edge.
    level_slope = 1 / np.maximum(depression, np.float32(1e-3)) + np.maximum(depression, 0)
    slope = np.minimum(level_slope * np.float32(CONTACT.horizontal_slope_fraction), CONTACT.slope)
    slope[is_foreground] = CONTACT.foreground_slope
    steps = np.diff(log_range, axis=0, prepend=log_range[:1]) - slope * grid.elevation_step_rad
    cost = np.cumsum(np.maximum(steps, 0), axis=0) * np.float32(CONTACT.edge_factor)
    contact_rows = np.maximum.accumulate(is_ground * np.arange(len(cost))[:, None], axis=0)
    bound = cost + np.take_along_axis(log_ground_range - cost, contact_rows, axis=0)
    is_object = (relief > CONTACT.min_object_relief) & ~is_ground
    bound = _spread_sideways(np.where(is_ground, _UNBOUNDED, bound), log_range, is_object, grid)

    range_m = np.exp(np.minimum(bound, _UNBOUNDED / 4))
    sigma = np.float32(CONTACT.sigma) + range_m * np.float32(CONTACT.tilt_sigma_rad / height_m)
    sigma += (range_m / np.float32(CONTACT.max_range_m)) ** 4
    sigma[is_foreground] *= CONTACT.foreground_sigma_factor
    bound, sigma = (_resample(values, grid.cells, cv2.INTER_NEAREST) for values in (bound, sigma))
    return ContactBound(bound - grid.log_range_per_depth, sigma, height.sigma)


def _resample(values: Array, coordinates: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
    x, y = coordinates
    return cv2.remap(values, x, y, interpolation, borderMode=cv2.BORDER_REPLICATE)


def _compute_relief(log_range: Array, grid: _VerticalGrid, width_rad: float) -> Array:
    """Return by how much a structure narrower than `width_rad` is nearer than both its sides."""
    window = np.ones((1, int(width_rad / grid.azimuth_step_rad) | 1), np.uint8)
    return cv2.morphologyEx(log_range, cv2.MORPH_BLACKHAT, window)


def _spread_sideways(
    bound: Array, log_range: Array, is_object: Array, grid: _VerticalGrid
) -> Array:
    """Extend the bound along each object's rows, since a torso is wider than its contact."""
    seeds = np.where(is_object, bound, _UNBOUNDED)
    steps = np.abs(np.diff(log_range, axis=1, prepend=log_range[:, :1]))
    steps = steps * np.float32(CONTACT.lateral_edge_factor) + ~is_object
    cost = np.cumsum(steps + np.float32(CONTACT.lateral_slope * grid.azimuth_step_rad), axis=1)
    from_left = np.minimum.accumulate(seeds - cost, axis=1) + cost
    from_right = np.minimum.accumulate((seeds + cost)[:, ::-1], axis=1)[:, ::-1] - cost
    return np.where(is_object, np.minimum(from_left, from_right), bound)


@lru_cache(32)
def _build_grid(camera_model: CameraModel, down: tuple[float, ...]) -> _VerticalGrid:
    up = -np.array(down) / np.linalg.norm(down)
    # Forward is the optical axis, or the image's up if the camera looks straight down.
    right = np.cross([0, -1e-3, 1], up)
    right /= np.linalg.norm(right)
    level_from_camera = np.array([right, np.cross(up, right), up])
    x, y, z = np.moveaxis(get_unit_depth_rays(camera_model) @ level_from_camera.T, 2, 0)
    horizontal = np.hypot(x, y) + 1e-6
    angles = np.arctan2(x, y), np.arctan2(z, horizontal)
    azimuths, elevations = (
        np.linspace(values.min(), values.max(), count)
        for values, count in zip(angles, camera_model.size_px, strict=True)
    )
    cells = [
        (values - axis[0]) / (axis[1] - axis[0])
        for values, axis in zip(angles, (azimuths, elevations), strict=True)
    ]
    azimuth, elevation = np.meshgrid(azimuths, elevations)
    rays = np.dstack([np.sin(azimuth), np.cos(azimuth), np.tan(elevation)]) @ level_from_camera
    pixels, in_image = camera_model.project_points(rays.reshape(-1, 3))
    return _VerticalGrid(
        pixels.T.reshape(2, *x.shape).astype(np.float32, order="C"),
        in_image.reshape(x.shape) & (elevation > elevations[0]),
        np.array(cells, np.float32),
        np.log(horizontal).astype(np.float32),
        rays.astype(np.float32),
        float(elevations[1] - elevations[0]),
        float(azimuths[1] - azimuths[0]),
    )
