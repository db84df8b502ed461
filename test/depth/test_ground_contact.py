"""The ground contact bound, on rendered frames whose depth is distorted as the network's is."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.pipeline_harness import create_box

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.datasets.simulation.renderer import render_scene
from dinodepth_ros.depth.fusion import MetricDepth, RelativeDepth
from dinodepth_ros.depth.ground_contact import compute_contact_bound
from dinodepth_ros.depth.parameters import ALIGNMENT
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.models.spec import INVALID_DEPTH_SENTINEL

DRIVE = SimulatedDrive(size_px=(188, 140))


def create_solid(x_m, size_m, z_m=0.0):
    return create_box(from_xyz_rpy([x_m + size_m[0] / 2, 0, z_m, 0, 0, 0]), size_m)


class ContactScene:
    """Objects before a wall 12 m away. The network's depth is exact until a test changes it."""

    def __init__(self, objects, height_m=0.6, pitch=0.1, roll=0.0, fov_deg=None):
        pose = from_xyz_rpy([0, 0, height_m, roll, pitch, 0]) @ BODY_FROM_OPTICAL
        self.camera_model = replace(DRIVE, fov_deg=fov_deg).camera_model
        room = [create_solid(-40, (80, 80, 1), -1), create_solid(12, (1, 80, 40))]
        self.true_m, empty_m = (
            render_scene(replace(DRIVE.scene, solids=solids), self.camera_model, pose)[1].clip(
                0, 50
            )
            for solids in (room + objects, room)
        )
        self.mask, self.down, self.height_m = self.true_m < empty_m, -pose[2, :3], height_m
        self.z_m = height_m - get_unit_depth_rays(self.camera_model) @ self.down * self.true_m
        self.ground = (self.z_m < 0.005).astype(np.float32)
        self.sky = np.zeros_like(self.ground)

    def compute_bound(self, network_m, height_sigma=0.02):
        zeros = np.zeros_like(self.ground)
        self.relative = RelativeDepth(
            5 / network_m, self.sky, self.ground, zeros, self.camera_model
        )
        height = ScaleEstimate(math.log(self.height_m), height_sigma**2)
        return compute_contact_bound(self.relative, self.down, height)

    def limit_depth(self, depth_m, network_m=None, height_sigma=0.02):
        bound = self.compute_bound(self.true_m if network_m is None else network_m, height_sigma)
        sigma = np.full_like(self.ground, 0.03)
        return bound.limit_depth(MetricDepth(1 / depth_m, sigma, 0 * sigma, self.ground, 99, 0.02))

    def compute_ratio(self, depth, mask):
        return np.median(1 / (depth.inverse_depth * self.true_m)[mask])


@pytest.mark.parametrize(
    "camera",
    [{}, {"height_m": 1.4, "pitch": 0.5}, {"roll": 0.5}, {"roll": 1.57}, {"fov_deg": 170}],
    ids=["level", "high", "rolled", "on its side", "fisheye"],
)
def test_object_beyond_its_contact_is_moved_to_it(camera):
    scene = ContactScene([create_solid(2, (0.5, 0.8, 1.6))], **camera)
    depth = scene.limit_depth(scene.true_m * (1 + scene.mask).astype(np.float32))
    assert scene.compute_ratio(depth, scene.mask) == pytest.approx(1, abs=0.1)
    assert scene.compute_ratio(depth, ~scene.mask) == pytest.approx(1, abs=0.01)
    assert np.median(depth.sigma[scene.mask]) > 0.25
    assert depth.inverse_depth.dtype == depth.sigma.dtype == np.float32


def test_torso_follows_the_contact_of_a_narrower_leg():
    scene = ContactScene(
        [create_solid(2.5, (0.1, 0.12, 0.8)), create_solid(2.5, (0.1, 0.7, 0.7), 0.8)]
    )
    factor = 1 + 0.5 * scene.mask * np.clip((scene.z_m - 0.65) / 0.2, 0, 1)
    network_m = (scene.true_m * factor).astype(np.float32)
    depth = scene.limit_depth(network_m, network_m)
    assert 0.8 < scene.compute_ratio(depth, scene.mask & (scene.z_m > 0.9)) < 1.1


def test_object_that_hides_its_contact_is_nearer_than_the_visible_ground():
    scene = ContactScene([create_solid(0.9, (0.5, 0.6, 1.6))])
    depth = scene.limit_depth(scene.true_m * (1 + 3 * scene.mask).astype(np.float32))
    assert scene.compute_ratio(depth, scene.mask) < 1.15


def test_mask_that_hides_the_contact_does_not_move_the_object():
    scene = ContactScene([create_solid(3, (0.5, 9, 3))])
    scene.sky[75:], scene.ground[75:] = INVALID_DEPTH_SENTINEL, 0
    network_m = scene.true_m.copy()
    network_m[75:] = network_m[74]
    depth = scene.limit_depth(scene.true_m, network_m)
    assert scene.compute_ratio(depth, np.s_[:70]) == pytest.approx(1, abs=0.02)


def test_wall_above_a_low_obstacle_keeps_its_distance():
    scene = ContactScene([create_solid(2, (0.3, 0.8, 0.65))])
    is_wall = (scene.z_m > 1.2) & scene.mask.any(axis=0)
    depth = scene.limit_depth(scene.true_m)
    assert np.mean((depth.inverse_depth * scene.true_m)[is_wall] > 1.05) < 0.05


def test_unrecognized_ground_stays_level():
    scene = ContactScene([], height_m=1.0, pitch=0.5)
    is_mat = (scene.true_m < 2.5) & (scene.true_m > 1.3)
    scene.ground[is_mat] = 0
    assert scene.compute_ratio(scene.limit_depth(scene.true_m), is_mat) > 0.97


def test_sigma_of_the_ground_includes_the_height():
    scene = ContactScene([])
    depth = scene.limit_depth(scene.true_m, height_sigma=0.2)
    assert np.median(depth.sigma[scene.ground > 0]) == pytest.approx(
        0.2 * ALIGNMENT.scale_sigma_factor, abs=0.01
    )


def test_only_landmarks_beyond_the_contact_are_removed():
    scene = ContactScene([create_solid(2, (0.5, 0.8, 1.6))])
    bound = scene.compute_bound(scene.true_m)
    rays = scene.camera_model.unproject_pixels(np.array([[94.0, 50.0]] * 3))
    inverse_range = rays[:, 2] / scene.true_m[50, 94] / [0.5, 1, 1.5]
    kept = bound.remove_moving_landmarks(Anchors(rays, inverse_range, np.ones(3)), scene.relative)
    assert kept.inverse_range.tolist() == inverse_range[:2].tolist()
