"""Tensor operations that several heads share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def resize_like(grid: Tensor, reference: Tensor) -> Tensor:
    return functional.interpolate(grid, reference.shape[-2:], mode="bilinear")


def zero_initialize(layer: nn.Conv2d) -> nn.Conv2d:
    """A residual branch that ends in `layer` is then initially the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def create_coordinate_grid(grid: Tensor) -> Tensor:
    """Return (1, 3, h, w): each pixel's (u, v, 1), with u and v in (-0.5, 0.5)."""
    v, u = ((torch.arange(n, device=grid.device) + 0.5) / n - 0.5 for n in grid.shape[-2:])
    return torch.stack(torch.broadcast_tensors(u, v[:, None], u.new_ones(1)))[None]


def fit_planes(inverse_depth: Tensor, weights: Tensor) -> Tensor:
    """Fit p u + q v + r to a (B, 1, h, w) map by least squares, for each of (B, K, h, w) `weights`.

    Return (B, K, 3, 1, 1). Sums replace matrix products, so that every backend computes in FP32.
    """
    total = weights.sum((2, 3), keepdim=True).clamp(min=1e-9)  # the exporter drops a "+ 1e-9"
    normalized_weights = weights / total

    def compute_mean(grid: Tensor) -> Tensor:
        return (normalized_weights * grid).sum((2, 3), keepdim=True)

    u, v, _ = create_coordinate_grid(inverse_depth).split(1, 1)
    mean_u, mean_v, mean_z = compute_mean(u), compute_mean(v), compute_mean(inverse_depth)
    u, v, z = u - mean_u, v - mean_v, inverse_depth - mean_z
    uu, vv = compute_mean(u * u) + 1e-6, compute_mean(v * v) + 1e-6
    uv, uz, vz = compute_mean(u * v), compute_mean(u * z), compute_mean(v * z)
    determinant = uu * vv - uv * uv
    p, q = (uz * vv - vz * uv) / determinant, (vz * uu - uz * uv) / determinant
    return torch.stack([p, q, mean_z - p * mean_u - q * mean_v], 2)


def evaluate_planes(planes: Tensor, reference: Tensor) -> Tensor:
    """Return the (B, K, h, w) inverse depths of (B, K, 3, h or 1, w or 1) `planes`."""
    (p, q, r), (u, v, _) = planes.unbind(2), create_coordinate_grid(reference).split(1, 1)
    inverse_depth: Tensor = p * u + q * v + r
    return inverse_depth
