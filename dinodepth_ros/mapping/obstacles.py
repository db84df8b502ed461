"""Converts each frame's depth to obstacle points and a scan, for costmap marking and clearing."""

from dataclasses import dataclass

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import Rectifier, get_image_size
from dinodepth_ros.geometry.robust import compute_quantile
from dinodepth_ros.geometry.se3 import IDENTITY, from_xyz_rpy, invert_pose
from dinodepth_ros.mapping.ground_segmentation import (
    GroundPlane,
    GroundSegmentation,
    PolarDepth,
    fit_ground_plane,
    segment_ground,
)
from dinodepth_ros.mapping.negative_obstacles import Detection, NegativeObstacleDetector
from dinodepth_ros.mapping.obstacle_buffer import ObstacleBuffer
from dinodepth_ros.mapping.parameters import NEGATIVE_OBSTACLES, OBSTACLE_BUFFER, OBSTACLES
from dinodepth_ros.mapping.polar_grid import PolarGrid, compute_heading_rad

NO_GROUND = Status(
    StatusCode.NO_GROUND_PLANE,
    "level ground in view, to measure obstacles from; or set camera_height",
)
TOO_FEW_VALID_BEAMS = Status(StatusCode.SCAN_UNKNOWN, "ground or obstacles that can be told apart")


@dataclass(frozen=True)
class ObstacleScan:
    """In the horizontal frame: the camera's origin and heading, and the base's z axis."""

    base_from_horizontal: Pose
    points_m: Array  # (N, 3)
    azimuths_rad: Array
    range_m: Array  # by beam; +Inf if free, NaN if unknown
    range_limits_m: tuple[float, float]


class ObstacleDetector:
    def __init__(self) -> None:
        self._grid: PolarGrid | None = None
        self._height_m = self._max_range_m = 0.0
        self._positive_buffer = ObstacleBuffer(OBSTACLES.max_confidence)
        self._negative_buffer = ObstacleBuffer(NEGATIVE_OBSTACLES.max_confidence)
        self._negative_detector = NegativeObstacleDetector()
        self._world_from_base = IDENTITY

    def detect_obstacles(
        self,
        depth: MetricDepth,
        rgb: Array,
        rectifier: Rectifier,
        base_from_camera: Pose,
        world_from_camera: Pose | None,
        settings: Settings,
    ) -> ObstacleScan | Status:
        heading_rad = compute_heading_rad(base_from_camera)
        base_from_horizontal = from_xyz_rpy([*base_from_camera[:3, 3], 0, 0, heading_rad])
        rotation = (invert_pose(base_from_horizontal) @ base_from_camera)[:3, :3]
        grid, size_px = self._grid, get_image_size(depth.inverse_depth)
        if grid is None or not grid.is_valid_for(rectifier, size_px, rotation):
            grid = self._grid = PolarGrid(rectifier, size_px, rotation)
        cells = PolarDepth.from_metric_depth(grid, depth)
        if (plane := self._update_ground_plane(grid, cells, settings.camera_height)) is None:
            return NO_GROUND
        max_range_m = min(self._update_max_range(grid), settings.max_range)
        band_m = settings.min_obstacle_height, settings.max_obstacle_height
        segments = segment_ground(grid, cells, plane, band_m, max_range_m)

        detection = None
        if world_from_camera is not None:
            self._world_from_base = world_from_camera @ invert_pose(base_from_camera)
            poses = world_from_camera, base_from_camera
            detection = self._negative_detector.detect_negative_obstacles(
                rgb, *poses, grid, self._height_m, segments.above_ground_mask
            )
        pose = self._world_from_base @ base_from_horizontal
        positive_m = self._track_positive_obstacles(grid, pose, segments, plane, max_range_m)
        negative_m = self._track_negative_obstacles(grid, pose, segments, detection, max_range_m)

        # Buffered points are published inside the height band, to pass a costmap's height filter.
        buffered_m = np.vstack([positive_m, negative_m])
        above_ground_m = min(max(plane.height_m, 2 * band_m[0]), sum(band_m) / 2)
        buffered_m[:, 2] = plane.compute_z_m(buffered_m) + above_ground_m
        limits_m = min(settings.min_range, max_range_m / 2), max_range_m
        range_m = _compute_scan_ranges(grid, segments, buffered_m, limits_m)
        is_valid = ~np.isnan(range_m) | (segments.free_range_m > max_range_m / 4)
        if is_valid.mean() < OBSTACLES.min_valid_beam_fraction:
            return TOO_FEW_VALID_BEAMS
        has_beam = grid.compute_beam_indices(buffered_m)[1]
        is_near = np.hypot(*buffered_m[:, :2].T) < max_range_m / 4  # the outer beams clear these
        points_m = np.vstack([segments.points_m, buffered_m[has_beam | is_near]])
        return ObstacleScan(base_from_horizontal, points_m, grid.azimuths_rad, range_m, limits_m)

    def _track_positive_obstacles(
        self,
        grid: PolarGrid,
        world_from_horizontal: Pose,
        segments: GroundSegmentation,
        plane: GroundPlane,
        max_range_m: float,
    ) -> Array:
        """A buffered point is missed only if its beam is free beyond it."""
        old_m = self._positive_buffer.get_points(world_from_horizontal)
        beams, range_m = grid.compute_beam_indices(old_m)[0], np.hypot(old_m[:, 0], old_m[:, 1])
        free_range_m, detected_m = segments.free_range_m[beams], segments.nearest_points_m
        # A low obstacle is detectable only while its ground contact point is in view.
        is_low = old_m[:, 2] < -grid.center_depression_tangent[beams] * range_m - plane.height_m / 4
        probes_m = old_m.copy()
        probes_m[is_low, 2] = plane.compute_z_m(old_m)[is_low]
        # A detection at a slightly greater range is the same obstacle, such as a lead vehicle.
        has_receded = np.isin(beams, grid.compute_beam_indices(detected_m)[0])
        has_receded &= grid.is_in_view(old_m, exclude_margins=False)
        has_receded &= free_range_m < OBSTACLES.max_receded_ratio * range_m
        in_view = grid.is_in_view(probes_m) | has_receded
        in_image = grid.is_in_view(probes_m, exclude_margins=False)
        miss_penalty = np.where(in_view, 1, OBSTACLES.margin_miss_penalty * in_image)
        miss_penalty *= range_m < free_range_m
        return self._positive_buffer.update_points(
            world_from_horizontal, detected_m, in_view, miss_penalty, max_range_m
        )

    def _track_negative_obstacles(
        self,
        grid: PolarGrid,
        world_from_horizontal: Pose,
        segments: GroundSegmentation,
        detection: Detection | None,
        max_range_m: float,
    ) -> Array:
        """Single-image depth often lacks the edge, so only a parallax `detection` can miss one."""
        old_m = self._negative_buffer.get_points(world_from_horizontal)
        in_view, miss_penalty = grid.is_in_view(old_m), np.zeros(len(old_m))
        detected_m = segments.negative_obstacles_m
        if detection:
            beams, range_m = grid.compute_beam_indices(old_m)[0], np.hypot(old_m[:, 0], old_m[:, 1])
            in_range = (detection.max_range_m / 2.5 < range_m) & (range_m < detection.max_range_m)
            miss_penalty = detection.miss_penalty[beams] * (in_view & in_range)
            detected_m = np.vstack([detected_m, detection.edge_points_m])
        return self._negative_buffer.update_points(
            world_from_horizontal, detected_m, in_view, miss_penalty, max_range_m
        )

    def _update_ground_plane(
        self, grid: PolarGrid, cells: PolarDepth, configured_height_m: float
    ) -> GroundPlane | None:
        """With no ground in view, return a horizontal plane at the last known height."""
        plane = fit_ground_plane(grid, cells.range_m, cells.ground_probability, cells.valid_mask)
        if plane and configured_height_m:
            ratio = plane.height_m / configured_height_m
            if not 1 / OBSTACLES.max_height_ratio < ratio < OBSTACLES.max_height_ratio:
                plane = None
        self._height_m = configured_height_m or (plane.height_m if plane else self._height_m)
        return plane or (GroundPlane(self._height_m) if self._height_m else None)

    def _update_max_range(self, grid: PolarGrid) -> float:
        """Return the scan's maximum range, with hysteresis against noise in the camera height."""
        tangents = grid.top_depression_tangent
        top_tangent = compute_quantile(tangents[np.isfinite(tangents)], 0.8)
        max_range_m = self._height_m / max(1 / OBSTACLES.max_range_heights, 1.2 * top_tangent)
        if not 0.8 < self._max_range_m / max_range_m < 1.1:
            self._max_range_m = max_range_m
        return self._max_range_m


def _compute_scan_ranges(
    grid: PolarGrid, segments: GroundSegmentation, buffered_m: Array, limits_m: tuple[float, float]
) -> Array:
    """A beam is NaN if it crosses unknown space before it ends."""
    min_range_m, max_range_m = limits_m
    # A buffered point blocks every beam through its cell, which is many at short range.
    x_m, y_m = buffered_m.T[:2, :, None].astype(np.float32)
    radial_m = x_m * grid.cos_azimuth + y_m * grid.sin_azimuth
    lateral_m = y_m * grid.cos_azimuth - x_m * grid.sin_azimuth
    is_hit = (np.abs(lateral_m) < OBSTACLE_BUFFER.cell_size_fraction * max_range_m) & (radial_m > 0)
    range_m = np.where(is_hit, radial_m, np.float32(np.inf)).min(axis=0, initial=np.inf)
    beams = grid.compute_beam_indices(segments.nearest_points_m)[0]
    range_m[beams] = np.minimum(range_m[beams], np.hypot(*segments.nearest_points_m.T[:2]))
    range_m[range_m >= np.float32(max_range_m)] = np.inf
    range_m[segments.free_range_m < 0.9 * np.minimum(range_m, max_range_m)] = np.nan
    # laser_geometry discards ranges below `range_min`, including -Inf.
    return np.asarray(np.maximum(range_m, np.float32(min_range_m)))
