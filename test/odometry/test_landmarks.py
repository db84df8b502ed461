from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    POINTS_M,
    create_landmarks,
    create_pose,
    observe_points,
)

from dinodepth_ros.odometry.landmarks import (
    compute_landmark_loss_drift,
    compute_scale_correction_drift,
    update_depth_priors,
)

LANDMARKS = create_landmarks()


def test_propagation_matches_the_rigid_transform():
    pose = create_pose(x=0.3, z=1, yaw=0.1)
    propagated = LANDMARKS.propagate_landmarks(pose)
    expected = 1 / np.linalg.norm(POINTS_M - pose[:3, 3], axis=1)
    assert propagated.rays == pytest.approx(observe_points(pose))
    assert propagated.inverse_range == pytest.approx(expected)
    assert propagated.prior_inverse_range == pytest.approx(expected)


def test_scale_factor_ignores_outliers():
    inverse_range = LANDMARKS.inverse_range / 2
    inverse_range[:30] *= 3
    assert LANDMARKS.estimate_scale_factor(inverse_range) == pytest.approx(2, rel=0.01)


def test_repeated_triangulation_does_not_reduce_the_variance():
    fused = LANDMARKS.fuse_triangulation(
        LANDMARKS.inverse_range, LANDMARKS.variance, has_depth_prior=True
    )
    assert fused.variance == pytest.approx(LANDMARKS.variance)


def test_point_that_moves_with_the_camera_becomes_dynamic_and_keeps_its_prior():
    landmarks = LANDMARKS  # without parallax, a point triangulates at infinity
    for _ in range(2):
        landmarks = landmarks.fuse_triangulation(
            np.zeros(100), LANDMARKS.variance, has_depth_prior=True
        ).update_dynamic_probability(np.zeros(100))
    assert landmarks.is_dynamic.all()
    assert np.isinf(landmarks.variance).all()
    assert landmarks.inverse_range == pytest.approx(LANDMARKS.prior_inverse_range)


def test_depth_prior_is_converted_to_inverse_range_in_map_units():
    plane = create_landmarks(POINTS_M * (1, 1, 0) + (0, 0, 5))
    landmarks, inverse_depth = replace(plane, prior_inverse_range=np.ones(100)), np.ones((48, 64))
    updated = update_depth_priors(landmarks, inverse_depth, CAMERA_MODEL, np.eye(4))
    assert updated.prior_inverse_range == pytest.approx(plane.inverse_range, rel=1e-3)
    assert update_depth_priors(landmarks, inverse_depth, CAMERA_MODEL, create_pose(yaw=2)) is None


def test_landmark_loss_adds_more_drift_without_triangulation():
    retained = np.arange(100) < 75
    loss_fraction, variance = compute_landmark_loss_drift(LANDMARKS, retained)
    untriangulated = create_landmarks(relative_sigma=np.inf)
    assert loss_fraction == pytest.approx(0.25)
    assert compute_landmark_loss_drift(untriangulated, retained)[1] > 5 * variance > 0


def test_scale_corrections_of_equal_sign_add_more_drift_than_alternating_ones():
    def accumulate_drift(factors):
        log_correction = total = 0
        for factor in factors:
            log_correction, variance = compute_scale_correction_drift(log_correction, factor, 0.1)
            total += variance
        return total

    assert accumulate_drift([1.01] * 20) > 10 * accumulate_drift([1.01, 1 / 1.01] * 10)
