import numpy as np
import pytest
from support.synthetic_landmarks import create_pose

from dinodepth_ros.core.types import MetricStep
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL
from dinodepth_ros.odometry.trajectory import Trajectory


def integrate_steps(steps):
    """Return the results for a forward-facing camera at 10 Hz."""
    trajectory = Trajectory()
    return [
        trajectory.integrate_step(index * 100_000_000, "base_link", BODY_FROM_OPTICAL, step)
        for index, step in enumerate(steps)
    ]


def create_step(length_m=0.0, variance=0.0, scale_sigma=0.0, *, is_cumulative=True):
    covariance = np.diag([variance] * 3 + [0] * 3)
    return MetricStep(create_pose(z=length_m), covariance, scale_sigma, is_cumulative)


def test_camera_steps_integrate_in_the_base_frame_with_linear_scale_error():
    result = integrate_steps([create_step(0.2, scale_sigma=0.05)] * 10)[-1]
    assert result.world_from_base == pytest.approx(create_pose(x=2))
    assert result.twist == pytest.approx([2, 0, 0, 0, 0, 0])
    assert np.sqrt(result.pose_covariance[0, 0]) == pytest.approx(0.05 * 2)


@pytest.mark.parametrize(("is_cumulative", "expected"), [(True, 1e-3), (False, 1e-4)])
def test_only_cumulative_noise_accumulates(is_cumulative, expected):
    result = integrate_steps([create_step(variance=1e-4, is_cumulative=is_cumulative)] * 10)[-1]
    assert result.pose_covariance[0, 0] == pytest.approx(expected)


def test_missing_steps_inflate_the_covariance_only_after_the_first_step():
    results = integrate_steps([None, None, create_step(), *[None] * 5, create_step()])
    assert results[3] is None
    assert not results[2].pose_covariance.any()
    assert np.sqrt(np.diag(results[-1].pose_covariance)) == pytest.approx([1] * 3 + [0.5] * 3)
