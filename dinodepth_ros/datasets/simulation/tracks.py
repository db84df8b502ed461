"""Simulated two-frame feature tracks, with noise, outliers and dynamic objects."""

from dataclasses import dataclass

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import from_vector

IMAGE_WIDTH_PX = 640


@dataclass(frozen=True)
class SimulatedTracks:
    before: Array  # (N, 3) unit rays
    after: Array
    inverse_range: Array  # (N,) along `before`, with a depth network's errors; the median is 1
    after_from_before: Pose  # in the same unit
    stray_px: Array  # (N,) noise-free distance from a static point's projection
    pixel_rad: float


def generate_tracks(rng: np.random.Generator, count: int) -> SimulatedTracks:
    # Half of the image's width and height, at Z = 1.
    half_width = _sample_log_uniform(rng, 0.25, 1.6)
    half_extent = half_width * np.array([1, 1 / rng.choice([1, 1.33, 1.33, 1.8, 3.3])])
    pixel_rad = 2 * half_width / IMAGE_WIDTH_PX
    image_xy = rng.uniform(-1, 1, (count, 2))
    if rng.random() < 0.3:  # part of the image is textureless
        image_xy = 2 * ((image_xy + 1) / 2) ** np.exp(rng.normal(0, 0.5, 2)) - 1
    rays = np.column_stack([image_xy * half_extent, np.ones(count)])
    inverse_depth, patch = _sample_inverse_depth(rng, image_xy, rays)
    translation, rotation = _sample_camera_motion(rng, half_width)
    translation /= np.median(inverse_depth)

    object_motion = np.zeros((count, 3))
    for index in range(rng.choice([0, 0, 1, 1, 1, 2, 3, 5])):
        center = rng.normal(0, (0.45, 0.2))
        size = _sample_log_uniform(rng, 0.12, 1) * rng.uniform(0.6, 1.2, 2)
        inside = (np.abs(image_xy - center) < size).all(axis=1)
        if inside.any() and (inside | object_motion.any(axis=1)).mean() < 0.7:
            inverse_z = np.quantile(inverse_depth[inside], rng.uniform(0.3, 1))
            inverse_z *= rng.uniform(1, 1.5)
            inverse_depth[inside] = inverse_z * rng.normal(1, 0.03, inside.sum())
            speed_ratio = rng.choice([1, rng.uniform(0.3, 1.4), rng.uniform(-1.5, -0.3)])
            step = rng.normal(0, (1, 0.1, 0.6)) * _sample_log_uniform(rng, 0.003, 0.06) / inverse_z
            if rng.random() < 0.6:  # it moves parallel to the camera
                step = speed_ratio * -translation + step * 0.05
            object_motion[inside] = step
            patch[inside] = -1 - index

    motion = from_vector(np.concatenate([translation, rotation]))
    static_points = rays @ motion[:3, :3].T + inverse_depth[:, None] * translation
    after = _normalize(static_points + inverse_depth[:, None] * object_motion)
    is_outlier = rng.random(count) < rng.choice([0.01, 0.05, 0.2])
    outlier_sigma = _sample_log_uniform(rng, 1, 15) * pixel_rad
    after[is_outlier] += rng.normal(0, outlier_sigma, (is_outlier.sum(), 3))
    stray_px = np.linalg.norm(_normalize(after) - _normalize(static_points), axis=1) / pixel_rad
    noise_px = _sample_log_uniform(rng, 0.05, 0.6) * np.exp(rng.normal(0, 0.5, (count, 1)))
    after += rng.normal(0, 1, (count, 3)) * noise_px * pixel_rad

    forward = _normalize(rays)[:, 2]
    predicted = _add_prediction_errors(rng, inverse_depth, image_xy, patch) * forward
    median = np.median(predicted)
    motion[:3, 3] *= median
    before, after = _normalize(rays), _normalize(after)
    return SimulatedTracks(before, after, predicted / median, motion, stray_px, pixel_rad)


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _normalize(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _sample_inverse_depth(
    rng: np.random.Generator, image_xy: Array, rays: Array
) -> tuple[Array, Array]:
    """Return the inverse depth of slanted patches above a ground plane, and each track's patch."""
    seeds = rng.uniform(-1, 1, (rng.integers(1, 25), 2))
    patch = np.linalg.norm(image_xy[:, None] - seeds, axis=2).argmin(axis=1)
    log_offset = rng.normal(0, rng.uniform(0.1, 1.1), len(seeds))
    slant = (rng.normal(0, 0.5, seeds.shape)[patch] * (image_xy - seeds[patch])).sum(axis=1)
    corridor = rng.choice([0, 1.5]) * np.abs(image_xy[:, 0])
    inverse_depth = np.exp(log_offset[patch] + slant + corridor)
    if rng.random() < 0.7:
        down = np.array([rng.normal(0, 0.05), 1, rng.normal(0.1, 0.2)])
        inverse_depth = np.maximum(inverse_depth, rays @ down * _sample_log_uniform(rng, 2, 25))
    return inverse_depth, patch


def _sample_camera_motion(rng: np.random.Generator, half_width: float) -> tuple[Array, Array]:
    """Return a translation, in units of the median depth, and a rotation vector."""
    heading = _normalize(rng.normal(0, 1, 3))
    if rng.random() < 0.55:
        heading = _normalize(heading * (0.2, 0.2, 0) + (0, 0, int(rng.choice([-1, -1, -1, 1]))))
    distance = (rng.random() > 0.1) * _sample_log_uniform(rng, 0.001, 0.12)
    axes = (1, 1, 1) if rng.random() < 0.4 else (0.15, 1.5, 0.15)
    rotation = rng.normal(0, axes) * _sample_log_uniform(rng, 0.0005, 0.1) * min(half_width, 1)
    return heading * distance, rotation


def _add_prediction_errors(
    rng: np.random.Generator, inverse_depth: Array, image_xy: Array, patch: Array
) -> Array:
    """Add a network's errors: smooth warp, per-patch bias, edge outliers and disparity shift."""
    count = len(image_xy)
    error = np.sin(image_xy @ rng.normal(0, 2, (2, 3)) + rng.uniform(0, 7, 3)).sum(axis=1) * 0.5
    error += rng.normal(0, 0.7, 32)[patch] + rng.normal(0, 0.4, count)
    error += (rng.random(count) < 0.06) * rng.normal(0, 3, count)
    predicted = inverse_depth * np.exp(error * _sample_log_uniform(rng, 0.04, 0.22))
    shift = rng.normal(0, 0.08) * np.median(predicted)
    return np.asarray(np.maximum(predicted + shift, 0.5 * predicted))
