"""The error of a depth map against ground truth of the same resolution."""

from dataclasses import dataclass

import numpy as np

from dinodepth_ros.geometry.arrays import Array


@dataclass(frozen=True)
class DepthErrorMetrics:
    abs_rel: float  # mean of |depth - true| / true, with no alignment
    scale_error: float  # |ln median(depth / true)|
    coverage: float  # fraction of the ground truth pixels that have a finite depth


def compute_depth_error(depth_m: Array, true_m: Array) -> DepthErrorMetrics:
    has_truth = np.isfinite(true_m) & (true_m > 0)
    valid = has_truth & np.isfinite(depth_m)
    if not valid.any():
        return DepthErrorMetrics(np.nan, np.nan, 0.0)
    ratio = depth_m[valid] / true_m[valid]
    return DepthErrorMetrics(
        float(np.abs(ratio - 1).mean()),
        float(abs(np.log(np.median(ratio)))),
        float(valid.sum() / has_truth.sum()),
    )
