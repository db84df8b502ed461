"""Depth label processing: ground plane fitting, flying pixel removal and rasterization."""

from dataclasses import replace

import cv2
import numpy as np

from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size

MIN_HEIGHT_M, MAX_HEIGHT_M = 1.0, 2.5  # of the camera; a closer horizontal plane may be a table
MAX_GROUND_TILT_RAD = 0.7
MAX_GROUND_HEIGHT, MIN_OBSTACLE_HEIGHT = 0.03, 0.12  # relative to the camera's height
HEIGHT_TOLERANCE_PER_M = 0.01  # real ground deviates from its plane with distance
RANSAC_POINT_COUNT, RANSAC_ITERATION_COUNT = 1500, 400


def preprocess_labels(sample: LabeledImage) -> LabeledImage:
    """Fit the ground plane of a measured `sample`, and invalidate its flying pixels."""
    if sample.ground_plane is not None:  # rendered labels are exact
        return sample
    depth_m = _remove_flying_pixels(sample.depth_m)
    return replace(sample, depth_m=depth_m, ground_plane=_fit_ground_plane(sample))


def compute_ground_masks(depth_m: Array, pinhole: CameraModel, plane: Array) -> tuple[Array, Array]:
    """Return the masks of ground and non-ground pixels. Ambiguous pixels are in neither."""
    a, b, c = plane @ np.linalg.inv(pinhole.matrix)
    rows, columns = np.ogrid[: depth_m.shape[0], : depth_m.shape[1]]
    height = np.abs(1 - depth_m * (a * columns + b * rows + c))
    threshold = MIN_OBSTACLE_HEIGHT + HEIGHT_TOLERANCE_PER_M * depth_m * np.linalg.norm(plane)
    return height < MAX_GROUND_HEIGHT, (height > threshold) & (depth_m > 0)


def invert_depth(values: Array) -> Array:
    """Convert depth to inverse depth or back, with 0 for unknown."""
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=values > 0))


def rasterize_inverse_depth(points_m: Array, pinhole: CameraModel) -> Array:
    """Return the (H, W) inverse depth of the nearest of (N, 3) points at each pixel, or 0."""
    pixels, in_image = pinhole.project_points(points_m)
    x, y = np.minimum(np.rint(pixels[in_image]), np.array(pinhole.size_px) - 1).astype(int).T
    inverse_depth = np.zeros(pinhole.size_px[::-1], np.float32)
    np.maximum.at(inverse_depth, (y, x), (1 / points_m[in_image, 2]).astype(np.float32))
    return inverse_depth


def _remove_flying_pixels(depth_m: Array) -> Array:
    """Zero the depths that a sensor or inpainting interpolated across a discontinuity."""
    is_valid = np.isfinite(depth_m) & (depth_m > 0)
    inverse_depth = invert_depth(depth_m)

    def compute_local_extrema(window_px: int) -> tuple[Array, Array]:
        kernel = np.ones((window_px, window_px), np.uint8)
        minimum = cv2.erode(np.where(is_valid, inverse_depth, np.float32(1e3)), kernel)
        return minimum, cv2.dilate(inverse_depth, kernel)

    (low, high), (wide_low, wide_high) = compute_local_extrema(3), compute_local_extrema(11)
    step = wide_high - wide_low
    # On a plane, the ratio of the two windows' ranges is 0.2.
    is_edge = (high - low > 0.33 * step) & (step > 0.15 * wide_high)
    is_intermediate = np.minimum(inverse_depth - wide_low, wide_high - inverse_depth) > 0.15 * step
    return np.where(is_valid & is_edge & is_intermediate, 0, depth_m)


def _fit_ground_plane(sample: LabeledImage) -> Array | None:
    """RANSAC (Fischler and Bolles, 1981) for a horizontal plane, penalizing points below it."""
    rows, columns = np.nonzero(np.isfinite(sample.depth_m) & (sample.depth_m > 0))
    if len(rows) < RANSAC_POINT_COUNT:
        return None
    rng = np.random.default_rng(0)
    indices = rng.choice(len(rows), RANSAC_POINT_COUNT, replace=False)
    rows, columns = rows[indices], columns[indices]
    camera = sample.camera_model.resize_to(get_image_size(sample.depth_m))
    rays = camera.unproject_pixels(np.column_stack([columns, rows]))
    points_m = rays / rays[:, 2:] * sample.depth_m[rows, columns, None]
    bottom_points_m = points_m[np.argsort(rays[:, 1])[-RANSAC_POINT_COUNT // 4 :]]
    triples = rng.integers(len(bottom_points_m), size=(RANSAC_ITERATION_COUNT, 3))
    planes = np.linalg.pinv(bottom_points_m[triples]).sum(axis=2)
    offsets_m = 1 / np.linalg.norm(planes, axis=1)
    is_horizontal = planes[:, 1] * offsets_m > np.cos(MAX_GROUND_TILT_RAD)
    is_plausible = is_horizontal & (offsets_m > MIN_HEIGHT_M) & (offsets_m < MAX_HEIGHT_M)
    height = 1 - planes @ points_m.T
    is_inlier = np.abs(height) < MAX_GROUND_HEIGHT
    is_below = height < -MAX_GROUND_HEIGHT - HEIGHT_TOLERANCE_PER_M * points_m[:, 2]
    score = is_plausible * (is_inlier.sum(axis=1) - 3 * is_below.sum(axis=1))
    if score.max() < 0.05 * RANSAC_POINT_COUNT:
        return None
    return np.asarray(np.linalg.pinv(points_m[is_inlier[score.argmax()]]).sum(axis=1))
