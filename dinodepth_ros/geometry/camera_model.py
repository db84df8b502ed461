"""Intrinsics and distortion. Pixel centers are at integer coordinates.

The models are OpenCV's: rational Brown-Conrady, and the fisheye of Kannala and Brandt (2006).
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Size

_ANGLES_RAD = np.linspace(0, 2.4, 2401)  # from a fisheye's optical axis


@dataclass(frozen=True)
class CameraModel:
    size_px: Size
    focal_px: tuple[float, float]
    center_px: tuple[float, float]
    distortion: tuple[float, ...] = ()  # k1 k2 p1 p2 k3 k4 k5 k6, or k1 to k4 for a fisheye
    is_fisheye: bool = False

    @property
    def matrix(self) -> Array:
        (fx, fy), (cx, cy) = self.focal_px, self.center_px
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=float)

    @property
    def is_pinhole(self) -> bool:
        return not self.is_fisheye and not any(self.distortion)

    def is_close(self, other: "CameraModel") -> bool:
        """Whether `other` is within calibration tolerance, as after an autofocus change."""
        if self == other:
            return True
        return (
            (self.size_px, self.is_fisheye) == (other.size_px, other.is_fisheye)
            and np.allclose(self.matrix, other.matrix, rtol=0.003)
            and np.allclose(self._pad_distortion(), other._pad_distortion(), rtol=0.01, atol=1e-3)
        )

    def to_pinhole(self) -> "CameraModel":
        return replace(self, distortion=(), is_fisheye=False)

    def resize_to(self, size_px: Size) -> "CameraModel":
        sx, sy = size_px[0] / self.size_px[0], size_px[1] / self.size_px[1]
        (fx, fy), (cx, cy) = self.focal_px, self.center_px
        return replace(
            self,
            size_px=size_px,
            focal_px=(fx * sx, fy * sy),
            center_px=((cx + 0.5) * sx - 0.5, (cy + 0.5) * sy - 0.5),
        )

    def get_pixel_coordinates(self) -> Array:
        """Return every pixel's (x, y), row by row, as (N, 2)."""
        width, height = self.size_px
        return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2)

    def unproject_pixels(self, pixels: Array) -> Array:
        """Map (N, 2) pixels to (N, 3) unit rays in the optical frame."""
        normalized = (pixels - np.array(self.center_px)) / self.focal_px
        if self.is_fisheye:
            radius = np.hypot(*normalized.T) + 1e-12
            angle = np.interp(radius, *_tabulate_fisheye_radii(self.distortion))
            return np.column_stack([normalized * (np.sin(angle) / radius)[:, None], np.cos(angle)])
        if not self.is_pinhole:
            points, distortion = pixels.astype(float)[:, None], self._pad_distortion()
            normalized = cv2.undistortPoints(points, self.matrix, distortion).reshape(-1, 2)
        rays = np.column_stack([normalized, np.ones(len(normalized))])
        return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))

    def project_points(self, points: Array) -> tuple[Array, Array]:
        """Map (N, 3) points to (N, 2) pixels, and an (N,) mask of those in the image."""
        if self.is_fisheye:
            off_axis = np.sqrt(points[:, 0] ** 2 + points[:, 1] ** 2) + 1e-12
            angle = np.arctan2(off_axis, points[:, 2])
            radius = _compute_fisheye_radius(angle, self.distortion)
            normalized = points[:, :2] * (radius / off_axis)[:, None]
            is_valid = angle < _tabulate_fisheye_radii(self.distortion)[1][-1]
        else:
            is_valid = points[:, 2] > 1e-9
            normalized = points[:, :2] / np.where(is_valid, points[:, 2], 1)[:, None]
            if not self.is_pinhole:
                x, y = normalized.T
                radius, (p1, p2) = np.hypot(x, y), self._pad_distortion()[2:4]
                is_valid &= radius < self._compute_max_radius()
                normalized = normalized * self._compute_radial_factor(radius)[:, None]
                normalized[:, 0] += 2 * p1 * x * y + p2 * (radius**2 + 2 * x * x)
                normalized[:, 1] += 2 * p2 * x * y + p1 * (radius**2 + 2 * y * y)
        pixels = normalized * self.focal_px + self.center_px
        in_bounds = (pixels >= -0.5) & (pixels <= np.array(self.size_px) - 0.5)
        return pixels, is_valid & in_bounds[:, 0] & in_bounds[:, 1]

    def compute_depth_per_range(self, rays: Array) -> Array:
        """Depth is Z, except for a fisheye: its Z may be negative, so its depth is the range."""
        return np.ones(rays.shape[:-1], rays.dtype) if self.is_fisheye else rays[..., 2]

    def _pad_distortion(self) -> Array:
        return np.array([*self.distortion, *[0.0] * 8][:8])

    def _compute_radial_factor(self, radius: Array) -> Array:
        k = self._pad_distortion()
        numerator = np.polyval([k[4], k[1], k[0], 1], radius**2)
        return np.asarray(numerator / np.polyval([k[7], k[6], k[5], 1], radius**2))

    def _compute_max_radius(self) -> float:
        """Return the undistorted radius at which the distortion stops being monotonic."""
        radius = np.linspace(0, 12, 2401)
        is_decreasing = np.diff(radius * self._compute_radial_factor(radius)) <= 0
        return float(radius[:-1][is_decreasing].min(initial=np.inf))


def _compute_fisheye_radius(angle: Array, distortion: tuple[float, ...]) -> Array:
    return angle * np.polyval([*distortion[::-1], 1], angle**2) if any(distortion) else angle


@lru_cache(32)
def _tabulate_fisheye_radii(distortion: tuple[float, ...]) -> tuple[Array, Array]:
    """Return radii in focal lengths and their angles, over the polynomial's monotonic range."""
    radii = _compute_fisheye_radius(_ANGLES_RAD, distortion)
    end = np.flatnonzero(np.diff(radii) <= 0).min(initial=len(radii) - 1) + 1
    return radii[:end], _ANGLES_RAD[:end]


@lru_cache(32)
def get_unit_depth_rays(camera_model: CameraModel) -> Array:
    """Return (H, W, 3): each pixel's point at a depth of 1."""
    rays = camera_model.unproject_pixels(camera_model.get_pixel_coordinates())
    rays = (rays / camera_model.compute_depth_per_range(rays)[:, None]).astype(np.float32)
    rays.flags.writeable = False
    return rays.reshape(*camera_model.size_px[::-1], 3)
