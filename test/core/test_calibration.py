from dataclasses import replace

import cv2
import numpy as np
import pytest

from dinodepth_ros.core.calibration import Calibration
from dinodepth_ros.core.errors import DinoDepthError

VGA = Calibration(
    (640, 480),
    [500, 0, 319.5, 0, 500, 239.5, 0, 0, 1],
    "plumb_bob",
    [-0.1, 0, 0, 0, 0],
    [450, 0, 310, 0, 0, 460, 230, 0, 0, 0, 1, 0],
)


def test_raw_image_uses_k_and_rectified_image_uses_p():
    raw, rectified = (VGA.create_camera_model((640, 480), rectified=flag) for flag in (False, True))
    assert (raw.focal_px, raw.is_pinhole) == ((500, 500), False)
    assert (rectified.focal_px, rectified.center_px) == ((450, 460), (310, 230))
    assert rectified.is_pinhole


def test_roi_and_binning_adjust_intrinsics():
    cropped = replace(VGA, roi_px=(120, 40, 400, 400))
    camera = cropped.create_camera_model((200, 200), rectified=False)
    assert (camera.focal_px, camera.center_px) == ((250, 250), (99.5, 99.5))


@pytest.mark.parametrize(
    ("calibration", "size_px", "message"),
    [
        (VGA, (640, 360), "640x480 but the image is 640x360"),
        (replace(VGA, k=[0] * 9), (640, 480), "not calibrated"),
        (replace(VGA, k=np.eye(3).ravel()), (640, 480), "not calibrated"),
        (replace(VGA, size_px=(1280, 960)), (1280, 960), "not that of a 1280x960"),
        (replace(VGA, size_px=(0, 0)), (560, 420), "not that of a 560x420"),
        (replace(VGA, size_px=(0, 0)), (320, 240), "not that of a 320x240"),
        (replace(VGA, roi_px=(0, 0, 320, 240)), (640, 480), "correct the roi"),
        (replace(VGA, roi_px=(400, 0, 320, 240)), (320, 240), "correct the roi"),
        (replace(VGA, d=[0.1] * 12), (640, 480), "12 coefficients"),
        (replace(VGA, distortion_model="omni"), (640, 480), "'omni'"),
    ],
)
def test_invalid_calibration_is_rejected(calibration, size_px, message):
    with pytest.raises(DinoDepthError, match=message):
        calibration.create_camera_model(size_px, rectified=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"size_px": (0, 0)},
        {"p": [0] * 12},
        {"distortion_model": ""},
        {"distortion_model": "RadTan"},
        {"roi_px": (8, 8, 640, 480)},  # calibrated after cropping
        {"binning": (2, 1)},  # calibrated after binning
    ],
)
def test_equivalent_calibration_gives_same_camera_model(changes):
    expected = VGA.create_camera_model((640, 480), rectified=False)
    assert replace(VGA, **changes).create_camera_model((640, 480), rectified=False) == expected


def test_p_is_used_without_k_or_distortion():
    camera = replace(VGA, k=[0] * 9, d=[]).create_camera_model((640, 480), rectified=False)
    assert (camera.focal_px, camera.is_pinhole) == ((450, 460), True)


@pytest.mark.parametrize("model", ["plumb_bob", "rational_polynomial", "equidistant"])
def test_projection_matches_opencv_for_any_roi_and_binning(model):
    rng = np.random.default_rng(0)
    for _ in range(30):
        d = rng.normal(0, 0.01, {"plumb_bob": 5, "equidistant": 4}.get(model, 8))
        binning, corner = rng.integers(1, 4, 2), rng.integers(0, 100, 2)
        size = 6 * rng.integers(40, 60, 2)
        calibration = Calibration(
            (640, 480), VGA.k, model, list(d), VGA.p, (*corner, *size), tuple(binning)
        )
        camera = calibration.create_camera_model(tuple(size // binning), rectified=False)
        points = rng.uniform((-1, -1, 2), (1, 1, 4), (20, 3))
        project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
        k, zero = np.array(VGA.k, float).reshape(3, 3), np.zeros(3)
        sensor_px = project(points[None], zero, zero, k, d)[0].reshape(-1, 2)
        pixels = camera.project_points(points)[0]
        assert pixels == pytest.approx((sensor_px - corner + 0.5) / binning - 0.5, abs=1e-6)
        assert np.cross(camera.unproject_pixels(pixels), points) == pytest.approx(0, abs=1e-4)
