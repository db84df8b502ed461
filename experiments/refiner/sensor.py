"""Turns rendered radiance into camera images: exposure, blur, noise and JPEG artifacts."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .noise import Noise, blur_images


def quantize_blocks(planes: Tensor, step: Tensor) -> Tensor:
    """Quantize the 8x8 DCT blocks of (B, C, H, W) `planes`. `step` is (B, 1, 1, 1), at DC."""
    batch_size, channel_count, height, width = planes.shape
    index = torch.arange(8, device=planes.device).float()
    basis = torch.cos(math.pi / 8 * index[:, None] * (index + 0.5))
    basis = basis / basis.square().sum(1, keepdim=True).sqrt()
    transform = (basis[:, None, :, None] * basis[None, :, None, :]).reshape(64, 64)
    steps = step * (1 + 0.45 * (index[:, None] + index)).flatten()
    blocks = planes.reshape(batch_size, -1, 8, width // 8, 8).transpose(2, 3).flatten(3)
    blocks = ((blocks @ transform.T / steps).round() * steps) @ transform
    blocks = torch.unflatten(blocks, 3, (8, 8)).transpose(2, 3)
    return blocks.reshape(batch_size, channel_count, height, width)


def compress_images(images: Tensor, noise: Noise) -> Tensor:
    """Apply JPEG's chroma subsampling and quantization to (B, V, 3, H, W) `images`."""
    step = noise.sample_log_parameter(0.7, 14) / 255
    luma = images.mean(2)
    chroma = functional.avg_pool2d((images - luma[:, :, None]).flatten(1, 2), 2)
    saturation = noise.sample_parameter(0.5, 1.3) * (noise.sample_parameter() > 0.1)
    chroma = quantize_blocks(chroma, 1.5 * step) * saturation
    chroma = functional.interpolate(chroma, scale_factor=2, mode="bilinear")
    result: Tensor = quantize_blocks(luma - 0.5, step)[:, :, None] + chroma.reshape(images.shape)
    return result + 0.5


def simulate_sensor(radiance: Tensor, noise: Noise) -> Tensor:
    """Return 8-bit images in [0, 1] for (B, V, 3, H, W) `radiance`."""
    batch_size, view_count, _, height, width = radiance.shape
    exposure = noise.sample_parameter(-2.2, -0.6)[..., None]
    change = noise.sample_log_parameter(0.01, 0.3)[..., None]
    exposure = exposure + change * noise.sample_normal(view_count, 1, 1, 1)
    exposure = exposure + 0.15 * change * noise.sample_normal(view_count, 3, 1, 1)
    # Vignetting and flare are fixed to the image, and not to the scene.
    shading = noise.sample_field(3, (height, width), torch.zeros_like(change[..., 0]))
    shading = (shading * noise.sample_parameter(0, 0.2)).exp()[:, None]
    mean = radiance[:, :1].mean((2, 3, 4), keepdim=True).clamp(min=1e-3)
    images = (radiance * (exposure.exp() / mean) * shading).clamp(1e-5, 1)
    images = images ** noise.sample_parameter(0.45, 0.9)[..., None]

    motion_px = 2.5 * noise.sample_parameter()[..., 0] ** 3 * noise.sample_uniform(view_count, 2)
    sigma_px = noise.sample_parameter(0.3, 0.8)[..., 0] + motion_px
    images = blur_images(images.flatten(0, 1), sigma_px[..., 0], sigma_px[..., 1])
    images = images.reshape(batch_size, -1, height, width)
    smooth = functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images + (images - smooth) * noise.sample_parameter(-2, 1.5).clamp(min=0)

    grain = noise.sample_normal(3 * view_count, height // 2, width // 2)
    grain = functional.interpolate(grain, scale_factor=2, mode="bilinear").reshape(radiance.shape)
    grain = 0.7 * grain + noise.sample_normal(view_count, 1, height, width)
    amplitude = noise.sample_log_parameter(0.0015, 0.022)[..., None]
    images = compress_images(images.reshape(radiance.shape) + amplitude * grain, noise)
    return (images.clamp(0, 1) * 255).round() / 255
