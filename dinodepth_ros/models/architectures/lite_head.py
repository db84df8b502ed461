"""The `lite` head: fused taps, mixed on the patch grid, then upsampled along image edges."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.models.architectures.layers import resize_like, zero_initialize

PATCH_PX = 14
NOMINAL_RELATIVE_ERROR = 0.08  # the head's last channel is log(relative error / this)


class MixerBlock(nn.Module):
    """A residual block: a 7x7 depthwise convolution, then an MLP with global mean context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width)
        self.context = nn.Linear(width, 2 * width, bias=False)
        self.expand = nn.Linear(width, 2 * width)
        self.contract = nn.Linear(2 * width, width)

    def forward(self, grid: Tensor) -> Tensor:  # (B, h, w, C) -> (B, h, w, C)
        normalized = self.norm(grid + self.spatial(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        hidden = self.expand(normalized) + self.context(normalized.mean((1, 2), keepdim=True))
        result: Tensor = grid + self.contract(functional.relu(hidden))
        return result


def _create_conv_relu(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1), nn.ReLU())


class EdgeRefinement(nn.Module):
    """Sharpens edges: moves each pixel's depth toward neighbors of similar appearance."""

    RADIUS = 5
    OFFSETS = ((0, 2), (0, -2), (2, 0), (-2, 0), (0, 5), (0, -5), (5, 0), (-5, 0))

    def __init__(self, width: int) -> None:
        super().__init__()
        count = len(self.OFFSETS)
        self.look = nn.Conv2d(width, 1, 1)
        self.from_cells = nn.Conv2d(width, 16, 1)
        self.from_steps = nn.Conv2d(3 * count, 16, 1, bias=False)
        self.pull = zero_initialize(nn.Conv2d(16, count, 1))

    def _compute_differences(self, grid: Tensor) -> Tensor:  # (B, 1, h, w) -> (B, offsets, h, w)
        padded = functional.pad(grid, (self.RADIUS,) * 4, mode="replicate")
        rows, columns = grid.shape[-2:]
        corners = [(self.RADIUS + y, self.RADIUS + x) for y, x in self.OFFSETS]
        return torch.cat([padded[..., y : y + rows, x : x + columns] for y, x in corners], 1) - grid

    def forward(self, log_depth: Tensor, features: Tensor, image_features: Tensor) -> Tensor:
        differences = self._compute_differences(log_depth)
        clamped = (4 * differences.detach()).clamp(-2, 2)
        contrast = 4 * self._compute_differences(self.look(image_features)).abs()
        inputs = torch.cat([clamped, clamped.abs(), contrast], 1)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        weights = self.pull(functional.relu(self.from_cells(features) + self.from_steps(inputs)))
        result: Tensor = log_depth + (weights.clamp(-1, 1) * differences).sum(1, keepdim=True)
        return result


class LiteHead(nn.Module):
    """Predicts log inverse depth (up to a constant), sky and ground logits, and log error."""

    def __init__(self, *, taps: int, feature_width: int, width: int = 192) -> None:
        super().__init__()
        self.patch_readouts = nn.ModuleList(nn.Linear(feature_width, width) for _ in range(taps))
        self.class_readout = nn.Linear(feature_width, width)
        self.mixers = nn.Sequential(*(MixerBlock(width) for _ in range(4)))
        self.norm = nn.LayerNorm(width)
        self.split = nn.Linear(width, 32 * 9)  # 3x3 positions per patch
        self.image_half = nn.Sequential(nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU())
        self.image_quarter = _create_conv_relu(16, 32, stride=2)
        self.quarter = nn.Sequential(_create_conv_relu(32, 32), _create_conv_relu(32, 32))
        self.narrow = nn.Conv2d(32, 16, 1)
        self.half_size = _create_conv_relu(16, 16)
        self.output = nn.Conv2d(16, 2, 1)
        self.wide = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=2, dilation=2),
            nn.ReLU(),
            zero_initialize(nn.Conv2d(32, 32, 1)),
        )
        self.snap = EdgeRefinement(16)
        self.extras = nn.Sequential(
            nn.Conv2d(32, 16, 1), nn.ReLU(), zero_initialize(nn.Conv2d(16, 2, 1))
        )

    def forward(self, features: Sequence[Tensor], image: Tensor) -> Tensor:
        """Map (B, 1 + patches, C) taps and the (B, H, W, 3) image to (B, 4, H/2, W/2)."""
        return self.forward_stages(features, image)[0]

    def forward_stages(
        self, features: Sequence[Tensor], image: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the features at stride 4, and the (B, h, w, width) patch grid."""
        tokens = self.class_readout(features[-1][:, :1])
        for readout, feature in zip(self.patch_readouts, features, strict=True):
            tokens = tokens + readout(feature[:, 1:])
        grid = tokens.unflatten(1, (image.shape[1] // PATCH_PX, -1))  # (B, h, w, width)
        grid = self.norm(self.mixers(grid))
        coarse = functional.pixel_shuffle(self.split(grid).permute(0, 3, 1, 2), 3)

        half = self.image_half(image.permute(0, 3, 1, 2))
        quarter = self.image_quarter(half)
        coarse = resize_like(coarse, quarter)
        quarter = coarse + self.quarter(coarse + quarter)
        quarter = quarter + self.wide(quarter)
        fine = resize_like(self.narrow(quarter), half)
        fine = fine + self.half_size(fine + half)
        with torch.autocast(image.device.type, enabled=False):  # bfloat16 would quantize the depth
            log_depth, sky = self.output(fine.to(image.dtype)).contiguous().chunk(2, dim=1)
        extras = resize_like(self.extras(quarter), half)
        return torch.cat([self.snap(log_depth, fine, half), sky, extras], dim=1), quarter, grid
