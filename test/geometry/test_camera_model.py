import cv2
import numpy as np
import pytest

from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import Rectifier

PINHOLE = CameraModel((640, 480), (500, 510), (318, 245))
CAMERAS = [
    PINHOLE,
    CameraModel((640, 480), (500, 510), (318, 245), (-0.2, 0.05, 0.002, -0.001, 0.01)),
    CameraModel(
        (1920, 1080), (1400, 1400), (950, 530), (0.3, 0.1, 0.001, 0.002, 0.01, 0.5, 0.1, 0.02)
    ),
    CameraModel((640, 480), (380, 380), (318, 245), (-0.03, 0.01, -0.004, 0.001), is_fisheye=True),
]


@pytest.mark.parametrize("camera", CAMERAS)
def test_projection_matches_opencv_and_unprojection_inverts_it(camera):
    points = np.random.default_rng(0).uniform((-1, -0.7, 2), (1, 0.7, 5), (50, 3))
    project = cv2.fisheye.projectPoints if camera.is_fisheye else cv2.projectPoints
    coefficients = np.array(camera.distortion or [0.0] * 4)
    expected = project(points[:, None], np.zeros(3), np.zeros(3), camera.matrix, coefficients)[0]
    pixels, in_image = camera.project_points(points)
    assert in_image.all()
    assert pixels == pytest.approx(expected.reshape(-1, 2))
    assert camera.unproject_pixels(pixels) == pytest.approx(
        points / np.linalg.norm(points, axis=1)[:, None], abs=1e-4
    )


def test_points_behind_camera_or_beyond_monotonic_radius_are_invalid():
    non_monotonic = CameraModel((640, 480), (500, 500), (320, 240), (-1.0,))
    assert not non_monotonic.project_points(np.array([[0, 0, -1.0], [1.0, 0, 1]]))[1].any()


@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("max_pixels", [640 * 480, 200 * 150])
def test_rectified_image_matches_pinhole_intrinsics(camera, max_pixels):
    point = np.array([[0.4, -0.2, 1.0]])
    squared = ((camera.get_pixel_coordinates() - camera.project_points(point)[0]) ** 2).sum(axis=1)
    image = np.exp(-squared / (camera.size_px[0] / 160) ** 2).reshape(camera.size_px[::-1])
    rectifier = Rectifier(camera, max_pixels)
    blob = rectifier.rectify_image(image.astype(np.float32)).ravel()
    assert blob.size <= max_pixels
    centroid = blob @ rectifier.pinhole_model.get_pixel_coordinates() / blob.sum()
    assert centroid == pytest.approx(rectifier.pinhole_model.project_points(point)[0][0], abs=0.1)


def test_valid_mask_excludes_pixels_outside_source_image():
    mask = Rectifier(CameraModel((640, 480), (500, 500), (320, 240), (0.3,)), 640 * 480).valid_mask
    assert mask[240, 320]
    assert not mask[0, 0]
