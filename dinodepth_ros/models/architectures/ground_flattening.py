"""Removes low-amplitude noise from the predicted ground with a robust plane fit. It has no weights.

A relative change of 1% in a ground pixel's depth changes its height by 1% of the camera height, so
the relative depths below are also fractions of that height.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.models.architectures.layers import evaluate_planes, fit_planes

MAX_RELATIVE_CORRECTION = 0.015
_MAX_RESIDUAL = 0.045  # pixels farther from the plane are unchanged
# A small obstacle lowers the ground probability only slightly. So the correction ramps up between
# these probabilities, and its mask is eroded by _EROSION_PX.
_MIN_PROBABILITY, _FULL_PROBABILITY, _EROSION_PX = 0.85, 0.95, 2
_CAUCHY_SCALE, _ITERATION_COUNT = 0.02, 3


def flatten_ground(inverse_depth: Tensor, probability: Tensor) -> Tensor:
    """Move probable ground toward one plane, fitted by IRLS. Both maps are (B, 1, h, w)."""
    mask = ((probability - _MIN_PROBABILITY) / (_FULL_PROBABILITY - _MIN_PROBABILITY)).clamp(0, 1)
    mask = -functional.max_pool2d(-mask, 2 * _EROSION_PX + 1, 1, _EROSION_PX)
    residual = torch.zeros(1, device=mask.device)
    for _ in range(_ITERATION_COUNT):
        weight = mask / inverse_depth / (1 + (residual / _CAUCHY_SCALE) ** 2)
        residual = evaluate_planes(fit_planes(inverse_depth, weight), mask) / inverse_depth - 1
    slope = MAX_RELATIVE_CORRECTION / (_MAX_RESIDUAL - MAX_RELATIVE_CORRECTION)
    limit = ((_MAX_RESIDUAL - residual.abs()) * slope).clamp(min=0)
    return inverse_depth * (1 + mask * torch.maximum(torch.minimum(residual, limit), -limit))
