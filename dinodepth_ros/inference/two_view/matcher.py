"""Refines depth with a cost volume over an earlier image (after Watson et al., 2021).

The hypotheses are multiples of the input depth, not fixed depths, so few are needed.
"""

from typing import Any

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size, remap_bilinear
from dinodepth_ros.inference.two_view.network import DilatedConvNet
from dinodepth_ros.inference.two_view.optical_flow import CELL_PX, compute_flow_magnitude
from dinodepth_ros.inference.two_view.posed_image import (
    PosedImage,
    apply_high_pass,
    compute_grid_size,
    downsample_to_grid,
    is_in_image,
    reproject_static_pixels,
)

# The first hypothesis matches objects that move with the camera.
LOG_INVERSE_DEPTH_OFFSETS = np.array(
    [-3, -0.8, -0.5, -0.3, -0.16, -0.07, 0, 0.07, 0.16, 0.3, 0.5, 0.8], np.float32
)
HYPOTHESIS_COUNT = len(LOG_INVERSE_DEPTH_OFFSETS)
INPUT_CHANNELS, OUTPUT_CHANNELS = HYPOTHESIS_COUNT + 4, HYPOTHESIS_COUNT + 1
MAX_LOG_DEPTH_INCREASE = 0.25  # a lead vehicle matches too far away, which risks a collision
_NOISE_GRAY_LEVELS = 1.0


def build_cost_volume(image: PosedImage, reference: PosedImage, inverse_depth: Array) -> Array:
    """Return (h, w, INPUT_CHANNELS): each hypothesis's relative cost, then confidence features."""
    grid_size = compute_grid_size(image, CELL_PX)
    pose, factors = image.compute_relative_pose(reference), np.exp(LOG_INVERSE_DEPTH_OFFSETS)
    tables = reproject_static_pixels(image.camera_model, inverse_depth, pose, factors)
    target, source = apply_high_pass(image), apply_high_pass(reference)
    errors = (cv2.absdiff(remap_bilinear(source, table), target) for table in tables)
    costs = cv2.blur(np.dstack([downsample_to_grid(error, grid_size) for error in errors]), (3, 3))
    mean = costs.mean(axis=2, keepdims=True) + _NOISE_GRAY_LEVELS
    prior_px = tables[HYPOTHESIS_COUNT // 2]
    parallax_px = compute_flow_magnitude(downsample_to_grid(prior_px - tables[0], grid_size))
    in_image = downsample_to_grid(is_in_image(prior_px), grid_size)
    log_inverse_depth = np.log(downsample_to_grid(inverse_depth, grid_size))
    edges = cv2.morphologyEx(log_inverse_depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    volume = 3 * ((costs + _NOISE_GRAY_LEVELS) / mean - 1) * in_image[..., None]
    return np.dstack([volume, np.log(mean), np.log1p(parallax_px), in_image, edges])


def compute_log_correction(xp: Any, features: Any, outputs: Any) -> Any:
    """Return the soft-argmin offset of log inverse depth. `xp` is numpy or torch, channels last."""
    logits = outputs[..., :HYPOTHESIS_COUNT] - 3 * features[..., :HYPOTHESIS_COUNT]
    weights = xp.exp(logits.clip(-20, 20))
    offsets = LOG_INVERSE_DEPTH_OFFSETS.clip(-MAX_LOG_DEPTH_INCREASE)
    offsets[0] = 0
    if xp is not np:
        offsets = xp.asarray(offsets, device=weights.device)
    in_image = features[..., HYPOTHESIS_COUNT + 2]
    confidence = (1 + xp.tanh(outputs[..., HYPOTHESIS_COUNT] - 0.5)) / 2 * in_image
    return confidence * (weights * offsets).sum(-1) / weights.sum(-1)


def refine_inverse_depth(
    network: DilatedConvNet, image: PosedImage, reference: PosedImage, inverse_depth: Array
) -> Array:
    """`inverse_depth` is in 1/m. Both images have the depth network's input size."""
    features = build_cost_volume(image, reference, inverse_depth)
    correction = compute_log_correction(np, features, network(features))
    return np.asarray(inverse_depth * np.exp(cv2.resize(correction, get_image_size(inverse_depth))))
