"""The result type of all label sources, and the occlusion test that they share."""

from typing import NamedTuple

import cv2
import numpy as np

from dinodepth_ros.datasets.depth_labels import invert_depth, rasterize_inverse_depth
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import Rectifier

MIN_LABEL_COUNT = 50  # per image from a bag
OCCLUSION_RATIO = 1.04  # of a point's depth to the z-buffer's, above which it is occluded
EDGE_OCCLUSION_RATIO, EDGE_WINDOW_PX = 1.15, 5  # the same within a window, as TF is inexact


class DepthLabels(NamedTuple):
    depth_m: Array  # (H, W) along the optical axis
    valid_mask: Array  # (H, W)

    def to_labeled_image(self, rectified_rgb: Array, rectifier: Rectifier) -> LabeledImage:
        depth_m = np.where(self.valid_mask & rectifier.valid_mask, self.depth_m, 0)
        return LabeledImage(rectified_rgb, depth_m.astype(np.float32), rectifier.pinhole_model)


def create_square_kernel(side_px: int) -> Array:
    return np.ones((side_px, side_px), np.uint8)


def project_visible_points(
    points_m: Array, occluders_m: Array, pinhole: CameraModel, gap_px: int
) -> DepthLabels:
    """Z-buffer the (N, 3) `points_m`. Occluders up to `gap_px` apart form one surface."""
    inverse_depth = rasterize_inverse_depth(points_m, pinhole)
    z_buffer = np.maximum(inverse_depth, rasterize_inverse_depth(occluders_m, pinhole))
    # Inverse depth is linear over a plane, so a morphological closing preserves slopes.
    kernel = create_square_kernel(gap_px | 1)
    z_buffer = cv2.morphologyEx(np.pad(z_buffer, gap_px), cv2.MORPH_CLOSE, kernel)
    z_buffer = z_buffer[gap_px:-gap_px, gap_px:-gap_px]
    dilated = cv2.dilate(z_buffer, create_square_kernel(EDGE_WINDOW_PX))
    is_visible = inverse_depth * OCCLUSION_RATIO > z_buffer
    is_visible &= inverse_depth * EDGE_OCCLUSION_RATIO > dilated
    return DepthLabels(invert_depth(inverse_depth), is_visible)
