import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from dinodepth_ros.geometry import se3


@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, 2.0, 3.14])
def test_vectors_and_quaternions_round_trip(angle):
    axis = np.random.default_rng(0).normal(size=3)
    vector = np.r_[1, 2, 3, axis / np.linalg.norm(axis) * angle]
    pose = se3.from_vector(vector)
    assert se3.to_vector(pose) == pytest.approx(vector, abs=1e-6)
    assert se3.from_quaternion(se3.to_quaternion(pose), vector[:3]) == pytest.approx(pose)
    assert se3.invert_pose(pose) @ pose == pytest.approx(np.eye(4))


def test_quaternions_and_euler_angles_match_scipy():
    for xyzw in np.random.default_rng(0).normal(size=(50, 4)):
        rotation = Rotation.from_quat(xyzw)
        pose = se3.from_quaternion(xyzw, (0, 0, 0))
        assert pose[:3, :3] == pytest.approx(rotation.as_matrix())
        assert abs(se3.to_quaternion(pose) @ rotation.as_quat()) == pytest.approx(1)
        assert se3.from_xyz_rpy([0, 0, 0, *rotation.as_euler("xyz")]) == pytest.approx(pose)
        assert se3.compute_rotation_angles(pose[None, :3, :3]) == pytest.approx(
            [rotation.magnitude()]
        )


def test_positive_pitch_points_down_and_optical_x_points_right():
    base_from_camera = se3.from_xyz_rpy([0, 0, 0, 0, 0.5, 0]) @ se3.BODY_FROM_OPTICAL
    assert base_from_camera[:3, 2] == pytest.approx([np.cos(0.5), 0, -np.sin(0.5)])
    assert base_from_camera[:3, 0] == pytest.approx([0, -1, 0])


def test_adjoint_transforms_twist_between_frames():
    rng = np.random.default_rng(1)
    frame, twist = se3.from_vector(rng.normal(size=6)), rng.normal(size=6) * 1e-6
    expected = se3.to_vector(frame @ se3.from_vector(twist) @ se3.invert_pose(frame))
    assert se3.compute_adjoint(frame) @ twist == pytest.approx(expected, abs=1e-10)
