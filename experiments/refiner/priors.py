"""Corrupts rendered depth with the errors of an aligned monocular network."""

import torch
from torch import Tensor
from torch.nn import functional

from .noise import Noise, blur_images

EXACT_FRACTION = 0.08  # of the sequences: their prior is within about 1% of the truth


def displace_map(values: Tensor, dx_px: Tensor, dy_px: Tensor) -> Tensor:
    height, width = values.shape[2:]
    x = (2 * (torch.arange(width, device=values.device) + dx_px[:, 0]) + 1) / width - 1
    y = (2 * (torch.arange(height, device=values.device)[:, None] + dy_px[:, 0]) + 1) / height - 1
    grid = torch.stack([x, y], -1)
    return functional.grid_sample(values, grid, padding_mode="border", align_corners=False)


def simulate_prior(
    prior_depth: Tensor,  # (B, 1, h, w), with the renderer's per-object errors and misses
    true_depth: Tensor,  # (B, 1, h, w)
    image: Tensor,  # (B, 3, 2 h, 2 w)
    noise: Noise,
) -> Tensor:
    """Return a log depth with fattened, blurred and displaced edges, and smooth errors."""
    size = prior_depth.shape[2], prior_depth.shape[3]
    flicker = noise.sample_parameter(0.15, 0.6)

    def sample_field(cell_count: int) -> Tensor:
        return noise.sample_field(cell_count, size, flicker)

    def sample_mask(low: float, high: float) -> Tensor:
        return torch.sigmoid(3 * sample_field(6) + noise.sample_parameter(low, high))

    inverse = 1 / prior_depth
    dilated = functional.max_pool2d(inverse, 5, 1, 2)
    closed = -functional.max_pool2d(-dilated, 5, 1, 2)
    inverse = torch.lerp(
        torch.lerp(inverse, closed, sample_mask(-6, 3)), dilated, sample_mask(-8, 1)
    )
    narrow_px, wide_px = noise.sample_log_parameter(0.5, 2.5), noise.sample_parameter(2.5, 10)
    wide = blur_images(inverse, wide_px, wide_px)
    inverse = torch.lerp(blur_images(inverse, narrow_px, narrow_px), wide, sample_mask(-7, 1))
    shift_px = noise.sample_log_parameter(0.2, 2.5)
    inverse = displace_map(inverse, shift_px * sample_field(10), shift_px * sample_field(10))
    log_prior = -inverse.log()

    centered = (log_prior - log_prior.mean((2, 3), keepdim=True)).clamp(-2, 2)
    brightness = functional.avg_pool2d(image.mean(1, keepdim=True), 2)
    brightness = blur_images(brightness, 2 * narrow_px, 2 * narrow_px)
    brightness = brightness - brightness.mean((2, 3), keepdim=True)
    error = sample_field(3) + 0.7 * sample_field(6) + 0.3 * sample_field(14)
    error = error + centered * sample_field(3) + 2 * brightness * sample_field(4)
    is_exact = noise.sample_parameter() < EXACT_FRACTION
    exact = true_depth.log() + error * noise.sample_parameter(0, 0.008)
    return torch.where(is_exact, exact, log_prior + error * noise.sample_log_parameter(0.012, 0.12))


def corrupt_memory(memory: Tensor, noise: Noise) -> Tensor:
    """Add scale jitter, confident errors and dropped regions to the output of `warp_memory`."""
    size = memory.shape[2], memory.shape[3]

    def sample_event(probability: float) -> Tensor:
        return noise.sample_uniform(1, 1, 1) < probability

    def sample_region() -> Tensor:
        field: Tensor = functional.interpolate(noise.sample_normal(1, 5, 7), size, mode="bicubic")
        return field > 0.8

    error = noise.sample_normal(1, 1, 1) * (0.003 + 0.08 * sample_event(0.04))
    error = error + 0.4 * noise.sample_normal(1, 1, 1) * (sample_region() & sample_event(0.1))
    is_dropped = sample_event(0.06) | (sample_region() & sample_event(0.15))
    return torch.cat([memory[:, :1] + error, memory[:, 1:]], 1) * ~is_dropped
