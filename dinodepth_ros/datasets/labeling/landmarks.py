"""Labels from a bag with only a camera and odometry: the pipeline's triangulated landmarks."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bag_labels import extract_labeled_images
from dinodepth_ros.datasets.labeling.labels import MIN_LABEL_COUNT, DepthLabels
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array

NEIGHBOR_COUNT, MIN_INLIER_COUNT = 8, 6
MAX_PLANE_RESIDUAL = 0.025  # relative
MAX_SLOPE_PER_PX = 0.03  # relative; on a steeper plane, depth is too sensitive to pixel error


def label_from_landmarks(path: Path, values: Mapping[str, Any]) -> Iterator[LabeledImage]:
    count = 0
    for sample in extract_labeled_images(path, values, use_ground_truth=False):
        labels = compute_landmark_labels(sample.depth_m)
        if labels.valid_mask.sum() >= MIN_LABEL_COUNT:
            count += 1
            yield replace(sample, depth_m=labels.depth_m * labels.valid_mask)
    if not count:
        raise DinoDepthError(f"{path} gives no labels: too few of its landmarks lie on surfaces")


def compute_landmark_labels(depth_m: Array) -> DepthLabels:
    """Keep each landmark that is coplanar with most of its neighbors, and slant it to that plane.

    In `depth_m`, a landmark is a patch of constant depth. Most of the rejected ones are on depth
    discontinuities or are tracking errors.
    """
    rows, columns = np.nonzero(np.isfinite(depth_m) & (depth_m > 0))
    depths_m, ids, areas = np.unique(
        depth_m[rows, columns], return_inverse=True, return_counts=True
    )
    labels = DepthLabels(np.zeros_like(depth_m), np.zeros(depth_m.shape, bool))
    if len(depths_m) > NEIGHBOR_COUNT:
        centers_px = np.column_stack([np.bincount(ids, axis) / areas for axis in (columns, rows)])
        slopes, is_planar = _fit_local_planes(centers_px, 1 / depths_m.astype(float))
        offsets_px = np.column_stack([columns, rows]) - centers_px[ids]
        labels.depth_m[rows, columns] = depths_m[ids] * np.exp(-(slopes[ids] * offsets_px).sum(1))
        labels.valid_mask[rows, columns] = is_planar[ids]
    return labels


def _fit_local_planes(pixels: Array, inverse_depth: Array) -> tuple[Array, Array]:
    """Fit by least quantile of residuals over all neighbor pairs; return slopes and validity."""
    neighbors = KDTree(pixels).query(pixels, NEIGHBOR_COUNT + 1)[1][:, 1:]
    offsets_px = pixels[neighbors] - pixels[:, None]  # (N, K, 2)
    deltas = inverse_depth[neighbors] / inverse_depth[:, None] - 1  # (N, K), linear over a plane
    pairs = np.array(list(combinations(range(NEIGHBOR_COUNT), 2)))
    slopes = np.linalg.pinv(offsets_px[:, pairs]) @ deltas[:, pairs, None]  # (N, P, 2, 1)
    residuals = np.abs((offsets_px[:, None] @ slopes)[..., 0] - deltas[:, None])  # (N, P, K)
    costs = np.sort(residuals, axis=2)[..., MIN_INLIER_COUNT - 1]
    slopes = slopes[np.arange(len(pixels)), costs.argmin(axis=1), :, 0]
    is_valid = np.linalg.norm(slopes, axis=1) < MAX_SLOPE_PER_PX
    return slopes * is_valid[:, None], (costs.min(axis=1) < MAX_PLANE_RESIDUAL) & is_valid
