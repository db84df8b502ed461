"""Resamples an image by azimuth and elevation, so that each column is one beam of a scan."""

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.rectification import MAX_FOV_RAD, Rectifier, resize_mask

AZIMUTH_STEP_RAD = np.radians(0.5)  # at 5 m, no cell of a 5 cm costmap lies between two beams
MAX_ELEVATION_RAD = 1.3
MARGIN_RAD = 0.1  # at the image's top and bottom, where detection is unreliable


def compute_heading_rad(base_from_camera: Pose) -> float:
    """Return the yaw of the optical axis, or of the image's top if the axis is vertical."""
    down, forward = base_from_camera[:3, 1], base_from_camera[:3, 2]
    x, y, _ = forward + down * forward[2] ** 3
    return float(np.arctan2(y, x))


class PolarGrid:
    """Arrays are (rows, beams). Row 0 is the lowest, so ground range grows with the row index."""

    def __init__(self, rectifier: Rectifier, size_px: Size, horizontal_from_camera: Array) -> None:
        """`size_px` is that of the images to remap; `horizontal_from_camera` is a rotation."""
        self.rectifier, self.size_px = rectifier, size_px
        self.horizontal_from_camera = horizontal_from_camera
        self.camera_model = camera = rectifier.full_fov_map.camera_model.resize_to(size_px)
        mask = resize_mask(rectifier.full_fov_map.valid_mask, size_px)
        pixels = camera.get_pixel_coordinates()[mask.ravel() if camera.is_fisheye else slice(None)]
        x, y, z = horizontal_from_camera @ camera.unproject_pixels(pixels[::7]).T
        max_azimuth_rad = MAX_FOV_RAD / 2 if camera.is_fisheye else np.pi / 2
        max_step = int(min(np.abs(np.arctan2(y, x)).max(), max_azimuth_rad) / AZIMUTH_STEP_RAD)
        steps = np.arange(-max_step, max_step + 1, dtype=np.float32)
        self.azimuths_rad = steps * np.float32(AZIMUTH_STEP_RAD)
        self.cos_azimuth, self.sin_azimuth = np.cos(self.azimuths_rad), np.sin(self.azimuths_rad)
        low, high = np.clip(np.arcsin([z.min(), z.max()]), -MAX_ELEVATION_RAD, MAX_ELEVATION_RAD)
        row_count = int(np.clip((high - low) * camera.focal_px[1], 8, 200))
        tangent = -np.tan(np.linspace(low, high, row_count, dtype=np.float32))[:, None]
        self.depression_tangent = tangent

        rays = np.dstack(np.broadcast_arrays(self.cos_azimuth, self.sin_azimuth, -tangent))
        rays = rays @ horizontal_from_camera
        pixels, in_image = camera.project_points(rays.reshape(-1, 3))
        norm = np.linalg.norm(rays, axis=2)
        depth = norm * camera.compute_depth_per_range(rays / norm[..., None])
        self.depth_per_range = np.maximum(depth, 1e-3).astype(np.float32)  # per horizontal range
        self._remap_table = pixels.clip(-1e4, 1e4).reshape(row_count, -1, 2).astype(np.float32)
        self.valid_mask = self.remap_nearest(mask.view(np.uint8)) > 0
        self.valid_mask &= in_image.reshape(row_count, -1)

        # By beam:
        self.bottom_depression_tangent = np.where(self.valid_mask, tangent, -np.inf).max(axis=0)
        self.top_depression_tangent = np.where(self.valid_mask, tangent, np.inf).min(axis=0)
        self._top_rad = np.arctan(self.top_depression_tangent)
        self._bottom_rad = np.arctan(self.bottom_depression_tangent)
        self._margin_rad = np.clip((self._bottom_rad - self._top_rad) / 5, 0, MARGIN_RAD)
        inner_rad = self._top_rad + 2 * self._margin_rad, self._bottom_rad - 2 * self._margin_rad
        self.center_depression_tangent = np.tan(np.clip(0, *inner_rad))  # nearest the horizon

    def is_valid_for(self, rectifier: Rectifier, size_px: Size, rotation: Array) -> bool:
        is_close = bool(np.abs(rotation - self.horizontal_from_camera).max() < 1e-3)
        return rectifier is self.rectifier and size_px == self.size_px and is_close

    def remap_nearest(self, image: Array) -> Array:
        """Interpolation would create flying pixels at depth discontinuities."""
        table, border = self._remap_table, cv2.BORDER_REPLICATE
        return cv2.remap(image, table, None, cv2.INTER_NEAREST, borderMode=border)

    def compute_beam_indices(self, points_m: Array) -> tuple[Array, Array]:
        """Return the nearest beam of each (N, 2 or 3) point, and a mask of those on the grid."""
        steps = np.rint(np.arctan2(points_m[:, 1], points_m[:, 0]) / AZIMUTH_STEP_RAD).astype(int)
        max_step = len(self.azimuths_rad) // 2
        return steps.clip(-max_step, max_step) + max_step, np.abs(steps) <= max_step

    def is_in_view(self, points_m: Array, *, exclude_margins: bool = True) -> Array:
        beams, has_beam = self.compute_beam_indices(points_m)
        angle_rad = np.arctan2(-points_m[:, 2], np.hypot(points_m[:, 0], points_m[:, 1]))
        inset_rad = np.minimum(
            angle_rad - self._top_rad[beams], self._bottom_rad[beams] - angle_rad
        )
        return np.asarray(has_beam & (inset_rad > self._margin_rad[beams] * exclude_margins))

    def to_cartesian(self, beams: Array, range_m: Array, z_m: Array) -> Array:
        x_m, y_m = range_m * self.cos_azimuth[beams], range_m * self.sin_azimuth[beams]
        return np.column_stack([x_m, y_m, z_m])
