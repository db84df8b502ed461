from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.inference.two_view.posed_image import MIN_BASELINE_RATIO, PosedImage
from dinodepth_ros.odometry import pose_cnn
from dinodepth_ros.odometry.odometry_gate import OdometryGate
from dinodepth_ros.odometry.sliding_window import SlidingWindow
from dinodepth_ros.odometry.submap import Submap


@pytest.mark.parametrize(
    ("step", "pair_count"), [(1.5 * MIN_BASELINE_RATIO, 2), (0.75 * MIN_BASELINE_RATIO, 3)]
)
def test_scale_is_measured_with_one_inference_per_image_pair(step, pair_count):
    """Of three frames with a short `step`, the first and the last form an additional pair."""
    drive = SimulatedDrive(seed=1, size_px=(160, 120))
    network = Mock(side_effect=lambda x: np.zeros_like(x[..., : pose_cnn.OUTPUT_CHANNELS]))
    cnn = pose_cnn.PoseCnn(network, lambda size_px: size_px, is_metric=True)
    submap = Submap(SimpleNamespace(window=SlidingWindow()), OdometryGate())
    for index in range(3):
        cnn.add_image(
            PosedImage(drive.render_frame(1 + index / 5)[0], drive.camera_model, np.ones((1, 1)))
        )
        submap.estimator.map_from_camera = from_xyz_rpy([0, 0, index * step, 0, 0, 0])
        cnn.update_scale(submap)
    assert np.isfinite(submap.scale.variance)
    assert network.call_count == pair_count
