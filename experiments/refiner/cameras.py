"""Random camera paths, with the calibration and pose errors of a visual odometry.

The first source of a frame is one time unit older than the frame.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from . import layout
from .props import sample_log_uniform
from .vectors import Array


class CameraPath(NamedTuple):
    cameras: Array  # (FRAME_COUNT, VIEW_COUNT, CAMERA_SIZE), exact
    intrinsics: Array  # (FRAME_COUNT, VIEW_COUNT, 4): fx, fy, cx, cy, as calibrated
    source_from_reference: Array  # (FRAME_COUNT, VIEW_COUNT - 1, 4, 4), as estimated
    current_from_previous: Array  # (FRAME_COUNT, 4, 4), as estimated
    velocity: Array  # (3,)


def convert_rotation_vectors(vectors: Array) -> Array:
    """Return the (..., 3, 3) matrices of (..., 3) rotation vectors."""
    matrices: Array = Rotation.from_rotvec(vectors.reshape(-1, 3)).as_matrix()
    return matrices.reshape(*vectors.shape, 3)


def build_poses(rotations: Array, translations: Array) -> Array:
    poses = np.zeros((*translations.shape[:-1], 4, 4))
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotations, translations, 1
    return poses


def sample_orientation(rng: Generator, is_handheld: bool) -> Array:
    """Return world_from_camera's rotation at time 0."""
    pitch = -rng.uniform(0, 0.8) if is_handheld else rng.normal(-0.04, 0.08)
    if rng.random() < 0.25:
        pitch = rng.uniform(0.1, 0.9) if rng.random() < 0.25 else -rng.uniform(0.1, 0.55)
    angles = [pitch, rng.normal(0, 0.15 if is_handheld else 0.02), rng.normal(0, 0.12)]
    matrix: Array = Rotation.from_euler("xzy", angles).as_matrix()
    return matrix


def sample_velocity(rng: Generator, median_depth_m: float, is_handheld: bool) -> Array:
    direction = np.array([rng.normal(0, 0.08), rng.normal(0, 0.01), 1])
    if is_handheld:
        direction = rng.normal(0, 1, 3)
    elif rng.random() < 0.2:
        direction = rng.normal(0, 1, 3) * [1, 0, 1]
    speed = median_depth_m * sample_log_uniform(rng, 0.01, 0.12) * (rng.random() > 0.05)
    velocity: Array = direction / np.linalg.norm(direction) * speed
    return velocity


def compute_ray_matrices(rng: Generator, intrinsics: Array, height: int) -> Array:
    """Return (..., 3, 3) inverse camera matrices, with rolling-shutter residue in the sources."""
    fx, fy, cx, cy = np.moveaxis(intrinsics, -1, 0)
    inverse = np.zeros((*fx.shape, 3, 3))
    inverse[..., 0, 0], inverse[..., 0, 2] = 1 / fx, -cx / fx
    inverse[..., 1, 1], inverse[..., 1, 2], inverse[..., 2, 2] = 1 / fy, -cy / fy, 1
    # A rotation during readout displaces each row in proportion to its distance from the middle.
    residue_px = sample_log_uniform(rng, 0.2, 2.0) * (rng.random() < 0.4)
    slope = rng.normal(0, residue_px / (height / 2), (*fx.shape, 2))
    slope[:, 0] = 0
    shear = np.tile(np.eye(3), (*fx.shape, 1, 1))
    shear[..., :2, 1] += slope
    shear[..., :2, 2] -= slope * height / 2
    return inverse @ shear


def sample_camera_path(
    rng: Generator,
    image_size: tuple[int, int],
    *,
    camera_height_m: float,
    median_depth_m: float,
    is_handheld: bool,
) -> CameraPath:
    """Return FRAME_COUNT frames of (height, width) `image_size`, each with its two sources."""
    height, width = image_size
    shape = layout.FRAME_COUNT, layout.VIEW_COUNT
    ages = np.array([0, 1, rng.uniform(1.5, 3)]) * rng.uniform(0.85, 1.15, shape)
    times = np.arange(shape[0])[:, None] * sample_log_uniform(rng, 0.12, 0.9) - ages
    has_rig = rng.random() < 0.06  # the second source is a simultaneous, overlapping camera
    if has_rig:
        times[:, 2] = times[:, 0]

    velocity = sample_velocity(rng, median_depth_m, is_handheld)
    jitter_m = np.linalg.norm(velocity) * (0.15 if is_handheld else 0.01)
    positions = times[..., None] * velocity + rng.normal(0, jitter_m, (*shape, 3))
    positions[..., 1] -= camera_height_m
    yaw_rate = 0.08 if rng.random() < 0.2 else 0.02
    rate = rng.normal(0, [0.035, 0.035, 0.02] if is_handheld else [0.004, yaw_rate, 0.003])
    rotation_vectors = times[..., None] * rate + rng.normal(0, 0.002, (*shape, 3))

    # The image is a crop of a larger one, unless the lens is wide.
    focal_px = sample_log_uniform(rng, 0.55, 1.95) * width
    center = rng.uniform([0.1, 0.25], [0.9, 0.65])
    if rng.random() < 0.15:
        focal_px, center = rng.uniform(0.28, 0.55) * width, rng.uniform(0.4, 0.6, 2)
    intrinsics = np.tile([focal_px, focal_px, *(center * [width, height])], (*shape, 1))
    if has_rig:
        rotation_vectors[:, 2, 1] += rng.uniform(-0.6, 0.6) * min(width / focal_px, 1.5)
        positions[:, 2] += rng.normal(0, [0.06, 0.004, 0.03]) * median_depth_m
        intrinsics[:, 2, :2] *= rng.uniform(0.8, 1.25)
    rotations = sample_orientation(rng, is_handheld) @ convert_rotation_vectors(rotation_vectors)

    cameras = np.zeros((*shape, layout.CAMERA_SIZE))
    ray_matrices = rotations @ compute_ray_matrices(rng, intrinsics, height)
    light = rng.normal([0, -1, 0], 1)
    cameras[..., layout.RAY_MATRIX : layout.RAY_MATRIX + 9] = ray_matrices.reshape(*shape, 9)
    cameras[..., layout.POSITION : layout.POSITION + 3] = positions
    cameras[..., layout.FOCAL], cameras[..., layout.TIME] = focal_px, times
    cameras[..., layout.LIGHT : layout.LIGHT + 3] = light / np.linalg.norm(light)
    cameras[..., layout.SKY_COLOR : layout.SKY_COLOR + 3] = rng.uniform(0.3, 2) * np.exp(
        rng.normal([-0.2, -0.1, 0.1], 0.1)
    )

    # Slot 0 holds previous_from_current, and the other slots source_from_reference.
    world_from_view = build_poses(rotations, positions)
    world_from_other = world_from_view.copy()
    world_from_other[1:, 0] = world_from_view[:-1, 0]
    poses = np.linalg.inv(world_from_other) @ world_from_view[:, :1]
    noise_px = sample_log_uniform(rng, 0.08, 1.5) * (3 if rng.random() < 0.05 else 1)
    noise_rad = noise_px / focal_px * np.array([0.4, 1, 1])[:, None]
    poses[..., :3, 3] *= 1 + rng.normal(0, min(0.015 * noise_px, 0.03), (*shape, 1))
    poses = poses @ build_poses(
        convert_rotation_vectors(rng.normal(0, noise_rad, (*shape, 3))),
        rng.normal(0, 0.4 * noise_rad * median_depth_m, (*shape, 3)),
    )
    is_missing = (rng.random((shape[0], 2)) < 0.06) | (rng.random((shape[0], 1)) < 0.05)
    poses[:, 1:][is_missing] = np.eye(4)
    return CameraPath(cameras, intrinsics, poses[:, 1:], np.linalg.inv(poses[:, 0]), velocity)
