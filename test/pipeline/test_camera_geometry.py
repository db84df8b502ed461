"""One camera, with a wide or long lens, on its side, or partly hidden by the robot."""

import cv2
import numpy as np
import pytest
from support.bridge_harness import set_stamp
from support.rig_harness import (
    START_NS,
    RigHarness,
    create_camera,
    decode_points,
    get_stationary_pose,
    replace_trajectory,
)

from dinodepth_ros.core.calibration import read_mask
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.ros.decoding.inputs import decode_camera_info
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns

XYZ_RPY = [0.2, 0, 0.6, 0, 0.1, 0]
FISHEYE = create_camera("camera", XYZ_RPY, (400, 300), 190)


@pytest.fixture(scope="module")
def fisheye_rig():
    return RigHarness([FISHEYE], 600, topic_suffixes=("image_rect", "camera_info", "sigma", "scan"))


def test_fisheye_cloud_covers_the_full_field_of_view(fisheye_rig):
    assert len(fisheye_rig.compute_errors()) >= 4
    assert max(fisheye_rig.compute_errors().values()) < 0.1
    points_m = decode_points(fisheye_rig.published["~/points"][-1])
    bearings = np.degrees(np.arctan2(points_m[:, 0], points_m[:, 2]))
    assert bearings.min() < -92
    assert bearings.max() > 92
    scan = fisheye_rig.published["~/scan"][-1]
    assert scan.angle_max > np.radians(92)
    assert not np.isnan(scan.ranges[len(scan.ranges) // 2 - 5 :][:10]).all()
    assert np.isnan(scan.ranges).mean() < 0.3


def test_fisheye_depth_image_is_a_rectified_pinhole(fisheye_rig):
    info, depth_m = (
        fisheye_rig.published["~/depth/camera_info"][-1],
        fisheye_rig.decode_depth_images()[-1],
    )
    assert (info.distortion_model, info.d.any()) == ("plumb_bob", False)
    pinhole = decode_camera_info(info).create_camera_model(depth_m.shape[::-1], rectified=True)
    rays = pinhole.unproject_pixels(pinhole.get_pixel_coordinates())
    x, y = np.rint(FISHEYE.drive.camera_model.project_points(rays)[0]).astype(int).T
    error = (
        depth_m.ravel()
        / (fisheye_rig.render_true_depth(0, get_message_stamp_ns(info))[y, x] * rays[:, 2])
        - 1
    )
    assert np.isfinite(error).mean() > 0.85
    assert np.nanmean(np.abs(error)) < 0.1
    sigma = fisheye_rig.published["~/depth/sigma"][-1]
    assert (sigma.height, sigma.width) == depth_m.shape


def test_stationary_fisheye_gets_scale_from_the_ground():
    rig = RigHarness(
        replace_trajectory([FISHEYE], get_stationary_pose), 0, camera_height=0.6, odom_topic="none"
    )
    assert rig.compute_errors()[0] < 0.08


def test_fisheye_depth_is_propagated():
    class LaggingRigHarness(RigHarness):
        def _predict_frames(self, request):
            if request.stamp_ns < START_NS + 350_000_000:
                super()._predict_frames(request)

    errors = LaggingRigHarness([FISHEYE], 600, carry_forward=True).compute_errors()
    assert max(errors[500], errors[600]) < 0.1


@pytest.mark.parametrize(("roll", "fov_deg"), [(np.pi, 70), (np.pi / 2, 70), (0.8, 70), (0, 15)])
def test_rolled_cameras_and_narrow_lenses(roll, fov_deg):
    rig = RigHarness(
        [create_camera("camera", [0.2, 0, 0.6, roll, 0.1, 0.1], fov_deg=fov_deg, seed=1)], 500
    )
    assert len(rig.compute_errors()) >= 3
    assert max(rig.compute_errors().values()) < 0.1


def test_network_accuracy_is_equal_upside_down(network):
    errors = [
        RigHarness(
            replace_trajectory(
                [create_camera("camera", [0.2, 0, 0.6, roll, 0.2, 0], fov_deg=70)],
                get_stationary_pose,
            ),
            0,
            network=network,
            camera_height=0.6,
        ).compute_errors()[0]
        for roll in (0, np.pi)
    ]
    assert errors[1] == pytest.approx(errors[0], abs=0.02)


def test_frame_waits_for_late_extrinsics_and_is_tiled_upright():
    def delay_extrinsics(messages):
        mount, *rest = messages
        return [*rest[:3], mount, *rest[3:]]

    upside_down = replace_trajectory(
        [create_camera("camera", [0.2, 0, 0.6, np.pi, 0.2, 0])], get_stationary_pose
    )
    errors = RigHarness(
        upside_down, 100, transform_messages=delay_extrinsics, camera_height=0.6
    ).compute_errors()
    assert list(errors) == [0, 100]
    assert max(errors.values()) < 0.05


def test_rolled_camera_with_tf_after_each_image():
    def publish_extrinsics_on_tf(messages):
        _, mount, _ = next(messages)
        for topic, message, now_ns in messages:
            yield topic, message, now_ns
            if topic.endswith("image_raw"):
                set_stamp(mount.transforms[0], now_ns)
                yield "/tf", mount, now_ns

    upside_down = replace_trajectory(
        [create_camera("camera", [0.2, 0, 0.6, np.pi, 0.2, 0])], get_stationary_pose
    )
    assert (
        RigHarness(
            upside_down, 200, transform_messages=publish_extrinsics_on_tf, camera_height=0.6
        ).compute_errors()[200]
        < 0.05
    )


@pytest.fixture
def mask(tmp_path):
    image = np.full((480, 640, 3), 255, np.uint8)
    image[360:, :320] = 0
    cv2.imwrite(str(path := tmp_path / "the hood.png"), image)
    return path


@pytest.mark.parametrize("fov_deg", [70, 190])
def test_mask_invalidates_the_robot_body(mask, fov_deg):
    (camera,) = cameras = replace_trajectory(
        [create_camera("camera", XYZ_RPY, fov_deg=fov_deg)], get_stationary_pose
    )
    rig = RigHarness(
        cameras, 0, camera_height=0.6, mask_files=[mask], topic_suffixes=("image_rect", "scan")
    )
    x, y = camera.drive.camera_model.project_points(decode_points(rig.published["~/points"][0]))[
        0
    ].T
    assert not ((x < 159) & (y > 180)).any()
    assert ((x > 161) & (y > 180)).sum() > 500
    assert np.isnan(rig.decode_depth_images()[0][-5:, 140:155]).all()
    assert np.isfinite(rig.decode_depth_images()[0][-5:, 165:180]).all()
    assert np.isnan(rig.published["~/scan"][0].ranges).mean() < 0.3


def test_mask_is_independent_of_its_file_format(mask):
    expected, gray = read_mask(mask), cv2.imread(str(mask), 0)
    assert expected.mean() == 7 / 8
    layer = np.dstack([0 * gray] * 3 + [255 - gray])  # black paint on a transparent layer
    for name, image in {
        "a.jpg": gray,
        "b.png": gray // 255,
        "c.png": gray.astype("u2") * 257,
        "d.png": layer,
        "e.png": np.dstack([gray] * 3 + [0 * gray + 255]),
    }.items():
        cv2.imwrite(str(mask.with_name(name)), image)
        assert np.array_equal(read_mask(mask.with_name(name)), expected), name


def test_invalid_mask_is_reported(mask):
    wrong_shape = RigHarness([create_camera("camera", XYZ_RPY, (320, 180))], 0, mask_files=[mask])
    assert "the mask is 640x480 but the image is 320x180" in wrong_shape.diagnostic_status.message
    cv2.imwrite(str(mask.with_name("black.png")), np.zeros((48, 64), np.uint8))
    mask.write_text("no image")
    for name, cause in (mask.name, "not a readable"), ("black.png", "hides all"), ("x", "No such"):
        with pytest.raises(DinoDepthError, match=cause):
            read_mask(mask.with_name(name))
