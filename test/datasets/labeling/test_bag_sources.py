import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import label_accuracy
from support.sensors import (
    CAMERA_FRAME,
    MESSAGE_BUILDER,
    START_NS,
    LabelScore,
    SensorPlatform,
    create_cloud_message,
    create_header,
    create_odometry_message,
    create_pinhole_model,
    distort_image,
)

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.recorded_settings import write_recorded_settings
from dinodepth_ros.datasets.bags.writer import BagWriter
from dinodepth_ros.datasets.labeling.depth_camera import label_from_depth_camera
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.ros.decoding.poses import decode_odometry

COLOR_MODEL, DEPTH_MODEL = create_pinhole_model(320, 240), create_pinhole_model(212, 160, 0.6)


@pytest.mark.parametrize(
    "lidar_options",
    [
        {"outdoors": True, "rings": 32, "fog": 0.1, "exhaust": 0.7},
        {"outdoors": False, "rings": 32, "fog": 0.1, "exhaust": 0.7},
        {"outdoors": False, "rings": 16},
    ],
)
def test_lidar_labels_match_ground_truth(tmp_path, lidar_options):
    score = label_accuracy.score_lidar_labels(tmp_path, 200, COLOR_MODEL, **lidar_options)
    assert score.inlier_fraction > 0.98
    assert score.coverage > 0.6


def test_point_times_deskew_sweep(write_bag, run_label, caplog):
    robot = SensorPlatform(201, outdoors=True, time_scale=2)
    points_m, delay_s, _ = robot.simulate_lidar_scan(0)
    messages, scores = list(robot.generate_messages([0.04])), []
    for name, point_times_s in (("timed", delay_s), ("untimed", None)):
        bag = write_bag(
            [*messages, ("/points", create_cloud_message(0, points_m, point_times_s))], name
        )
        scores.append(
            LabelScore.from_depth(run_label("lidar", bag)[0].depth_m, robot.render_frame(0.04)[1])
        )
        assert ("no time per point" in caplog.text) == (point_times_s is None)
    assert scores[0].inlier_fraction > 0.99
    assert scores[1].errors.mean() > 2 * scores[0].errors.mean()


def test_tf_odometry_and_outlier_stamps_give_same_labels(tmp_path, write_bag, run_label):
    robot = SensorPlatform(202)
    messages = [
        *robot.generate_messages([0.04]),
        ("/points", create_cloud_message(0, *robot.simulate_lidar_scan(0, rings=16)[:2])),
    ]
    (expected,) = run_label("lidar", write_bag(messages))
    with BagWriter(tmp_path / "modified") as writer:
        writer.now_ns = START_NS  # logs the outlier stamps before the valid image
        for time_s in (900, 901):
            outlier = MESSAGE_BUILDER.build_image(
                create_header(time_s, CAMERA_FRAME), expected.image[::-1], "rgb8"
            )
            writer.publish("/rgb/image_raw", outlier)
        for topic, message in messages:
            if topic == "/odom":
                pose = decode_odometry(message, 0).world_from_child
                topic = "/tf"
                message = MESSAGE_BUILDER.build_transform(message.header, "base_link", pose)
            writer.publish(topic, message)
    (actual,) = run_label("lidar", tmp_path / "modified")
    assert (actual.image == expected.image).all()
    assert np.mean(actual.depth_m != expected.depth_m) < 1e-4


def test_lidar_errors_report_cause(write_bag, get_label_error):
    robot = SensorPlatform(202)
    points_m, delay_s, _ = robot.simulate_lidar_scan(0, rings=8)
    messages = list(robot.generate_messages([0.04, 0.14]))
    noise = np.random.default_rng(0).normal(0, 20, (3000, 3))
    no_odometry = [item for item in messages if item[0] != "/odom"]
    no_info = [item for item in messages if "info" not in item[0]]
    cloud = create_cloud_message(0, points_m, delay_s)
    cases = [
        (messages, [], "no PointCloud2 topic"),
        (messages, [cloud, cloud], "choose with --points: /a, /b"),
        (messages, [create_cloud_message(0, points_m, frame_id="os")], "TF from base_link to 'os'"),
        (messages, [create_cloud_message(0, points_m, frame_id="odom")], "driver's own cloud"),
        (messages, [create_cloud_message(0.3, points_m)], "synchronize the sensors"),
        (messages, [create_cloud_message(9, points_m)], "no odometry at"),
        (messages, [create_cloud_message(0, points_m[:0])], "no point is in the camera's view"),
        (messages, [create_cloud_message(0, noise)], "form a surface"),
        (no_odometry, [cloud], "record odometry"),
        (no_info, [cloud], "no CameraInfo"),
    ]
    for index, (case_messages, clouds, cause) in enumerate(cases):
        bag = write_bag([*case_messages, *zip(("/a", "/b"), clouds, strict=False)], f"bag{index}")
        assert cause in get_label_error("lidar", bag)


def test_stationary_lidar_needs_no_odometry(write_bag, run_label):
    robot = SensorPlatform(202, time_scale=0)
    sweep = create_cloud_message(0, *robot.simulate_lidar_scan(0, rings=16)[:2])
    (sample,) = run_label(
        "lidar", write_bag([*robot.generate_messages([0, 0.1], odometry=False), ("/a", sweep)])
    )
    assert LabelScore.from_depth(sample.depth_m, robot.render_frame(0)[1]).inlier_fraction > 0.97


@pytest.mark.parametrize("depth_model", [DEPTH_MODEL, create_pinhole_model(400, 300, 0.9)])
def test_depth_camera_labels_match_ground_truth(tmp_path, depth_model):
    score = label_accuracy.score_depth_camera_labels(tmp_path, 203, COLOR_MODEL, depth_model)
    assert score.inlier_fraction > 0.995
    assert score.coverage > 0.6


def test_handheld_depth_camera_with_distorted_color_camera(write_bag, run_label, get_label_error):
    robot, camera_model = SensorPlatform(204), replace(COLOR_MODEL, distortion=(0.15, 0, 0, 0, 0))
    rgb, truth_m = robot.render_frame(0)
    color_header, depth_header = create_header(0, CAMERA_FRAME), create_header(0, "depth")
    depth_m = robot.simulate_depth_image(0, DEPTH_MODEL)[0]
    depth_from_camera = np.linalg.inv(robot.base_from_depth) @ robot.base_from_camera
    messages = [
        (
            "/tf_static",
            MESSAGE_BUILDER.build_transform(depth_header, CAMERA_FRAME, depth_from_camera),
        ),
        ("/rgb/camera_info", MESSAGE_BUILDER.build_camera_info(color_header, camera_model)),
        (
            "/rgb/image_raw",
            MESSAGE_BUILDER.build_image(color_header, distort_image(camera_model, rgb), "rgb8"),
        ),
        ("/depth/image", MESSAGE_BUILDER.build_image(depth_header, depth_m, "32FC1")),
        ("/depth/camera_info", MESSAGE_BUILDER.build_camera_info(depth_header, DEPTH_MODEL)),
    ]
    (sample,) = run_label("depth", write_bag(messages), "--set", "max_range=5")
    assert sample.camera_model == COLOR_MODEL
    rectified_error, distorted_error = (
        cv2.norm(image, rgb) for image in (sample.image, distort_image(camera_model, rgb))
    )
    assert rectified_error < 0.6 * distorted_error
    assert LabelScore.from_depth(sample.depth_m, truth_m).inlier_fraction > 0.995
    assert 4.5 < sample.depth_m.max() <= 5
    assert "CameraInfo on /depth/camera_info" in get_label_error(
        "depth", write_bag(messages[:-1], "a")
    )
    assert "to 'depth'" in get_label_error("depth", write_bag(messages[1:], "b"))


def generate_rgbd_messages(duration_s):
    """Stationary for a third of `duration_s`, then at 1 m/s. Depth is registered to color."""
    camera_model = create_pinhole_model(160, 120)
    base_from_camera = SensorPlatform(0).base_from_camera
    rgb, depth_m = np.zeros((120, 160, 3), np.uint8), np.full((120, 160), 2, np.float32)
    header = create_header(0, "base_link")
    yield "/tf_static", MESSAGE_BUILDER.build_transform(header, "camera", base_from_camera)
    for time_s in np.arange(0, duration_s, 0.1):
        pose, header = np.eye(4), create_header(time_s, "camera")
        pose[0, 3] = max(time_s - duration_s / 3, 0)
        yield "/odom", create_odometry_message(time_s, pose)
        yield "/rgb/camera_info", MESSAGE_BUILDER.build_camera_info(header, camera_model)
        yield "/rgb/image", MESSAGE_BUILDER.build_image(header, rgb, "rgb8")
        yield "/aligned/image", MESSAGE_BUILDER.build_image(header, depth_m, "32FC1")


def test_frames_are_spaced_by_distance_and_memory_is_bounded(write_bag):
    peak_bytes = []
    for duration_s in (15, 45):
        bag = write_bag(generate_rgbd_messages(duration_s), f"bag{duration_s}")
        tracemalloc.start()
        count = sum(1 for _ in label_from_depth_camera(bag, {}, None, spacing_m=1.95))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == duration_s // 3
    assert peak_bytes[1] < peak_bytes[0] + 3e6  # the second bag is 40 MB larger


def test_landmark_labels_match_ground_truth(write_bag, run_label, get_label_error):
    recording = SimulatedRecording(SimulatedDrive(205), frame_count=16, rate_hz=8)
    messages = list(recording.generate_messages(MESSAGE_BUILDER))
    samples = run_label("landmarks", write_bag(messages))
    truths_m = [label_accuracy.find_true_depth(sample, recording) for sample in samples]
    score = LabelScore.from_scores(
        [LabelScore.from_depth(s.depth_m, t) for s, t in zip(samples, truths_m, strict=True)]
    )
    assert len(samples) >= 5
    assert score.inlier_fraction > 0.95
    assert "drive some way" in get_label_error("landmarks", write_bag(messages[:12], "short"))


def test_labeling_uses_recorded_settings(write_bag, run_label, get_label_error):
    robot = SensorPlatform(202)
    sweep = create_cloud_message(0, *robot.simulate_lidar_scan(0, rings=8)[:2])
    bag = write_bag([*robot.generate_messages([0.04]), ("/points", sweep)])
    write_recorded_settings(bag, Settings(image_topics=("/rgb/image_raw",), time_offset=0.5), set())
    assert "no image is stamped within" in get_label_error("lidar", bag)
    assert len(run_label("lidar", "--set", "time_offset=0", bag)) == 1


def test_rig_recording_is_labeled_for_first_camera(write_bag, run_label):
    messages = list(generate_rgbd_messages(1))
    messages += [(t.replace("/rgb/", "/rear/"), m) for t, m in messages if t.startswith("/rgb/")]
    bag = write_bag(messages)
    write_recorded_settings(bag, Settings(image_topics=("/rgb/image", "/rear/image")), set())
    assert np.median(run_label("depth", bag)[0].depth_m) == 2


def test_masked_pixels_have_no_labels(tmp_path, write_bag, run_label):
    mask = np.full((120, 160), 255, np.uint8)
    mask[90:] = 0
    cv2.imwrite(str(file := tmp_path / "mask.png"), mask)
    bag = write_bag(generate_rgbd_messages(1))
    depth_m = run_label("depth", "--set", f"mask_files={file}", bag)[0].depth_m
    assert depth_m[10:90, 10:-10].all()
    assert not depth_m[90:].any()
