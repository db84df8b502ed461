"""View synthesis losses: neighboring images are warped onto the target by depth and pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.two_view.posed_image import PosedImage, downsample_to_grid

OUT_OF_VIEW_ERROR = 10.0  # exceeds any photometric error


@dataclass(frozen=True)
class MultiViewBatch:
    """B target images with S source images each. Image coordinates are normalized to [-1, 1]."""

    target: Tensor  # (B, 3, H, W) in [0, 1]
    sources: Tensor  # (B, S, 3, H, W)
    source_from_target: Tensor  # (B, S, 4, 4) in meters
    intrinsics: Tensor  # (B, 1 + S, 3, 3)
    valid_mask: Tensor  # (B, 1, H/2, W/2)

    @classmethod
    def from_samples(
        cls, samples: Sequence[SequenceSample], device: torch.device
    ) -> "MultiViewBatch":
        groups = group_views(samples)
        images = to_tensor([[view.rgb for view in views] for views in groups], device)
        images = images.permute(0, 1, 4, 2, 3).contiguous() / 255
        poses = [list(map(target.compute_relative_pose, sources)) for target, *sources in groups]
        intrinsics = [list(map(_normalize_intrinsics, views)) for views in groups]
        size_px = images.shape[-1] // 2, images.shape[-2] // 2
        masks = [downsample_to_grid(views[0].valid_mask, size_px)[None] > 0.99 for views in groups]
        tensors = (to_tensor(values, device) for values in (poses, intrinsics, masks))
        return cls(images[:, 0], images[:, 1:], *tensors)

    def transform_to_sources(self, inverse_depth: Tensor, poses: Tensor) -> Tensor:
        """Map (B, h, w) to (B, S, h, w, 3) points in the source frames, over the target's Z."""
        device = inverse_depth.device
        y, x = ((torch.arange(n, device=device) + 0.5) * 2 / n - 1 for n in inverse_depth.shape[1:])
        coordinates = torch.stack(torch.broadcast_tensors(x, y[:, None], torch.ones_like(x)), -1)
        rays = coordinates @ self.intrinsics[:, :1].inverse().mT
        rotated = rays[:, None] @ poses[:, :, None, :3, :3].mT
        return rotated + inverse_depth[:, None, ..., None] * poses[:, :, None, None, :3, 3]

    def project_points(self, points: Tensor) -> Tensor:  # (B, S, h, w, 3) -> (B, S, h, w, 2)
        homogeneous = points @ self.intrinsics[:, 1:, None].mT
        return homogeneous[..., :2] / homogeneous[..., 2:].clamp(min=0.05)

    def compute_warp(self, log_inverse_depth: Tensor) -> Tensor:
        """Return each target pixel's coordinates in the sources, by `source_from_target`."""
        points = self.transform_to_sources(log_inverse_depth.exp(), self.source_from_target)
        return self.project_points(points)


def group_views(samples: Sequence[SequenceSample]) -> list[list[PosedImage]]:
    """Return each target followed by its neighbors, padded to equal length by repetition."""
    count = max(len(sample.neighbors) for sample in samples)
    return [[sample.target_image, *(2 * sample.neighbors)[:count]] for sample in samples]


def to_tensor(values: ArrayLike, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values)).to(device).float()


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:  # (B, C, h, w)
    if maps.shape[-2:] == tuple(size):
        return maps
    return functional.interpolate(maps, tuple(size), mode="bilinear")


def sample_maps(maps: Tensor, coordinates: Tensor) -> Tensor:  # (B, C, H, W), (B, h, w, 2)
    return functional.grid_sample(maps, coordinates, padding_mode="border", align_corners=False)


def compute_reprojection_loss(
    views: MultiViewBatch,
    warp: Tensor,
    downsample_factors: Sequence[int],
    *,
    auto_mask: bool = True,
    weight: Tensor | None = None,
) -> Tensor:
    """Multi-scale minimum reprojection loss with auto-masking (Godard et al., 2019).

    `warp` is (B, S, h, w, 2), and `weight` is (B, 1, h, w).
    """
    total, shape, mask = warp.new_zeros(()), warp.shape[:2], views.valid_mask
    weight = mask if weight is None else mask * resize_maps(weight, mask.shape[2:])
    for factor in downsample_factors:
        size = views.target.shape[2] // factor, views.target.shape[3] // factor
        target = functional.adaptive_avg_pool2d(views.target, size)
        sources = functional.adaptive_avg_pool2d(views.sources.flatten(0, 1), size)
        grid = resize_maps(warp.flatten(0, 1).permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)
        error = _compute_photometric_error(target, sample_maps(sources, grid).unflatten(0, shape))
        is_outside = (grid.abs().amax(-1) > 1).unflatten(0, shape)
        error = error.masked_fill(is_outside, OUT_OF_VIEW_ERROR).amin(1)
        pixel_weight = resize_maps(weight, size)[:, 0] * (error < OUT_OF_VIEW_ERROR)
        if auto_mask:
            identity_error = _compute_photometric_error(target, sources.unflatten(0, shape))
            error = torch.minimum(error, identity_error.amin(1))
        total = total + (error * pixel_weight).sum() / pixel_weight.sum().detach().clamp(min=1)
    return total / len(downsample_factors)


def compute_smoothness_loss(maps: Tensor, image: Tensor) -> Tensor:
    """Edge-aware smoothness of (B, C, h, w) `maps` (Godard et al., 2017)."""
    image = functional.adaptive_avg_pool2d(image, (maps.shape[2], maps.shape[3]))
    gradients = (
        maps.diff(dim=axis).abs() * (-10 * image.diff(dim=axis).abs().mean(1, keepdim=True)).exp()
        for axis in (2, 3)
    )
    return torch.stack([gradient.mean() for gradient in gradients]).sum()


def _compute_photometric_error(target: Tensor, sources: Tensor) -> Tensor:
    """0.85 (1 - SSIM) / 2 on gray, plus 0.15 L1 on color: (B, S, 3, h, w) -> (B, S, h, w)."""
    x, y = target.mean(1, keepdim=True), sources.mean(2)
    mean_x, mean_y = _apply_box_filter(x), _apply_box_filter(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance = _apply_box_filter(x * y) - product
    variances = _apply_box_filter(x**2 + y**2) - squares
    ssim = (2 * product + 0.01**2) * (2 * covariance + 0.03**2)
    ssim = ssim / ((squares + 0.01**2) * (variances + 0.03**2))
    return 0.425 * (1 - ssim) + 0.15 * (sources - target[:, None]).abs().mean(2)


def _apply_box_filter(maps: Tensor) -> Tensor:  # 3x3; slicing is faster than avg_pool2d
    padded = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def _normalize_intrinsics(image: PosedImage) -> Array:
    matrix = image.camera_model.resize_to((2, 2)).matrix
    return np.asarray(matrix - np.outer((0.5, 0.5, 0), (0, 0, 1)))
