import numpy as np
import pytest

from dinodepth_ros.depth.postprocessing import build_point_cloud, colorize_depth, postprocess_depth
from dinodepth_ros.geometry.camera_model import CameraModel

MASK = np.ones((120, 160), dtype=bool)
CONSTANT = np.full((40, 50), 0.5, dtype=np.float32)


@pytest.mark.parametrize(
    ("depth_m", "sky", "expected"),
    [(2, 0, 2), (0.05, 0, -np.inf), (99, 0, np.inf), (2, 0.99, np.inf), (2, 0.6, np.nan)],
)
def test_rep_117_values(depth_m, sky, expected):
    actual = postprocess_depth(
        np.full_like(CONSTANT, 1 / depth_m), np.full_like(CONSTANT, sky), MASK, (0.1, 80)
    )
    np.testing.assert_allclose(actual, expected)


def test_flying_pixels_are_removed():
    step = CONSTANT.copy()
    step[:, 25], step[:, 26:] = 0.3, 0.125
    mask = MASK.copy()
    mask[0] = False
    depth_m = postprocess_depth(step, CONSTANT * 0, mask, (0.1, 80))
    assert set(np.unique(depth_m[np.isfinite(depth_m)])) == {2, 8}
    assert np.isnan(depth_m[0]).all()
    assert np.isfinite(depth_m).mean() > 0.9


def test_each_point_projects_to_its_own_pixel():
    rng = np.random.default_rng(0)
    camera_model = CameraModel((640, 480), (500, 520), (300, 250))
    depth_m = rng.uniform(1, 9, (480, 640)).astype(np.float32)
    depth_m[:120], depth_m[120:180], depth_m[180:240] = np.inf, np.nan, -np.inf
    rgb = rng.integers(0, 256, (480, 640, 3), dtype=np.uint8)
    cloud = build_point_cloud(depth_m, rgb, camera_model)
    assert len(cloud) == 160 * 60
    x, y = (
        np.rint(camera_model.project_points(np.column_stack([cloud[a] for a in "xyz"]))[0])
        .astype(int)
        .T
    )
    assert (cloud["z"] == depth_m[y, x]).all()
    assert (cloud["rgb"] == rgb[y, x].astype(int) @ [65536, 256, 1]).all()


def test_the_preview_is_red_near_blue_far_and_black_in_the_sky():
    ramp = np.tile(np.linspace(0.1, 1, 50, dtype=np.float32), (40, 1))
    sky = np.zeros_like(ramp)
    sky[0] = 1
    image = colorize_depth(ramp, sky, (50, 40))
    assert (image[20, -1].argmax(), image[20, 0].argmax(), image[0].max()) == (0, 2, 0)
