import numpy as np
import pytest

from dinodepth_ros.geometry.se3 import from_vector, make_pose
from dinodepth_ros.odometry.orientation_check import IMAGE_ORIENTATION_CONFLICT, OrientationCheck

STRAIGHT, TURN = [0, 0, 0.1, 0, 0, 0], [0, 0, 0.1, 0, 0.03, 0]
PITCHED = [0, -0.035, 0.1, 0, 0, 0]  # straight, with the camera pitched down
MIRRORED, FLIPPED, UPSIDE_DOWN = np.diag([-1, 1, 1]), np.diag([1, -1, 1]), np.diag([-1, -1, 1])
QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])


def add_steps(check, count, odometry, symmetry=None, visual=None):
    image_from_camera = make_pose(np.eye(3) if symmetry is None else symmetry, (0, 0, 0))
    step = image_from_camera @ from_vector(np.array(visual or odometry)) @ image_from_camera.T
    for _ in range(count):
        check.add_step(step, from_vector(np.array(odometry)), 0.2, has_parallax=True)
    return check.conflict


@pytest.mark.parametrize(
    ("symmetry", "motion"),
    [(MIRRORED, TURN), (UPSIDE_DOWN, TURN), (QUARTER_TURN, TURN), (FLIPPED, PITCHED)],
)
def test_symmetry_is_detected_after_three_steps(symmetry, motion):
    check = OrientationCheck()
    assert add_steps(check, 2, motion, symmetry) is None
    assert add_steps(check, 1, motion, symmetry) is IMAGE_ORIENTATION_CONFLICT


def test_conflict_persists_without_evidence_and_ends_with_the_opposite():
    check = OrientationCheck()
    add_steps(check, 50, TURN, MIRRORED)
    assert add_steps(check, 100, STRAIGHT, MIRRORED) is IMAGE_ORIENTATION_CONFLICT
    assert add_steps(check, 6, TURN) is None


@pytest.mark.parametrize(
    ("odometry", "visual"),
    [
        pytest.param(TURN, [0, 0, 0.1, 0, 0.012, 0], id="skid"),
        pytest.param(TURN, STRAIGHT, id="no_grip"),
        pytest.param([0, 0, 0.1, 0, 0.002, 0], [0, 0, 0.1, 0, -0.002, 0], id="gyroscope_bias"),
        pytest.param(STRAIGHT, [0, 0, 0.1, 0.04, 0, 0], id="ramp"),
        pytest.param([0, -0.007, 0.1, 0, 0, 0], [0, 0.007, 0.1, 0, 0, 0], id="mount_pitch"),
    ],
)
def test_odometry_error_is_no_conflict(odometry, visual):
    assert add_steps(OrientationCheck(), 50, odometry, visual=visual) is None
