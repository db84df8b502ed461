"""The training loss, and the error statistics of rendered batches."""

import torch
from torch import Tensor
from torch.nn import functional

from .network import Inputs, Outputs
from .stream import Targets

SIGMA_QUANTILE = 0.683


def compute_loss(inputs: Inputs, outputs: Outputs, targets: Targets) -> Tensor:
    error, prior_error = outputs.log_depth - targets.log_depth, inputs.log_prior - targets.log_depth
    magnitude = error.abs()
    weight = (1 - 0.9 * targets.is_sky) * (1 + 1.5 * targets.is_thin)
    cost = magnitude + 0.25 * error.relu()  # too far costs more than too near
    cost = cost + 0.03 * (magnitude / 0.03).log1p()  # emphasizes errors of a few percent
    cost = cost + 0.3 * (magnitude - prior_error.abs()).relu()  # worse than the prior
    cost = cost + 3 * targets.is_dynamic * (error - prior_error.relu()).relu()  # pushed away

    memory = inputs.memory[:, :1]
    is_stable = ((memory - targets.log_depth).abs() < 0.1) & ~targets.is_dynamic
    cost = cost + 0.2 * (outputs.log_depth - memory).abs() * is_stable * inputs.memory[:, 2:]

    coarse = functional.interpolate(outputs.coarse_log_depth, scale_factor=2)
    cost = cost + 0.4 * (coarse - targets.log_depth).abs()
    loss = (cost * weight).mean()

    is_surface = (~targets.is_sky).float()
    for axis in 2, 3:  # multi-scale gradient matching
        for step in 1, 4, 16:
            length = error.shape[axis] - step
            difference = error.narrow(axis, step, length) - error.narrow(axis, 0, length)
            mask = is_surface.narrow(axis, step, length) * is_surface.narrow(axis, 0, length)
            loss = loss + 0.25 * (difference.abs() * mask).mean()

    residual = magnitude.detach().clamp(min=1e-3).log() - outputs.log_sigma
    pinball = SIGMA_QUANTILE * residual.relu() + (1 - SIGMA_QUANTILE) * (-residual).relu()
    logit = outputs.dynamic_logit
    cross_entropy = functional.softplus(logit) - logit * targets.is_dynamic
    return loss + ((0.05 * pinball + 0.04 * cross_entropy) * is_surface).mean()


def compute_error_sums(inputs: Inputs, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
    """Return (sum, pixel count) per statistic. Errors are absolute, in log depth."""
    error, prior_error = outputs.log_depth - targets.log_depth, inputs.log_prior - targets.log_depth
    is_surface, has_memory = ~targets.is_sky, inputs.memory[:, 2:] > 0
    is_exact = prior_error.abs().mean((2, 3), keepdim=True) < 0.012
    is_new = targets.is_dynamic & has_memory & (inputs.memory[:, :1] > targets.log_depth + 0.3)
    masks = {
        "all": is_surface,
        "with_memory": is_surface & has_memory,
        "thin": targets.is_thin,
        "dynamic": targets.is_dynamic,
        "new": is_new,
        "exact": is_surface & is_exact,
    }
    statistics = {}
    for name, mask in masks.items():
        statistics[f"{name}_prior"] = prior_error.abs(), mask
        statistics[name] = error.abs(), mask
    statistics["pushed_away"] = error > prior_error.relu() + 0.1, targets.is_dynamic
    statistics["within_sigma"] = error.abs() < outputs.log_sigma.exp(), is_surface
    return {
        name: torch.stack([(values * mask).sum().float(), mask.sum().float()])
        for name, (values, mask) in statistics.items()
    }
