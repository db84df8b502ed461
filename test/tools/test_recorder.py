import errno
import logging
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader

from dinodepth_ros.core.calibration import read_calibration, read_mask
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings, parse_settings
from dinodepth_ros.datasets.bags.discovery import SETTINGS_FILE, find_bags
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.recorded_settings import (
    merge_recorded_settings,
    read_recorded_settings,
)
from dinodepth_ros.datasets.bags.topic_selection import select_topics
from dinodepth_ros.datasets.bags.writer import create_rosbags_message, serialize_message
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.ros.decoding.images import ImageDecoder
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.tools.record import disk_quota, split_writer
from dinodepth_ros.tools.record.disk_quota import QuotaExceededError
from dinodepth_ros.tools.record.recorder import SYNC_PERIOD_S, AsyncBagWriter, Recorder
from dinodepth_ros.tools.run import runner

BUILDER = MessageBuilder(create_rosbags_message)
RAW_TOPIC, JPEG_TOPIC, INFO_TOPIC = (
    "/camera/image_raw",
    "/camera/image_raw/compressed",
    "/camera/camera_info",
)
NOISE_IMAGE = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
GRADIENT_IMAGE = np.dstack(np.broadcast_arrays(*np.ogrid[:120, :160], 200)).astype(np.uint8)


def create_header(time_s, frame_id="camera"):
    return BUILDER.build_header(round(time_s * 1e9), frame_id)


def add_message(recorder, topic, message, time_s):
    data = bytes(serialize_message(message))
    recorder.add_message(topic, message.__msgtype__, data, round(time_s * 1e9))


def add_drive_messages(recorder, times_s, image=GRADIENT_IMAGE):
    """Add two static transforms and one CameraInfo, then an image and odometry at each time."""
    for child in ("camera", "lidar"):
        transform = BUILDER.build_transform(create_header(1, "base_link"), child, np.eye(4))
        add_message(recorder, "/tf_static", transform, 1)
    camera_model = CameraModel((160, 120), (99, 99), (80, 60))
    add_message(recorder, INFO_TOPIC, BUILDER.build_camera_info(create_header(1), camera_model), 1)
    zeros = np.zeros((6, 6))
    for time_s in times_s:
        shifted = np.roll(image, time_s - 2, axis=1)  # MCAP would compress identical images
        add_message(
            recorder, RAW_TOPIC, BUILDER.build_image(create_header(time_s), shifted, "rgb8"), time_s
        )
        odometry = BUILDER.build_odometry(
            create_header(time_s, "odom"), "base_link", np.eye(4), zeros[0], [zeros] * 2
        )
        add_message(recorder, "/odom", odometry, time_s)


def create_recording(directory, times_s=(2, 3), image=GRADIENT_IMAGE, max_gb=1, **values):
    with closing(Recorder(directory, parse_settings(values), max_gb)) as recorder:
        add_drive_messages(recorder, times_s, image)
    return recorder.recording_directory


def read_messages(path, topic):
    with BagReader(path) as bag:
        return [message for _, message in bag.read_messages([topic])]


def read_image_stamps_s(path):
    return [
        get_header_stamp_ns(message.header) / 1e9 for message in read_messages(path, JPEG_TOPIC)
    ]


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_each_split_starts_with_static_transforms_and_camera_info(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "MAX_SPLIT_BYTES", 500_000)
    directory = create_recording(tmp_path / "new" / "drives", range(2, 42), NOISE_IMAGE)
    splits = sorted(directory.glob("*.mcap"))
    assert len(splits) >= 3
    assert read_image_stamps_s(directory.parent) == list(range(2, 42))
    for split in splits:
        (static,) = read_messages(copy := shutil.copy(split, tmp_path / "copy.mcap"), "/tf_static")
        assert [item.child_frame_id for item in static.transforms] == ["camera", "lidar"]
        with BagReader(copy) as bag:
            order = [topic for topic, _ in bag.read_messages(bag.topic_types)]
        assert order[:2] == ["/tf_static", INFO_TOPIC]
        assert read_recorded_settings(split)["image_topics"] == [JPEG_TOPIC]


def test_rosbags_reads_recording_with_latched_tf_static(tmp_path):
    directory = create_recording(tmp_path, [2, 3, 1000])  # two split files
    with AnyReader([directory]) as reader:
        assert (reader.message_count, reader.start_time) == (10, 2 * 10**9)
        qos_profiles = {c.topic: c.ext.offered_qos_profiles for c in reader.connections}
        messages = [reader.deserialize(raw, c.msgtype) for c, _, raw in reader.messages()]
    assert len(messages) == 10
    assert [qos.durability.name for qos in qos_profiles["/tf_static"]] == ["TRANSIENT_LOCAL"]
    assert not qos_profiles["/odom"]


def test_backward_clock_jump_keeps_order_and_time_zero_is_skipped(tmp_path):
    assert read_image_stamps_s(create_recording(tmp_path, [0, 5, 6, 2, 3])) == [5, 6, 2, 3]


def test_color_images_become_jpeg_and_other_messages_are_lossless(tmp_path, caplog):
    depth_m = np.random.default_rng(0).random((120, 160), np.float32)
    lossless = {
        "/depth/meters": BUILDER.build_image(create_header(3), depth_m, "32FC1"),
        "/depth/millimeters": BUILDER.build_image(
            create_header(3), (depth_m * 9000).astype("u2"), "mono16"
        ),
        "/rear/image/compressed": BUILDER.build_jpeg_image(create_header(3), NOISE_IMAGE),
    }
    with closing(Recorder(tmp_path, Settings(), 1)) as recorder:
        add_drive_messages(recorder, [2])
        add_message(
            recorder,
            RAW_TOPIC,
            BUILDER.build_image(create_header(3), GRADIENT_IMAGE, "no such encoding"),
            3,
        )
        recorder.add_message(RAW_TOPIC, "sensor_msgs/msg/Image", b"\0\1\0\0cut", 3 * 10**9)
        add_message(
            recorder,
            "/right/image",
            BUILDER.build_image(create_header(3), GRADIENT_IMAGE[..., ::-1], "bgr8"),
            3,
        )
        for topic, message in lossless.items():
            add_message(recorder, topic, message, 3)
    assert caplog.text.count("Not recording the unusable messages") == 1
    for topic in (JPEG_TOPIC, "/right/image/compressed"):
        (jpeg,) = read_messages(tmp_path, topic)
        assert jpeg.header.frame_id == "camera"
        assert len(jpeg.data) < GRADIENT_IMAGE.nbytes / 10
        assert (
            np.abs(ImageDecoder().decode_image(jpeg)[0] - GRADIENT_IMAGE.astype(int)).mean() < 1.5
        )
    for topic, message in lossless.items():
        assert np.array_equal(read_messages(tmp_path, topic)[0].data, message.data)


def test_restart_preserves_files_and_creates_none_without_images(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    first_path = create_recording(tmp_path, [2, 3])
    before = read_files(tmp_path)
    assert create_recording(tmp_path, []) is None
    assert read_files(tmp_path) == before
    second_path = create_recording(tmp_path, [2, 4])
    assert read_files(tmp_path).items() > before.items()
    assert find_bags(tmp_path) == [first_path, second_path]
    assert (read_image_stamps_s(first_path), read_image_stamps_s(second_path)) == ([2, 3], [2, 4])
    with pytest.raises(
        DinoDepthError, match=r"contains 2 recordings.*recording_001, recording_002"
    ):
        BagReader(tmp_path)


@pytest.mark.parametrize("is_synced", [False, True])
def test_quota_covers_all_recordings_and_finalizes_the_last(tmp_path, caplog, is_synced):
    create_recording(tmp_path, range(2, 12), NOISE_IMAGE)

    def generate_times_s():
        for time_s in range(2, 200):
            yield time_s
            if is_synced:
                recorder.sync_to_disk()

    with (
        pytest.raises(QuotaExceededError, match=r"reached record_max_gb, 0\.004"),
        closing(Recorder(tmp_path, Settings(), 0.004)) as recorder,
    ):
        add_drive_messages(recorder, generate_times_s(), NOISE_IMAGE)
    assert 2.5e6 < sum(map(len, read_files(tmp_path).values())) <= 4e6
    assert len(read_image_stamps_s(recorder.recording_directory)) == recorder.image_count
    assert not any(entry.levelno > logging.INFO for entry in caplog.records)
    with pytest.raises(QuotaExceededError):
        Recorder(tmp_path, Settings(), 0.003)


def test_low_free_space_stops_recording(tmp_path, monkeypatch):
    with closing(Recorder(tmp_path, Settings(), 1)) as recorder:
        add_drive_messages(recorder, [2])
        monkeypatch.setattr(disk_quota.shutil, "disk_usage", lambda _: SimpleNamespace(free=9e8))
        recorder.sync_to_disk()
        with pytest.raises(QuotaExceededError, match="only 1 GB left"):
            add_drive_messages(recorder, [3])
    assert read_image_stamps_s(tmp_path) == [2]


def test_file_as_output_directory_is_rejected_and_preserved(tmp_path):
    (file := tmp_path / "existing").write_text("user data")
    with pytest.raises(DinoDepthError, match="it is a file"):
        create_recording(file)
    assert file.read_text() == "user data"


def record_until_killed(directory):
    add_drive_messages(AsyncBagWriter(Recorder(Path(directory), Settings(), 1)), range(2, 12))
    while not list(Path(directory).glob("*/metadata.yaml")):
        time.sleep(0.05)
    time.sleep(4 * SYNC_PERIOD_S)
    signal.raise_signal(signal.SIGKILL)


def test_synced_messages_survive_sigkill(tmp_path):
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['record_until_killed'](sys.argv[2])"
    process = subprocess.run([sys.executable, "-c", script, __file__, tmp_path], timeout=60)
    assert process.returncode == -signal.SIGKILL
    assert read_image_stamps_s(tmp_path) == list(range(2, 12))
    assert read_recorded_settings(tmp_path)["odom_topic"] == "/odom"
    (split,) = tmp_path.glob("*/*.mcap")
    metadata = yaml.safe_load((split.parent / "metadata.yaml").read_text())
    assert metadata["rosbag2_bagfile_information"]["relative_file_paths"] == [split.name]
    with split.open("ab") as file:  # zero padding, as after a power failure
        file.write(bytes(5000))
    assert read_image_stamps_s(tmp_path) == list(range(2, 12))


def test_stalled_disk_drops_images_but_no_odometry(tmp_path, monkeypatch):
    recorder, disk_ready = Recorder(tmp_path, Settings(), 1), threading.Event()
    monkeypatch.setattr(
        recorder,
        "add_message",
        lambda *a, add_message=recorder.add_message: disk_ready.wait() and add_message(*a),
    )
    with closing(AsyncBagWriter(recorder)) as writer:
        add_drive_messages(writer, range(2, 42))
        disk_ready.set()
    assert (len(read_image_stamps_s(tmp_path)), writer.dropped_count, writer.error) == (
        30,
        10,
        None,
    )
    assert len(read_messages(tmp_path, "/odom")) == 40


def test_io_error_is_reported(tmp_path, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(split_writer.os, "fsync", raise_io_error)
    with closing(AsyncBagWriter(Recorder(tmp_path, Settings(), 1))) as writer:
        add_drive_messages(writer, [2])
    assert writer.error.errno == errno.EIO


def test_settings_and_calibration_are_relocatable(tmp_path):
    cameras = {
        f"cam{i}": {
            "camera_model": "pinhole",
            "intrinsics": [100 + i, 100, 80, 60],
            "distortion_model": "radtan",
            "distortion_coeffs": [0, 0, 0, 0],
            "resolution": [160, 120],
        }
        for i in range(2)
    }
    (chain := tmp_path / "chain.yaml").write_text(yaml.safe_dump(cameras))
    overrides = {"mount": "0 0 1 0 0 0", "time_offset": -0.02, "range_topic": "/inactive"}
    directory = create_recording(
        tmp_path / "a", calibration_file=f"file://{chain}#cam1", model="x", **overrides
    )
    chain.unlink()
    values = read_recorded_settings(moved := directory.rename(tmp_path / "renamed"))
    assert not values.keys() & {"model", "backend", "range_topic"}
    with BagReader(moved) as bag:
        settings = select_topics(bag, parse_settings(values), values.keys())
    assert (settings.mount, settings.time_offset) == (overrides["mount"], -0.02)
    assert read_calibration(settings.calibration_file, JPEG_TOPIC).k[0] == 101
    assert (
        merge_recorded_settings(moved, {"image_topics": [RAW_TOPIC]})["mount"] == overrides["mount"]
    )
    other = merge_recorded_settings(moved, {"image_topics": ["/rear/image"]})
    assert not other.keys() & {"mount", "calibration_file", "time_offset"}
    assert other["odom_topic"] == "/odom"


def test_rig_recording_stores_active_cameras_and_their_masks(tmp_path):
    cv2.imwrite(str(mask := tmp_path / "rear mask.png"), np.full((12, 16), 255, np.uint8))
    names = [f"/{camera}/image_raw" for camera in ("front", "inactive", "rear")]
    values = {"image_topics": names, "mask_files": ["none", "none", mask], "camera_height": 1}
    image = BUILDER.build_image(create_header(1), np.zeros((120, 160, 3), np.uint8), "rgb8")
    with closing(Recorder(tmp_path / "drives", parse_settings(values), 1)) as recorder:
        for name in names[::2]:
            add_message(recorder, name, image, 1)
    mask.unlink()
    recorded = read_recorded_settings(recorder.recording_directory)
    assert recorded["image_topics"] == [f"{name}/compressed" for name in names[::2]]
    assert recorded["mask_files"][0] == "none"
    rear = merge_recorded_settings(recorder.recording_directory, {"image_topics": names[2:]})
    assert read_mask(*rear["mask_files"]).all()
    assert (recorded["camera_height"], rear.get("camera_height")) == (1, None)


def test_run_arguments_override_recorded_settings(tmp_path, monkeypatch):
    def raise_settings(settings, *_, **__):
        raise DinoDepthError(f"{settings.camera_height} {settings.time_offset} {settings.model}")

    directory = create_recording(
        tmp_path / "a", camera_height=0.4, time_offset=0.1, model="missing"
    )
    monkeypatch.setattr(runner, "Bridge", raise_settings)
    monkeypatch.setattr(runner, "open_model", str)
    monkeypatch.setattr(runner, "InferenceSession", lambda *_: SimpleNamespace(close=time.time))
    with pytest.raises(DinoDepthError, match=r"^0\.4 0\.2 lite$"):
        runner.run_bag(directory, tmp_path / "out", {"time_offset": "0.2"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not YAML with"),
        ("format: [1", "is not YAML with"),
        ("{format: 2, settings: {}}", "its format is 2"),
        ("{format: 1, settings: {mount: high}}", "six numbers"),
    ],
)
def test_invalid_settings_file_error_names_file_and_cause(tmp_path, text, cause):
    assert read_recorded_settings(tmp_path) == {}
    (tmp_path / SETTINGS_FILE).write_text(text)
    with pytest.raises(DinoDepthError, match=f"{SETTINGS_FILE}.*{cause}"):
        read_recorded_settings(tmp_path)
