"""Optical flow and scene flow: a reduced form of DRAFT (Guizilini et al., 2022).

A small network blends the classical flow with the rigid flow from depth and ego-motion, adds a
residual, and segments dynamic objects.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size, make_pixel_grid, remap_bilinear
from dinodepth_ros.inference.two_view.network import DilatedConvNet
from dinodepth_ros.inference.two_view.posed_image import (
    PosedImage,
    apply_high_pass,
    compute_grid_size,
    downsample_to_grid,
    is_in_image,
    reproject_static_pixels,
    unproject_to_unit_depth,
)

INPUT_CHANNELS, OUTPUT_CHANNELS = 12, 5
CELL_PX = 4


@dataclass(frozen=True)
class ClassicalFlow:
    flow_px: Array  # (H, W, 2) to the reference image
    forward_backward_error_px: Array  # (H, W)
    photometric_error: Array  # (H, W) in gray levels
    in_image: Array


@dataclass(frozen=True)
class FlowInputs:
    """Arrays or tensors on the cell grid, channels last. Each point is divided by its own depth."""

    features: Any
    classical_coordinates: Any  # (h, w, 2) the classical flow's endpoint, normalized to Z = 1
    static_points: Any  # (h, w, 3) in the reference camera's frame, assuming a static scene
    z_ratio: Any  # (h, w, 1) reference depth over depth, from the classical flow's divergence
    pixel_size: Any  # (1, 1, 2) at Z = 1
    dynamic_mask: Any  # (h, w, 1) 1 where reliable flow is inconsistent with a static point


def compute_classical_flow(image: PosedImage, reference: PosedImage) -> ClassicalFlow:
    """Dense inverse search (Kroeger et al., 2016), with a forward-backward check."""
    search = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)  # type: ignore[attr-defined]
    first, second = image.gray, reference.gray
    flow_px, backward_px = search.calc(first, second, None), search.calc(second, first, None)
    endpoints_px = make_pixel_grid(image.camera_model.size_px) + flow_px
    error_px = compute_flow_magnitude(flow_px + remap_bilinear(backward_px, endpoints_px))
    warped = remap_bilinear(apply_high_pass(reference), endpoints_px)
    photometric_error = np.abs(warped - apply_high_pass(image))
    return ClassicalFlow(flow_px, error_px, photometric_error, is_in_image(endpoints_px))


def compute_flow_magnitude(flow: Array) -> Array:
    return np.asarray(np.hypot(flow[..., 0], flow[..., 1]))


def compute_flow_inputs(
    image: PosedImage,
    reference: PosedImage,
    flow: ClassicalFlow,
    inverse_depth: Array,
    reference_from_camera: Pose,
) -> FlowInputs:
    camera, grid_size = image.camera_model, compute_grid_size(image, CELL_PX)
    downsample = partial(downsample_to_grid, grid_size=grid_size)
    rigid_px, infinity_px = reproject_static_pixels(
        camera, inverse_depth, reference_from_camera, (1, 0)
    )
    target = apply_high_pass(image)
    rigid_error = np.abs(remap_bilinear(apply_high_pass(reference), rigid_px) - target)
    endpoints_px = downsample(make_pixel_grid(camera.size_px) + flow.flow_px)
    parallax, residual = downsample(rigid_px - infinity_px), endpoints_px - downsample(rigid_px)
    parallax_px = compute_flow_magnitude(parallax) + 1e-3
    # The residual's components, relative to the epipolar line.
    parallel_px = (residual * parallax).sum(axis=2) / parallax_px
    normal_px = np.sqrt(np.maximum(compute_flow_magnitude(residual) ** 2 - parallel_px**2, 0))
    maps = flow.photometric_error, rigid_error, np.abs(target), flow.forward_backward_error_px
    smoothed = [cv2.blur(downsample(values), (3, 3)) for values in maps]
    magnitudes = [np.log1p(x) for x in (*smoothed, parallax_px, normal_px)]
    ratios = [np.arcsinh(3 * x / (parallax_px + 1)) for x in (parallel_px, normal_px)]
    masks = downsample(flow.in_image), downsample(is_in_image(rigid_px))
    features = np.dstack([*magnitudes, *ratios, *masks, np.arcsinh(residual)])

    flow_error, rigid_error, texture, forward_backward_px = smoothed
    is_reliable = (forward_backward_px < 1) & (masks[0] > 0.5)
    is_reliable &= (flow_error < 0.8 * rigid_error) & (flow_error < 0.6 * texture)
    is_outlier = (parallel_px < -0.45 * parallax_px - 0.15) | (parallel_px > parallax_px + 1)
    is_outlier |= normal_px > 0.25 * parallax_px + 1
    # The padding keeps the closing from extending a region to the border.
    dynamic = np.pad(cv2.medianBlur((is_reliable & is_outlier).astype(np.uint8), 3), 4)
    dynamic = cv2.morphologyEx(dynamic, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))[4:-4, 4:-4]

    grid_camera = camera.resize_to(grid_size)
    rays = unproject_to_unit_depth(grid_camera, make_pixel_grid(grid_size))
    static_points = rays @ reference_from_camera[:3, :3].T
    static_points += downsample(inverse_depth)[..., None] * reference_from_camera[:3, 3]
    classical = unproject_to_unit_depth(camera, endpoints_px)[..., :2]
    dx, dy = (np.gradient(classical[..., i], axis=1 - i) * grid_camera.focal_px[i] for i in (0, 1))
    z_ratio = 1 / cv2.medianBlur(((dx + dy) / 2).astype(np.float32), 5).clip(0.5, 2)
    pixel_size = 1 / np.array([[camera.focal_px]])
    fields = features, classical, static_points, z_ratio[..., None], pixel_size, dynamic[..., None]
    return FlowInputs(*(field.astype(np.float32) for field in fields))


def decode_flow_outputs(xp: Any, inputs: FlowInputs, outputs: Any) -> tuple[Any, Any, Any]:
    """Return each cell's endpoint at Z = 1, its dynamic probability, and its motion over its depth.

    `xp` is numpy or torch. Zero `outputs` favor the flow with the lower photometric error.
    """
    rigid = inputs.static_points[..., :2] / inputs.static_points[..., 2:].clip(0.1)
    error_difference = inputs.features[..., 1:2] - inputs.features[..., :1]
    weight = (1 + xp.tanh(outputs[..., :1] + 3 * error_difference)) / 2
    endpoints = rigid + weight * (inputs.classical_coordinates - rigid)
    endpoints = endpoints + outputs[..., 1:3] * inputs.pixel_size
    z_ratio = 1 + (inputs.z_ratio - 1) * (1 + 0.3 * xp.tanh(outputs[..., 3:4]))
    motion = xp.concatenate([endpoints * z_ratio, z_ratio], -1) - inputs.static_points
    logit_offset = 2 * xp.tanh(outputs[..., 4:] / 2)  # bounded: it cannot clear `dynamic_mask`
    return endpoints, (1 + xp.tanh(4 * inputs.dynamic_mask - 1.5 + logit_offset)) / 2, motion


def estimate_flow_fields(
    network: DilatedConvNet, inputs: FlowInputs, inverse_depth: Array, pinhole: CameraModel
) -> tuple[Array, Array]:
    """Return the optical flow in `pinhole`'s pixels and the scene flow in meters, on its grid.

    The scene flow excludes ego-motion, and is in the reference camera's axes.
    """
    endpoints, probability, motion = decode_flow_outputs(np, inputs, network(inputs.features))
    grid_size, size_px = get_image_size(endpoints), pinhole.size_px
    rays = unproject_to_unit_depth(pinhole.resize_to(grid_size), make_pixel_grid(grid_size))
    flow_px = cv2.resize((endpoints - rays[..., :2]) * np.array(pinhole.focal_px, "f4"), size_px)
    flow_m = (probability > 0.5) * motion / downsample_to_grid(inverse_depth, grid_size)[..., None]
    return flow_px, cv2.resize(flow_m, size_px, interpolation=cv2.INTER_NEAREST)
