import numpy as np
import pytest

from dinodepth_ros.depth.anchors import NO_RANGE_READINGS, compute_range_anchors
from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.geometry.camera_model import CameraModel

ZEROS = np.zeros((120, 160), np.float32)
WALL = RelativeDepth(
    ZEROS + 1, ZEROS, ZEROS, ZEROS + 0.05, CameraModel((160, 120), (120, 120), (79.5, 59.5))
)


@pytest.mark.parametrize("is_single_beam", [False, True])
def test_empty_scan_returns_no_range_readings(is_single_beam):
    result = compute_range_anchors(np.zeros((0, 3)), WALL, is_single_beam=is_single_beam)
    assert result is NO_RANGE_READINGS
