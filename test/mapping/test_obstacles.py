"""Obstacle detection on ground-truth depth, so that every expected value is exact."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.obstacle_courses import CAMERA_MODEL, create_course

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.renderer import Solid, render_scene
from dinodepth_ros.datasets.simulation.scene_builder import FLAT_GROUND, GroundProfile
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.mapping.obstacles import NO_GROUND, TOO_FEW_VALID_BEAMS, ObstacleDetector

RECTIFIER, DEPTH_CAMERA = Rectifier(CAMERA_MODEL, 10**6), CAMERA_MODEL.resize_to((200, 150))
SETTINGS = Settings(camera_height=0.25, max_obstacle_height=0.9)
FLOOR = Solid("box", from_xyz_rpy([0, 0, -1, 0, 0, 0]), np.array([90, 90, 1]), 8, 2)


@pytest.fixture(scope="module")
def scene():
    return create_course("box", 0).scene


def make_box(near_m, bottom_m, top_m, width_m=0.3, length_m=0.1, y_m=0):
    pose = from_xyz_rpy([near_m + length_m / 2, y_m, (bottom_m + top_m) / 2, 0, 0, 0])
    return Solid("box", pose, np.array([length_m, width_m, top_m - bottom_m]) / 2, 16, 1)


class SimulatedCamera:
    def __init__(self, scene, *, angles=(0, 0.1, 0), height_m=0.25, settings=SETTINGS):
        self.scene, self.detector, self.settings = scene, ObstacleDetector(), settings
        self.extrinsics = from_xyz_rpy([0, 0, height_m, *angles]) @ BODY_FROM_OPTICAL

    def detect_obstacles(
        self, *solids, x_m=0, ground=FLAT_GROUND, pitch_rad=0, modify_depth=None, flat_depth=False
    ):
        """With `flat_depth`, only the image shows `ground`, as when the network misses a step."""
        pose = from_xyz_rpy([x_m, 0, 0, 0, pitch_rad, 0]) @ self.extrinsics
        solids = [*ground.build_slabs(FLOOR, 8), *solids]
        scene = replace(self.scene, solids=solids, ground_reflectance=0)
        rgb = np.zeros((300, 400, 3), np.uint8)
        if flat_depth:
            rgb = cv2.GaussianBlur(render_scene(scene, CAMERA_MODEL, pose)[0], (3, 3), 0.7)
            scene = replace(scene, solids=[FLOOR])
        depth_m = render_scene(scene, DEPTH_CAMERA, pose)[1]
        sky, depth_m = np.isinf(depth_m).astype(np.float32), np.minimum(depth_m, 100)
        rays = DEPTH_CAMERA.unproject_pixels(DEPTH_CAMERA.get_pixel_coordinates())
        z_m = (rays / rays[:, 2:] @ pose[2, :3]).reshape(depth_m.shape) * depth_m + pose[2, 3]
        ground_probability = (np.abs(z_m) < 0.005).astype(np.float32)
        depth = MetricDepth(1 / depth_m, 0 * sky + 0.05, sky, ground_probability, 0, 0)
        depth = modify_depth(depth) if modify_depth else depth
        return self.detector.detect_obstacles(
            depth, rgb, RECTIFIER, self.extrinsics, pose, self.settings
        )


def get_center_range_m(scan):
    return scan.range_m[np.abs(scan.azimuths_rad).argmin()]


def clear_ground_probability(depth):
    return replace(depth, ground_probability=0 * depth.ground_probability)


@pytest.mark.parametrize("modify_depth", [None, clear_ground_probability])
@pytest.mark.parametrize(
    ("solid", "range_m"),
    [
        (make_box(1.5, 0, 0.1), 1.5),
        (make_box(1.5, 0.5, 0.6), 1.5),  # an overhang
        (make_box(3.5, 0, 2, 9), 3.5),
        (make_box(0.2, 0, 2, 9), 0.2),  # occludes the floor
        (make_box(0.04, 0, 2, 9), 0.1),  # nearer than range_min
        (make_box(1.5, 0, 0.02), np.inf),  # below the height band
        (make_box(2.5, 1.0, 1.1), np.inf),  # above the height band
        (make_box(6, 0, 2, 9), np.inf),
    ],
)
def test_beam_ends_at_obstacle_in_height_band(scene, solid, range_m, modify_depth):
    scan = SimulatedCamera(scene).detect_obstacles(solid, modify_depth=modify_depth)
    assert get_center_range_m(scan) == pytest.approx(range_m, rel=0.05)
    assert (scan.range_limits_m, len(scan.points_m) > 0) == ((0.1, 4), range_m < 4)
    assert not (scan.range_m < np.float32(0.1)).any()


def test_obstacle_position_is_independent_of_camera_orientation(scene):
    rng = np.random.default_rng(0)
    for roll in (0, 0.2, np.pi / 2, np.pi, -0.1, 0):
        height_m, pitch, yaw = rng.uniform((0.15, 0, -3), (1.2, 0.3, 3))
        range_m, azimuth = height_m * rng.uniform(4, 7), yaw + rng.uniform(-0.25, 0.25)
        post = make_box(range_m, 0, 0.8, 0.3 * height_m)
        rotation = from_xyz_rpy([0, 0, 0, 0, 0, azimuth])
        camera = SimulatedCamera(
            scene, angles=(roll, pitch, yaw), height_m=height_m, settings=Settings()
        )
        scan = camera.detect_obstacles(
            replace(post, world_from_solid=rotation @ post.world_from_solid)
        )
        assert scan.base_from_horizontal == pytest.approx(
            from_xyz_rpy([0, 0, height_m, 0, 0, yaw]), abs=0.03
        )
        is_hit = np.isfinite(scan.range_m)
        assert scan.range_m[is_hit] == pytest.approx(range_m, rel=0.06)
        assert scan.azimuths_rad[is_hit].mean() == pytest.approx(azimuth - yaw, abs=0.03)


@pytest.mark.parametrize("pitch_rad", [-0.06, 0, 0.06])
@pytest.mark.parametrize(
    "ground", [FLAT_GROUND, GroundProfile(1.2, 0.2, 2.4), GroundProfile(1, -0.1, 1.2)]
)
def test_ramps_and_pitch_errors_are_not_obstacles(scene, ground, pitch_rad):
    camera = SimulatedCamera(scene)
    for _ in range(2):
        scan = camera.detect_obstacles(ground=ground, pitch_rad=pitch_rad)
    assert not np.isfinite(scan.range_m).any()
    assert np.isposinf(scan.range_m).mean() > 0.9


def test_beam_through_invalid_depth_is_nan(scene):
    def invalidate_patch(depth):
        depth.sky_probability[90:100, 90:110] = 0.5
        return depth

    for solids in ([], [make_box(3, 0, 1, 9)]):
        scan = SimulatedCamera(scene).detect_obstacles(*solids, modify_depth=invalidate_patch)
        assert np.isnan(get_center_range_m(scan))
        assert np.isnan(scan.range_m).mean() < 0.2
    assert len(scan.points_m)


def test_changed_region_of_propagated_depth_is_nan_at_any_height(scene):
    def mark_changed_patch(depth):
        depth.sky_probability[10:40, 90:110] = 0.5
        return replace(depth, age_s=0.1)

    assert np.isnan(
        get_center_range_m(SimulatedCamera(scene).detect_obstacles(modify_depth=mark_changed_patch))
    )


def test_platform_misclassified_as_ground_is_detected(scene):
    def mark_all_as_ground(depth):
        return replace(depth, ground_probability=1 - depth.sky_probability)

    platform = make_box(1, 0, 0.15, 1, 1)
    scan = SimulatedCamera(scene).detect_obstacles(platform, modify_depth=mark_all_as_ground)
    assert get_center_range_m(scan) == pytest.approx(1, rel=0.05)


def test_scan_without_valid_beams_is_rejected(scene):
    def invalidate_all(depth):
        return replace(depth, sky_probability=0 * depth.sky_probability + 0.5)

    assert (
        SimulatedCamera(scene).detect_obstacles(modify_depth=invalidate_all) is TOO_FEW_VALID_BEAMS
    )


def test_occluded_obstacle_is_retained(scene):
    camera, box = SimulatedCamera(scene), make_box(0.8, 0, 0.1)
    for solids in [[box]] * 3 + [[box, make_box(0.6, 0, 1.7, 0.6)]] * 5:
        scan = camera.detect_obstacles(*solids)
    assert np.abs(scan.points_m[:, :2] - (0.8, 0)).sum(axis=1).min() < 0.05


def test_scan_requires_ground_plane_or_camera_height(scene):
    assert (
        SimulatedCamera(scene, settings=Settings()).detect_obstacles(make_box(0.2, 0, 2, 9))
        is NO_GROUND
    )


@pytest.mark.parametrize(
    "solid", [make_box(1.3, 0, 0.1), make_box(1.3, 0, 0.1, length_m=2), make_box(1.3, 0.55, 0.6)]
)
def test_obstacle_outside_field_of_view_still_ends_beams(scene, solid):
    camera = SimulatedCamera(scene)
    for x_m in (*np.arange(0, 1.15, 0.1), *[1.2] * 10):
        scan = camera.detect_obstacles(solid, x_m=x_m)
        is_on_solid = np.abs(np.tan(scan.azimuths_rad)) * (1.3 - x_m) < 0.12
        ranges_m = scan.range_m[is_on_solid] * np.cos(scan.azimuths_rad[is_on_solid])
        assert is_on_solid.any()
        assert ranges_m == pytest.approx(1.3 - x_m, abs=0.08)
    unbuffered = SimulatedCamera(scene).detect_obstacles(solid, x_m=1.22)
    assert get_center_range_m(unbuffered) >= 0.2


def test_low_lead_vehicle_leaves_no_stale_points(scene):
    camera = SimulatedCamera(scene)
    for x_m in np.arange(0, 0.6, 0.02):
        scan = camera.detect_obstacles(make_box(x_m + 0.42, 0, 0.15), x_m=x_m)
    assert get_center_range_m(scan) == pytest.approx(0.42, abs=0.06)


@pytest.mark.parametrize(
    ("range_m", "height_m", "pitch"),
    [(0.3, 0.25, 0.1), (0.7, 0.25, 0.1), (2, 0.25, 0.1), (1.5, 1, 0.5)],
)
def test_removed_obstacle_is_cleared_after_three_misses(scene, range_m, height_m, pitch):
    camera = SimulatedCamera(
        scene, angles=(0, pitch, 0), height_m=height_m, settings=Settings(camera_height=height_m)
    )
    for _ in range(5):
        camera.detect_obstacles(make_box(range_m, 0, 1.7, 0.15))
    ranges_m = [get_center_range_m(camera.detect_obstacles()) for _ in range(3)]
    assert ranges_m == pytest.approx([range_m, range_m, np.inf], abs=0.12)


@pytest.mark.parametrize(("edge_m", "height_m"), [(1.4, 0.25), (0.35, 0.25), (1.5, 0.5)])
def test_negative_obstacle_is_detected_from_depth(scene, edge_m, height_m):
    camera = SimulatedCamera(scene, height_m=height_m, settings=Settings(camera_height=height_m))
    for _ in range(2):
        scan = camera.detect_obstacles(ground=GroundProfile(edge_m, -0.17))
    assert get_center_range_m(scan) == pytest.approx(edge_m, abs=0.1)
    assert len(scan.points_m)
    assert (scan.points_m[:, 2] > 0.05 - height_m).all()  # passes a costmap's height filter


@pytest.mark.parametrize(
    ("ground", "is_step"),
    [
        (GroundProfile(1.6, -0.17), True),
        (GroundProfile(1.6, -0.6), True),
        (GroundProfile(1.2, -0.15, 1.8), False),
        (FLAT_GROUND, False),
    ],
)
def test_negative_obstacle_is_detected_from_parallax(scene, ground, is_step):
    camera = SimulatedCamera(scene)
    for x_m in (0, 0.15, 0.3, 0.45, 0.6):
        scan = camera.detect_obstacles(x_m=x_m, ground=ground, flat_depth=True)
    assert get_center_range_m(scan) == pytest.approx(1.0 if is_step else np.inf, abs=0.12)
