"""Sigma and the covariances must describe the true errors."""

import numpy as np
import pytest
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose, to_vector


@pytest.fixture(scope="module")
def runs(network):
    def create_odometry(seed):
        factor = np.random.default_rng(seed).normal(1, 0.015)

        def compute_pose(time_s):
            pose = compute_slalom_pose(time_s) @ from_xyz_rpy([0, 0, 0, 0, 0, 0.005 * time_s])
            pose[:3, 3] *= factor
            return pose

        return compute_pose

    return [
        PipelineHarness(
            SimulatedDrive(seed, SMALL_SIZE_PX), 25, odometry=create_odometry(seed), network=network
        )
        for seed in range(4, 9)
    ]


def test_sigma_is_calibrated_and_ranks_errors(runs):
    errors, sigmas = [], []
    for run in runs:
        for result in run.depth_results[6::3]:
            is_valid = np.isfinite(result.depth_m)
            assert (np.isfinite(result.sigma) == is_valid).all()
            errors.append(np.abs(result.depth_m / run.true_depths_m[result.stamp_ns] - 1)[is_valid])
            sigmas.append(result.sigma[is_valid])
    errors, sigmas = np.concatenate(errors), np.concatenate(sigmas)
    assert 0.62 < np.mean(errors < sigmas) < 0.85  # sigma is set for real scenes, which are harder
    low, high = np.quantile(sigmas, [0.25, 0.75])
    assert errors[sigmas > high].mean() > 2.5 * errors[sigmas < low].mean()


def test_motion_covariances_are_consistent_and_informative(runs):
    poses, twists = [], []
    for run in runs:
        for motion in run.motion_results[3:]:
            time_s, estimated = motion.stamp_ns / 1e9, motion.world_from_base
            expected = invert_pose(compute_slalom_pose(0)) @ compute_slalom_pose(time_s)
            error = [
                *(estimated - expected)[:3, 3],
                *to_vector(estimated @ invert_pose(expected))[3:],
            ]
            poses.append(error / np.sqrt(np.diag(motion.pose_covariance)))
            error = (
                motion.twist
                - to_vector(
                    invert_pose(compute_slalom_pose(time_s - 0.1)) @ compute_slalom_pose(time_s)
                )
                * 10
            )
            twists.append(error / np.sqrt(np.diag(motion.twist_covariance)))
    for sigmas in map(np.abs, (poses, twists)):
        assert np.mean(sigmas < 3) > 0.95
    last = runs[0].motion_results[-1]  # after 1.4 m
    assert np.sqrt(np.diag(last.pose_covariance)).max() < 0.08
    assert np.sqrt(np.diag(last.twist_covariance)).max() < 0.06
