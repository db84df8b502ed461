"""Pinhole projection on strided grids. Pixel centers are at integer full-size coordinates."""

import torch
from torch import Tensor

MIN_DEPTH_RATIO = 0.05


def compute_rays(intrinsics: Tensor, height: int, width: int, stride: int) -> Tensor:
    """Return (B, 3, height, width) rays with z = 1, at the centers of `stride`-sized cells."""
    fx, fy, cx, cy = intrinsics[:, :, None, None].unbind(1)
    u = torch.arange(width, device=intrinsics.device) * stride + (stride - 1) / 2
    v = torch.arange(height, device=intrinsics.device)[:, None] * stride + (stride - 1) / 2
    x, y = torch.broadcast_tensors((u - cx) / fx, (v - cy) / fy)
    return torch.stack([x, y, torch.ones_like(x)], 1)


def project_rays(
    rays: Tensor,  # (B, 3, h, w)
    log_depth: Tensor,  # (B, D, h, w)
    target_from_reference: Tensor,  # (B, 4, 4)
    target_intrinsics: Tensor,  # (B, 4)
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the target's full-size u and v, and its depth divided by the reference's."""
    fx, fy, cx, cy = target_intrinsics[:, :, None, None, None].unbind(1)
    pose = target_from_reference[:, :3, :, None, None]  # (B, 3, 4, 1, 1)
    rotated = (pose[:, :, :3] * rays[:, None]).sum(2)  # not a matmul, which autocast would round
    x, y, z = (rotated[:, :, None] + pose[:, :, 3:] * torch.exp(-log_depth)[:, None]).unbind(1)
    divisor = z.clamp(min=MIN_DEPTH_RATIO)
    return fx * x / divisor + cx, fy * y / divisor + cy, z


def build_sampling_grid(u: Tensor, v: Tensor, height: int, width: int) -> Tensor:
    """Return `grid_sample` coordinates for pixels of a `height` x `width` image."""
    return torch.stack([(2 * u + 1) / width - 1, (2 * v + 1) / height - 1], -1).clamp(-2, 2)


def invert_pose(pose: Tensor) -> Tensor:
    """Return the inverses of (B, 4, 4) rigid transforms."""
    translation = -(pose[:, :3, :3] * pose[:, :3, 3:]).sum(1)
    upper = torch.cat([pose[:, :3, :3].transpose(1, 2), translation[:, :, None]], 2)
    return torch.cat([upper, pose[:, 3:]], 1)
