"""Supervised losses on (B, H, W) maps. Images have equal weight, however sparse their labels.

A head's `output` is (B, 4, H, W): log inverse depth, sky logit, ground logit and log error.
`depth_m` is the ground truth, and 0 where unknown.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.models.architectures.lite_head import NOMINAL_RELATIVE_ERROR
from dinodepth_ros.training.augmentation import IGNORE_LABEL

TRIANGLES_PER_IMAGE = 1500
MAX_CORNER_COSINE, MIN_RELATIVE_SIDE_LENGTH = 0.867, 0.05
COLLINEARITY_STRIDES = (3, 8, 20)  # in units of four input pixels
COLLINEARITY_TOLERANCE, COLLINEARITY_WEIGHT = 0.01, 10.0


def compute_aligned_residual(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """Return the residual after matching mean and mean absolute deviation (Ranftl et al., 2020).

    With a least-squares scale, an untrained head would minimize the gradient loss with noise.
    """
    predicted, target = (maps - _average_valid(maps, valid) for maps in (predicted, target))
    scaled = predicted * _average_valid(target.abs(), valid)
    return scaled / (_average_valid(predicted.abs(), valid) + 0.01) - target


def compute_gradient_loss(residual: Tensor, valid: Tensor) -> Tensor:
    """Multi-scale gradient matching (Li and Snavely, 2018)."""
    terms = []
    for stride in (1, 2, 4, 8):
        values, mask = residual[:, ::stride, ::stride], valid[:, ::stride, ::stride]
        terms.append(_average_valid(values.diff(dim=1).abs(), mask[:, 1:] & mask[:, :-1]))
        terms.append(_average_valid(values.diff(dim=2).abs(), mask[:, :, 1:] & mask[:, :, :-1]))
    return 2 * torch.stack(terms).mean()


def compute_scale_regularizer(output: Tensor) -> Tensor:
    """Keep the output in range when all other losses are scale-invariant."""
    return 0.01 * output[:, 0].mean((1, 2)).square().mean()


def compute_supervised_loss(output: Tensor, depth_m: Tensor, sky: Tensor, ground: Tensor) -> Tensor:
    """Sum the affine- and scale-invariant depth losses and the losses of the auxiliary maps."""
    valid = depth_m > 0
    log_error = output[:, 0] + depth_m.clamp(min=1e-3).log()
    target = valid / depth_m.clamp(min=1e-3)
    target = target / _average_valid(target, valid).clamp(min=1e-6)
    log_scale = _average_valid(output[:, 0], valid)
    predicted = (output[:, 0] - log_scale).clamp(max=8).exp()
    residual = compute_aligned_residual(predicted, target, valid)
    loss = _average_valid(residual.abs(), valid).mean() + 2 * compute_gradient_loss(residual, valid)
    # The scale-invariant term keeps the shift near zero, which is the prior of depth alignment,
    # and weights distant pixels more than inverse depth does.
    log_error = log_error - _average_valid(log_error, valid)
    log_loss = _average_valid(log_error.abs(), valid).mean() + compute_gradient_loss(
        log_error, valid
    )
    # Laplace negative log likelihood; detached, so that it does not attenuate the depth losses.
    error = log_error.detach().abs().clamp(max=1) / NOMINAL_RELATIVE_ERROR
    error_loss = _average_valid(error * (-output[:, 3]).exp() + output[:, 3], valid).mean()
    sky_loss = _compute_cross_entropy(output[:, 1], sky)
    class_loss = 0.5 * sky_loss + 0.15 * _compute_cross_entropy(output[:, 2], ground)
    return loss + log_loss + 0.04 * error_loss + class_loss + 0.01 * log_scale.square().mean()


def compute_metric_losses(
    output: Tensor, depth_m: Tensor, sky: Tensor, ground: Tensor
) -> dict[str, Tensor]:
    """Return the supervised loss, which is scale-invariant, and the log scale error."""
    centered = output[:, :1] - _average_valid(output[:, 0], depth_m > 0)[:, None]
    centered = torch.cat([centered, output[:, 1:]], 1)
    return {
        "labels": compute_supervised_loss(centered, depth_m, sky, ground),
        "scale": _compute_log_scale(output[:, 0], depth_m).abs().mean(),
    }


def align_depth_scale(log_inverse_depth: Tensor, depth_m: Tensor) -> Tensor:
    """Return the predicted depth at the scale of `depth_m`."""
    return (_compute_log_scale(log_inverse_depth, depth_m) - log_inverse_depth).clamp(max=8).exp()


def compute_point_loss(predicted_m: Tensor, true_m: Tensor) -> Tensor:
    """The L1 distance of two (B, H, W, 3) point clouds, over the mean depth. Z is 0 if unknown."""
    valid = true_m[..., 2] > 0
    distance_m = _average_valid((predicted_m - true_m).abs().sum(3), valid)
    return (distance_m / _average_valid(true_m[..., 2], valid).clamp(min=1e-3)).mean()


def compute_virtual_normal_loss(predicted_m: Tensor, true_m: Tensor, seed: int) -> Tensor:
    """Compare the normals of random large triangles in two point clouds (Yin et al., 2019)."""
    weights = (true_m[..., 2] > 0).flatten(1) + 1e-9
    generator = torch.Generator(weights.device).manual_seed(seed)
    indices = weights.multinomial(3 * TRIANGLES_PER_IMAGE, replacement=True, generator=generator)
    predicted, true = (
        cloud.flatten(1, 2).gather(1, indices[..., None].expand(-1, -1, 3)).unflatten(1, (-1, 3))
        for cloud in (predicted_m, true_m)
    )  # (B, triangles, corners, 3)
    predicted_sides, true_sides = predicted.roll(1, 2) - predicted, true.roll(1, 2) - true
    directions, z_m = functional.normalize(true_sides, dim=3), true[..., 2]
    valid = (directions * directions.roll(1, 2)).sum(3).abs() < MAX_CORNER_COSINE
    valid &= (true_sides.norm(dim=3) > MIN_RELATIVE_SIDE_LENGTH * z_m) & (z_m > 0)
    predicted_normals, true_normals = (
        functional.normalize(torch.linalg.cross(sides[:, :, 0], sides[:, :, 1]), dim=2, eps=1e-6)
        for sides in (predicted_sides, true_sides)
    )
    error = (predicted_normals - true_normals).abs().sum(2, keepdim=True)
    return _average_valid(error, valid.all(2, keepdim=True)).mean()


def compute_collinearity_loss(log_inverse_depth: Tensor, depth_m: Tensor) -> Tensor:
    """Penalize the second difference of inverse depth at pixel triples that are collinear in 3D.

    The prediction is aligned first. Otherwise compressing the depth range would reduce the loss,
    and overestimate the depth of near obstacles.
    """
    log_inverse_depth, depth_m = log_inverse_depth[:, ::2, ::2], depth_m[:, ::2, ::2]
    valid, terms = depth_m > 0, []
    true = 1 / depth_m.where(valid, 1)
    true = true / _average_valid(true, valid).clamp(min=1e-6)
    predicted = (log_inverse_depth - _average_valid(log_inverse_depth, valid)).clamp(max=8).exp()
    predicted = compute_aligned_residual(predicted, true, valid) + true
    for axis, stride in product((1, 2), COLLINEARITY_STRIDES):
        if (length := valid.shape[axis] - 2 * stride) > 0:
            (a, b, c), (true_a, true_b, true_c), masks = (
                [maps.narrow(axis, i * stride, length) for i in range(3)]
                for maps in (predicted, true, valid)
            )
            is_collinear = ((true_a + true_c) / (2 * true_b) - 1).abs() < COLLINEARITY_TOLERANCE
            is_collinear &= masks[0] & masks[1] & masks[2]
            terms.append(_average_valid(((a + c) / 2 - b).abs() / true_b, is_collinear))
    return COLLINEARITY_WEIGHT * torch.stack(terms).mean()


def _average_valid(values: Tensor, valid: Tensor) -> Tensor:  # -> (B, 1, 1)
    return (values * valid).sum((1, 2), keepdim=True) / valid.sum((1, 2), keepdim=True).clamp(min=1)


def _compute_log_scale(log_inverse_depth: Tensor, depth_m: Tensor) -> Tensor:  # -> (B, 1, 1)
    return _average_valid(log_inverse_depth + depth_m.clamp(min=1e-3).log(), depth_m > 0)


def _compute_cross_entropy(logit: Tensor, label: Tensor) -> Tensor:
    target = (label == 1).float()
    loss = functional.binary_cross_entropy_with_logits(logit, target, reduction="none")
    return _average_valid(loss, label != IGNORE_LABEL).mean()
