"""A rectified image with its camera model and pose, and reprojection between two of them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size, make_pixel_grid, resize_image
from dinodepth_ros.geometry.se3 import compute_rotation_angles, invert_pose

# Limits on a reference image. A baseline ratio is the baseline over the scene's median range.
MIN_BASELINE_RATIO, MAX_BASELINE_RATIO = 0.04, 0.25
MAX_ROTATION_RAD, MAX_INTERVAL_NS = 0.3, 3_000_000_000
REFERENCE_SPACING_RATIO = MIN_BASELINE_RATIO / 4  # between buffered reference images
MAX_REFERENCE_IMAGES = 16
_MIRROR = np.diag([-1.0, 1, 1, 1])
CAMERA_FROM_ROTATED = np.array([[0, -1.0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class PosedImage:
    rgb: Array
    camera_model: CameraModel
    valid_mask: Array  # of any resolution
    world_from_camera: Pose = field(default_factory=lambda: np.eye(4))  # in meters
    stamp_ns: int = 0

    @property
    def gray(self) -> Array:
        return cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY)

    def resize_to(self, size_px: Size) -> "PosedImage":
        rgb, camera_model = resize_image(self.rgb, size_px), self.camera_model.resize_to(size_px)
        return replace(self, rgb=rgb, camera_model=camera_model)

    def flip_horizontally(self) -> "PosedImage":
        """Mirror the image and the world frame, so that reprojection stays consistent."""
        (width, _), (x, y) = self.camera_model.size_px, self.camera_model.center_px
        return PosedImage(
            cv2.flip(self.rgb, 1),
            replace(self.camera_model, center_px=(width - 1 - x, y)),
            self.valid_mask[:, ::-1],
            _MIRROR @ self.world_from_camera @ _MIRROR,
            self.stamp_ns,
        )

    def rotate_90_degrees(self) -> "PosedImage":
        """Rotate the image counterclockwise, and roll the camera to match."""
        (width, height), (x, y) = self.camera_model.size_px, self.camera_model.center_px
        return PosedImage(
            cv2.rotate(self.rgb, cv2.ROTATE_90_COUNTERCLOCKWISE),
            CameraModel((height, width), self.camera_model.focal_px[::-1], (y, width - 1 - x)),
            np.rot90(self.valid_mask),
            self.world_from_camera @ CAMERA_FROM_ROTATED,
            self.stamp_ns,
        )

    def compute_relative_pose(self, other: "PosedImage") -> Pose:
        """Return the transform from this camera's frame to that of `other`."""
        return np.asarray(invert_pose(other.world_from_camera) @ self.world_from_camera)

    def compute_baseline_m(self, other: "PosedImage") -> float:
        return float(np.linalg.norm(self.world_from_camera[:3, 3] - other.world_from_camera[:3, 3]))

    def select_reference_image(
        self, candidates: Iterable["PosedImage"], range_m: float
    ) -> "PosedImage | None":
        """Return the first of `candidates` within the limits, for a median range of `range_m`."""
        for other in candidates:
            if (
                MIN_BASELINE_RATIO <= self.compute_baseline_m(other) / range_m <= MAX_BASELINE_RATIO
                and abs(other.stamp_ns - self.stamp_ns) <= MAX_INTERVAL_NS
                and compute_rotation_angles(self.compute_relative_pose(other)[None, :3, :3])[0]
                <= MAX_ROTATION_RAD
            ):
                return other
        return None


def unproject_to_unit_depth(pinhole: CameraModel, pixels: Array) -> Array:
    """Map (h, w, 2) pixels to (h, w, 3) points at Z = 1."""
    normalized = (pixels - np.array(pinhole.center_px, "f4")) / np.array(pinhole.focal_px, "f4")
    return np.dstack([normalized, np.ones_like(normalized[..., 0])])


def reproject_static_pixels(
    pinhole: CameraModel,
    inverse_depth: Array,
    reference_from_camera: Pose,
    factors: Iterable[float],
) -> list[Array]:
    """Return a remap table into the reference image for each of `factors` times `inverse_depth`."""
    matrix, size_px = pinhole.matrix, pinhole.size_px
    homography = matrix @ reference_from_camera[:3, :3] @ np.linalg.inv(matrix)
    projection = np.insert(homography, 2, matrix @ reference_from_camera[:3, 3], axis=1)
    points = np.dstack([make_pixel_grid(size_px), cv2.resize(inverse_depth, size_px)])
    return [
        cv2.perspectiveTransform(points, projection * (1, 1, factor, 1)).clip(-1e4, 1e4)
        for factor in factors
    ]


def is_in_image(pixels: Array) -> Array:
    """Return which (H, W, 2) `pixels` lie inside an H x W image."""
    width, height = get_image_size(pixels)
    return cv2.inRange(pixels, (0.0, 0.0), (width - 1.0, height - 1.0)) > 0


def apply_high_pass(image: PosedImage) -> Array:
    """Subtract the local mean gray level, for robustness to exposure changes."""
    gray = image.gray.astype(np.float32)
    return np.asarray(gray - cv2.blur(gray, (15, 15)))


def downsample_to_grid(values: Array, grid_size: Size) -> Array:
    return cv2.resize(np.asarray(values, np.float32), grid_size, interpolation=cv2.INTER_AREA)


def compute_grid_size(image: PosedImage, cell_px: int) -> Size:
    width, height = image.camera_model.size_px
    return max(width // cell_px, 2), max(height // cell_px, 2)
