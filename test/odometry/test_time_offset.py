import numpy as np
import pytest

from dinodepth_ros.odometry.online_calibration import TimeOffsetEstimator


def run_estimator(get_pose, offset_s, seed, duration_s=20, get_slip_factor=lambda time_s: 1):
    """Add steps at 30 Hz, with odometry sampled at the current offset estimate."""
    estimator, rng = TimeOffsetEstimator(), np.random.default_rng(seed)
    for time_s in np.arange(0, duration_s, 1 / 30):
        times_s = time_s, time_s + estimator.offset_s - offset_s
        visual, odometry = (get_pose(t) - get_pose(t - 1 / 30) for t in times_s)
        visual[:3] *= 7  # map units per meter
        odometry[:3] *= get_slip_factor(time_s)
        estimator.add_sample(1 / 30, *(v + rng.normal(0, 2e-4, 6) for v in (visual, odometry)))
    return estimator


def get_slalom_pose(time_s):
    return np.array([0, 0, time_s + 0.1 * np.sin(1.3 * time_s), 0, 0.3 * np.sin(2 * time_s), 0])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("offset_s", [0, 0.02, -0.05, 0.3])
def test_offset_converges_under_varying_twist(seed, offset_s):
    estimator = run_estimator(get_slalom_pose, offset_s, seed)
    assert estimator.offset_s == pytest.approx(offset_s, abs=0.006)
    assert estimator.sigma_s < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_sigma_covers_the_error_under_constant_twist(seed):
    estimator = run_estimator(lambda t: np.array([0, 0, t, 0, 0.1 * t, 0]), 0.05, seed, 60)
    assert abs(estimator.offset_s - 0.05) < 2 * estimator.sigma_s


@pytest.mark.parametrize("start_s", [1, 2.3, 3.1])
def test_slip_does_not_bias_the_offset(start_s):
    estimator = run_estimator(get_slalom_pose, 0, 0, 6, lambda t: 1 + (start_s < t < start_s + 2))
    assert abs(estimator.offset_s) < 0.015
