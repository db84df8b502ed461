"""Robust statistics, robust least squares and subsampling."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array


def compute_quantile(values: Array, level: float) -> float:
    """Like np.quantile, but ten times faster for a few hundred `values`, and NaN for none."""
    ordered = np.sort(values, axis=None)
    if not len(ordered) or math.isnan(ordered[-1]):
        return math.nan
    index, fraction = divmod(level * (len(ordered) - 1), 1)
    low = float(ordered[int(index)])
    return (1 - fraction) * low + fraction * float(ordered[int(index) + 1]) if fraction else low


def compute_median(values: Array) -> float:
    return compute_quantile(values, 0.5)


def compute_weighted_median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative, cumulative[-1] / 2)]])


def subsample_uniformly(values: Array, max_count: int) -> Array:
    """Return at max_count `max_count` evenly spaced `values`, including the first and the last."""
    indices = np.linspace(0, len(values) - 1, min(max_count, len(values))).astype(int)
    return np.asarray(values[indices])


class RobustFit(NamedTuple):
    solution: Array  # (K,)
    covariance: Array  # (K, K) the inverse of the last iteration's normal matrix
    weights: Array  # (N,) of the last iteration


def solve_robust_least_squares(
    design: Array,
    target: Array,
    variance: Array | float | Callable[[Array], Array],
    iteration_count: int,
    *,
    initial: Array | None = None,
    predict: Callable[[Array], Array] | None = None,
    prior_information: Array | float = 0.0,
    row_weights: Array | float = 1.0,
    cauchy_scale_squared: float = 1.0,
) -> RobustFit:
    """Solve (N, K) `design` @ x = (N,) `target` by IRLS, Cauchy loss (Holland and Welsch, 1977).

    A row's weight is `row_weights` / (`variance` + residual**2 / `cauchy_scale_squared`), where
    `variance` may be a function of the prediction. For the weights, `predict`(x) replaces
    `design` @ x if it is given. Without `initial`, the first prediction is `target` itself.
    `prior_information` holds the inverse variances of a zero-mean prior on x.
    Directions that nothing constrains are zero in the solution and in the covariance.
    """
    design = design.astype(float, copy=False)
    predict = predict or design.dot
    prediction = target if initial is None else predict(initial)
    prior = np.eye(design.shape[1]) * prior_information
    for _ in range(iteration_count):
        row_variance = variance(prediction) if callable(variance) else variance
        weights = row_weights / (row_variance + (target - prediction) ** 2 / cauchy_scale_squared)
        weighted = design.T * weights
        # Unlike np.linalg.pinv, this pseudoinverse propagates NaN instead of raising an error.
        covariance: Array = cv2.invert(weighted @ design + prior, flags=cv2.DECOMP_SVD)[1]
        solution = covariance @ (weighted @ target)
        prediction = predict(solution)
    return RobustFit(solution, covariance, weights)
