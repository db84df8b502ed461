import numpy as np
import pytest

from dinodepth_ros.core.status import NO_PARALLAX, StatusCode
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.fusion import RelativeDepth, fuse_sparse_depth
from dinodepth_ros.geometry.camera_model import CameraModel

CAMERA = CameraModel((160, 120), (120, 120), (79.5, 59.5))
GROUND_TRUTH = np.tile(
    np.linspace(0.1, 0.6, 120, dtype=np.float32)[:, None], (1, 160)
)  # inverse depth
GROUND_TRUTH[30:60, 60:100] = 0.5  # a vehicle ahead
ZEROS = np.zeros_like(GROUND_TRUTH)


def make_anchors(inverse_depth=GROUND_TRUTH, sigma=0.02, count=250):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, CAMERA.size_px, (count, 2))
    rays = CAMERA.unproject_pixels(pixels)
    inverse_range = inverse_depth[pixels[:, 1], pixels[:, 0]] * rays[:, 2]
    noisy = inverse_range * rng.normal(1, min(sigma, 0.02), count)
    return Anchors(rays, noisy, (sigma * inverse_range) ** 2)


def make_relative_depth(relative):
    return RelativeDepth(relative, ZEROS, ZEROS, ZEROS + 0.05, CAMERA)


def fuse_depth(relative, anchors):
    return fuse_sparse_depth(make_relative_depth(relative), anchors, scale_sigma=0.02)


def compute_error(relative, anchors, region=np.s_[:]):
    return np.abs(fuse_depth(relative, anchors).inverse_depth / GROUND_TRUTH - 1)[region].mean()


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (30, 3), (1, -0.04)])
def test_scale_and_shift_are_recovered(scale, shift):
    assert compute_error(GROUND_TRUTH * scale + shift, make_anchors()) < 0.02


def test_smooth_residual_is_corrected():
    assert (
        compute_error(GROUND_TRUTH * np.linspace(0.8, 1.2, 160, dtype=np.float32), make_anchors())
        < 0.025
    )


def test_far_outliers_on_moving_vehicle_are_ignored():
    measured = GROUND_TRUTH.copy()
    measured[30:60, 60:100] = 0.1
    assert compute_error(GROUND_TRUTH, make_anchors(measured), np.s_[32:58, 62:98]) < 0.05


def test_fit_to_dominant_traffic_is_rejected():
    """Most anchors lie on vehicles and triangulate four times too far; the rest are static."""
    anchors = make_anchors()
    is_dynamic = anchors.rays[:, 0] < 0.3
    mixed = anchors[is_dynamic].scale_ranges(4) + anchors[~is_dynamic]
    assert fuse_depth(GROUND_TRUTH, mixed).code is StatusCode.ALIGNMENT_FAILED


def test_anchors_on_depth_edge_do_not_bias_background():
    measured = GROUND_TRUTH.copy()
    measured[29:61, 59:101] = 0.5
    rays = CAMERA.unproject_pixels(np.array([[x, y] for x in (59, 100) for y in range(30, 60, 2)]))
    corners = Anchors(rays, 0.5 * rays[:, 2], np.full(len(rays), 1e-4))
    assert (
        compute_error(
            GROUND_TRUTH, make_anchors(measured, count=100) + corners, np.s_[30:60, 40:58]
        )
        < 0.03
    )


def test_sigma_is_larger_away_from_the_anchors():
    anchors = make_anchors()
    sigma = fuse_depth(GROUND_TRUTH, anchors[anchors.rays[:, 0] < -0.1]).sigma
    assert sigma[:, 130:].mean() > 1.3 * sigma[:, :40].mean()


def test_few_or_imprecise_anchors_return_no_parallax():
    for anchors in (make_anchors(count=0), make_anchors(count=10), make_anchors(sigma=0.4)):
        assert fuse_depth(GROUND_TRUTH, anchors) == NO_PARALLAX


def test_inconsistent_anchors_return_mismatch():
    assert "agree" in fuse_depth(GROUND_TRUTH[::-1].copy(), make_anchors()).reason


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_non_finite_or_zero_inverse_depth_is_invalid(value):
    relative = GROUND_TRUTH.copy()
    relative[5, 5] = value
    assert make_relative_depth(GROUND_TRUTH).is_valid()
    assert not make_relative_depth(relative).is_valid()
