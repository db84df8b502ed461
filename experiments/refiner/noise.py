"""Random tensors for augmentation, drawn on the device, and a per-item Gaussian blur."""

import math

import torch
from torch import Tensor
from torch.nn import functional

LATENT_SIZE = 2048


class Noise:
    """Draws values that are new in every frame, or that persist through a sequence.

    Persistent values are consecutive columns of `latent`, (B, LATENT_SIZE) standard normal values,
    so they repeat if every frame draws them in the same order.
    """

    def __init__(self, latent: Tensor, generator: torch.Generator | None) -> None:
        self._latent, self._generator, self._column = latent, generator, 0

    def sample_normal(self, *shape: int) -> Tensor:
        size = len(self._latent), *shape
        return torch.randn(size, device=self._latent.device, generator=self._generator)

    def sample_uniform(self, *shape: int) -> Tensor:
        size = len(self._latent), *shape
        return torch.rand(size, device=self._latent.device, generator=self._generator)

    def sample_persistent_normal(self, *shape: int) -> Tensor:
        start, self._column = self._column, self._column + math.prod(shape)
        return self._latent[:, start : self._column].reshape(len(self._latent), *shape)

    def sample_parameter(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Return (B, 1, 1, 1) persistent values, uniform in [low, high]."""
        unit = (1 + torch.erf(self.sample_persistent_normal(1, 1, 1) / math.sqrt(2))) / 2
        return low + (high - low) * unit

    def sample_log_parameter(self, low: float, high: float) -> Tensor:
        return self.sample_parameter(math.log(low), math.log(high)).exp()

    def sample_field(self, cell_count: int, size: tuple[int, int], flicker: Tensor) -> Tensor:
        """Return a smooth (B, 1, *size) field, of which `flicker` is the per-frame amplitude."""
        shape = 1, cell_count, cell_count
        cells = self.sample_persistent_normal(*shape) * (1 - flicker * flicker).sqrt()
        cells = cells + self.sample_normal(*shape) * flicker
        field: Tensor = functional.interpolate(cells, size, mode="bicubic")
        return field


def blur_images(images: Tensor, sigma_x: Tensor, sigma_y: Tensor) -> Tensor:
    """Blur (N, C, H, W) `images` with one Gaussian per item. Each sigma has N elements."""

    def build_matrix(size: int, sigma: Tensor) -> Tensor:
        index = torch.arange(size, device=images.device)
        return (-0.5 * ((index[:, None] - index) / sigma.reshape(-1, 1, 1, 1)) ** 2).softmax(3)

    height, width = images.shape[2:]
    return build_matrix(height, sigma_y) @ images @ build_matrix(width, sigma_x).transpose(2, 3)
