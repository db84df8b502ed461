"""The filter over the scale, the wheel factor and the height, on exact measurements."""

import math

import pytest

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.depth.parameters import SCALE_FILTER
from dinodepth_ros.depth.scale_filter import HEIGHT, ScaleState, Sensor

SCALE = 3.0  # meters per map unit


def simulate_drive(state, step_count=40, **values):
    """`values` are each sensor's (measurement, sigma), by its lowercase name."""
    for _ in range(step_count):
        state = state.propagate_errors(parallax=0.05, elapsed_s=0.1)
        for name, (value, sigma) in values.items():
            measurement = ScaleEstimate(math.log(value), sigma**2)
            state = state.fuse_measurement(Sensor[name.upper()], measurement)
    return state


def learn_height(height_m, wheel_factor):
    return simulate_drive(
        ScaleState.create_prior(),
        odometry=(SCALE * wheel_factor, 0.03),
        ground_landmarks=(SCALE / height_m, 0.03),
    )


def test_odometry_alone_leaves_the_uncertainty_of_the_wheels():
    state = simulate_drive(ScaleState.create_prior(), 300, odometry=(SCALE, 0.01))
    assert state.scale.meters_per_unit == pytest.approx(SCALE, rel=1e-3)
    assert state.scale.sigma == pytest.approx(SCALE_FILTER.wheel_bias_sigma, rel=0.1)


def test_known_height_measures_the_wheel_factor():
    state = simulate_drive(
        ScaleState.create_prior().reset_state(HEIGHT, math.log(0.5), 0.005),
        step_count=100,
        odometry=(SCALE * 1.1, 0.03),
        ground_landmarks=(SCALE / 0.5, 0.03),
    )
    assert state.wheel_factor.meters_per_unit == pytest.approx(1.1, abs=0.015)
    assert state.scale.meters_per_unit == pytest.approx(SCALE, rel=0.015)


def test_height_in_tf_corrects_the_wheels_if_it_is_close():
    state = learn_height(0.5, wheel_factor=1.08)
    assert state.height.meters_per_unit == pytest.approx(0.54, abs=0.005)
    posterior = state.apply_height_hypothesis(0.5, prior_probability=0.6)
    assert posterior.scale.meters_per_unit == pytest.approx(SCALE, rel=0.025)
    assert posterior.scale.sigma < 0.7 * state.scale.sigma


def test_height_in_tf_is_ignored_if_the_base_is_raised():
    posterior = learn_height(0.5, wheel_factor=1).apply_height_hypothesis(0.35, 0.6)
    assert posterior.height.meters_per_unit == pytest.approx(0.5, rel=0.005)


def test_ambiguous_height_widens_sigma():
    state = learn_height(0.5, wheel_factor=1)
    posterior = state.apply_height_hypothesis(0.425, 0.6)
    assert 0.43 < posterior.height.meters_per_unit < 0.49
    assert posterior.scale.sigma > state.scale.sigma


def test_repeated_measurements_at_rest_do_not_average_out():
    state = ScaleState.create_prior()
    for _ in range(100):
        state = state.fuse_measurement(Sensor.RANGES, ScaleEstimate(0.0, 0.1**2))
    assert state.scale.sigma > 0.08


def test_measurements_with_different_sigmas_are_not_extrapolated():
    state = ScaleState.create_prior()
    for _ in range(20):
        state = state.fuse_measurement(Sensor.RANGES, ScaleEstimate(0.0, 0.2**2))
        state = state.fuse_measurement(Sensor.RANGES, ScaleEstimate(0.1, 0.1**2))
    assert 0 < state.scale.log_scale < 0.12
