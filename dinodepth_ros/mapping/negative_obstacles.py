"""Detects negative obstacles by parallax, since one image does not distinguish a lower floor.

A plane sweep (Collins, 1996) against an earlier image gives each azimuth a photometric cost over
range and depth. Flat ground, ramps, reflections and steps are paths through that cost volume.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import resize_image
from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.mapping.ground_segmentation import GroundPlane
from dinodepth_ros.mapping.parameters import NEGATIVE_OBSTACLES as PARAMETERS
from dinodepth_ros.mapping.polar_grid import PolarGrid

_RANGES = np.geomspace(1.7, 14, 60)  # in camera heights
_EDGE_RANGES = _RANGES[4:46:2]  # 2 to 8.5; beyond that, a ramp is occluded like a step
_RANGE_RATIOS = np.linspace(0.14, 1.16, 18)  # the ground plane's range over the true range
_BEAM_STRIDE, _BLOCK_SIZE = 2, 4  # the sampled beams are classified in blocks
_OPENING_KERNEL = np.ones((1, 3), np.uint8)  # in blocks; a narrower step is probably noise


@dataclass(frozen=True)
class Detection:
    edge_points_m: Array  # (N, 3)
    miss_penalty: Array  # by beam: the evidence against an edge that was not detected
    max_range_m: float


@dataclass(frozen=True)
class _GrayImage:
    pixels: Array
    camera_model: CameraModel
    world_from_camera: Pose


class NegativeObstacleDetector:
    def __init__(self) -> None:
        self._references: deque[_GrayImage] = deque(maxlen=PARAMETERS.max_reference_count)

    def detect_negative_obstacles(
        self,
        rgb: Array,
        world_from_camera: Pose,
        base_from_camera: Pose,
        grid: PolarGrid,
        height_m: float,
        above_ground_mask: Array,
    ) -> Detection | None:
        """Return None if no earlier image has a usable baseline."""
        pinhole = grid.rectifier.pinhole_model
        scale = min(1, PARAMETERS.max_focal_px / pinhole.focal_px[1])
        size_px = round(scale * rgb.shape[1]), round(scale * rgb.shape[0])
        gray = resize_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size_px).astype(np.float32)
        blurred = cv2.GaussianBlur(gray, (5, 3), 0)
        image = _GrayImage(blurred, pinhole.resize_to(size_px), world_from_camera)

        def compute_baseline(other: _GrayImage) -> float:
            translation_m = other.world_from_camera[:3, 3] - world_from_camera[:3, 3]
            return float(np.linalg.norm(translation_m)) / height_m

        minimum, maximum = PARAMETERS.min_baseline, PARAMETERS.max_baseline
        usable = [r for r in self._references if minimum < compute_baseline(r) < maximum]
        if not self._references or compute_baseline(self._references[-1]) > minimum / 3:
            self._references.append(image)
        if not usable:
            return None
        # A plane fitted to depth tilts toward a lower floor; the base's path has the true slope.
        base_m = invert_pose(base_from_camera)[:, 3]
        previous_base_m = invert_pose(world_from_camera) @ usable[0].world_from_camera @ base_m
        x_m, y_m, z_m = grid.horizontal_from_camera @ (previous_base_m - base_m)[:3]
        slope = z_m / max(x_m**2 + y_m**2, (minimum * height_m) ** 2)
        plane = GroundPlane(height_m, slope * x_m, slope * y_m)
        reference = min(
            usable, key=lambda r: abs(compute_baseline(r) - PARAMETERS.optimal_baseline)
        )
        costs = _build_cost_volume(image, reference, grid, plane, above_ground_mask)
        return _detect_steps(costs, grid, plane)


def _build_cost_volume(
    image: _GrayImage,
    reference: _GrayImage,
    grid: PolarGrid,
    plane: GroundPlane,
    above_ground_mask: Array,
) -> Array:
    """Return (range ratios * ranges, blocks) costs, relative to their mean over the ratios."""
    cos, sin = grid.cos_azimuth[::_BEAM_STRIDE], grid.sin_azimuth[::_BEAM_STRIDE]
    range_m = (_RANGES[:, None] * plane.height_m).astype(np.float32)
    ground_m = cv2.merge([range_m * cos, range_m * sin])
    plane_basis = np.array([[1, 0, 0], [0, 1, 0], [plane.slope_x, plane.slope_y, -plane.height_m]])
    camera_from_ground = grid.horizontal_from_camera.T @ plane_basis

    def warp_to_ground(source: _GrayImage, source_from_ground: Array) -> Array:
        pixels = cv2.perspectiveTransform(ground_m, source.camera_model.matrix @ source_from_ground)
        return cv2.remap(source.pixels, pixels, None, cv2.INTER_LINEAR, borderValue=(np.nan,))

    relative_pose = invert_pose(reference.world_from_camera) @ image.world_from_camera
    rotated = relative_pose[:3, :3] @ camera_from_ground
    translation = relative_pose[:3, 3:] * (0, 0, 1)
    errors = np.stack([warp_to_ground(reference, rotated + r * translation) for r in _RANGE_RATIOS])
    errors -= warp_to_ground(image, camera_from_ground)
    elevation_tangent = plane.compute_radial_slopes(grid)[::_BEAM_STRIDE] - 1 / _RANGES[:, None]
    rows = np.searchsorted(-grid.depression_tangent[:, 0], elevation_tangent)
    ground_mask = (grid.valid_mask & ~above_ground_mask)[:, ::_BEAM_STRIDE]
    is_ground = ground_mask[rows.clip(max=len(ground_mask) - 1), np.arange(len(cos))]
    is_ahead = ground_m @ camera_from_ground[2, :2] + camera_from_ground[2, 2] > 0  # wide lenses
    is_valid = np.isfinite(errors.sum(axis=0)) & is_ground & is_ahead
    errors = np.where(is_valid, errors, np.float32(0)).reshape(-1, len(cos))
    # A high-pass filter along the range axis removes shading, and reflections of vertical edges.
    errors = np.abs(errors - cv2.blur(errors, (1, 5)))
    costs = cv2.blur(errors, (4 * _BLOCK_SIZE + 1, 1))[:, _BLOCK_SIZE // 2 :: _BLOCK_SIZE]
    costs = costs.reshape(len(_RANGE_RATIOS), len(_RANGES), -1)
    mean = costs.mean(axis=0)
    normalized: Array = (costs - mean) / (mean + PARAMETERS.noise_gray_levels)
    return normalized.reshape(-1, costs.shape[2])


@cache
def _build_hypotheses() -> tuple[Array, Array, list[int]]:
    """Return each path's weights on the costs, each step's edge range, and the classes' offsets."""
    flat = [np.full(len(_RANGES), ratio) for ratio in np.linspace(0.8, 1.16, 13)]
    ramps, steps, edges = [], [], []
    for factor in (0.9, 1.0, 1.1):  # the scale error of the plane and the baseline
        for edge in _EDGE_RANGES:
            for ratio in _RANGE_RATIOS[_RANGE_RATIOS < 0.72]:
                steps.append(np.where(edge < _RANGES, ratio, factor))
                # The ground just behind an edge is occluded in the reference image.
                edges.append(edge - PARAMETERS.optimal_baseline * (1 - ratio) / 2)
        for start in (0, *_RANGES[:50:3]):
            for slope in (0.03, 0.06, 0.085):
                ramp = (1 - slope * _RANGES) / np.maximum(1 - slope * start, 0.05)
                ramp = np.where(start < _RANGES, ramp, 1)
                ramps += [factor * np.maximum(ramp, minimum) for minimum in (0, 0.5, 0.62, 0.75)]
    # A wall's reflection has the wall's range. At short range, the floor's texture may dominate.
    walls = [np.minimum(_RANGES / wall, 1) for wall in np.geomspace(5, 60, 14)]
    reflections = [np.full(len(_RANGES), ratio) for ratio in _RANGE_RATIOS] + walls
    textured = [np.where(start < _RANGES, wall, 1) for wall in walls for start in _RANGES[5:45:5]]
    paths = np.clip([*flat, *ramps, *reflections, *textured, *steps], *_RANGE_RATIOS[[0, -1]])
    spacing = _RANGE_RATIOS[1] - _RANGE_RATIOS[0]
    weights = np.maximum(1 - np.abs(paths[:, None] - _RANGE_RATIOS[:, None]) / spacing, 0)
    offsets = np.cumsum([len(flat), len(ramps), len(reflections), len(textured)]).tolist()
    return weights.reshape(len(paths), -1).astype(np.float32), np.array(edges), offsets


def _detect_steps(costs: Array, grid: PolarGrid, plane: GroundPlane) -> Detection:
    weights, edges, offsets = _build_hypotheses()
    *other_costs, step_costs = np.split(weights @ costs, offsets)
    margins = np.array([cost.min(axis=0) for cost in other_costs]) - step_costs.min(axis=0)
    # A deep step resembles a textured reflection, and a false negative is the worse error.
    margins[3] += PARAMETERS.ramp_margin_weight * np.maximum(margins[1], 0)
    is_step = (np.array(PARAMETERS.min_step_margins) < margins.T).all(axis=1)
    is_step = cv2.morphologyEx(is_step.view(np.uint8)[None], cv2.MORPH_OPEN, _OPENING_KERNEL)[0]
    blocks = np.arange(len(grid.azimuths_rad)) // (_BEAM_STRIDE * _BLOCK_SIZE)
    blocks = blocks.clip(max=costs.shape[1] - 1)
    beams = np.flatnonzero(is_step[blocks])
    edge_m = edges[step_costs.argmin(axis=0)][blocks[beams]] * plane.height_m
    is_ground = margins[:2].min(axis=0) < -PARAMETERS.min_ground_margin
    return Detection(
        edge_points_m=plane.compute_points(grid, beams, edge_m),
        miss_penalty=np.where(is_ground, 1, PARAMETERS.ambiguous_miss_penalty)[blocks],
        max_range_m=edges.max() * plane.height_m,
    )
