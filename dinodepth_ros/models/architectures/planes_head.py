"""The `planes` head, after Wang et al. (2023). docs/heads.md says where it is an interpretation.

A plane's inverse depth is p u + q v + r at the pixel (u, v). The coefficients are constant over a
plane, so averaging them preserves planarity, which averaging depths does not.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.models.architectures.layers import (
    create_coordinate_grid,
    evaluate_planes,
    fit_planes,
    resize_like,
    zero_initialize,
)
from dinodepth_ros.models.architectures.lite_head import PATCH_PX, LiteHead

DECODER_WIDTHS = (32, 48, 96, 128)  # from stride 4 to the coarsest level
DEPTH_BIN_COUNT = 16
CELL_PX = 4  # in output pixels
SEED_GRID, ITERATION_COUNT = (4, 5), 4  # of the initial planes; of their IRLS fit
INLIER_SCALE = 0.06  # of the relative depth residual
MIN_SUPPORT = 0.02  # the image fraction below which a plane's weight vanishes
CORRECTION_SCALE = 0.05  # the relative depth correction is at most 0.57 times this
MAX_SLOPE = 10.0  # of log depth, per image width or height


class EncodedFeatures(NamedTuple):
    """The outputs of the frozen layers. All are (B, C, h, w)."""

    maps: Tensor  # `LiteHead`'s output, to which the decoder adds a residual; or zeros
    scene: Tensor  # the input of `DepthDistribution`
    skips: list[Tensor]  # from fine to coarse


class Bottleneck(nn.Module):
    """A residual bottleneck block with a dilated convolution at half the width."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(width, width // 2, 1),
            nn.ReLU(),
            nn.Conv2d(width // 2, width // 2, 3, padding=dilation, dilation=dilation),
            nn.ReLU(),
            nn.Conv2d(width // 2, width, 1),
        )

    def forward(self, grid: Tensor) -> Tensor:
        result: Tensor = grid + self.branch(grid)
        return result


class UpsamplingBlock(nn.Module):
    """A 1x1 projection, bilinear upsampling, a skip connection and a depthwise convolution."""

    def __init__(self, width: int, coarse_width: int, skip_width: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(coarse_width, width, 1)
        self.skip = nn.Conv2d(skip_width, width, 1, bias=False)
        self.spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        grid = resize_like(self.narrow(coarse), skip) + self.skip(skip)
        result: Tensor = grid + self.spatial(functional.relu(grid))
        return result


class DepthDistribution(nn.Module):
    """Predicts an image's log depth at DEPTH_BIN_COUNT evenly spaced quantiles.

    Training solves for the weights in closed form, so they are buffers, not parameters.
    """

    weight: Tensor
    centre: Tensor
    bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(width, DEPTH_BIN_COUNT))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("bias", torch.zeros(DEPTH_BIN_COUNT))

    def forward(self, scene: Tensor) -> Tensor:  # -> (B, DEPTH_BIN_COUNT)
        centered = scene.float().mean((2, 3)) - self.centre
        return (centered[..., None] * self.weight).sum(1) + self.bias  # MatMul would be FP16


class PlanesHead(nn.Module):
    """Predicts the maps of `LiteHead`, with inverse depth in meters."""

    def __init__(
        self,
        widths: Sequence[int],
        *,
        has_vit_backbone: bool,
        use_coefficients: bool,
        use_distribution: bool,
    ) -> None:
        """`widths` are those of the encoder's features: a ViT's tokens, or a ResNet's stages."""
        super().__init__()
        self.lite, skip_widths, scene_width = None, list(widths), widths[-1]
        if has_vit_backbone:
            self.lite = LiteHead(taps=len(widths), feature_width=widths[0])
            fine, coarse = self.lite.narrow.in_channels, self.lite.split.in_features
            skip_widths, scene_width = [fine, fine, coarse], sum(widths[-2:]) + coarse
        decoder_widths = DECODER_WIDTHS[: len(skip_widths)]
        self.entry = nn.Conv2d(skip_widths[-1], decoder_widths[-1], 1)
        self.deepest = nn.Sequential(
            *(Bottleneck(decoder_widths[-1], dilation) for dilation in (1, 2, 4))
        )
        self.ups = nn.ModuleList(
            UpsamplingBlock(*pair, skip)
            for pair, skip in zip(pairwise(decoder_widths), skip_widths, strict=False)
        )
        self.bottlenecks = nn.ModuleList(Bottleneck(width, 1) for width in decoder_widths[:-1])
        self.output = zero_initialize(nn.Conv2d(decoder_widths[0], 4, 1))
        self.planes = self.distribution = None
        if use_coefficients:
            self.planes = zero_initialize(nn.Conv2d(decoder_widths[0], 3, 1))
        if use_distribution:
            self.distribution = DepthDistribution(scene_width)
            self.from_bins = nn.Linear(DEPTH_BIN_COUNT, decoder_widths[-1])

    def forward(self, features: Sequence[Tensor], image: Tensor) -> Tensor:
        return self.decode_features(self.encode_features(features, image))

    def encode_features(self, features: Sequence[Tensor], image: Tensor) -> EncodedFeatures:
        if self.lite is None:
            stages = [feature.permute(0, 3, 1, 2) for feature in features]
            zeros = image.new_zeros(len(image), 1, image.shape[1] // 2, image.shape[2] // 2)
            return EncodedFeatures(zeros, stages[-1], stages)
        maps, quarter, grid = self.lite.forward_stages(features, image)
        taps = [tap[:, 1:].unflatten(1, (image.shape[1] // PATCH_PX, -1)) for tap in features[-2:]]
        scene, grid = torch.cat([*taps, grid], 3).permute(0, 3, 1, 2), grid.permute(0, 3, 1, 2)
        return EncodedFeatures(maps, scene, [quarter, functional.avg_pool2d(quarter, 2), grid])

    def decode_features(self, encoded: EncodedFeatures) -> Tensor:  # -> (B, 4, H/2, W/2)
        grid, bins = self.entry(encoded.skips[-1]), None
        if self.distribution:
            bins = self.distribution(encoded.scene)
            grid = grid + self.from_bins(bins - bins.mean(1, keepdim=True))[..., None, None]
        grid = self.deepest(grid)
        for i in reversed(range(len(self.ups))):
            grid = self.bottlenecks[i](self.ups[i](grid, encoded.skips[i]))
        with torch.autocast(grid.device.type, enabled=False):  # bfloat16 would quantize the depth
            grid = grid.float()
            maps = encoded.maps + resize_like(self.output(grid).contiguous(), encoded.maps)
            log_inverse, other_maps = maps[:, :1], maps[:, 1:]
            if self.planes:
                log_inverse = refine_with_planes(log_inverse, self.planes(grid).contiguous())
        if bins is not None:  # only the scale is matched: other mappings would bend planes
            non_sky = 1.001 - other_maps[:, :1].sigmoid()
            log_scale = (log_inverse * non_sky).mean((2, 3), True) / non_sky.mean((2, 3), True)
            log_inverse = log_inverse - log_scale - bins.mean(1)[:, None, None, None]
        return torch.cat([log_inverse, other_maps], 1)


def refine_with_planes(log_inverse: Tensor, cell_outputs: Tensor) -> Tensor:
    """Softly cluster the cells' tangent planes, and move `log_inverse` toward the fitted planes.

    `cell_outputs` holds the decoder's two slope corrections and its planarity logit.
    """
    rows, columns = (max(side // CELL_PX, 2) for side in log_inverse.shape[2:])
    coarse = functional.interpolate(log_inverse, (rows, columns), mode="bilinear")
    slope_corrections, logit = torch.split(resize_like(cell_outputs, coarse), [2, 1], 1)
    inverse_depth, planarity = coarse.exp(), torch.sigmoid(logit + 3)
    detached = inverse_depth.detach()
    padded = functional.pad(coarse.detach(), (1, 1, 1, 1), mode="replicate")
    gradients = (
        (padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]) * (columns / 2),
        (padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]) * (rows / 2),
    )
    slopes = torch.cat(gradients, 1).clamp(-MAX_SLOPE, MAX_SLOPE) + slope_corrections
    offset = 1 - (slopes * create_coordinate_grid(coarse)[:, :2]).sum(1, keepdim=True)
    tangents = inverse_depth * torch.cat([slopes, offset], 1)  # (B, 3, h, w): p, q and r

    def compute_affinity(planes: Tensor) -> Tensor:  # (B, K, 3, 1, 1) -> (B, K, h, w)
        planes = planes.detach()
        residual = evaluate_planes(planes, detached) / detached - 1
        p, q = (planes[:, :, i] / detached - slopes[:, i : i + 1] for i in (0, 1))
        return torch.div(planarity, (1 + (residual / INLIER_SCALE) ** 2 + p * p + q * q) ** 2)

    seeds = functional.interpolate(tangents, SEED_GRID, mode="bilinear")
    planes = seeds.flatten(2).mT[..., None, None]
    for _ in range(ITERATION_COUNT):
        planes = fit_planes(inverse_depth, compute_affinity(planes) / detached)
    weights = compute_affinity(planes)
    weights = (weights * weights.mean((2, 3), keepdim=True) / MIN_SUPPORT) ** 4  # a soft argmax
    weights = weights / (1 + weights.sum(1, keepdim=True))
    blended = resize_like((weights[:, :, None] * planes).sum(1), log_inverse)[:, None]
    # The correction vanishes for outliers, as at depth discontinuities and on low obstacles.
    total_weight, fine = resize_like(weights.sum(1, keepdim=True), log_inverse), log_inverse.exp()
    correction = evaluate_planes(blended, fine) / fine - total_weight
    residual = (correction / (total_weight + 1e-6)).detach().clamp(-1, 1)
    factor: Tensor = 1 + correction / (1 + (residual / CORRECTION_SCALE) ** 4)
    return log_inverse + factor.log()
