import cv2
import numpy as np
import pytest

from dinodepth_ros.depth.stitching import stitch_tiles
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.geometry.tiling import TileLayout
from dinodepth_ros.models.spec import MAP_OUTPUTS

INPUT_PX = 378, 280
FISHEYE = CameraModel(
    (480, 320), (151, 160), (248, 165), (-0.044, 0.022, -0.026, 0.0084), is_fisheye=True
)
CIRCULAR_FISHEYE = CameraModel(
    (400, 400), (110, 110), (199.5, 199.5), is_fisheye=True
)  # 208 degrees
WIDE_PINHOLE = CameraModel((480, 270), (120, 120), (239.5, 134.5))  # a simulator's 127 degrees


def compute_up_vector(roll=0.0, pitch=0.0):
    return (from_xyz_rpy([0, 0, 0, roll, pitch, 0]) @ BODY_FROM_OPTICAL)[2, :3]


def test_fisheye_matches_opencv_and_extends_beyond_180_degrees():
    pixels = FISHEYE.get_pixel_coordinates()[::37].astype(float)
    rays = FISHEYE.unproject_pixels(pixels)
    assert rays[:, 2].min() < -0.1
    assert FISHEYE.project_points(rays)[0] == pytest.approx(pixels, abs=0.01)
    is_in_front, zeros = rays[:, 2] > 0.1, np.zeros(3)
    expected = cv2.fisheye.projectPoints(
        rays[is_in_front, None], zeros, zeros, FISHEYE.matrix, np.array(FISHEYE.distortion)
    )[0]
    assert expected[:, 0] == pytest.approx(pixels[is_in_front], abs=0.01)


@pytest.mark.parametrize("camera", [FISHEYE, CIRCULAR_FISHEYE, WIDE_PINHOLE])
@pytest.mark.parametrize(("roll", "pitch"), [(0, 0), (0.2, 0.8), (np.pi / 2, 0), (0, np.pi / 2)])
def test_zero_roll_tiles_cover_wide_field_of_view(camera, roll, pitch):
    fov_map = Rectifier(camera, 10**6).full_fov_map
    tiles = TileLayout(fov_map, compute_up_vector(roll, pitch), INPUT_PX)
    assert 2 <= len(tiles.tiles) <= 7
    is_covered = (np.abs(tiles.stitching_tables[0]) < 1).all(axis=-1).any(axis=0)
    assert is_covered[tiles.valid_mask].mean() > 0.985
    assert get_unit_depth_rays(fov_map.camera_model)[fov_map.valid_mask][:, 2].min() > np.cos(
        np.radians(100.1)
    )
    for tile in tiles.tiles:
        right, down, _ = compute_up_vector(roll, pitch) @ tile.camera_from_tile
        assert abs(right) < 1e-6
        assert down < 0


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_image_is_extracted_upright(quarter_turns):
    upright = np.zeros((280, 378, 3), np.uint8)
    upright[:100, :150] = 200
    image = np.rot90(upright, quarter_turns).copy()  # from a camera with the opposite roll
    height, width = image.shape[:2]
    camera = CameraModel((width, height), (300, 300), ((width - 1) / 2, (height - 1) / 2))
    tiles = TileLayout(
        Rectifier(camera, 10**6).full_fov_map,
        compute_up_vector(roll=quarter_turns * np.pi / 2),
        INPUT_PX,
    )
    assert np.abs(tiles.extract_tiles(image)[0].astype(int) - upright).max() <= 1


@pytest.mark.parametrize(
    ("camera", "roll", "tile_count"),
    [
        (FISHEYE, 0, 5),
        (CameraModel((620, 188), (360, 360), (305, 86)), 0, 2),
        (CameraModel((320, 180), (250, 250), (160, 90)), 0, 1),
        (CameraModel((320, 240), (250, 250), (150, 125)), 0.8, 1),
    ],
)
def test_stitching_removes_per_tile_scale_and_shift(camera, roll, tile_count):
    def render_room(rays):  # returns inverse depth and the ground mask
        walls = np.stack([rays[..., 1], -rays[..., 1] / 2, rays[..., 2] / 6, abs(rays[..., 0]) / 3])
        return walls.max(axis=0), walls.argmax(axis=0) == 0

    rectifier, rng, maps = Rectifier(camera, 10**6), np.random.default_rng(0), []
    tiles = TileLayout(rectifier.full_fov_map, compute_up_vector(roll), INPUT_PX)
    assert len(tiles.tiles) == tile_count
    for tile in tiles.tiles:
        rays = (
            get_unit_depth_rays(tile.camera_model.resize_to((189, 140))) @ tile.camera_from_tile.T
        )
        relative, ground = render_room(rays)
        relative = (relative + rng.uniform(-0.02, 0.02) * (tile_count > 2)) * rng.uniform(0.2, 5)
        maps.append([relative, 0 * relative, ground, 0 * relative + 0.05])
    outputs = dict(zip(MAP_OUTPUTS, np.array(maps, np.float32).swapaxes(0, 1), strict=True))
    image = np.full((*rectifier.full_fov_map.valid_mask.shape, 3), 128, np.uint8)
    stitched = stitch_tiles(outputs, tiles, image, is_disparity=False)
    is_valid = tiles.valid_mask & (stitched.sky_probability == 0)
    error = np.log(
        stitched.inverse_depth / render_room(get_unit_depth_rays(tiles.stitched_camera_model))[0]
    )
    assert is_valid.sum() > 0.98 * tiles.valid_mask.sum()
    assert np.abs(error[is_valid] - np.median(error[is_valid])).mean() < 0.03
    assert np.abs(np.diff(error))[is_valid[:, 1:] & is_valid[:, :-1]].max() < 0.03  # continuous
