"""Refines a metric depth prior by a plane sweep against two views with known poses."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .projection import MIN_DEPTH_RATIO, build_sampling_grid, compute_rays, project_rays

SOURCE_COUNT = 2
# Depth hypotheses, as offsets in log depth from the current estimate.
COARSE_OFFSETS = (
    *(-1.4, -1.1, -0.85, -0.64, -0.47, -0.33, -0.22, -0.13),
    *(-0.06, 0.0, 0.06, 0.13, 0.22, 0.34, 0.5, 0.75),
)
NEAR_OFFSETS = -1.7, -2.05
FINE_OFFSETS = -0.16, -0.08, -0.03, 0.0, 0.03, 0.08, 0.16
# Matching has no effect below the first mean parallax, and its full effect above the second.
PARALLAX_GATE_PX = 0.5, 1.5


class Inputs(NamedTuple):
    """H and W are multiples of 32. A source with an identity pose is missing, and is ignored."""

    images: Tensor  # (B, 1 + S, 3, H, W) RGB in [0, 1], the reference first
    log_prior: Tensor  # (B, 1, H / 2, W / 2) log depth, finite
    intrinsics: Tensor  # (B, 1 + S, 4): fx, fy, cx, cy
    source_from_reference: Tensor  # (B, S, 4, 4), translation in the prior's unit
    memory: Tensor  # (B, 3, H / 2, W / 2) from `warp_memory`, or zeros


class Outputs(NamedTuple):
    log_depth: Tensor  # (B, 1, H / 2, W / 2)
    log_sigma: Tensor  # likewise; trained to bound 68% of the errors in log depth
    dynamic_logit: Tensor  # likewise; the pixel's object moves or has just appeared
    coarse_log_depth: Tensor  # (B, 1, H / 4, W / 4), for the training loss


class Sweep(NamedTuple):
    """Each tensor is (B, D, h, w), for one source."""

    correlation: Tensor
    visibility: Tensor
    u: Tensor
    v: Tensor


def make_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    # A 4x4 kernel keeps the output aligned with pixel centers at stride 2.
    conv = nn.Conv2d(in_channels, out_channels, 2 + stride, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels, momentum=0.02), nn.ReLU())


def upsample_bilinear(x: Tensor, factor: int = 2) -> Tensor:
    result: Tensor = functional.interpolate(x, scale_factor=factor, mode="bilinear")
    return result


def compress_range(x: Tensor) -> Tensor:
    """Return asinh(x), from operators that every inference runtime has."""
    return x.sign() * torch.log(x.abs() + (x * x + 1).sqrt())


class UNet(nn.Module):
    def __init__(self, in_channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        pairs, width = list(pairwise(widths)), widths[0]
        self.stem = nn.Sequential(
            nn.Conv2d(in_channels, width, 1), nn.ReLU(), make_conv(width, width)
        )
        self.down = nn.ModuleList(
            nn.Sequential(make_conv(a, b, 2), make_conv(b, b)) for a, b in pairs
        )
        self.reduce = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairs)
        self.up = nn.ModuleList(make_conv(a, a) for a, _ in pairs)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = [self.stem(x)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for level in reversed(range(len(skips))):
            upsampled = upsample_bilinear(self.reduce[level](x)).to(x.dtype)
            x = skips[level] + self.up[level](skips[level] + upsampled)
        return x


def concatenate_channels(tensors: list[Tensor]) -> Tensor:
    """Concatenate in the first tensor's dtype, which under autocast saves memory traffic."""
    return torch.cat([tensor.to(tensors[0].dtype) for tensor in tensors], 1)


def normalize_features(features: Tensor) -> Tensor:
    """Return (B, 1 + S, C, h, w) unit vectors from (B * (1 + S), C, h, w) features."""
    features = functional.normalize(features.float().contiguous(), dim=1, eps=1e-4)
    return features.reshape(-1, 1 + SOURCE_COUNT, *features.shape[1:])


def sweep_sources(features: Tensor, log_depths: Tensor, inputs: Inputs) -> list[Sweep]:
    """Correlate the reference's features with each source's at (B, D, h, w) `log_depths`."""
    batch_size, _, channel_count, height, width = features.shape
    image_height, image_width = inputs.images.shape[3:]
    rays = compute_rays(inputs.intrinsics[:, 0], height, width, image_width // width)
    reference, *sources = features.unbind(1)
    sweeps = []
    for index, source in enumerate(sources):
        pose = inputs.source_from_reference[:, index]
        u, v, ratio = project_rays(rays, log_depths, pose, inputs.intrinsics[:, 1 + index])
        grid = build_sampling_grid(u, v, image_height, image_width)
        is_present = pose[:, :3, 3].abs().sum(1)[:, None, None, None] > 0
        visibility = ((grid.abs().amax(-1) < 1) & (ratio > MIN_DEPTH_RATIO) & is_present).float()
        sampled = functional.grid_sample(source, grid.flatten(1, 2), align_corners=False)
        sampled = sampled.reshape(batch_size, channel_count, -1, height, width)
        sweeps.append(
            Sweep((sampled * reference[:, :, None]).sum(1) * 2 * visibility, visibility, u, v)
        )
    return sweeps


def compute_parallax(sweep: Sweep, offsets: tuple[float, ...]) -> Tensor:
    """Return the (B, 1, h, w) displacement in pixels per unit of log depth."""
    index = len(offsets) // 2
    du, dv = (x[:, index + 1] - x[:, index] for x in (sweep.u, sweep.v))
    step = offsets[index + 1] - offsets[index]
    return ((du * du + dv * dv).sqrt()[:, None] / step).clamp(max=500)


def describe_sweeps(sweeps: list[Sweep], offsets: tuple[float, ...]) -> list[Tensor]:
    """Return, per source, the correlations at `offsets`, the parallax and the visibility."""
    count, channels = len(offsets), []
    for sweep in sweeps:
        parallax = (1 + compute_parallax(sweep, offsets)).log() / 2
        visibility = sweep.visibility[:, :count].mean(1, keepdim=True)
        channels += [sweep.correlation[:, :count], parallax, visibility]
    return channels


def compute_parallax_gate(sweeps: list[Sweep]) -> Tensor:
    """Return (B, 1, 1, 1) weights in [0, 1], from the mean parallax of the better source."""
    index = COARSE_OFFSETS.index(0.0)
    maps = [compute_parallax(s, COARSE_OFFSETS) * s.visibility[:, index, None] for s in sweeps]
    parallax_px = torch.cat(maps, 1).mean((2, 3), keepdim=True).amax(1, keepdim=True)
    low, high = PARALLAX_GATE_PX
    return ((parallax_px - low) / (high - low)).clamp(0, 1)


def gather_neighbors(x: Tensor) -> Tensor:
    """Return the (B, 9, h, w) 3x3 neighborhoods of a (B, 1, h, w) map."""
    height, width = x.shape[2:]
    padded = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    shifted = [padded[:, :, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return torch.cat(shifted, 1)


def describe_depth(log_depth: Tensor) -> Tensor:
    """Return 10 channels that do not depend on the scene's scale."""
    centered = log_depth - log_depth.mean((2, 3), keepdim=True)
    return torch.cat([centered, encode_offset(gather_neighbors(log_depth) - log_depth)], 1)


def encode_offset(log_depth_offset: Tensor) -> Tensor:
    return compress_range(20 * log_depth_offset) / 2


def describe_memory(memory: Tensor, log_depth: Tensor) -> Tensor:
    """Return the memory's offset from `log_depth`, its sigma and its validity."""
    offset, validity = encode_offset(memory[:, :1] - log_depth), memory[:, 2:]
    return torch.cat([offset * validity, (memory[:, 1:2] + 3.5) * validity / 2, validity], 1)


def downsample_memory(memory: Tensor) -> Tensor:
    """Halve the size. Each cell keeps its nearest depth, so that thin structures remain."""
    means = functional.avg_pool2d(memory[:, 1:], 2)
    validity = (means[:, 1:] > 0).float()
    nearest = -functional.max_pool2d(-memory[:, :1] - 100 * (1 - memory[:, 2:]), 2)
    return torch.cat([nearest * validity, means[:, :1] / means[:, 1:].clamp(min=0.25), validity], 1)


class Refiner(nn.Module):
    """A coarse and a fine sweep at quarter size, then upsampling by a sweep at half size."""

    coarse_offsets: Tensor
    fine_offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        offsets = {"coarse_offsets": COARSE_OFFSETS + NEAR_OFFSETS, "fine_offsets": FINE_OFFSETS}
        for name, values in offsets.items():
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)
        self.matching = nn.Sequential(
            make_conv(1, 16, 2), make_conv(16, 24, 2), make_conv(24, 24), nn.Conv2d(24, 16, 1)
        )
        self.matching_half = nn.Conv2d(16, 8, 1)
        self.context_half, self.context = make_conv(3, 16, 2), make_conv(16, 24, 2)
        self.coarse = UNet(88, (48, 64, 96, 128))
        self.coarse_head = nn.Conv2d(48, len(COARSE_OFFSETS) + 1 + len(NEAR_OFFSETS) + 1, 1)
        self.fine = UNet(80, (40, 56))
        self.fine_head = nn.Conv2d(40, 1 + 4 * 12, 1)
        self.upsampling_head = nn.Sequential(make_conv(40, 16), nn.Conv2d(16, 9 + 5, 1))
        self.detail, self.detail_output = make_conv(16, 16), nn.Conv2d(16, 16, 1, bias=False)
        with torch.no_grad():
            self.detail_output.weight.zero_()
            self.coarse_head.weight.mul_(0.1)
            self.fine_head.weight.mul_(0.1)

    def forward(self, *tensors: Tensor) -> Outputs:
        """Refine the depth of `Inputs(*tensors)`."""
        inputs = Inputs(*tensors)
        gray = (inputs.images.mean(2) + 0.04).log().flatten(0, 1)[:, None]
        gray = gray - upsample_bilinear(functional.avg_pool2d(gray, 8), 8)
        hidden_half = self.matching[0](compress_range(10 * gray))
        features = normalize_features(
            self.matching[3](self.matching[2](self.matching[1](hidden_half)))
        )
        context_half = self.context_half(inputs.images[:, 0] * 4 - 2)
        prior, memory = functional.avg_pool2d(inputs.log_prior, 2), downsample_memory(inputs.memory)

        coarse, hidden, gate = self._estimate_coarse(inputs, features, context_half, prior, memory)

        estimate = coarse.detach()
        sweeps = sweep_sources(features, estimate + self.fine_offsets, inputs)
        channels = [hidden, describe_depth(estimate), 4 * (estimate - prior)]
        channels += [*describe_sweeps(sweeps, FINE_OFFSETS), describe_memory(memory, estimate)]
        hidden = self.fine(concatenate_channels(channels))
        residual, guide = self.fine_head(hidden).split([1, 4 * 12], 1)
        fine = coarse + 0.1 * residual.float()

        features = normalize_features(self.matching_half(hidden_half))
        context = [functional.pixel_shuffle(guide, 2), context_half]
        return Outputs(*self._upsample_depth(inputs, features, context, fine, prior, gate), coarse)

    def _estimate_coarse(
        self, inputs: Inputs, features: Tensor, context_half: Tensor, prior: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the quarter-size log depth, the hidden features and the parallax gate."""
        count, validity = len(COARSE_OFFSETS), memory[:, 2:]
        memory_hypothesis = prior + (memory[:, :1] - prior) * validity
        hypotheses = torch.cat([prior + self.coarse_offsets, memory_hypothesis], 1)
        sweeps = sweep_sources(features, hypotheses, inputs)
        memory_offsets = describe_memory(inputs.memory, inputs.log_prior)[:, :1]
        channels = [
            self.context(context_half),
            describe_depth(prior),
            compute_rays(inputs.intrinsics[:, 0], prior.shape[2], prior.shape[3], 4)[:, :2],
            *describe_sweeps(sweeps, COARSE_OFFSETS),
            *(sweep.correlation[:, count:] for sweep in sweeps),
            functional.pixel_unshuffle(memory_offsets, 2),
            describe_memory(memory, prior)[:, 1:],
            encode_offset(functional.pixel_unshuffle(inputs.log_prior, 2) - prior),
        ]
        hidden = self.coarse(concatenate_channels(channels))
        head = self.coarse_head(hidden).float()
        logits, residual, near_logits, memory_logit = head.split(
            [count, 1, len(NEAR_OFFSETS), 1], 1
        )
        logits = torch.cat([logits, near_logits], 1) - 8 * self.coarse_offsets.abs().clamp(max=1.5)
        weights = torch.cat([logits, memory_logit - 3 - 100 * (1 - validity)], 1).softmax(1)
        coarse = prior + (weights * (hypotheses - prior)).sum(1, keepdim=True) + 0.05 * residual
        return coarse, hidden, compute_parallax_gate(sweeps)

    def _upsample_depth(
        self,
        inputs: Inputs,
        features: Tensor,
        context: list[Tensor],
        fine: Tensor,
        prior: Tensor,
        gate: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the half-size log depth, log sigma and dynamic logit."""
        neighbors = functional.interpolate(gather_neighbors(fine), scale_factor=2)
        fixed = neighbors.detach()
        center = fixed[:, 4:5]
        extremes = torch.cat([fixed.amin(1, keepdim=True), fixed.amax(1, keepdim=True)], 1)
        sweeps = sweep_sources(features, torch.cat([center, extremes], 1), inputs)
        channels = [
            *context,
            *(sweep.correlation for sweep in sweeps),
            encode_offset(torch.cat([extremes, inputs.log_prior], 1) - center),
            describe_memory(inputs.memory, center),
        ]
        hidden = self.upsampling_head[0](concatenate_channels(channels))
        hidden = hidden + self.detail_output(self.detail(hidden))
        head = self.upsampling_head[1](hidden).float()
        logits, log_sigma, prior_logit, residual, memory_logit, dynamic_logit = head.split(
            [9, 1, 1, 1, 1, 1], 1
        )
        candidates = torch.cat([neighbors, inputs.log_prior + upsample_bilinear(fine - prior)], 1)
        weights = torch.cat([logits, prior_logit - 4], 1).softmax(1)
        refined = (weights * candidates).sum(1, keepdim=True) + 0.02 * residual
        # With a closed gate the result lies between the prior and the memory, for any weights.
        refined = inputs.log_prior + gate * (refined - inputs.log_prior)
        memory_weight = (memory_logit - 3).sigmoid() * inputs.memory[:, 2:]
        log_depth = refined + memory_weight * (inputs.memory[:, :1] - refined)
        return log_depth, log_sigma - 3, dynamic_logit - 3
