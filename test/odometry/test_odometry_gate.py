import numpy as np
import pytest

from dinodepth_ros.core.status import NO_PARALLAX
from dinodepth_ros.odometry.odometry_gate import (
    ODOMETRY_INCONSISTENT,
    OdometryGate,
    OdometryMeasurements,
)


class GateHarness:
    """Adds steps of 0.1 map units at 10 Hz to a window of eight. The true scale is 2."""

    def __init__(self, gate=None):
        self.gate, self._steps_m = gate or OdometryGate(), []

    def add_steps(self, count, meters_per_unit=2.0, heading_rad=0.0):
        step_m = 0.1 * meters_per_unit * np.array([np.sin(heading_rad), 0, np.cos(heading_rad)])
        for _ in range(count):
            self._steps_m = [*self._steps_m[-7:], step_m]
            zeros = np.zeros(size := len(self._steps_m))
            steps = OdometryMeasurements(
                visual_translation=np.tile([0, 0, 0.1], (size, 1)),
                visual_sigma=zeros + 0.005,
                odometry_translation_m=np.array(self._steps_m),
                time_offset_error_m=zeros,
                rotation_rad=zeros,
                rotation_residual_rad=zeros,
                age_s=0.1 * np.arange(size, 0, -1),
                median_range=2.0,
            )
            self.gate.update_scale(steps, 1 / size, 0.1)
        return self.gate


@pytest.fixture
def harness():
    (harness := GateHarness()).add_steps(10)
    return harness


def test_scale_acquisition_requires_two_steps():
    harness = GateHarness()
    assert harness.add_steps(1).rejection_reason is NO_PARALLAX
    assert harness.add_steps(1).rejection_reason is None
    assert harness.gate.scale.meters_per_unit == pytest.approx(2)


@pytest.mark.parametrize("slip_factor", [1.23, 2])
def test_scale_is_held_during_wheel_slip_and_odometry_recovers(harness, slip_factor):
    assert harness.add_steps(20, 2 * slip_factor).is_inconsistent
    assert harness.gate.rejection_reason is None
    assert not harness.add_steps(4).is_unreliable
    assert harness.gate.scale.meters_per_unit == pytest.approx(2, rel=0.03)


def test_persistent_candidate_scale_is_accepted_after_its_timeout(harness):
    assert harness.add_steps(75, 3).scale.meters_per_unit == pytest.approx(2)
    assert harness.add_steps(15, 3).scale.meters_per_unit == pytest.approx(3)


def test_smaller_candidate_invalidates_the_scale_and_has_a_shorter_timeout(harness):
    assert harness.add_steps(5, 1).rejection_reason is ODOMETRY_INCONSISTENT
    assert harness.add_steps(25, 1).scale.meters_per_unit == pytest.approx(1)


def test_landmark_loss_invalidates_the_scale_only_during_slip(harness):
    harness.gate.apply_landmark_loss(0.8)
    assert harness.gate.rejection_reason is None
    harness.add_steps(3, 4).apply_landmark_loss(0.8)
    assert harness.gate.rejection_reason is ODOMETRY_INCONSISTENT


def test_lateral_step_invalidates_the_scale(harness):
    assert harness.add_steps(1, heading_rad=1).rejection_reason is ODOMETRY_INCONSISTENT


def test_candidate_timeout_continues_in_a_new_submap(harness):
    restarted = GateHarness(harness.add_steps(40, 4).create_for_new_submap())
    assert restarted.add_steps(35, 4).rejection_reason is ODOMETRY_INCONSISTENT
    assert restarted.add_steps(15, 4).rejection_reason is None


def test_pure_rotation_is_no_inconsistency():
    steps = OdometryMeasurements(
        visual_translation=np.outer([0.01, 0.01, 0.1], [1, 0, 0]),
        visual_sigma=np.full(3, 0.001),
        odometry_translation_m=np.tile([0.01, 0, 0], (3, 1)),
        time_offset_error_m=np.zeros(3),
        rotation_rad=np.full(3, 0.1),
        rotation_residual_rad=np.zeros(3),
        age_s=np.array([0.3, 0.2, 0.1]),
        median_range=2.0,
    )
    assert not steps.is_inconsistent()
