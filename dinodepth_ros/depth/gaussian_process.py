"""Interpolates sparse log depth residuals without crossing depth discontinuities.

Gaussian process regression (Rasmussen and Williams, 2006) with a squared exponential kernel over
pixel position and log inverse depth. Dense predictions are sliced from a bilateral grid (Chen,
Paris and Durand, 2007).
"""

from dataclasses import dataclass

import cv2
import numpy as np

from dinodepth_ros.depth.parameters import GAUSSIAN_PROCESS
from dinodepth_ros.geometry.arrays import Array, Size

_CORRECTION_LIMITS = -GAUSSIAN_PROCESS.max_increase, GAUSSIAN_PROCESS.max_decrease


@dataclass(frozen=True)
class ResidualGaussianProcess:
    """Predicts a correction to log inverse depth, and the remaining fraction of prior variance."""

    length_scales: Array  # of x, y and log inverse depth
    inputs: Array  # (N, 3) over `length_scales`
    coefficients: Array  # (N,) of the posterior mean
    signal_to_noise: Array  # (N,) prior variance over noise variance
    leave_one_out_residual: Array  # (N,)

    def predict_points(self, pixels: Array, log_inverse_depth: Array) -> tuple[Array, Array]:
        queries = np.column_stack([pixels, log_inverse_depth]) / self.length_scales
        kernel = compute_kernel(queries, self.inputs)
        correction = np.clip(kernel @ self.coefficients, *_CORRECTION_LIMITS)
        return correction, 1 / (1 + kernel**2 @ self.signal_to_noise)

    def predict_grid(self, log_inverse_depth: Array) -> tuple[Array, Array]:
        height, width = log_inverse_depth.shape
        bin_count, margin = GAUSSIAN_PROCESS.depth_bin_count, GAUSSIAN_PROCESS.depth_margin
        column_count, row_count = (
            int(np.ceil(GAUSSIAN_PROCESS.cells_per_length_scale * side / self.length_scales[0])) + 1
            for side in (width, height)
        )
        low = (self.inputs[:, 2].min() - margin) * self.length_scales[2]
        high = (self.inputs[:, 2].max() + margin) * self.length_scales[2]
        axes = (
            np.linspace(0, width - 1, column_count),
            np.linspace(0, height - 1, row_count),
            np.linspace(low, high, bin_count),
        )
        x_kernel, y_kernel, depth_kernel = (  # the kernel is separable: (cells, N) each
            np.exp(np.maximum(-0.5 * (axis[:, None] / length - inputs) ** 2, -12)).astype("f4")
            for axis, length, inputs in zip(axes, self.length_scales, self.inputs.T, strict=True)
        )
        row_kernel = (depth_kernel[:, None] * y_kernel).reshape(-1, len(self.inputs))
        # Both are (bin_count * row_count, column_count).
        correction = np.clip(row_kernel @ (x_kernel * self.coefficients).T, *_CORRECTION_LIMITS)
        variance = 1 / (1 + row_kernel**2 @ (x_kernel**2 * self.signal_to_noise).T)

        bins = (log_inverse_depth - np.float32(low)) * np.float32((bin_count - 1) / (high - low))
        fraction, lower_bin = np.modf(np.clip(bins, 0, bin_count - 1.001))
        x = np.tile(np.linspace(0, column_count - 1, width, dtype=np.float32), (height, 1))
        y = lower_bin * row_count + np.linspace(0, row_count - 1, height, dtype=np.float32)[:, None]
        lower, upper = (cv2.remap(correction, x, y + i, cv2.INTER_LINEAR) for i in (0, row_count))
        variance = cv2.remap(variance, x, y + row_count * np.rint(fraction), cv2.INTER_LINEAR)
        return lower + (upper - lower) * fraction, variance


def fit_gaussian_process(
    size_px: Size, pixels: Array, log_inverse_depth: Array, residual: Array, sigma: Array
) -> ResidualGaussianProcess:
    """Fit the (N,) `residual` of the uncorrected `log_inverse_depth` at (N, 2) `pixels`."""
    parameters = GAUSSIAN_PROCESS
    length_px = parameters.length_scale * (size_px[0] * size_px[1]) ** 0.5
    length_scales = np.array([length_px, length_px, parameters.log_depth_length_scale])
    inputs = np.column_stack([pixels, log_inverse_depth]) / length_scales
    kernel = compute_kernel(inputs, inputs)

    # Inflate the noise of large residuals, and of those that their neighbors do not predict.
    outlier_scale = np.where(
        residual > 0, parameters.decrease_outlier_scale, parameters.increase_outlier_scale
    )
    noise = (parameters.noise_sigma**2 + sigma**2) * (1 + (residual / outlier_scale) ** 4)
    weights = kernel / noise.astype(np.float32)
    np.fill_diagonal(weights, 0)
    prior_variance = parameters.prior_sigma**2
    leave_one_out = residual - weights @ residual / (weights.sum(axis=1) + 1 / prior_variance)
    noise = noise + leave_one_out**2 / parameters.cauchy_scale_squared
    signal_to_noise = (prior_variance / noise).astype(np.float32)
    kernel[np.diag_indices(len(kernel))] += 1 / signal_to_noise  # makes it positive definite
    target = residual.astype(np.float32)[:, None]
    coefficients = cv2.solve(kernel, target, flags=cv2.DECOMP_CHOLESKY)[1].ravel()
    return ResidualGaussianProcess(
        length_scales, inputs, coefficients, signal_to_noise, leave_one_out
    )


def compute_kernel(queries: Array, inputs: Array) -> Array:
    """Return the squared exponential kernel, at unit length scales."""
    center = inputs.mean(axis=0)
    a, b = (queries - center).astype(np.float32), (inputs - center).astype(np.float32)
    exponent = a @ b.T - 0.5 * ((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1))
    return np.asarray(np.exp(np.maximum(exponent, -30)))  # subnormal numbers are slow
