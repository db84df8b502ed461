"""The pose net: the relative pose between two frames' tracks, and which tracks are dynamic.

It is iteratively reweighted least squares with learned weights (as Ranftl and Koltun, 2018). Each
stage predicts them from the residuals of a track, of its neighbors and of the whole image.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import make_pose, orthonormalize_rotation
from dinodepth_ros.models.model import SHIPPED_MODELS_DIRECTORY
from dinodepth_ros.odometry.pose_solver import PoseSolver

DEFAULT_WEIGHTS_PATH = SHIPPED_MODELS_DIRECTORY / "pose" / "weights.npz"
STAGE_COUNT, WIDTH, FEATURE_COUNT = 3, 32, 14
LAYER_SHAPES = {  # by their keys in the weights file
    "cues": (FEATURE_COUNT + WIDTH, WIDTH),
    "own": (WIDTH, WIDTH),
    "near": (WIDTH, WIDTH),
    "all": (2 * WIDTH, WIDTH),
    "state": (WIDTH, WIDTH),
    "out": (WIDTH, 3),
}


class PoseNet:
    """A `PoseInitializer`. Its translation has the unit of the ranges."""

    def __init__(self, path: Path = DEFAULT_WEIGHTS_PATH) -> None:
        with np.load(path) as arrays:
            self._weights = dict(arrays)

    def __call__(self, before: Array, after: Array, inverse_range: Array) -> tuple[Pose, Array]:
        median = compute_median(inverse_range)
        inputs = (a.astype(np.float32)[None] for a in (before, after, inverse_range / median))
        rotation, translation, logit = forward(np, self._weights, *inputs)[-1]
        pose = make_pose(orthonormalize_rotation(rotation[0]), translation[0, 0] / median)
        return pose, (1 + np.tanh(logit[0] / 2)) / 2


def forward(
    xp: Any, weights: Mapping[str, Any], before: Any, after: Any, inverse_range: Any
) -> list[tuple[Any, Any, Any]]:
    """Return each stage's rotation (B, 3, 3), translation (B, 1, 3) and dynamic logit (B, N).

    `xp` is numpy, or torch in training. The median of each `inverse_range` is 1.
    """
    inverse_range = inverse_range[..., None].clip(0.02, 30)  # (B, N, 1)
    position = before[..., :2] / (before[..., :2] ** 2).mean((1, 2))[:, None, None] ** 0.5
    embedding = xp.concatenate([2.5 * position, 4 * xp.log(inverse_range)], -1)
    affinity = _compute_affinity(xp, embedding)
    solver = PoseSolver(xp, before, after, inverse_range)
    flow = xp.arcsinh(solver.compute_norms(after - before) / 1e-3) / 2
    constant = xp.concatenate([before[..., :2], position, xp.log(inverse_range), flow], -1)

    def apply_layer(name: str, inputs: Any) -> Any:
        return inputs @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    weight = xp.concatenate([1 / (1 + inverse_range**2)] * 2, -1)  # (B, N, 2)
    solver.linearize_residuals()
    solver.update_pose(weight)
    state, results = inverse_range * xp.zeros(WIDTH, dtype=xp.float32), []
    for stage in range(STAGE_COUNT):
        solver.linearize_residuals()
        normalized = weight / weight.sum(1)[:, None]
        mean_error = (normalized * abs(solver.residual)).sum(1)[:, None] + 1e-5
        features = [
            solver.residual[..., :1] / (solver.parallax + mean_error[..., 1:]) * 5,
            solver.residual / mean_error,
            abs(solver.residual) / 1e-3,
            solver.parallax / mean_error[..., 1:],
            normalized * before.shape[1],
        ]
        compressed = xp.arcsinh(xp.concatenate(features, -1)) / 2
        inputs = xp.concatenate([constant, compressed, state], -1)
        local = apply_layer(f"{stage}.cues", inputs).clip(0)
        pooled = xp.concatenate([local.mean(1), (local * normalized[..., 1:]).sum(1)], -1)[:, None]
        hidden = apply_layer(f"{stage}.own", local) + apply_layer(f"{stage}.near", affinity @ local)
        hidden = (hidden + apply_layer(f"{stage}.all", pooled)).clip(0)
        state = local + apply_layer(f"{stage}.state", hidden).clip(0)
        output = apply_layer(f"{stage}.out", state)
        weight = xp.exp(7 * xp.tanh(output[..., :2] / 7))
        solver.update_pose(weight)
        results.append((solver.rotation, solver.translation, output[..., 2]))
    return results


def _compute_affinity(xp: Any, embedding: Any) -> Any:
    """Return the row-normalized (B, N, N) Gaussian kernel of a (B, N, D) `embedding`."""
    squared = (embedding * embedding).sum(-1) / 2
    exponent = embedding @ embedding.swapaxes(1, 2) - squared[:, None] - squared[..., None]
    kernel = xp.exp(exponent.clip(-30))
    return kernel / kernel.sum(-1)[..., None]
