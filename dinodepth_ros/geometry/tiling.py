"""Covers a camera's field of view with upright pinhole tiles of the network's input size."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.rectification import (
    RectificationMap,
    compute_aspect_ratio_mismatch,
    compute_remap_table,
    limit_image_size,
    remap_bilinear,
    resize_image,
    resize_mask,
)
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy

DEFAULT_UP_VECTOR = np.array([0.0, -1.0, 0.0])  # in the optical frame
MAX_ROLL_RAD = 0.35  # the network's training covers this much
MAX_PITCH_SINE = 0.9  # above it, roll is ill-conditioned
MAX_STRETCH, MAX_PADDING_RATIO = 1.2, 1.5  # factors on a tile's aspect ratio
OVERLAP_RATIO = 1.25  # of adjacent pinhole tiles
OVERSAMPLING = 1.5  # of the source image against a tile; more would alias
MAX_STITCHED_PIXELS = 320 * 240
# For a fisheye:
TILE_DIAGONAL_RAD = math.radians(118)
INNER_FRACTION = 0.9  # of a tile's sides, which counts as coverage
MIN_COVERAGE, MAX_TILE_COUNT = 0.97, 7
PREFERRED_PITCH_RAD = 0.15
FIRST_TILE_PITCH_WEIGHT = 0.5


@dataclass(frozen=True)
class Tile:
    camera_model: CameraModel
    camera_from_tile: Array  # (3, 3)


def compute_roll_rad(up: Array) -> float:
    """Return the rotation that makes an image upright, rounded to 90 degrees if that suffices."""
    if abs(up[2]) > MAX_PITCH_SINE:
        return 0.0
    roll_rad = math.atan2(up[0], -up[1])
    rounded_rad = round(roll_rad / (math.pi / 2)) * math.pi / 2
    return rounded_rad if abs(roll_rad - rounded_rad) < MAX_ROLL_RAD else roll_rad


def compute_upright_size(size_px: Size, up: Array) -> Size:
    return (size_px[1], size_px[0]) if abs(math.sin(compute_roll_rad(up))) > 0.9 else size_px


class TileLayout:
    def __init__(
        self, source: RectificationMap, up: Array, size_px: Size, *, may_stretch: bool = False
    ) -> None:
        """`up` is a unit vector in the optical frame, and `size_px` the network's input size."""
        self.rectification_map, self.up_vector, self.size_px = source, up, size_px
        model = source.camera_model
        stretch = compute_aspect_ratio_mismatch(model.size_px, size_px)
        is_upright_pinhole = not (model.is_fisheye or compute_roll_rad(up))
        self.is_resize_only = is_upright_pinhole and (may_stretch or stretch <= MAX_STRETCH)

    @cached_property
    def tiles(self) -> list[Tile]:
        model = self.rectification_map.camera_model
        if self.is_resize_only:
            return [Tile(model.resize_to(self.size_px), np.eye(3))]
        if model.is_fisheye:
            return _tile_fisheye(self.rectification_map, self.up_vector, self.size_px)
        return _tile_pinhole(model, compute_roll_rad(self.up_vector), self.size_px)

    @cached_property
    def stitched_camera_model(self) -> CameraModel:
        model, (width, height) = self.rectification_map.camera_model, self.size_px
        pixel_count = min(MAX_STITCHED_PIXELS, len(self.tiles) * width * height // 4)
        return model.resize_to(limit_image_size(model.size_px, pixel_count))

    def is_valid_for(self, source: RectificationMap, up: Array, size_px: Size) -> bool:
        if source is not self.rectification_map or size_px != self.size_px:
            return False
        if source.camera_model.is_fisheye or (roll_rad := compute_roll_rad(up)) % (math.pi / 2):
            return bool(up @ self.up_vector > math.cos(MAX_ROLL_RAD / 2))
        return roll_rad == compute_roll_rad(self.up_vector)

    def extract_tiles(self, image: Array) -> Array:
        """Resample the rectified `image` to (tiles, H, W, 3)."""
        if self.is_resize_only:
            return resize_image(image, self.size_px)[None]
        source_size_px, tables = self._extraction_tables
        image = resize_image(image, source_size_px)
        return np.stack([remap_bilinear(image, table) for table in tables])

    @cached_property
    def valid_mask(self) -> Array:
        """On the grid of `stitched_camera_model`."""
        return resize_mask(self.rectification_map.valid_mask, self.stitched_camera_model.size_px)

    @cached_property
    def stitching_tables(self) -> tuple[Array, Array]:
        """Per tile and stitched pixel: tile coordinates, and tile depth over stitched depth.

        The coordinates are in [-1, 1] inside the tile.
        """
        coordinates, depth_ratios = [], []
        for tile in self.tiles:
            rays = get_unit_depth_rays(self.stitched_camera_model) @ tile.camera_from_tile
            pixels = tile.camera_model.resize_to((2, 2)).project_points(rays.reshape(-1, 3))[0]
            pixels = pixels.reshape(*rays.shape[:2], 2)
            coordinates.append(np.where(rays[..., 2:] > 0.1, pixels - 0.5, 9))  # 9 is outside
            depth_ratios.append(np.maximum(rays[..., 2], 0.1))
        return np.array(coordinates, np.float32), np.array(depth_ratios, np.float32)

    @cached_property
    def _extraction_tables(self) -> tuple[Size, list[Array]]:
        model = self.rectification_map.camera_model
        scale = OVERSAMPLING * self.tiles[0].camera_model.focal_px[0] / model.focal_px[0]
        pixel_count = int(scale**2 * math.prod(model.size_px))
        model = model.resize_to(limit_image_size(model.size_px, pixel_count))
        return model.size_px, [
            compute_remap_table(model, tile.camera_model, tile.camera_from_tile)[0]
            for tile in self.tiles
        ]


def _tile_pinhole(model: CameraModel, roll_rad: float, size_px: Size) -> list[Tile]:
    """Rotate the image upright, and split its long side if its aspect ratio requires that."""
    camera_from_tile = cv2.Rodrigues(np.array([0, 0, roll_rad]))[0]
    corners_px = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * model.size_px - 0.5
    corners = (corners_px - model.center_px) / model.focal_px @ camera_from_tile[:2, :2]
    low, extent = corners.min(axis=0), np.ptp(corners, axis=0)
    count = math.ceil(compute_aspect_ratio_mismatch(tuple(extent), size_px) / MAX_PADDING_RATIO)
    span = extent.copy()
    span[(extent / size_px).argmax()] *= min(OVERLAP_RATIO / count, 1)
    focal_px = np.minimum(size_px / span, MAX_STRETCH * (size_px / span).min())
    centers = np.linspace(low + span / 2, low + extent - span / 2, count)
    return [
        Tile(CameraModel(size_px, tuple(focal_px), tuple(center_px)), camera_from_tile)
        for center_px in (np.array(size_px) - 1) / 2 - centers * focal_px
    ]


def _tile_fisheye(source: RectificationMap, up: Array, size_px: Size) -> list[Tile]:
    """Greedy set cover with local search, over zero-roll tiles on a grid of pitch and yaw."""
    focal_px = math.hypot(*size_px) / 2 / math.tan(TILE_DIAGONAL_RAD / 2)
    pinhole = CameraModel(size_px, (focal_px,) * 2, ((size_px[0] - 1) / 2, (size_px[1] - 1) / 2))
    forward = DEFAULT_UP_VECTOR if abs(up[2]) > 0.99 else np.array([0, 0, 1.0])
    left = np.cross(up, forward) / np.linalg.norm(np.cross(up, forward))
    camera_from_horizontal = np.column_stack([np.cross(left, up), left, up])
    angles_rad = np.radians(
        [(pitch, yaw) for pitch in range(-70, 71, 10) for yaw in range(-180, 180, 10)]
    )
    rotations = camera_from_horizontal @ np.array(
        [(from_xyz_rpy([0, 0, 0, 0, *angles]) @ BODY_FROM_OPTICAL)[:3, :3] for angles in angles_rad]
    )
    stride = max(source.valid_mask.shape) // 50 + 1
    cells = np.s_[::stride, ::stride]
    rays = get_unit_depth_rays(source.camera_model)[cells][source.valid_mask[cells]]
    x, y, z = (rays @ rotations).transpose(2, 0, 1)
    max_x, max_y = INNER_FRACTION * np.array(size_px) / 2 / focal_px
    coverage = ((np.abs(x) < max_x * z) & (np.abs(y) < max_y * z)).astype(np.float32)
    coverage /= max(len(rays), 1)
    pitch_error_rad = np.abs(angles_rad[:, 0] - PREFERRED_PITCH_RAD)
    # Ties go to tiles that lie inside the field of view, and that contain the horizon.
    tie_breaker = 0.08 * coverage.sum(axis=1) - 0.008 * pitch_error_rad
    # The first tile is near the optical axis, because depth is least accurate at a tile's border.
    first = int(np.argmax(rotations[:, 2, 2] - FIRST_TILE_PITCH_WEIGHT * pitch_error_rad**2))
    indices: list[int] = []
    while (
        len(indices) < MAX_TILE_COUNT - 1
        and coverage[[first, *indices]].max(axis=0).sum() < MIN_COVERAGE
    ):
        indices.append(-1)
        for _ in range(6 * len(indices)):  # coordinate ascent: replace one tile at a time
            is_uncovered = coverage[[first, *indices[:-1]]].sum(axis=0) == 0
            indices = [int((coverage @ is_uncovered + tie_breaker).argmax()), *indices[:-1]]
    return [Tile(pinhole, rotations[index]) for index in (first, *sorted(indices))]
