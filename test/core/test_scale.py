import math

import pytest

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate


def test_first_measurement_replaces_the_uninformative_prior():
    measurement = ScaleEstimate(math.log(2), 0.05**2)
    assert UNKNOWN_SCALE.fuse_measurement(measurement, 0) == measurement


def test_independent_measurements_give_the_kalman_posterior():
    posterior = ScaleEstimate(0.0, 0.01).fuse_measurement(ScaleEstimate(0.3, 0.02), 1)
    assert (posterior.log_scale, posterior.variance) == pytest.approx((0.1, 0.02 / 3))


def test_fully_correlated_measurement_changes_nothing():
    prior = ScaleEstimate(0.0, 0.01)
    assert prior.fuse_measurement(ScaleEstimate(0.3, 0.02), 0) == prior


def test_repeated_measurements_stop_at_half_their_sigma():
    scale = UNKNOWN_SCALE
    for _ in range(100):
        scale = scale.fuse_measurement(ScaleEstimate(0.0, 0.2**2), 1)
    assert scale.sigma == pytest.approx(0.1)
