import numpy as np
import pytest

from dinodepth_ros.depth.cross_view_consistency import (
    DepthView,
    apply_corrections,
    compute_consistency_corrections,
)
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import Rectifier

CAMERA = CameraModel((160, 120), (120, 120), (79.5, 59.5))


def enforce_consistency(*depths_m):
    ones, fov_map = np.ones((120, 160), np.float32), Rectifier(CAMERA, 10**6).full_fov_map
    depths = [MetricDepth(ones / m, 0.05 * ones, 0 * ones, 0 * ones, 50, 0.02) for m in depths_m]
    rays = CAMERA.unproject_pixels(CAMERA.get_pixel_coordinates())
    corrections = compute_consistency_corrections(
        *(DepthView(depth, fov_map) for depth in depths), rays, np.eye(4)
    )
    return [
        apply_corrections(depth, [correction])
        for depth, correction in zip(depths, corrections, strict=True)
    ]


def test_overlapping_depths_are_averaged_and_sigma_increases():
    for depth in enforce_consistency(4.0, 5.0):
        assert 1 / np.median(depth.inverse_depth) == pytest.approx(4.35, rel=0.02)
        assert np.median(depth.sigma) > 0.07


def test_large_difference_corrects_mostly_the_farther_depth():
    near, far = enforce_consistency(4.0, 7.6)
    assert 1 / near.inverse_depth.min() < 4.4
    assert 1 / np.median(far.inverse_depth) < 5.5
    assert np.median(far.sigma) > 0.2
