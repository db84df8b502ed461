from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import create_landmarks, create_pose, create_window, move_camera

from dinodepth_ros.odometry.sliding_window import Keyframe, compute_odometry_delta


def add_keyframes(window, distances_m):
    for stamp_ns, distance_m in enumerate(distances_m, start=1):
        move_camera(window, create_pose(x=distance_m))
        window.add_keyframe(Keyframe(stamp_ns, np.eye(4)), window.landmarks[:0])


def test_odometry_delta_is_none_across_a_gap_or_jump():
    older, newer = (Keyframe(0, np.eye(4), create_pose(z=z)) for z in (1, 3))
    assert compute_odometry_delta(older, newer) == pytest.approx(create_pose(z=2))
    assert compute_odometry_delta(older, replace(newer, odom_from_camera=None)) is None
    assert compute_odometry_delta(older, replace(newer, odometry_jump_count=1)) is None


@pytest.mark.parametrize(("distances_m", "expected"), [([], True), ([0.5] * 3, False)])
def test_keyframe_baseline_threshold_grows_with_the_window(distances_m, expected):
    add_keyframes(window := create_window(), distances_m)
    move_camera(window, create_pose(x=0.1))
    assert window.has_keyframe_baseline() == expected


@pytest.mark.parametrize(
    ("distances_m", "removed_index"), [([0.4] * 8, 0), ([0.4] * 3 + [0.05] * 2 + [0.4] * 3, 4)]
)
def test_full_window_removes_a_redundant_keyframe_or_the_oldest(distances_m, removed_index):
    add_keyframes(window := create_window(), distances_m)
    assert set(range(9)) - {frame.stamp_ns for frame in window.keyframes} == {removed_index}
    assert window.observed_bearings.shape == (8, 100, 3)


def test_keyframe_with_few_shared_tracks_is_removed():
    window = create_window()
    window.filter_landmarks(np.arange(100) < 5)
    window.add_keyframe(Keyframe(1, np.eye(4)), create_landmarks())
    assert [frame.stamp_ns for frame in window.keyframes] == [1]
    assert window.visibility_mask.shape == (1, 105)


def test_prior_replaces_parallax_only_for_static_filtered_anchors():
    is_dynamic = np.arange(100) < 10
    landmarks = replace(create_landmarks(relative_sigma=np.inf), dynamic_probability=is_dynamic)
    triangulated, filtered = create_window(landmarks).build_anchors()
    assert np.isinf(triangulated.variance).all()
    assert (np.isinf(filtered.variance) == is_dynamic).all()


def test_path_ratio_ignores_the_newest_step():
    window = create_window()
    move_camera(window, create_pose(z=0.2))
    window.add_keyframe(Keyframe(1, np.eye(4)), window.landmarks[:0])
    rescaled, covariances = copy(window), np.tile(1e-5 * np.eye(6), (2, 1, 1))
    rescaled.keyframe_from_camera = np.array([create_pose(z=0.3), np.eye(4)])
    move_camera(rescaled, create_pose(z=1))
    assert rescaled.compute_path_ratio(window, covariances) == pytest.approx(1.5)
    assert rescaled.compute_path_ratio(window, 1e4 * covariances) is None
