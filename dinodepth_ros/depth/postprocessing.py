"""Converts inverse depth to the published depth image, point cloud and preview."""

import cv2
import numpy as np

from dinodepth_ros.depth.parameters import POSTPROCESSING, PREVIEW
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.rectification import get_image_size

POINT_DTYPE = np.dtype([("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("rgb", "<u4")])  # 0x00RRGGBB
_KERNEL = np.ones((3, 3), np.uint8)
_UNKNOWN_LABEL, _SKY_LABEL = 1, 2
_PALETTE_INDICES = np.arange(256, dtype=np.uint8)[:, None]
_PALETTE = cv2.applyColorMap(_PALETTE_INDICES, cv2.COLORMAP_TURBO)[..., ::-1].copy()
_PALETTE[0] = 0  # the sky


def postprocess_depth(
    inverse_depth: Array, sky: Array, valid_mask: Array, range_limits_m: tuple[float, float]
) -> Array:
    """Return depth in meters on the grid of `valid_mask`, without flying pixels.

    As in REP 117, -Inf is too near, +Inf is too far, and NaN is unknown.
    """
    nearest, farthest = cv2.dilate(inverse_depth, _KERNEL), cv2.erode(inverse_depth, _KERNEL)
    is_edge = nearest > POSTPROCESSING.max_edge_ratio * farthest
    is_sky = sky > POSTPROCESSING.min_sky_probability
    is_unknown = ~is_sky & (is_edge | (sky > POSTPROCESSING.max_solid_sky_probability))

    labels: Array = is_sky.view(np.uint8) * np.uint8(_SKY_LABEL) + is_unknown
    labels = cv2.resize(labels, get_image_size(valid_mask), interpolation=cv2.INTER_NEAREST_EXACT)
    depth_m = cv2.resize(inverse_depth, get_image_size(valid_mask))
    np.reciprocal(depth_m, out=depth_m)
    depth_m[(depth_m > range_limits_m[1]) | (labels == _SKY_LABEL)] = np.inf
    depth_m[depth_m < range_limits_m[0]] = -np.inf
    depth_m[(labels == _UNKNOWN_LABEL) | ~valid_mask] = np.nan
    return depth_m


def build_point_cloud(depth_m: Array, rgb: Array, camera_model: CameraModel) -> Array:
    """Return the finite pixels of a regular subgrid as POINT_DTYPE, in the optical frame."""
    pixels_per_point = depth_m.size / POSTPROCESSING.target_point_count
    stride = max(1, round((pixels_per_point / (1 + camera_model.is_fisheye)) ** 0.5))
    cells = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    is_finite = np.isfinite(depth_m[cells])
    finite_depth_m = np.where(is_finite, depth_m[cells], np.float32(0))
    points_m = get_unit_depth_rays(camera_model)[cells] * finite_depth_m[..., None]
    color = np.zeros((*is_finite.shape, 4), np.uint8)
    for channel in range(3):
        color[..., 2 - channel] = rgb[cells][..., channel]
    records = np.dstack([points_m, color.view(np.float32)])
    return records.reshape(-1, 4).compress(is_finite.ravel(), axis=0).view(POINT_DTYPE).ravel()


def colorize_depth(inverse_depth: Array, sky: Array, size_px: Size) -> Array:
    """Return RGB, normalized per image in log depth: red is near, blue far, black sky or NaN."""
    mask = (sky < PREVIEW.max_sky_probability) & (inverse_depth > 0) & np.isfinite(inverse_depth)
    log_inverse_depth = np.log(np.where(mask, inverse_depth, np.float32(1)))
    cells = np.s_[:: PREVIEW.stride_px, :: PREVIEW.stride_px]
    samples = np.sort(log_inverse_depth[cells][mask[cells]])
    tail_count = len(samples) // PREVIEW.tail_divisor
    low, high = samples[[tail_count, -1 - tail_count]] if len(samples) else (0, 1)
    factor = PREVIEW.palette_span / max(high - low, PREVIEW.min_log_depth_span)
    indices = np.clip((log_inverse_depth - low) * factor + PREVIEW.palette_offset, 1, 255) * mask
    return cv2.resize(cv2.applyColorMap(indices.astype(np.uint8), _PALETTE), size_px)
