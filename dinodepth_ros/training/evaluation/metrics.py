"""Standard depth metrics and evaluation crops (Eigen et al., 2014), and a planarity metric.

`coordinates` are (N, 2): x and y in [0, 1] across the image. On a plane, inverse depth is affine
in them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dinodepth_ros.geometry.arrays import Array

# Top, bottom, left and right, as fractions of the image.
CROPS = {
    "none": (0, 1, 0, 1),
    "eigen": (45 / 480, 471 / 480, 41 / 640, 601 / 640),  # for NYU Depth v2
    "garg": (0.40810811, 0.99189189, 0.03594771, 0.96405229),  # for KITTI
}
MIN_DEPTH_M, DELTA_THRESHOLD = 0.001, 1.25
HISTOGRAM_EDGES_M = np.r_[0, np.geomspace(0.1, 1000, 97), np.inf]  # each bin is 10% wide
PLANE_INLIER_TOLERANCE = 0.015  # relative to the depth
MIN_PLANE_FRACTION, MIN_PLANE_POINT_COUNT = 0.08, 200
RANSAC_POINT_COUNT, RANSAC_TRIAL_COUNT = 1000, 200


class DepthMetrics(NamedTuple):
    abs_rel: float
    rmse_m: float
    delta: float  # fraction within a factor of DELTA_THRESHOLD
    histogram_iou: float
    near_too_far: float  # fraction of the nearest quartile with a ratio over DELTA_THRESHOLD
    flatness_percent: float = math.nan  # the planarity error; NaN without a planar region


@dataclass(frozen=True)
class EvaluationProtocol:
    crop: str = "none"
    max_depth_m: float = 80.0

    def compute_valid_mask(self, coordinates: Array, true_m: Array) -> Array:
        (top, bottom, left, right), (x, y) = CROPS[self.crop], coordinates.T
        inside = (top <= y) & (y <= bottom) & (left <= x) & (x <= right)
        return np.asarray(inside & (true_m > MIN_DEPTH_M) & (true_m <= self.max_depth_m))

    def to_clipped_depth(self, inverse_depth: Array) -> Array:
        return np.asarray(1 / inverse_depth.clip(1 / self.max_depth_m, 1 / MIN_DEPTH_M))

    def compute_metrics(self, inverse_depth: Array, true_m: Array) -> DepthMetrics:
        depth_m = self.to_clipped_depth(inverse_depth)
        ratio = depth_m / true_m
        counts = [np.histogram(x, HISTOGRAM_EDGES_M)[0] for x in (depth_m, true_m)]
        return DepthMetrics(
            float(np.abs(ratio - 1).mean()),
            float(np.sqrt(np.mean((depth_m - true_m) ** 2))),
            float(np.mean(np.maximum(ratio, 1 / ratio) < DELTA_THRESHOLD)),
            float(np.minimum(*counts).sum() / np.maximum(*counts).sum()),
            float(np.mean(ratio[true_m <= np.quantile(true_m, 0.25)] > DELTA_THRESHOLD)),
        )


def fit_scale_and_shift(inverse_depth: Array, true_m: Array) -> Array:
    """Fit `inverse_depth` to 1 / `true_m` by least squares, as `np.polyval` coefficients."""
    return np.asarray(np.linalg.lstsq(_append_ones(inverse_depth), 1 / true_m, rcond=None)[0])


def find_planar_regions(coordinates: Array, true_m: Array) -> list[Array]:
    """Return the point indices of each large plane, by sequential RANSAC."""
    design = _append_ones(coordinates) * true_m[:, None]  # on a plane, design @ plane = 1
    rng, remaining, regions = np.random.default_rng(0), np.arange(len(true_m)), []
    min_count = max(MIN_PLANE_FRACTION * len(true_m), MIN_PLANE_POINT_COUNT)
    while len(remaining) >= min_count:
        sample = design[rng.choice(remaining, RANSAC_POINT_COUNT)]
        triples = sample[rng.integers(RANSAC_POINT_COUNT, size=(RANSAC_TRIAL_COUNT, 3))]
        planes = np.linalg.pinv(triples).sum(axis=2)
        inliers = np.abs(planes @ sample.T - 1) < PLANE_INLIER_TOLERANCE
        plane = np.linalg.pinv(sample[inliers[inliers.sum(axis=1).argmax()]]).sum(axis=1)
        is_inlier = np.abs(design[remaining] @ plane - 1) < PLANE_INLIER_TOLERANCE
        if is_inlier.sum() < min_count:
            break
        regions.append(remaining[is_inlier])
        remaining = remaining[~is_inlier]
    return regions


def compute_planarity_error(coordinates: Array, depth_m: Array, regions: Sequence[Array]) -> float:
    """Return the mean relative distance from each region's best-fit plane; NaN if no regions."""
    residuals = []
    for region in regions:
        design, inverse_depth = _append_ones(coordinates[region]), 1 / depth_m[region]
        weight = depth_m[region]
        for _ in range(5):  # L1 fit by IRLS, because region boundaries contain outliers
            rows = design * weight[:, None]
            plane = np.linalg.lstsq(rows, inverse_depth * weight, rcond=None)[0]
            residual = np.minimum(np.abs(design @ plane / inverse_depth - 1), 1)
            weight = depth_m[region] / np.sqrt(residual + 1e-3)
        residuals.append(residual)
    return float(np.concatenate(residuals).mean()) if residuals else math.nan


def _append_ones(values: Array) -> Array:
    return np.column_stack([values, np.ones(len(values))])
