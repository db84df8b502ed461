"""Warps the refiner's previous output into the current view, as its memory input."""

import torch
from torch import Tensor
from torch.nn import functional

from .projection import (
    MIN_DEPTH_RATIO,
    build_sampling_grid,
    compute_rays,
    invert_pose,
    project_rays,
)

EMPTY = 30.0  # the log depth of a z-buffer cell that no point reaches
MAX_CORRECTION = 0.04  # in log depth; a larger one indicates a depth discontinuity


def splat_depth(log_depth: Tensor, rays: Tensor, pose: Tensor, intrinsics: Tensor) -> Tensor:
    """Return the z-buffer of half-size `log_depth` moved by `pose`, with cracks filled."""
    height, width = log_depth.shape[2:]
    u, v, ratio = project_rays(rays, log_depth, pose, intrinsics)
    column, row = ((u + 0.5) / 2).floor(), ((v + 0.5) / 2).floor()
    is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    is_inside = is_inside & (ratio > MIN_DEPTH_RATIO)
    values = (log_depth + ratio.log()).masked_fill(~is_inside, EMPTY).flatten(1)
    # Points outside the image write EMPTY to their own cell, so they do not contend for one.
    own_index = torch.arange(height * width, device=log_depth.device)
    index = torch.where(is_inside.flatten(1), (row * width + column).flatten(1).long(), own_index)
    buffer = torch.full_like(values, EMPTY).scatter_reduce(1, index, values, "amin")
    buffer = buffer.view(-1, 1, height, width)
    is_crack = (buffer == EMPTY) & (functional.avg_pool2d((buffer < EMPTY).float(), 3, 1, 1) > 0.4)
    return torch.where(is_crack, -functional.max_pool2d(-buffer, 3, 1, 1), buffer)


def warp_memory(
    previous: Tensor,  # (B, 2, H / 2, W / 2): log depth and log sigma
    current_from_previous: Tensor,  # (B, 4, 4)
    intrinsics: Tensor,  # (B, 4), of the full-size image
) -> Tensor:
    """Return (B, 3, H / 2, W / 2): log depth, log sigma and validity; all 0 where invalid."""
    height, width = previous.shape[2:]
    rays = compute_rays(intrinsics, height, width, 2)
    log_depth = splat_depth(previous[:, :1], rays, current_from_previous, intrinsics)
    is_valid = (log_depth < EMPTY).float()
    # A backward warp removes the rounding error of the splat on continuous surfaces.
    u, v, ratio = project_rays(rays, log_depth, invert_pose(current_from_previous), intrinsics)
    grid = build_sampling_grid(u[:, 0], v[:, 0], 2 * height, 2 * width)
    sampled = functional.grid_sample(previous, grid, padding_mode="border", align_corners=False)
    correction = sampled[:, :1] - log_depth - ratio.clamp(min=MIN_DEPTH_RATIO).log()
    log_depth = log_depth + correction * (correction.abs() < MAX_CORRECTION)
    return torch.cat([log_depth, sampled[:, 1:], is_valid], 1) * is_valid


def fill_memory(memory: Tensor) -> Tensor:
    """Return the log depth of `memory` with invalid pixels interpolated, for use as a prior."""
    log_depth, validity = memory[:, :1], memory[:, 2:]
    total = (log_depth * validity).sum((2, 3), keepdim=True)
    filled = total / validity.sum((2, 3), keepdim=True).clamp(min=1)
    for size in 16, 4:
        sums = functional.avg_pool2d(torch.cat([log_depth * validity, validity], 1), size)
        sums = functional.interpolate(sums, scale_factor=size, mode="bilinear")
        filled = (sums[:, :1] + 1e-3 * filled) / (sums[:, 1:] + 1e-3)
    return torch.lerp(filled, log_depth, validity)
