"""Warps depth into a later image, by the camera's motion and residual optical flow.

The flow is Dense Inverse Search (Kroeger et al., 2016).
"""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.parameters import PROPAGATION
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.geometry.rectification import (
    Rectifier,
    get_image_size,
    make_pixel_grid,
    remap_bilinear,
    resize_image,
)
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.models.spec import INVALID_DEPTH_SENTINEL

_GRADIENT_KERNEL = np.ones((3, 3), np.uint8)
_LOST_KERNEL = np.ones((PROPAGATION.min_lost_width_px,) * 2, np.uint8)
_FAILURE_KERNEL = np.ones((PROPAGATION.failure_closing_px,) * 2, np.uint8)
_OUT_OF_IMAGE_BORDER = None, cv2.BORDER_CONSTANT, (-9, -9)  # for remapping a remap table


class DepthWarper:
    """Registers each image to the depth's source image, so that errors do not accumulate."""

    def __init__(self, depth: MetricDepth, rgb: Array, rectifier: Rectifier) -> None:
        self._depth, self._size_px = depth, get_image_size(depth.inverse_depth)
        self._camera_model = rectifier.full_fov_map.camera_model.resize_to(self._size_px)
        self._rgb = self._downsample_image(rgb)
        self._gray = cv2.cvtColor(self._rgb, cv2.COLOR_RGB2GRAY)
        valid_mask = rectifier.full_fov_map.valid_mask.view(np.uint8)
        self._valid_mask = cv2.resize(valid_mask, self._size_px, interpolation=cv2.INTER_NEAREST)
        row_kernel = np.ones((1, self._size_px[0] // 2 | 1), np.uint8)
        background = cv2.morphologyEx(depth.inverse_depth, cv2.MORPH_OPEN, row_kernel)
        is_obstacle = depth.inverse_depth > PROPAGATION.min_obstacle_ratio * background
        is_obstacle &= depth.sky_probability < INVALID_DEPTH_SENTINEL
        self._obstacle_mask = is_obstacle.view(np.uint8)
        self._pixels = make_pixel_grid(self._size_px)
        self._flow: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)

    def warp_depth(self, rgb: Array, camera_from_source: Pose, age_s: float) -> MetricDepth | None:
        """Disoccluded and changed pixels get INVALID_DEPTH_SENTINEL as their sky probability.

        Return None if that would invalidate an obstacle, or most of the image.
        """
        # Rigid motion: the new inverse depth, and the remap table by fixed-point iteration.
        depth, source_from_camera = self._depth, invert_pose(camera_from_source)
        depth_ratio = self._reproject_pixels(depth.inverse_depth, camera_from_source)[1]
        inverse_depth = depth.inverse_depth / depth_ratio
        rigid = self._reproject_pixels(inverse_depth, source_from_camera)[0]
        rigid = self._reproject_pixels(remap_bilinear(inverse_depth, rigid), source_from_camera)[0]

        rgb, rigid_gray = self._downsample_image(rgb), remap_bilinear(self._gray, rigid)
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        exposure_ratio = _estimate_exposure_ratio(gray, rigid_gray)
        rigid_gray = cv2.convertScaleAbs(rigid_gray, alpha=exposure_ratio)
        flow, is_reliable = self._compute_residual_flow(gray, rigid_gray)
        table = cv2.remap(rigid, self._pixels + flow, None, cv2.INTER_LINEAR, *_OUT_OF_IMAGE_BORDER)
        expected = cv2.convertScaleAbs(remap_bilinear(self._rgb, table), alpha=exposure_ratio)
        is_failed = _detect_changes(rgb, expected) | ~is_reliable
        failed: Array = cv2.morphologyEx(is_failed.view(np.uint8), cv2.MORPH_CLOSE, _FAILURE_KERNEL)
        was_valid: Array = cv2.remap(self._valid_mask, table, None, cv2.INTER_NEAREST)
        invalid = failed | (was_valid == 0)
        obstacles: Array = cv2.remap(self._obstacle_mask, rigid, None, cv2.INTER_NEAREST)
        lost: Array = obstacles & (failed | (_compute_expansion(flow) > PROPAGATION.max_expansion))
        lost_fraction = cv2.morphologyEx(lost, cv2.MORPH_OPEN, _LOST_KERNEL).mean()
        if (
            lost_fraction > PROPAGATION.max_lost_fraction
            or invalid.mean() > PROPAGATION.max_invalid_fraction
        ):
            return None

        inverse_depth = remap_bilinear(inverse_depth, table)
        sky = remap_bilinear(depth.sky_probability, table)
        sky[invalid.view(bool)] = INVALID_DEPTH_SENTINEL
        drift_per_s = PROPAGATION.sigma_per_s + PROPAGATION.object_speed_m_per_s * inverse_depth
        drift = drift_per_s * np.float32(age_s)
        return replace(
            depth,
            inverse_depth=inverse_depth,
            sigma=np.sqrt(remap_bilinear(depth.sigma, table) ** 2 + drift**2),
            sky_probability=sky,
            ground_probability=remap_bilinear(depth.ground_probability, table),
            age_s=age_s,
        )

    def _compute_residual_flow(self, gray: Array, expected: Array) -> tuple[Array, Array]:
        """Return the flow, and where it is small or passes the forward-backward check."""
        flow = self._flow.calc(gray, expected, None)
        is_reliable = _is_shorter_than(flow, PROPAGATION.max_static_flow_px)
        if not is_reliable.all():
            reverse = remap_bilinear(self._flow.calc(expected, gray, None), self._pixels + flow)
            max_error_px = PROPAGATION.max_forward_backward_error_px
            is_reliable |= _is_shorter_than(flow + reverse, max_error_px)
        return flow, is_reliable

    def _downsample_image(self, rgb: Array) -> Array:
        return cv2.GaussianBlur(resize_image(rgb, self._size_px), (3, 3), 0)

    def _reproject_pixels(
        self, inverse_depth: Array, target_from_source: Pose
    ) -> tuple[Array, Array]:
        """Return each pixel's coordinates in the target, and its target depth over source depth."""
        if self._camera_model.is_fisheye:
            rays = cv2.merge([get_unit_depth_rays(self._camera_model), inverse_depth])
            points = cv2.transform(rays, target_from_source[:3]).reshape(-1, 3)
            pixels = self._camera_model.project_points(points)[0].astype(np.float32)
            depth_ratio = np.linalg.norm(points, axis=1).clip(PROPAGATION.min_depth_ratio)
            return pixels.reshape(self._pixels.shape), depth_ratio.reshape(inverse_depth.shape)
        matrix = self._camera_model.matrix
        homography = matrix @ target_from_source[:3, :3] @ np.linalg.inv(matrix)
        epipole = matrix @ target_from_source[:3, 3]
        affine = np.column_stack([homography[:, :2], epipole, homography[:, 2]])
        x, y, z = cv2.split(cv2.transform(cv2.merge([self._pixels, inverse_depth]), affine))
        z = np.maximum(z, np.float32(PROPAGATION.min_depth_ratio))
        return cv2.merge([cv2.divide(x, z), cv2.divide(y, z)]), z


def _compute_expansion(backward_flow: Array) -> Array:
    """Return the relative growth since the source image, along the axis where it is smaller."""
    x, y = cv2.split(cv2.blur(backward_flow, (PROPAGATION.expansion_window_px,) * 2))
    return np.asarray(np.minimum(-np.gradient(x, axis=1), -np.gradient(y, axis=0)))


def _is_shorter_than(flow: Array, length_px: float) -> Array:
    return np.asarray(flow[..., 0] ** 2 + flow[..., 1] ** 2 < length_px**2)


def _estimate_exposure_ratio(gray: Array, expected: Array) -> float:
    cells = np.s_[:: PROPAGATION.exposure_stride_px, :: PROPAGATION.exposure_stride_px]
    ratio = compute_median((gray[cells] + 1.0) / (expected[cells] + 1.0))
    return float(np.clip(ratio, *PROPAGATION.exposure_ratio_limits))


def _detect_changes(rgb: Array, expected: Array) -> Array:
    change = np.maximum.reduce(cv2.split(cv2.blur(cv2.absdiff(rgb, expected), (3, 3))))
    gray = cv2.cvtColor(expected, cv2.COLOR_RGB2GRAY)
    contrast = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, _GRADIENT_KERNEL)
    threshold = cv2.convertScaleAbs(
        contrast, alpha=PROPAGATION.color_change_per_contrast, beta=PROPAGATION.max_color_change
    )
    return np.asarray(change > threshold)
