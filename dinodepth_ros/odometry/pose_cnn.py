"""The pose CNN: the metric relative pose between two images (after Zhou et al., 2017).

That network ends in global average pooling. This one predicts a range and two weights per cell, and
ends in a least-squares fit to classical optical flow, which needs far less training data.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dinodepth_ros.core.scale import MAX_SCALE_SIGMA, ScaleEstimate
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.rectification import make_pixel_grid
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import make_pose, orthonormalize_rotation
from dinodepth_ros.inference.two_view.network import DilatedConvNet
from dinodepth_ros.inference.two_view.optical_flow import (
    ClassicalFlow,
    compute_classical_flow,
    compute_flow_magnitude,
)
from dinodepth_ros.inference.two_view.posed_image import (
    MIN_BASELINE_RATIO,
    PosedImage,
    apply_high_pass,
    compute_grid_size,
    downsample_to_grid,
    unproject_to_unit_depth,
)
from dinodepth_ros.odometry.parameters import VISUAL_ODOMETRY
from dinodepth_ros.odometry.pose_solver import PoseSolver
from dinodepth_ros.odometry.submap import Submap

INPUT_CHANNELS, OUTPUT_CHANNELS = 13, 3
CELL_PX, ITERATION_COUNT = 7, 5
LOG_INVERSE_RANGE_SCALE = 0.25  # of the third output channel
_FLOW_SIGMA_RAD, _RANGE_SIGMA = 0.002, 0.3  # the latter is relative


def compute_pose_features(
    source: PosedImage, target: PosedImage, flow: ClassicalFlow
) -> tuple[Array, Array, Array]:
    """Return the (h, w, INPUT_CHANNELS) input, and (h w, 3) bearing vectors in both images."""
    grid_size, model = compute_grid_size(source, CELL_PX), source.camera_model

    def downsample_map(values: Array) -> Array:
        return downsample_to_grid(values, grid_size)

    pixels, flow_px = map(downsample_map, (make_pixel_grid(model.size_px), flow.flow_px))
    before, after = (unproject_to_unit_depth(model, p) for p in (pixels, pixels + flow_px))
    contrast = np.abs(apply_high_pass(source))
    quality_maps = flow.forward_backward_error_px, flow.photometric_error, contrast
    features = [
        *(downsample_map(image) / 64 - 2 for image in (source.rgb, target.gray)),
        *(3 * before[..., :2], np.log(np.abs(before[..., 1]) + 0.02)),
        *(np.log(downsample_map(values) + 0.1) for values in quality_maps),
        *(downsample_map(flow.in_image), np.log1p(compute_flow_magnitude(flow_px))),
        downsample_map(source.valid_mask),
    ]
    rays = [(p / np.linalg.norm(p, axis=2, keepdims=True)).reshape(-1, 3) for p in (before, after)]
    return np.dstack(features), rays[0], rays[1]


def decode_log_inverse_range(xp: Any, outputs: Any, before: Any) -> Any:
    """Return (B, h w, 1) log inverse ranges in 1/m. Zero `outputs` give a corridor."""
    x, y = before[..., :1], before[..., 1:2]
    corridor = xp.log(0.01 + 0.1 * x**2 + y.clip(0) ** 2) / 2
    return corridor + LOG_INVERSE_RANGE_SCALE * outputs[..., 2].reshape(len(outputs), -1, 1)


def fit_relative_pose(
    xp: Any, features: Any, outputs: Any, before: Any, after: Any
) -> tuple[Any, Any]:
    """Return target_from_source as (B, 3, 3) and (B, 3). `xp` is numpy or torch."""
    log_inverse_range = decode_log_inverse_range(xp, outputs, before)
    features, outputs = (a.reshape(len(a), -1, a.shape[-1]) for a in (features, outputs))
    mean = log_inverse_range.mean(1)[:, None]  # the solver's damping assumes ranges near 1
    solver = PoseSolver(xp, before, after, xp.exp((log_inverse_range - mean).clip(-4, 3)))
    log_flow_error, in_image, valid = features[..., 7:8], features[..., 10:11], features[..., 12:]
    confidence = in_image * valid / (1 + xp.exp(2 * log_flow_error + 1)) + 1e-4
    weight = confidence * xp.exp(5 * xp.tanh(outputs[..., :2] / 5))
    for iteration in range(ITERATION_COUNT):
        solver.linearize_residuals()
        # A range error displaces a cell only along its epipolar line.
        sigma = xp.concatenate([_RANGE_SIGMA * solver.parallax, 0 * solver.parallax], -1)
        variance = sigma**2 + (_FLOW_SIGMA_RAD * 2 ** (ITERATION_COUNT - 1 - iteration)) ** 2
        cauchy_term = (solver.residual**2).sum(-1)[..., None] * (iteration > 0) / 9
        solver.update_pose(weight / (variance + cauchy_term))
    return solver.rotation, solver.translation[:, 0] / xp.exp(mean[:, 0])


def estimate_relative_pose(
    network: DilatedConvNet, source: PosedImage, target: PosedImage, flow: ClassicalFlow
) -> Pose:
    """Return target_from_source, for images of the depth network's input size."""
    features, before, after = compute_pose_features(source, target, flow)
    batch = (array[None] for array in (features, network(features), before, after))
    rotation, translation_m = fit_relative_pose(np, *batch)
    return make_pose(orthonormalize_rotation(rotation[0]), translation_m[0])


class PoseCnn:
    """A `PoseInitializer` that replaces the pose net."""

    def __init__(
        self, network: DilatedConvNet, get_input_size: Callable[[Size], Size], *, is_metric: bool
    ) -> None:
        """`get_input_size` returns the depth network's, at which `network` was trained."""
        self._network, self._get_input_size, self._is_metric = network, get_input_size, is_metric
        self._previous: PosedImage | None = None
        self._current: PosedImage | None = None
        self._current_from_previous = np.eye(4)  # in meters
        self._reference: tuple[PosedImage, Submap, Pose] | None = None  # with map_from_camera

    def add_image(self, image: PosedImage) -> None:
        previous, self._current_from_previous = self._current, np.eye(4)
        current = image.resize_to(self._get_input_size(image.camera_model.size_px))
        self._previous, self._current = previous, current
        if previous and previous.camera_model == current.camera_model:
            self._current_from_previous = self._estimate_pose(previous, current)

    def update_scale(self, submap: Submap) -> None:
        """Measure the map unit, once the baseline is as long as those in training."""
        if not (self._is_metric and self._current):
            return
        estimator, pose = submap.estimator, self._current_from_previous
        if self._reference and self._reference[1] is submap:
            image, _, map_from_reference = self._reference
            translation = estimator.map_from_camera[:3, 3] - map_from_reference[:3, 3]
            baseline = float(np.linalg.norm(translation))
            if baseline * estimator.window.compute_median_inverse_range() < MIN_BASELINE_RATIO:
                return
            if image is not self._previous:
                pose = self._estimate_pose(image, self._current)
            if baseline_m := np.linalg.norm(pose[:3, 3]):
                sigma = VISUAL_ODOMETRY.pose_cnn_sigma_ratio * MAX_SCALE_SIGMA
                measurement = ScaleEstimate(math.log(baseline_m / baseline), sigma**2)
                submap.pose_cnn_scale = submap.pose_cnn_scale.fuse_measurement(measurement, 1)
        self._reference = self._current, submap, estimator.map_from_camera

    def _estimate_pose(self, source: PosedImage, target: PosedImage) -> Pose:
        flow = compute_classical_flow(source, target)
        return estimate_relative_pose(self._network, source, target, flow)

    def __call__(self, before: Array, after: Array, inverse_range: Array) -> tuple[Pose, Array]:
        """The tracks only convert the translation to map units."""
        pose = self._current_from_previous
        rotation, translation_m = pose[:3, :3], pose[:3, 3]
        flow, radial_m = after - before @ rotation.T, after * (after @ translation_m)[:, None]
        parallax = inverse_range[:, None] * (translation_m - radial_m)
        factors = (flow * parallax).sum(axis=1) / ((parallax**2).sum(axis=1) + 1e-18)
        return make_pose(rotation, translation_m * compute_median(factors)), np.zeros(len(before))
