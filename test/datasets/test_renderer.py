import cv2
import numpy as np
import pytest

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.datasets.simulation.renderer import Scene, Solid, render_scene
from dinodepth_ros.datasets.simulation.textures import TextureAtlas, generate_texture
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose


@pytest.mark.parametrize(("shape", "expected_m"), [("box", 4), ("cylinder", 4), ("ball", 4.1289)])
def test_depth_is_exact(shape, expected_m):
    solid = Solid(shape, from_xyz_rpy([0, 0, 5, 0, 0, 0]), np.ones(3), 0, 1)
    atlas = TextureAtlas([generate_texture(np.random.default_rng(0), "rough")])
    scene = Scene([solid], atlas, np.zeros(3), 0.5, np.full((2, 3), 200))
    depth_m = render_scene(scene, CameraModel((101, 101), (84, 84), (50, 50)), np.eye(4))[1]
    assert (depth_m[50, 50], depth_m[0, 0]) == (4, np.inf)
    assert depth_m[50, 60] == pytest.approx(expected_m, abs=1e-3)


def test_ground_truth_depth_and_poses_warp_one_image_onto_the_next():
    drive = SimulatedDrive(size_px=(320, 240))
    (first, depth_m), (second, _) = drive.render_frame(1), drive.render_frame(1.5)
    cameras = [drive.trajectory(time_s) @ drive.base_from_camera for time_s in (1, 1.5)]
    second_from_first = invert_pose(cameras[1]) @ cameras[0]
    rays = drive.camera_model.unproject_pixels(drive.camera_model.get_pixel_coordinates())
    points_m = rays / rays[:, 2:] * depth_m.reshape(-1, 1)
    pixels, valid = drive.camera_model.project_points(
        points_m @ second_from_first[:3, :3].T + second_from_first[:3, 3]
    )
    warped = cv2.remap(second, pixels.reshape(240, 320, 2).astype("f4"), None, cv2.INTER_LINEAR)
    is_visible = valid.reshape(240, 320)
    error, baseline = (cv2.absdiff(image, first)[is_visible].mean() for image in (warped, second))
    assert error < 0.2 * baseline
