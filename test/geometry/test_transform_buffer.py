import numpy as np
import pytest

from dinodepth_ros.geometry import se3
from dinodepth_ros.geometry.transform_buffer import MAX_SAMPLES, TransformBuffer

SECOND_NS = 10**9


def make_planar_pose(x_m, yaw=0.0):
    return se3.from_xyz_rpy([x_m, 0, 0, 0, 0, yaw])


def test_lookup_interpolates_out_of_order_samples_across_tree():
    buffer = TransformBuffer()
    buffer.add_transform("base", "pan", make_planar_pose(0, yaw=1.0), SECOND_NS)
    buffer.add_transform("base", "pan", make_planar_pose(0, yaw=0.0), 0)
    buffer.add_transform("pan", "camera", make_planar_pose(1), None)
    buffer.add_transform("base", "lidar", make_planar_pose(-1), None)
    expected = make_planar_pose(1) @ make_planar_pose(0, yaw=0.25) @ make_planar_pose(1)
    assert buffer.lookup_transform("lidar", "camera", SECOND_NS // 4) == pytest.approx(expected)
    assert buffer.lookup_transform("pan", "camera", 99 * SECOND_NS) == pytest.approx(
        make_planar_pose(1)
    )


def test_lookup_fails_outside_samples_across_gaps_and_between_trees():
    buffer = TransformBuffer()
    for second in (1, 2, 9):
        buffer.add_transform("a", "b", make_planar_pose(second), second * SECOND_NS)
    buffer.add_transform("x", "y", make_planar_pose(1), None)
    buffer.add_transform("y", "x", make_planar_pose(1), None)
    assert [buffer.lookup_transform("a", "b", s * SECOND_NS) for s in (0, 5, 10)] == [None] * 3
    assert buffer.lookup_transform("a", "x", SECOND_NS) is None


def test_samples_are_evicted_on_overflow_and_clock_reset():
    buffer = TransformBuffer()
    for stamp in range(MAX_SAMPLES + 1):
        buffer.add_transform("a", "b", np.eye(4), 50 * SECOND_NS + stamp)
    assert buffer.lookup_transform("a", "b", 50 * SECOND_NS) is None
    assert buffer.lookup_transform("a", "b", 50 * SECOND_NS + 1) is not None
    buffer.add_transform("a", "b", np.eye(4), 0)
    assert buffer.lookup_transform("a", "b", 50 * SECOND_NS + 1) is None
