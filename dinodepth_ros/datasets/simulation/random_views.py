"""Rendered training images from random cameras, with dense depth, sky and the ground plane."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import cv2
import numpy as np

from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.datasets.simulation.renderer import render_scene
from dinodepth_ros.datasets.simulation.scenes import generate_room, generate_street
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy

IMAGES_PER_SCENE = 4
SIZE_PX, CENTER_PX = (576, 416), (287.5, 207.5)


def render_random_views(seed: int) -> Iterator[tuple[Array, Array, CameraModel, Array]]:
    """Yield (RGB, depth in meters, camera model, ground plane) for views of one random scene."""
    rng = np.random.default_rng([1, seed])  # disjoint from SimulatedDrive's seeds
    is_outdoor = rng.random() < 0.35
    length_m, width_m = rng.uniform((4, 2.5), (float(rng.choice([8, 25])), 9))
    if is_outdoor:
        scene = generate_street(rng, float(rng.choice([0, 0.4, 0.8])))
    else:
        scene = generate_room(rng, length_m, width_m, lane_m=0)
    if rng.random() < (0.1 if is_outdoor else 0.35):
        scene = replace(scene, ground_reflectance=rng.uniform(0.2, 0.9))
    view_count = 0
    while view_count < IMAGES_PER_SCENE:
        is_low = rng.random() < (0.2 if is_outdoor else 0.5)
        height_m = rng.uniform(0.1, 0.6) if is_low else rng.uniform(0.8, 2)
        pitch = rng.normal(0.03, 0.1)
        if is_outdoor:
            x_m, y_m = rng.uniform(0, 40), rng.uniform(-1.8, 1.8)
            yaw = rng.normal(0, rng.choice([0.2, 0.2, 1.2]))
        else:
            x_m, y_m = rng.uniform(0.1, 0.9) * length_m, rng.uniform(-0.2, 0.2) * width_m
            yaw = rng.uniform(-np.pi, np.pi)
            pitch += (height_m > 0.8) * rng.uniform(0, 0.8)
        focal_px = 210 * np.exp(rng.uniform(0, 1.2))
        camera = CameraModel(SIZE_PX, (focal_px, focal_px), CENTER_PX)
        roll = rng.normal(0, 0.05)
        pose = from_xyz_rpy([x_m, y_m, height_m, roll, pitch, yaw]) @ BODY_FROM_OPTICAL
        rgb, depth_m = render_scene(scene, camera, pose)
        ground_plane = -pose[2, :3] / height_m
        clearance_m = (1.2 if is_outdoor else 0.2) * min(height_m, 1)
        if np.quantile(np.minimum(depth_m, 100), 0.1) > clearance_m:  # else occluded
            view_count += 1
            yield cv2.GaussianBlur(rgb, (3, 3), 0.6), depth_m, camera, ground_plane


def render_labeled_images(image_count: int, first_seed: int) -> Iterator[LabeledImage]:
    views = (view for seed in count(first_seed) for view in render_random_views(seed))
    return (LabeledImage(*view) for view in islice(views, image_count))
