"""Fits the depth distribution module by ridge regression on all training images so far.

An image provides only one distribution, so minibatch gradients would be too noisy.
"""

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from dinodepth_ros.models.architectures.planes_head import DEPTH_BIN_COUNT, DepthDistribution

RIDGE_WEIGHT = 20.0  # in images
# Features that predict depth differences between an image's cells do so between images too.
CELL_GRID_SHAPE, WITHIN_IMAGE_WEIGHT = (5, 9), 0.3


class DistributionRegression(nn.Module):
    """The normal equations are buffers, so that a checkpoint includes them."""

    prior: Tensor  # the module's initial weights, toward which the ridge regularizes
    between: Tensor  # Gram matrix of the images; columns: features, 1, bins
    within: Tensor  # Gram matrix of the mean-centered cells; columns: features, log depth

    def __init__(self, module: DepthDistribution) -> None:
        super().__init__()
        self.register_buffer("prior", module.weight.double())
        size = len(module.weight)
        self.register_buffer("between", self.prior.new_zeros(size + 1, size + 1 + DEPTH_BIN_COUNT))
        self.register_buffer("within", self.prior.new_zeros(size, size + 1))

    @torch.no_grad()
    def accumulate_batch(self, features: Tensor, log_depth: Tensor, valid: Tensor) -> None:
        """`features` is (B, C, h, w). `log_depth` and `valid` are (B, H, W)."""
        levels = (torch.arange(DEPTH_BIN_COUNT, device=features.device) + 0.5) / DEPTH_BIN_COUNT
        bins = log_depth.where(valid, torch.nan)[:, ::2, ::2].flatten(1).nanquantile(levels, 1).T
        rows = torch.cat([functional.pad(features.mean((2, 3)), (0, 1), value=1), bins], 1).double()
        rows = rows[has_labels := rows.isfinite().all(1)]
        cell_features, cell_depths, coverage = (
            functional.adaptive_avg_pool2d(maps[has_labels].float(), CELL_GRID_SHAPE).flatten(2)
            for maps in (features, log_depth.where(valid, 0)[:, None], valid[:, None])
        )
        cells = torch.cat([cell_features, cell_depths / coverage.clamp(min=1e-6)], 1)
        weight = coverage / coverage.sum(2, keepdim=True)
        cells = ((cells - (cells * weight).sum(2, keepdim=True)) * weight.sqrt()).mT.flatten(0, 1)
        for gram, values in ((self.between, rows), (self.within, cells)):
            increment = values[:, : len(gram)].T @ values
            if distributed.is_initialized():
                distributed.all_reduce(increment)
            gram += increment

    @torch.no_grad()
    def solve_weights(self, module: DepthDistribution) -> None:
        size = len(self.prior)
        if not (count := self.between[size, size]):
            return
        mean = self.between[size] / count
        scatter = self.between[:size] - count * mean[:size, None] * mean
        variance = (scatter.diagonal() + self.within.diagonal()) / count
        within = WITHIN_IMAGE_WEIGHT * self.within
        normal_matrix = scatter[:, :size] + within[:, :size]
        right_side = scatter[:, size + 1 :] + within[:, size:] - normal_matrix @ self.prior
        normal_matrix += torch.diag(RIDGE_WEIGHT * (variance + 1e-3 * variance.mean()) + 1e-9)
        update = torch.cholesky_solve(right_side, torch.linalg.cholesky(normal_matrix))
        module.weight.copy_(self.prior + update)
        module.centre.copy_(mean[:size])
        module.bias.copy_(mean[size + 1 :])
