from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    create_window,
    normalize_vectors,
    observe_points,
)

from dinodepth_ros.geometry.se3 import from_vector, invert_pose, to_vector
from dinodepth_ros.odometry.bundle_adjustment import adjust_bundle
from dinodepth_ros.odometry.landmarks import Landmarks
from dinodepth_ros.odometry.odometry_factors import OdometryFactors, OdometryNoiseModel
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.sliding_window import Keyframe, compute_odometry_deltas

SIGMA_RAD = 1e-3
SIGMAS_RAD = OdometryNoiseModel().sigmas_rad


@pytest.mark.parametrize("seed", range(4))
def test_structure_and_rotation_are_recovered_despite_slip_and_unmeasured_pitch(seed):
    rng = np.random.default_rng(seed)
    points_m = rng.uniform((-4, -2, 4), (4, 2, 12), (200, 3))
    motion = np.array([0.1, 0, 0.3, 0, 0, 0])
    odometry, poses = (
        [
            from_vector(motion * distance + [0, 0, 0, rng.normal(0, pitch_sigma), 0.002 * i, 0])
            for i, distance in enumerate(distances)
        ]
        for distances, pitch_sigma in (((0, 1, 4, 7, 8), 0), (range(5), 0.005))
    )
    rays = [
        normalize_vectors(observe_points(pose, points_m) + rng.normal(0, SIGMA_RAD / 2, (200, 3)))
        for pose in poses
    ]
    rays[-1][:15] = normalize_vectors(rays[-1][:15] + np.array([0.03, -0.03, 0]))  # outliers

    window = create_window(Landmarks.from_priors(np.zeros((200, 2)), rays[0], np.full(200, 0.12)))
    window.has_depth_prior, rolling_shutter = False, RollingShutterEstimator(CAMERA_MODEL)
    frames = [Keyframe(index, np.eye(4), pose) for index, pose in enumerate(odometry)]
    for index in range(1, 5):
        step = from_vector(motion)
        window.landmarks = replace(window.landmarks.propagate_landmarks(step), rays=rays[index])
        window.keyframe_from_camera = initial = window.keyframe_from_camera @ step
        factors = OdometryFactors(compute_odometry_deltas(frames[: index + 1]), SIGMAS_RAD)
        solution = adjust_bundle(window, factors, rolling_shutter, np.zeros(6), SIGMA_RAD)
        assert window.keyframe_from_camera is initial
        variance, _ = solution.compute_covariances()
        window.keyframe_from_camera = solution.window.keyframe_from_camera
        window.landmarks = window.landmarks.fuse_triangulation(
            solution.inverse_range, variance, has_depth_prior=False
        )
        window.add_keyframe(frames[index], window.landmarks[:0])

    expected = 1 / np.linalg.norm(points_m - poses[-1][:3, 3], axis=1)
    expected *= np.median(solution.inverse_range / expected)
    error, track_errors = (solution.inverse_range - expected)[15:], solution.compute_track_errors()
    assert np.median(np.abs(error / expected[15:])) < 0.02
    assert np.mean(np.abs(error) < 2 * np.sqrt(variance[15:])) > 0.9
    assert track_errors[:15].min() > 4 > track_errors[15:].max()
    pose_error = invert_pose(poses[0] @ window.keyframe_from_camera[0]) @ poses[-1]
    assert np.linalg.norm(to_vector(pose_error)[3:]) < 1e-3


def test_odometry_jacobian_matches_finite_differences():
    rng = np.random.default_rng(0)
    poses = [from_vector(rng.normal(0, 0.5, 6)) for _ in range(2)]
    delta = poses[0] @ invert_pose(poses[1])
    factors = OdometryFactors([delta], SIGMAS_RAD)
    residual, jacobian = factors.linearize_residuals(delta[None])
    for column, step in enumerate(np.eye(12) * 1e-7):
        older, newer = from_vector(step[:6]) @ poses[0], from_vector(step[6:]) @ poses[1]
        perturbed, _ = factors.linearize_residuals((older @ invert_pose(newer))[None])
        assert (perturbed - residual) / 1e-7 == pytest.approx(jacobian[..., column], abs=1e-3)


def test_odometry_noise_is_estimated_per_axis():
    noise, rng = OdometryNoiseModel(), np.random.default_rng(0)
    for yaw in rng.normal(0, 0.05, 200):
        visual = from_vector(np.array([0, 0, 0.3, rng.normal(0, 0.02), yaw, 0]))
        odometry = from_vector(np.array([0, 0, 0.3, 0, 1.02 * yaw + 0.0005, 0]))  # lacks pitch
        noise.update_estimate(visual, odometry, np.array([0, -1, 0]), 0.1)
    _, pitch_sigma, yaw_sigma, _ = noise.sigmas_rad
    assert pitch_sigma > 5 * yaw_sigma
    assert noise.yaw_scale_error == pytest.approx(0.02, abs=0.002)
