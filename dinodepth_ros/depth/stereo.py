"""Triangulates anchors in the overlaps of a rig's cameras, for any lenses and baseline direction.

A sweep over the scale of the relative depth finds the warp from the second image to the first.
KLT then refines corners in the warped image, so the relative depth only initializes the search.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np

from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.depth.parameters import STEREO_ANCHORS, STEREO_MATCHING
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import (
    RectificationMap,
    compute_remap_table,
    get_image_size,
    remap_bilinear,
    resize_image,
    resize_mask,
    sample_bilinear,
)
from dinodepth_ros.geometry.robust import (
    compute_median,
    compute_quantile,
    solve_robust_least_squares,
    subsample_uniformly,
)
from dinodepth_ros.odometry import tracker

Key = TypeVar("Key", bound=Hashable)

_SWEEP_PARALLAXES_RAD = np.r_[
    np.arange(*STEREO_MATCHING.linear_parallaxes_rad),
    np.geomspace(*STEREO_MATCHING.geometric_parallaxes_rad),
]
_MID_GRAY = 128


@dataclass(frozen=True)
class StereoMatches:
    rays: Array  # (2, N, 3) in each camera
    parallax_rad: Array  # (N,)
    inverse_range_per_rad: Array  # (2, N) from each camera, in 1/m per radian of parallax
    expected_parallax_rad: Array  # (N,) from the relative depth, so free of matching noise
    noise_sigma_rad: float  # of each parallax
    bias_sigma_rad: float  # of the error common to all


def compute_stereo_anchors(
    pairs: Sequence[tuple[Key, Key, StereoMatches]], depths: Mapping[Key, RelativeDepth]
) -> list[tuple[Key, Anchors]]:
    """Estimate each pair's parallax bias, in its sigmas, jointly with each depth's log scale.

    An extrinsic error biases all of a pair's matches. Each camera's relative depth links its
    overlaps, so pairs with long baselines or near objects correct the others.
    """
    columns = {key: len(pairs) + index for index, key in enumerate(depths)}
    unknown_count, rows, targets = len(pairs) + len(depths), [], []
    for index, (*keys, matches) in enumerate(pairs):
        is_near = matches.expected_parallax_rad >= compute_median(matches.expected_parallax_rad)
        inverse_ranges = matches.parallax_rad * matches.inverse_range_per_rad
        for key, rays, measured in zip(keys, matches.rays, inverse_ranges, strict=True):
            if relative := depths.get(key):
                predicted = relative.sample_inverse_range(relative.project_points(rays)[0], rays)
                rows.append(row := np.zeros(unknown_count))
                row[columns[key]] = 1
                row[index] = matches.bias_sigma_rad / compute_median(matches.parallax_rad[is_near])
                targets.append(compute_median(np.log(measured / predicted)[is_near]))
    prior = [1] * len(pairs) + [STEREO_ANCHORS.log_scale_information] * len(depths)
    solution, covariance, _ = solve_robust_least_squares(
        np.reshape(rows, (-1, unknown_count)),
        np.array(targets),
        STEREO_ANCHORS.border_scale_sigma**2,
        STEREO_ANCHORS.iteration_count,
        prior_information=np.array(prior),
    )

    results = []
    for index, (*keys, matches) in enumerate(pairs):
        bias_rad = solution[index] * matches.bias_sigma_rad
        bias_variance = covariance[index, index] * matches.bias_sigma_rad**2
        sigma_rad = np.sqrt(matches.noise_sigma_rad**2 + bias_variance)
        parallax_rad = matches.parallax_rad - bias_rad
        mask = sigma_rad < STEREO_ANCHORS.max_sigma * (matches.expected_parallax_rad - bias_rad)
        mask &= parallax_rad > 0
        for key, rays, factor in zip(
            keys, matches.rays, matches.inverse_range_per_rad, strict=True
        ):
            anchors = Anchors(rays, parallax_rad * factor, (sigma_rad * factor) ** 2)
            results.append((key, anchors[mask]))
    return results


class StereoOverlap:
    """The region of the first image that the second covers, at the coarser resolution of the two.

    `overlap_fraction` is relative to the first image. If it is 0, `rays` is undefined.
    """

    def __init__(
        self, first: RectificationMap, second: RectificationMap, second_from_first: Pose
    ) -> None:
        self.first_map, self.second_map, self.second_from_first = first, second, second_from_first
        baseline_m = np.linalg.norm(second_from_first[:3, 3])
        self.has_baseline = bool(baseline_m >= STEREO_MATCHING.min_baseline_m)
        focal_px = min(first.camera_model.focal_px[0], second.camera_model.focal_px[0])
        self._first_model = _resize_to_focal_length(first.camera_model, focal_px)
        self._second_model = _resize_to_focal_length(second.camera_model, focal_px)
        first_mask = resize_mask(first.valid_mask, self._first_model.size_px)
        self._second_mask = resize_mask(second.valid_mask, self._second_model.size_px).view("u1")
        table, overlap = compute_remap_table(
            self._second_model, self._first_model, second_from_first[:3, :3]
        )
        overlap &= first_mask & (remap_bilinear(self._second_mask, table) > 0)
        fraction, cell_px = float(overlap.mean()), STEREO_MATCHING.cell_px
        self.overlap_fraction = fraction if fraction >= STEREO_MATCHING.min_overlap_fraction else 0
        left, top, width, height = cv2.boundingRect(overlap.view(np.uint8))
        self._grid_shape = height // cell_px, width // cell_px
        if min(self._grid_shape) < STEREO_MATCHING.min_side_cell_count:
            self.overlap_fraction = 0.0
            return
        height, width = (count * cell_px for count in self._grid_shape)
        self._origin_px = np.array([left, top])
        self._crop = np.s_[top : top + height, left : left + width]
        self._first_mask = first_mask[self._crop]
        cells_px = np.mgrid[:height:cell_px, :width:cell_px][::-1].reshape(2, -1).T
        centers_px = cells_px + (cell_px - 1) / 2 + self._origin_px
        self._cell_rays = self._first_model.unproject_pixels(centers_px)
        centers = np.s_[cell_px // 2 :: cell_px, cell_px // 2 :: cell_px]
        self._cell_mask = overlap[self._crop][centers].ravel()
        self.rays = self._cell_rays[self._cell_mask]

    def match_features(
        self,
        relative: RelativeDepth,
        images: tuple[Array, Array],
        second_from_first: Pose,
        sigma_rad: float,
    ) -> StereoMatches | None:
        """`second_from_first` is at the images' own stamps, and `sigma_rad` is its uncertainty."""
        parameters = STEREO_MATCHING
        first, second = (
            resize_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), model.size_px)
            for rgb, model in zip(images, (self._first_model, self._second_model), strict=True)
        )
        first, pixels = first[self._crop], relative.project_points(self._cell_rays)[0]
        predicted = relative.sample_inverse_range(pixels, self._cell_rays)
        sky = sample_bilinear(relative.sky_probability, pixels)
        is_scene = self._cell_mask & (sky < parameters.max_sky_probability)
        if is_scene.sum() < parameters.min_scene_cell_count:
            return None
        scale = self._sweep_scale(first, second, predicted, is_scene, second_from_first)
        if scale is None:
            return None
        expected, size_px = (scale * predicted).astype(np.float32), get_image_size(first)
        table = self._project_to_second(self._cell_rays, expected, second_from_first)[0]
        table = cv2.resize(table.reshape(*self._grid_shape, 2), size_px)
        in_second = cv2.remap(self._second_mask, table, None, cv2.INTER_NEAREST) > 0
        mask = tracker.compute_trackable_mask(in_second & self._first_mask)
        first = _normalize_contrast(first, parameters.match_window_px)
        warped = _normalize_contrast(remap_bilinear(second, table), parameters.match_window_px)
        scene_mask = cv2.resize(is_scene.reshape(self._grid_shape).view(np.uint8), size_px)
        corners = tracker.detect_corners(
            first, np.zeros((0, 2)), mask & scene_mask, parameters.max_match_count
        )
        tracked, is_tracked = tracker.track_features(first, warped, corners, corners, mask)
        corners, tracked = corners[is_tracked], tracked[is_tracked]
        if len(corners) < parameters.min_match_count:
            return None
        cell_coordinates = (corners + 0.5) / parameters.cell_px - 0.5
        return self._triangulate_matches(
            self._first_model.unproject_pixels(corners + self._origin_px),
            self._second_model.unproject_pixels(sample_bilinear(table, tracked)),
            sample_bilinear(expected.reshape(self._grid_shape), cell_coordinates),
            second_from_first,
            sigma_rad,
        )

    def _project_to_second(
        self, rays: Array, inverse_range: Array, pose: Pose
    ) -> tuple[Array, Array]:
        points = rays @ pose[:3, :3].T + inverse_range[..., None] * pose[:3, 3]
        pixels, in_image = self._second_model.project_points(points.reshape(-1, 3))
        return pixels.clip(-1e4, 1e4).astype(np.float32), in_image

    def _sweep_scale(
        self, first: Array, second: Array, predicted: Array, mask: Array, pose: Pose
    ) -> float | None:
        """Return the factor from `predicted` to 1/m that maximizes normalized cross-correlation."""
        parameters, cell_px = STEREO_MATCHING, STEREO_MATCHING.cell_px
        first, second = (
            _normalize_contrast(
                resize_image(gray, (gray.shape[1] // cell_px, gray.shape[0] // cell_px)),
                parameters.sweep_window_cell_count,
            )
            - np.float32(_MID_GRAY)
            for gray in (first, second)
        )
        indices = subsample_uniformly(np.flatnonzero(mask), parameters.sweep_point_count)
        rays, predicted = self._cell_rays[indices], predicted[indices]
        near_inverse_range = compute_quantile(predicted, parameters.sweep_quantile)
        scales = _SWEEP_PARALLAXES_RAD / (near_inverse_range * np.linalg.norm(pose[:3, 3]))
        pixels, in_image = self._project_to_second(rays, scales[:, None] * predicted, pose)
        cells_per_px = np.array(get_image_size(second)) / self._second_model.size_px
        table = ((pixels + 0.5) * cells_per_px - 0.5).astype(np.float32).reshape(len(scales), -1, 2)
        warped = remap_bilinear(second, table) * in_image.reshape(len(scales), -1)
        template = first.ravel()[indices]
        norms = np.sqrt((warped**2).sum(axis=1) * (template @ template) + 1e-6)
        correlation = warped @ template / norms
        best = correlation.argmax()
        return float(scales[best]) if correlation[best] > parameters.min_correlation else None

    def _triangulate_matches(
        self, first_rays: Array, second_rays: Array, predicted: Array, pose: Pose, sigma_rad: float
    ) -> StereoMatches | None:
        """Apply the law of sines in each epipolar plane. `predicted` is inverse range in 1/m."""
        parameters = STEREO_MATCHING
        pixel_rad, baseline_m = 1 / self._first_model.focal_px[0], np.linalg.norm(pose[:3, 3])
        rotated, axis = first_rays @ pose[:3, :3].T, -pose[:3, 3] / baseline_m
        first_rad, second_rad = (
            np.arccos((rays @ axis).clip(-1, 1)).clip(1e-3, np.pi - 1e-3)
            for rays in (rotated, second_rays)
        )
        # The extrinsic error along the baseline is assumed to be as large as that across it.
        epipolar_error_rad = (np.cross(axis, rotated) * second_rays).sum(axis=1) / np.sin(first_rad)
        bias_rad = compute_median(epipolar_error_rad)
        parallax = np.sin(second_rad - first_rad)
        inverse_range_per_rad = 1 / (baseline_m * np.sin([second_rad, first_rad]))
        expected = predicted / inverse_range_per_rad[0]
        mask = np.abs(epipolar_error_rad - bias_rad) < parameters.max_epipolar_error_px * pixel_rad
        if mask.sum() < parameters.min_match_count:
            return None
        bias_rad = math.hypot(bias_rad, _estimate_parallax_offset(parallax[mask], expected[mask]))
        max_ratio = parameters.max_parallax_ratio
        mask &= (parallax > expected / max_ratio) & (parallax < expected * max_ratio)
        if mask.sum() < parameters.min_match_count or bias_rad > parameters.max_bias_rad:
            return None
        return StereoMatches(
            np.array([first_rays[mask], second_rays[mask]]),
            parallax[mask],
            inverse_range_per_rad[:, mask],
            expected[mask] * compute_median(parallax[mask] / expected[mask]),
            parameters.match_sigma_px * pixel_rad,
            math.hypot(parameters.calibration_sigma_rad, bias_rad, sigma_rad),
        )


def _estimate_parallax_offset(parallax: Array, expected: Array) -> float:
    """Return the parallax at infinity that the network's error does not explain, in radians.

    It indicates an extrinsic rotation error within the epipolar plane.
    """
    far, *_, near = np.array_split(np.argsort(expected), 4)
    ratio = compute_median(expected[far]) / compute_median(expected[near])
    if ratio > STEREO_MATCHING.max_quartile_ratio:
        return 0.0
    far_parallax = compute_median(parallax[far])
    offset = (far_parallax - ratio * compute_median(parallax[near])) / (1 - ratio)
    tolerance = STEREO_MATCHING.far_network_error * abs(far_parallax - offset) / (1 - ratio)
    return STEREO_MATCHING.offset_factor * max(abs(offset) - tolerance, 0)


def _resize_to_focal_length(camera_model: CameraModel, focal_px: float) -> CameraModel:
    factor, (width, height) = focal_px / camera_model.focal_px[0], camera_model.size_px
    return camera_model.resize_to((round(factor * width), round(factor * height)))


def _normalize_contrast(gray: Array, window_px: int) -> Array:
    """Local contrast normalization, which removes the cameras' exposure differences."""
    detail = gray.astype(np.float32) - cv2.boxFilter(gray, cv2.CV_32F, (window_px, window_px))
    contrast = cv2.blur(np.abs(detail), (2 * window_px + 1,) * 2) + STEREO_MATCHING.contrast_offset
    return np.asarray(np.clip(detail / contrast, -4, 4) * 30 + _MID_GRAY, np.uint8)  # 8 to 248
