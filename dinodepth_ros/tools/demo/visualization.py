"""Draws the demo's four panels: camera, depth, cloud from above, and path."""

import cv2
import numpy as np

from dinodepth_ros.depth.postprocessing import colorize_depth
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.rectification import get_image_size

_MAX_HEIGHT_M = 2.0  # the ceiling would hide everything else


class _TopView:
    """The ground from above, x up and y left, with a line every meter."""

    def __init__(self, size_px: Size, max_range_m: float) -> None:
        self.image = np.full((size_px[1], size_px[0], 3), 245, np.uint8)
        self._origin_px, self._px_per_m = (
            (size_px[0] / 2, size_px[1] - 15),
            (size_px[1] - 55) / max_range_m,
        )
        for offset_m in range(-30, 31):
            self.draw_line(np.array([[offset_m, -30], [offset_m, 30]]), (215, 215, 215), 1)
            self.draw_line(np.array([[-30, offset_m], [30, offset_m]]), (215, 215, 215), 1)

    def project_points(self, xy_m: Array) -> Array:
        return np.asarray(self._origin_px - xy_m[:, ::-1] * self._px_per_m, dtype=np.int32)

    def draw_line(self, xy_m: Array, rgb: tuple[int, int, int], width_px: int) -> None:
        cv2.polylines(self.image, [self.project_points(xy_m)], False, rgb, width_px, cv2.LINE_AA)


def draw_demo_image(
    rgb: Array, depth_m: Array, cloud: Array, base_from_camera: Pose, paths_m: tuple[Array, Array]
) -> Array:
    """`paths_m` holds the true and the published (N, 2) positions."""
    size_px = get_image_size(rgb)
    points_m = np.column_stack([cloud[axis] for axis in "xyz"]) @ base_from_camera[:3, :3].T
    points_m += base_from_camera[:3, 3]
    order = [i for i in np.argsort(points_m[:, 2]) if points_m[i, 2] < _MAX_HEIGHT_M]
    cloud_view = _TopView(size_px, float(np.quantile(points_m[:, 0], 0.98)))
    for pixel, color in zip(
        cloud_view.project_points(points_m[order, :2]).tolist(),
        cloud["rgb"][order].tolist(),
        strict=True,
    ):
        cv2.circle(cloud_view.image, pixel, 1, (color >> 16, color >> 8 & 255, color & 255), -1)
    path_view = _TopView(size_px, float(np.linalg.norm(paths_m[0], axis=1).max()))
    path_view.draw_line(paths_m[0], (170, 170, 170), 8)
    path_view.draw_line(paths_m[1], (200, 30, 30), 2)
    panels = {
        "Camera": rgb.copy(),
        "Depth: red near, blue far, black unknown": colorize_depth(
            1 / depth_m, np.zeros_like(depth_m), size_px
        ),
        "Cloud from above, 1 m grid": cloud_view.image,
        "Path: visual odometry red, truth gray": path_view.image,
    }
    for title, panel in panels.items():
        panel[:30] = 30
        cv2.putText(
            panel, title, (8, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 1, cv2.LINE_AA
        )
    tiles = list(panels.values())
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
