import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from support.pipeline_harness import assert_depth_accurate

from dinodepth_ros import Depth, DepthCamera, DinoDepthError, relative_depth
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive

DRIVE = SimulatedDrive(seed=1, size_px=(400, 300))
MATRIX, MOUNT = DRIVE.camera_model.matrix, (0.2, 0, 0.6, 0, 0.1, 0)
TIMES_S = np.arange(6) / 5
GRAY = np.zeros((300, 400), np.uint8)


@pytest.fixture(scope="module")
def renders():
    return [DRIVE.render_frame(time_s) for time_s in TIMES_S]


def test_documented_example_gives_metric_depth(renders, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(example.splitlines()) <= 10
    monkeypatch.chdir(tmp_path)
    camera_model = {"camera_matrix": MATRIX.tolist(), "distortion_coefficients": [0] * 5}
    Path("camera.yaml").write_text(yaml.safe_dump(camera_model | {"resolution": [400, 300]}))
    np.save("times.npy", TIMES_S)
    np.save("poses.npy", [DRIVE.trajectory(time_s) @ DRIVE.base_from_camera for time_s in TIMES_S])
    for index, (rgb, _) in enumerate(renders):
        cv2.imwrite(f"{index}.png", rgb[..., ::-1])

    exec(example, names := {})

    lines = capsys.readouterr().out.splitlines()
    assert [float(line.split()[0]) for line in lines] == TIMES_S.tolist()
    assert "waiting for parallax" in lines[0]
    depth, (rgb, truth_m) = names["depth"], renders[-1]
    assert isinstance(depth, Depth)
    assert_depth_accurate(depth.depth_m, truth_m)
    assert np.array_equal(np.isfinite(depth.sigma), np.isfinite(depth.depth_m))
    points_m, colors = np.hsplit(np.loadtxt("points.xyz"), 2)
    x, y, _ = np.rint(depth.intrinsics_px @ points_m.T / points_m[:, 2]).astype(int)
    assert len(points_m) > 5000
    assert np.allclose(depth.depth_m[y, x], points_m[:, 2])
    assert np.array_equal(rgb[y, x], colors)


def test_independent_pose_rate_and_reused_buffers(renders):
    depths, image, pose = [], np.empty_like(renders[0][0]), np.eye(4)
    with DepthCamera(MATRIX, distortion=np.zeros((1, 5)), mount=MOUNT) as camera:
        for time_s, (rgb, _) in zip(TIMES_S, renders, strict=True):
            pose[:] = DRIVE.trajectory(time_s - 0.05).round(4)
            depths += camera.push(1.7e9 + time_s - 0.05, pose=pose)
            image[:] = rgb
            depths += camera.push(1.7e9 + time_s, image)
            image[:] = 0
            with pytest.raises(DinoDepthError, match="not after the last image's"):
                camera.push(1.7e9 + time_s, rgb, np.eye(4))  # and its pose must not count
        depths += camera.flush()
    assert [depth.stamp_s for depth in depths] == (1.7e9 + TIMES_S).tolist()
    assert_depth_accurate(depths[-2].depth_m, renders[-2][1])


@pytest.mark.parametrize("height_m", [0.6, 0])
def test_without_poses_only_the_ground_gives_scale(renders, height_m):
    with DepthCamera(MATRIX, mount=MOUNT, camera_height=height_m) as camera:
        (depth,) = camera.push(0, renders[0][0]) + camera.flush()
    if height_m:
        assert_depth_accurate(depth.depth_m, renders[0][1], limit=0.15)
    else:
        assert depth.reason.startswith("waiting for a pose")
        assert (depth.depth_m, depth.sigma, depth.points_m, depth.point_colors) == (None,) * 4


def test_poses_in_wrong_axes_give_no_depth(renders):
    with DepthCamera(MATRIX) as camera:
        for time_s, (rgb, _) in zip(TIMES_S, renders, strict=True):
            (depth,) = camera.push(
                time_s, rgb, DRIVE.trajectory(time_s)
            )  # the robot's, without a mount
            assert depth.depth_m is None
    assert "agrees with the camera" in depth.reason


def test_relative_depth_matches_ground_truth_up_to_scale(renders):
    rgb, truth_m = renders[0]
    depth = relative_depth(rgb)
    assert (depth.shape, depth.dtype) == (truth_m.shape, np.float32)
    assert np.median(depth[np.isfinite(depth)]) == pytest.approx(1, abs=0.001)
    assert_depth_accurate(depth * np.median(truth_m), truth_m, limit=0.2)
    assert relative_depth(rgb[..., 1]).shape == truth_m.shape


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        ("missing.yaml", {}, "cannot read calibration_file missing.yaml"),
        (Path("camera.yaml"), {"distortion": [0.1]}, "a file has its own"),
        (MATRIX.T, {}, r"calibration must be \[\[fx"),
        ([300, 300, 200, 150], {}, r"calibration must be of shape \(3, 3\)"),
        (MATRIX, {"odom_topic": "/odom"}, "no setting 'odom_topic'; there are: model"),
        (MATRIX, {"max_range": None}, "max_range is 'None'"),
        (MATRIX, {"mount": np.eye(4)}, "use six numbers"),
        (MATRIX, {"camera_height": 0.5}, "needs mount"),
        (MATRIX, {"model": Path("nothing")}, "no model 'nothing'"),
    ],
)
def test_invalid_constructor_arguments_are_rejected(calibration, options, message):
    with pytest.raises(DinoDepthError, match=message):
        DepthCamera(calibration, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "both are None"),
        ((GRAY, 0), "stamp_s must be one number"),
        ((1.7e18, GRAY), "must be in seconds"),
        ((np.nan, GRAY), "stamp_s must be finite"),
        ((0, "0.png"), "must be uint8.* not str"),
        ((0, GRAY / 255), r"not float64 \(300, 400\)"),
        ((0, np.stack([GRAY] * 3)), r"not uint8 \(3, 300, 400\)"),
        ((0, GRAY[:8, :8]), "each side must be"),
        ((0, GRAY[:150, :200]), "is not that of a 200x150 image"),
        ((0, GRAY, np.eye(4)[:3]), r"pose must be of shape \(4, 4\)"),
        ((0, GRAY, DRIVE.trajectory(1).T), "pose must be a rotation"),
        ((0, GRAY, np.diag([1, 1, -1, 1])), "pose must be a rotation"),
        ((0, GRAY, np.diag([2, 2, 2, 1])), "pose must be a rotation"),
    ],
)
def test_invalid_push_arguments_are_rejected(arguments, message):
    with pytest.raises(DinoDepthError, match=message):
        DepthCamera(MATRIX).push(*arguments)


def test_import_loads_no_heavy_dependency():
    program = """
import sys, dinodepth_ros
assert not {"numpy", "cv2"} & set(sys.modules)
assert not hasattr(dinodepth_ros, "nothing")
from dinodepth_ros import *
assert not {"rclpy", "rosbags", "torch", "onnxruntime"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
