"""Keyframe and stereo pair extraction from bags, and the holdout split."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
from support.training_data import (
    MESSAGE_BUILDER,
    append_ground_truth,
    generate_right_camera_messages,
    write_messages,
)

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.recorded_settings import write_recorded_settings
from dinodepth_ros.datasets.bags.topic_selection import select_stereo_topics
from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer
from dinodepth_ros.datasets.holdout import HoldoutIntervals, compute_holdout_ranges
from dinodepth_ros.datasets.sample_extraction import extract_samples
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.datasets.simulation.drive import (
    SimulatedDrive,
    SimulatedRecording,
    compute_slalom_pose,
)
from dinodepth_ros.datasets.stereo_samples import extract_stereo_samples
from dinodepth_ros.datasets.training_data import load_evaluation_samples, load_unlabeled_data
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.cli.main import main

DRIVE = SimulatedDrive(seed=1, size_px=(320, 240))


def create_recording(frame_count=30, **drive_changes):
    return SimulatedRecording(replace(DRIVE, **drive_changes), frame_count=frame_count, rate_hz=5)


def create_stationary_recording(frame_count):
    return create_recording(frame_count, trajectory=lambda _: compute_slalom_pose(0))


def generate_messages(recording, frame_count=0, *, exclude=""):
    messages = recording.generate_messages(MESSAGE_BUILDER, frame_count)
    return [(topic, message) for topic, message in messages if topic != exclude]


def generate_stereo_messages(frame_count):
    recording = create_recording(frame_count)
    messages = [*generate_messages(recording), *generate_right_camera_messages(recording)]
    return sorted(messages, key=lambda item: get_message_stamp_ns(item[1]))


def extract_stereo(bag, **overrides):
    topics = select_stereo_topics(bag, {})
    return extract_stereo_samples(bag, topics, overrides, max_samples=10, get_input_size=tuple)


@pytest.fixture(scope="module")
def hall():
    return create_recording()


def test_keyframes_skip_a_pause_and_have_neighbors_with_a_baseline(tmp_path):
    recording = create_recording(
        36, trajectory=lambda time_s: compute_slalom_pose(min(time_s, 3) + max(time_s - 5, 0))
    )
    bag = write_messages(tmp_path / "bag", generate_messages(recording))
    samples = extract_samples(bag, {}, use_ground_truth=False)
    times_s = np.array([s.target_image.stamp_ns - min(recording.images) for s in samples]) / 1e9
    assert not ((times_s > 3.1) & (times_s < 5.1)).any()
    assert min((times_s < 3.1).sum(), (times_s > 5.1).sum()) >= 8
    for sample in samples:
        assert sample.neighbors
        for neighbor in sample.neighbors:
            assert 0.1 < sample.target_image.compute_baseline_m(neighbor) < 0.8


def test_unlabeled_data_has_calibration_and_holdout_per_bag(hall, tmp_path, caplog):
    wide, parked = create_recording(size_px=(384, 216)), create_stationary_recording(6)
    bags = [
        write_messages(tmp_path / name, append_ground_truth(item, generate_messages(item)))
        for name, item in (("a", hall), ("parked", parked), ("b", wide))
    ]
    bags.append(tmp_path / "empty.mcap")
    bags[-1].touch()
    data = load_unlabeled_data(bags, {}, ModelSpec(), stereo=False, hold_out=True)
    assert "parked has no usable frame: 6 waited for" in caplog.text
    assert all(sample.ground_truth_m is None for sample in data.sequence_samples)
    for drive in (hall.drive, wide.drive):
        camera = drive.camera_model.resize_to(ModelSpec().compute_input_size(drive.size_px))
        training, validation = (
            [sample for sample in samples if sample.target_image.camera_model.is_close(camera)]
            for samples in (data.sequence_samples, data.validation_samples)
        )
        assert len(training) > 3 * len(validation) > 6
        last_ns = max(image.stamp_ns for s in training for image in (s.target_image, *s.neighbors))
        assert last_ns < min(sample.target_image.stamp_ns for sample in validation)


def test_each_bag_of_a_directory_uses_its_recorded_settings(hall, tmp_path):
    """Neither bag has extrinsics in TF."""
    for index, recording in enumerate((create_stationary_recording(4), hall), 1):
        messages = generate_messages(recording, exclude="/tf_static")
        bag = write_messages(tmp_path / f"recording_00{index}", messages)
        write_recorded_settings(bag, Settings(mount="0.2 0 0.6 0 0.1 0"), set())
    assert len(load_unlabeled_data([tmp_path], {}, ModelSpec(), stereo=False, hold_out=False)) > 20
    assert 2 < len(load_evaluation_samples(tmp_path, {"pose_net": "model"}, 10)) <= 10


def exclude_topic(topic):
    return partial(generate_messages, exclude=topic)


def generate_pure_rotation_messages(_):
    recording = create_recording(
        10,
        trajectory=lambda time_s: from_xyz_rpy([3, 0, 0, 0, 0, 0.3 * time_s]),
        base_from_camera=from_xyz_rpy([-0.2, 0, 0, 0, 0, 0]) @ DRIVE.base_from_camera,
    )
    return generate_messages(recording)


@pytest.mark.parametrize(
    ("create_messages", "options", "expected"),
    [
        (exclude_topic("/odom"), [], "has no odometry, so no distance is known"),
        (exclude_topic("/camera/camera_info"), [], "no CameraInfo on /camera/camera_info"),
        (exclude_topic("/tf_static"), [], "TF from base_link to camera_optical_frame"),
        (partial(generate_messages, frame_count=9), [], "frames from different places"),
        (generate_pure_rotation_messages, [], "waited for"),
        (generate_messages, ["--recipe", "stereo"], "stereo needs two cameras"),
        (generate_messages, ["--rendered", "4", "--recipe", "adapt"], "need supervised"),
        (generate_messages, ["--no-mask"], "monocular alone"),
    ],
)
def test_unusable_bag_error_message(hall, tmp_path, capsys, create_messages, options, expected):
    bag = write_messages(tmp_path / "bag", create_messages(hall))
    assert main(["train", str(bag), "--out", str(tmp_path / "model"), *options]) == 1
    assert expected in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [bag]


@pytest.mark.parametrize("source", ["tf", "camera_info"])
def test_stereo_baseline_comes_from_tf_or_camera_info(tmp_path, source):
    messages = generate_stereo_messages(4)
    if source == "camera_info":  # stereo drivers use one frame_id for both cameras
        for topic, message in messages:
            if topic.startswith("/camera_right"):
                message.header.frame_id = "camera_optical_frame"
            if topic == "/camera_right/camera_info":
                message.p[3] = -0.15 * message.p[0]
    samples = extract_stereo(write_messages(tmp_path / "bag", messages))
    assert len(samples) == 4
    pose = samples[0].previous_image.compute_relative_pose(samples[0].target_image)
    assert pose[:3, 3] == pytest.approx([0.15, 0, 0], abs=1e-6)


def test_stereo_reads_a_calibration_file_per_camera(tmp_path):
    messages = [item for item in generate_stereo_messages(2) if "info" not in item[0]]
    bag, (width, height) = write_messages(tmp_path / "bag", messages), DRIVE.size_px
    for name, focal_px in ("camera", 300), ("camera_right", 310):
        k = [focal_px, 0, width / 2, 0, focal_px, height / 2, 0, 0, 1]
        (tmp_path / f"{name}.yaml").write_text(f"width: {width}\nheight: {height}\nk: {k}\nd: [0]")
    sample = extract_stereo(bag, calibration_file=f"{tmp_path}/{{camera}}.yaml")[0]
    assert sample.target_image.camera_model.focal_px[0] == 300
    assert sample.previous_image.camera_model.focal_px[0] == 310
    with pytest.raises(DinoDepthError, match="a calibration for each camera"):
        extract_stereo(bag, calibration_file=f"{tmp_path}/camera.yaml")


def test_stereo_topic_selection_excludes_depth_by_encoding(tmp_path):
    header, rgb = MESSAGE_BUILDER.build_header(1, "camera"), np.zeros((48, 64, 3), np.uint8)
    topics = ["/depthai/left/image", "/depthai/right/image"]
    messages = [(topic, MESSAGE_BUILDER.build_image(header, rgb, "rgb8")) for topic in topics]
    depth = MESSAGE_BUILDER.build_image(header, np.ones((48, 64), "f4"), "32FC1")
    bag = write_messages(tmp_path / "bag", [*messages, ("/aligned/image", depth)])
    assert select_stereo_topics(bag, {}) == topics
    assert select_stereo_topics(bag, {"image_topics": ",".join(topics[::-1])}) == topics[::-1]


def test_stereo_applies_a_mask_per_camera(tmp_path):
    bag = write_messages(tmp_path / "bag", generate_stereo_messages(2))
    mask = np.full((240, 320), 255, np.uint8)
    mask[180:] = 0
    cv2.imwrite(str(tmp_path / "right.png"), mask)
    sample, _ = extract_stereo(bag, mask_files=f"none,{tmp_path / 'right.png'}")
    assert sample.target_image.valid_mask.all()
    assert (sample.previous_image.valid_mask == (mask > 0)).all()


def test_validation_bag_accepts_image_topics_override(hall, tmp_path, capsys):
    bag = str(write_messages(tmp_path / "bag", generate_messages(hall, 9)))
    options = ["--validate", bag, "--set", "image_topics=/camera/image_raw", "--recipe", "stereo"]
    assert main(["train", bag, "--out", str(tmp_path / "model"), *options]) == 1
    assert "stereo needs two cameras" in capsys.readouterr().err  # raised after --validate loads


@pytest.mark.parametrize("count", [0, 5, 6, 100, 241, 5000])
def test_holdout_is_one_sixth_in_bounded_segments(count):
    segments = compute_holdout_ranges(count)
    assert sum(map(len, segments)) == pytest.approx(count / 6, abs=1 + len(segments))
    assert all(0 < len(segment) <= 40 and segment[-1] < count for segment in segments)


def test_clock_reset_splits_a_holdout_interval():
    stamps_ns = [*range(1000, 1200), *range(210)]
    samples = [SequenceSample(PosedImage(None, None, None, stamp_ns=ns)) for ns in stamps_ns]
    training = HoldoutIntervals.from_samples(samples).select_training_samples(samples)
    assert len(training) == pytest.approx(410 * 5 / 6, abs=2)


def test_decimating_buffer_keeps_evenly_spaced_items():
    buffer = DecimatingBuffer(100)
    for index in range(1000):
        buffer.add_item(index)
    assert buffer.items == list(range(0, 1000, 16))
