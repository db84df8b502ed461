"""Image resampling, and the rectification of a camera's images at a limited resolution."""

import math
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays

MAX_PINHOLE_FOV_RAD = np.radians(112)  # the widest in the network's training data
MAX_FOV_RAD = np.radians(200)
_PROBE_SIDE_PX = 200  # of the equidistant image in which a field of view is measured


def limit_image_size(size_px: Size, max_pixels: int) -> Size:
    """Shrink to at most `max_pixels`, keeping the aspect ratio."""
    scale = min(1.0, (max_pixels / (size_px[0] * size_px[1])) ** 0.5)
    return max(1, int(size_px[0] * scale)), max(1, int(size_px[1] * scale))


def get_image_size(image: Array) -> Size:
    return image.shape[1], image.shape[0]


def resize_image(image: Array, size_px: Size) -> Array:
    """Resize without aliasing. Repeated halving is many times faster than cv2.INTER_AREA."""
    while image.shape[1] >= 2 * size_px[0] and image.shape[0] >= 2 * size_px[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return image if get_image_size(image) == size_px else cv2.resize(image, size_px)


def resize_mask(mask: Array, size_px: Size) -> Array:
    """An output pixel is true only if all of its input pixels are."""
    coverage = cv2.resize(mask * np.uint8(255), size_px, interpolation=cv2.INTER_AREA)
    return np.asarray(coverage == 255)


def compute_aspect_ratio_mismatch(first: Size, second: Size) -> float:
    """Return the larger aspect ratio over the smaller."""
    return math.exp(abs(math.log(first[0] / first[1] * second[1] / second[0])))


def make_pixel_grid(size_px: Size) -> Array:
    """Return the identity remap table: (x, y) as (H, W, 2) float32."""
    return np.dstack(np.meshgrid(*(np.arange(side, dtype=np.float32) for side in size_px)))


def remap_bilinear(grid: Array, table: Array) -> Array:
    """Interpolate `grid` at a (h, w, 2) float32 `table` of pixels, replicating its border."""
    return cv2.remap(grid, table, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def sample_bilinear(grid: Array, pixels: Array) -> Array:
    """Like `remap_bilinear`, at (N, 2) `pixels` of any dtype. OpenCV requires N < 32767."""
    if not len(pixels):
        return np.zeros((0, *grid.shape[2:]))
    return np.asarray(remap_bilinear(grid, np.ascontiguousarray(pixels[None], np.float32))[0])


def compute_remap_table(
    source: CameraModel, target: CameraModel, source_from_target: Array | None = None
) -> tuple[Array, Array]:
    """Return each `target` pixel's coordinates in `source`, and whether they are in its image."""
    rays = target.unproject_pixels(target.get_pixel_coordinates())
    pixels, in_image = source.project_points(
        rays if source_from_target is None else rays @ source_from_target.T
    )
    width, height = target.size_px
    table = pixels.clip(-1e4, 1e4).astype(np.float32)
    return table.reshape(height, width, 2), in_image.reshape(height, width)


class RectificationMap:
    """Resamples images from the `source` camera to a distortion-free `target` on the same axis."""

    def __init__(self, source: CameraModel, target: CameraModel, source_mask: Array | None) -> None:
        """`source_mask`, of any size, is false where the image shows the robot."""
        self.camera_model, self._source_size_px = target, source.size_px
        self.has_robot_mask = source_mask is not None
        self._table: Array | None = None
        self.valid_mask = np.ones(target.size_px[::-1], dtype=bool)
        if not (source.is_pinhole and target.is_pinhole):
            self._table, self.valid_mask = compute_remap_table(source, target)
        if source_mask is not None:
            mask_image = resize_mask(source_mask, source.size_px) * np.uint8(255)
            self.valid_mask &= self.rectify_image(mask_image) == 255
        if target.is_fisheye:
            self.valid_mask &= _compute_fov_mask(target)

    def rectify_image(self, image: Array) -> Array:
        image = resize_image(image, self._source_size_px)
        return image if self._table is None else remap_bilinear(image, self._table)


class Rectifier:
    """One camera's pinhole image and full field-of-view image, both in its optical frame."""

    def __init__(
        self, camera_model: CameraModel, max_pixels: int, source_valid_mask: Array | None = None
    ) -> None:
        self.camera_model, self.source_valid_mask = camera_model, source_valid_mask
        self._source = camera_model.resize_to(limit_image_size(camera_model.size_px, max_pixels))
        self.pinhole_model = self._source.to_pinhole()
        self._pinhole_map = RectificationMap(self._source, self.pinhole_model, source_valid_mask)
        self.valid_mask = self._pinhole_map.valid_mask
        self.rectify_image = self._pinhole_map.rectify_image
        self._tables: dict[Size, Array] = {}

    @cached_property
    def full_fov_map(self) -> RectificationMap:
        """The image for tracking and depth: equidistant for a wide lens, else the pinhole image."""
        if equidistant := _fit_equidistant_model(self._source):
            return RectificationMap(self._source, equidistant, self.source_valid_mask)
        return self._pinhole_map

    @property
    def is_wide_angle(self) -> bool:
        return self.full_fov_map is not self._pinhole_map

    def remap_to_pinhole(self, grid: Array, *, is_inverse_depth: bool = False) -> Array:
        """Resample a `grid` of any size from the full field of view to the pinhole image's."""
        if not self.is_wide_angle:
            return grid
        pinhole, size_px = self.pinhole_model, get_image_size(grid)
        target = pinhole.resize_to(limit_image_size(pinhole.size_px, grid.size))
        if size_px not in self._tables:
            source = self.full_fov_map.camera_model.resize_to(size_px)
            self._tables[size_px] = compute_remap_table(source, target)[0]
        grid = remap_bilinear(grid, self._tables[size_px])
        if is_inverse_depth:  # from inverse range
            grid = grid * np.linalg.norm(get_unit_depth_rays(target), axis=2)
        return grid


def _compute_fov_mask(fisheye: CameraModel) -> Array:
    return np.asarray(get_unit_depth_rays(fisheye)[..., 2] > np.cos(MAX_FOV_RAD / 2))


def _fit_equidistant_model(source: CameraModel) -> CameraModel | None:
    """Match the field of view and pixel count of `source`; return None if a pinhole suffices."""
    side = _PROBE_SIDE_PX
    focal_px, center_px = side / MAX_FOV_RAD, (side - 1) / 2
    probe = CameraModel((side, side), (focal_px,) * 2, (center_px,) * 2, is_fisheye=True)
    mask = compute_remap_table(source, probe)[1] & _compute_fov_mask(probe)
    if max(mask[side // 2].sum(), mask[:, side // 2].sum()) < MAX_PINHOLE_FOV_RAD * focal_px:
        return None
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    cropped = replace(probe, size_px=(width, height), center_px=(center_px - left, center_px - top))
    scale = (source.size_px[0] * source.size_px[1] / (width * height)) ** 0.5
    return cropped.resize_to((int(scale * width), int(scale * height)))
