"""Real rigs and fisheyes, with the real network."""

import itertools

import cv2
import numpy as np
import pytest
from support.rig_metrics import RING_CAMERA_NAMES, compute_cross_view_errors, run_rig_bag
from support.scoring import score_camera

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.image_files import read_rgb_image
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.tools.predict.colorizers import CalibratedColorizer


@pytest.mark.parametrize("odom", ["/odom", "none"])
def test_six_cameras_on_a_car(data, tmp_path, odom):
    run_rig_bag(source := data / "bags/ddad_rig", tmp_path / "out", RING_CAMERA_NAMES, odom)
    metrics = [
        score_camera(data.parent, source, tmp_path / "out", camera) for camera in RING_CAMERA_NAMES
    ]
    assert np.mean([each["abs_rel"] for each in metrics]) < 0.2
    assert np.mean([each["coverage"] for each in metrics]) > 0.7
    assert max(compute_cross_view_errors(source, tmp_path / "out")) < 0.1


def test_stereo_pair_needs_no_odometry(data, tmp_path, write_bag):
    with BagReader(data / "bags/kitti_0005") as bag:
        topics = [topic for topic in bag.topic_types if "odom" not in topic]
        source = write_bag(itertools.islice(bag.read_messages(topics), 32))
    run_rig_bag(source, tmp_path / "out", ["camera", "camera_right"], "none")
    metrics = score_camera(data.parent, source, tmp_path / "out", "camera")
    assert metrics["scale_error"] < 0.05
    assert metrics["coverage"] > 0.85


@pytest.mark.parametrize(("name", "limit"), [("back", 0.03), ("right", 0.08)])
def test_tilted_fisheye_ground_is_flat_and_seamless(data, lite, monkeypatch, name, limit):
    """They look 30° and 45° down, with unknown extrinsics. Unleveled, both are 16% off.

    It runs in FP32. In INT8, one gray level of noise decides whether a printed mat in `back` is
    classified as floor, which moves the median between 0.02 and 0.045.
    """
    monkeypatch.setattr(
        "dinodepth_ros.inference.session.get_precision_variants", lambda *_: ["fp32"]
    )
    network = InferenceSession(lite, "cpu")
    colorizer = CalibratedColorizer(
        network, Settings(calibration_file=f"{data}/fisheye/{name}.yaml")
    )
    relative = colorizer.predict_relative_depth(read_rgb_image(data / f"fisheye/{name}.jpg"))
    floor = cv2.erode((relative.ground_probability > 0.7).view(np.uint8), np.ones((9, 9))) > 0
    points = (
        get_unit_depth_rays(relative.camera_model.resize_to(floor.shape[::-1]))
        / relative.inverse_depth[..., None]
    )
    height = 1 - points @ np.linalg.pinv(points[floor]).sum(axis=1)  # in the camera's heights
    assert floor.mean() > 0.12
    assert np.median(np.abs(height[floor])) < limit
    assert np.quantile(np.abs(np.diff(height))[floor[:, 1:] & floor[:, :-1]], 0.99) < 0.03


def test_pixels_beyond_the_monotonic_lens_range_are_black(data, network):
    colorizer = CalibratedColorizer(network, Settings(calibration_file=f"{data}/fisheye/left.yaml"))
    colors = colorizer(read_rgb_image(data / "fisheye/left.jpg"))
    assert not colors[:, :80].any()
    assert colors[200:500, 200:800].any(axis=2).all()


def test_predict_accepts_a_fisheye_calibration(data, tmp_path):
    arguments = str(data / "fisheye/front.jpg"), str(tmp_path / "depth.png")
    assert (
        main(["predict", *arguments, "--set", f"calibration_file={data}/fisheye/front.yaml"]) == 0
    )
    blue, _, red = cv2.imread(arguments[1]).astype(int).transpose(2, 0, 1)
    assert red.shape == (640, 960)
    assert not (red + blue)[:5, :5].any()  # outside the lens
    assert (red - blue)[550, 480] > 50 > 0 > (red - blue)[250, 200]
