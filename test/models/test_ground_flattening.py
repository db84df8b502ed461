from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from support.pipeline_harness import create_box

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.models.architectures import depth_networks
from dinodepth_ros.models.architectures.ground_flattening import (
    MAX_RELATIVE_CORRECTION,
    flatten_ground,
)
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.training.evaluation.metrics import compute_planarity_error

ROWS, COLUMNS = torch.arange(60.0)[None, None, :, None], torch.arange(80.0)
PLANE = 0.2 + 0.01 * ROWS + 0.001 * COLUMNS
ALL_GROUND = torch.ones_like(PLANE)


def test_noise_is_removed_and_a_plane_is_unchanged():
    noisy = PLANE * (1 + 0.012 * (COLUMNS + ROWS).sin())
    assert torch.allclose(flatten_ground(noisy, ALL_GROUND), PLANE, rtol=0.002)
    assert torch.allclose(flatten_ground(PLANE, ALL_GROUND), PLANE, rtol=2e-4)


@pytest.mark.parametrize("height", [0.02, 0.03, 0.05, 0.3, -0.02, -0.05, -0.3])  # in camera heights
def test_step_misclassified_as_ground_keeps_its_height(height):
    stepped = PLANE.clone()
    stepped[..., 20:35, 30:50] /= 1 - height
    change = (flatten_ground(stepped, ALL_GROUND) / stepped - 1).abs()
    assert change.max() <= MAX_RELATIVE_CORRECTION + 1e-6
    assert abs(height) < 0.05 or not change[..., 20:35, 30:50].any()


def test_low_probability_pixels_and_their_neighbors_are_unchanged():
    noisy, probability = PLANE * (1 + 0.01 * (COLUMNS + ROWS).sin()), ALL_GROUND.clone()
    probability[..., 30, 40] = 0.8
    assert (flatten_ground(noisy, probability) == noisy)[..., 28:33, 38:43].all()
    assert torch.equal(flatten_ground(noisy, 0 * probability), noisy)
    probability = 0 * probability
    probability[..., 30:35, :] = 1  # erosion leaves one row, which does not determine a plane
    assert torch.allclose(flatten_ground(noisy, probability), noisy, rtol=MAX_RELATIVE_CORRECTION)


def test_lite_planarity_improves_and_a_low_box_is_preserved(lite, monkeypatch):
    drive = SimulatedDrive(1, (378, 280))
    low_box = [create_box(drive.trajectory(0) @ from_xyz_rpy([2, 0, 0, 0, 0, 0]), (0.3, 0.4, 0.08))]
    rgb, depth_m = replace(drive, dynamic_objects=lambda _: low_box).render_frame(0)
    is_box = cv2.resize(np.float32(depth_m < drive.render_frame(0)[1]), (189, 140)) > 0.9
    with monkeypatch.context() as patch:
        patch.setattr(depth_networks, "flatten_ground", lambda inverse_depth, _: inverse_depth)
        raw, _, probability, _ = load_network(lite, (378, 280))(torch.from_numpy(rgb[None]))
    before, after = raw[0].numpy(), flatten_ground(raw[None], probability[None])[0, 0].numpy()
    assert is_box.sum() > 30
    assert np.abs(after / before - 1)[is_box].mean() < 0.002
    y, x = np.nonzero(probability[0].numpy() > 0.95)
    error_before, error_after = (
        compute_planarity_error(np.c_[x, y], 1 / values[y, x], [np.arange(len(x))])
        for values in (before, after)
    )
    assert error_after < 0.85 * error_before
