import copy
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore
from support.bridge_harness import MESSAGE_BUILDER
from support.pipeline_harness import assert_depth_accurate, create_scan_messages

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.poses import decode_odometry
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error

DEPTH_TOPIC, COLOR_TOPIC = "/dinodepth/depth/image_rect", "/dinodepth/color/image_rect"


def run_cli(source, *options):
    """Return the output's messages by topic."""
    target = source.parent / f"{source.stem}-out"
    assert main(["run", str(source), str(target), *options]) == 0
    with BagReader(target) as bag:
        return {topic: [m for _, m in bag.read_messages([topic])] for topic in bag.topic_types}


def assert_last_depth_accurate(output, recording):
    message = output[DEPTH_TOPIC][-1]
    ground_truth_m = recording.ground_truth_m[get_message_stamp_ns(message)]
    assert_depth_accurate(decode_depth(message), ground_truth_m, limit=0.15)


def remove_topic(messages, topic):
    return [pair for pair in messages if pair[0] != topic]


def rename_topics(messages, old, new):
    return [(topic.replace(old, new), message) for topic, message in messages]


def test_simulated_drive_produces_all_outputs(write_bag, drive_messages, recording, capsys):
    output = run_cli(write_bag(drive_messages), "--set", "publish_tf=true")
    assert "24 frames" in capsys.readouterr().out
    assert len(output[DEPTH_TOPIC]) >= 16
    for topic in ("depth/preview", "color/image_rect", "color/camera_info", "visual_odom"):
        assert len(output[f"/dinodepth/{topic}"]) == 24
    assert output["/tf"][-1].transforms[0].child_frame_id == "base_link"
    assert "waiting for parallax" in output["/diagnostics"][0].status[0].message
    assert output["/diagnostics"][-1].status[0].level == 0
    infos, clouds = output["/dinodepth/depth/camera_info"], output["/dinodepth/points"]
    for depth, info, cloud in zip(output[DEPTH_TOPIC], infos, clouds, strict=True):
        assert depth.header == info.header == cloud.header
        assert (depth.encoding, depth.width) == ("32FC1", output[COLOR_TOPIC][0].width)
        assert info.k == pytest.approx(recording.drive.camera_model.matrix.ravel())
        error = compute_depth_error(
            decode_depth(depth), recording.ground_truth_m[get_message_stamp_ns(depth)]
        )
        assert error.abs_rel < 0.15
        assert error.coverage > 0.85


def test_sqlite_and_ros1_bags_give_the_same_depth(write_bag, drive_messages, recording, tmp_path):
    messages = drive_messages[: len(drive_messages) // 2]
    source = write_bag(messages)
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    with Writer(tmp_path / "sqlite", version=8) as writer:
        message_types = {topic: message.__msgtype__ for topic, message in messages}
        connections = {
            t: writer.add_connection(t, message_type, typestore=typestore)
            for t, message_type in message_types.items()
        }
        for topic, message in messages:
            data = typestore.serialize_cdr(message, message_types[topic])
            writer.write(connections[topic], get_message_stamp_ns(message), data)
    command = ["-m", "rosbags.convert", "--src", str(source), "--dst", str(tmp_path / "one.bag")]
    subprocess.run([sys.executable, *command], check=True)
    assert_last_depth_accurate(output := run_cli(source), recording)
    expected = decode_depth(output[DEPTH_TOPIC][-1])
    for other in ("sqlite", "one.bag"):
        np.testing.assert_array_equal(
            decode_depth(run_cli(tmp_path / other)[DEPTH_TOPIC][-1]), expected
        )


def test_only_candidate_topics_are_selected_and_corrupt_image_is_skipped(
    write_bag, drive_messages, recording, capsys
):
    messages = rename_topics(
        rename_topics(drive_messages, "/camera/", "/front/"), "/odom", "/wheels"
    )
    index = [i for i, (topic, _) in enumerate(messages) if topic == "/front/image_raw"][5]
    messages[index] = messages[index][0], replace(messages[index][1], height=999)
    assert_last_depth_accurate(run_cli(write_bag(messages)), recording)
    assert "1 messages were skipped" in capsys.readouterr().out


def test_missing_odometry_gives_preview_but_no_metric_depth(write_bag, drive_messages, caplog):
    output = run_cli(write_bag(remove_topic(drive_messages[:40], "/odom")))
    assert "has no odometry" in caplog.text
    assert output["/dinodepth/depth/preview"]
    assert not {DEPTH_TOPIC, "/dinodepth/points", "/dinodepth/visual_odom"} & output.keys()


@pytest.mark.parametrize("source", ["floor", "ranges"])
def test_metric_depth_without_odometry(write_bag, drive_messages, recording, source):
    messages = remove_topic(drive_messages[:40], "/odom")
    messages += create_scan_messages(recording, MESSAGE_BUILDER)[:5]
    messages.sort(key=lambda item: (get_message_stamp_ns(item[1]), item[0] != "/scan"))
    setting = "camera_height=0.6" if source == "floor" else "range_topic=scan"
    output = run_cli(write_bag(messages), "--set", setting)
    first, start_ns = output[DEPTH_TOPIC][0], min(recording.images)
    assert get_message_stamp_ns(first) == start_ns
    error = compute_depth_error(decode_depth(first), recording.ground_truth_m[start_ns])
    assert error.scale_error < 0.08
    assert output["/dinodepth/depth/sigma"][0].header == first.header
    values = {item.key: item.value for item in output["/diagnostics"][0].status[0].values}
    assert (values["scale_source"], values["odometry"]) == (source, "none")


def test_diagnostics_report_odometry_reset(write_bag, drive_messages):
    messages = copy.deepcopy(drive_messages)
    for _, message in [pair for pair in messages if pair[0] == "/odom"][70:]:
        message.pose.pose.position.x -= 2
    statuses = [array.status[0] for array in run_cli(write_bag(messages))["/diagnostics"]]
    assert (1, "odometry: jump or reset; publishing metric depth") in [
        (s.level, s.message) for s in statuses
    ]


def duplicate_camera(messages):
    return rename_topics(messages, "/camera/", "/a/") + rename_topics(messages, "/camera/", "/b/")


def clear_calibration(messages):
    return [(t, replace(m, k=0 * m.k, p=0 * m.p) if t.endswith("info") else m) for t, m in messages]


@pytest.mark.parametrize(
    ("modify_messages", "options", "message"),
    [
        (
            list,
            ["--image", "/missing"],
            "no image topic /missing; choose with --image: /camera/image_raw",
        ),
        (list, ["--odom", "/missing"], "no odometry topic /missing"),
        (list, ["--set", "range_topic=/tf_static"], "no range topic /tf_static"),
        (list, ["--set", "model=/missing"], "no model '/missing'"),
        (list, ["--set", "calibration_file=/missing"], "cannot read calibration_file /missing"),
        (duplicate_camera, [], "/a/image_raw, /b/image_raw"),
        (
            lambda m: remove_topic(m[:3] + m[4:], "/tf_static"),
            [],
            "no TF from base_link to camera_optical_frame",
        ),
    ],
)
def test_missing_input_prints_error_and_creates_no_output(
    write_bag, drive_messages, tmp_path, capsys, modify_messages, options, message
):
    source = write_bag(modify_messages(drive_messages[:30]))
    assert main(["run", str(source), str(tmp_path / "out"), *options]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("modify_messages", "cause"),
    [
        (clear_calibration, "not calibrated"),
        (lambda m: remove_topic(m, "/camera/camera_info"), "no CameraInfo on /camera/camera_info"),
    ],
)
def test_uncalibrated_camera_gives_preview_and_reports_cause(
    write_bag, drive_messages, capsys, modify_messages, cause
):
    output = run_cli(write_bag(modify_messages(drive_messages[:12])), "--set", "camera_height=0.6")
    assert "/dinodepth/depth/preview" in output
    assert DEPTH_TOPIC not in output
    assert cause in capsys.readouterr().out


def test_tf_odometry_with_nonstandard_jpeg_and_camera_info_topics(
    write_bag, drive_messages, recording
):
    def convert_message(topic, message):
        if topic == "/odom":
            pose = decode_odometry(message, 0).world_from_child
            return "/tf", MESSAGE_BUILDER.build_transform(message.header, "base_link", pose)
        if topic == "/camera/image_raw":
            return "/jpegs", MESSAGE_BUILDER.build_jpeg_image(
                message.header, message.data.reshape(480, 640, 3)
            )
        return topic, message

    output = run_cli(write_bag(convert_message(*pair) for pair in drive_messages[:70]))
    assert_last_depth_accurate(output, recording)


def test_missing_and_unreadable_bags_are_rejected(tmp_path, capsys):
    (tmp_path / "text.mcap").write_text("not a bag")
    for name, message in [("absent", "does not exist"), ("text.mcap", "not a readable bag")]:
        assert main(["run", str(tmp_path / name), str(tmp_path / "out")]) == 1
        assert message in capsys.readouterr().err


def test_existing_output_is_not_modified(write_bag, drive_messages, capsys):
    source = write_bag(drive_messages[:30])
    before = sorted((file.name, file.stat().st_mtime_ns) for file in source.iterdir())
    assert main(["run", str(source), str(source)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert sorted((file.name, file.stat().st_mtime_ns) for file in source.iterdir()) == before


def test_overwrite_is_atomic_and_rejects_recordings(write_bag, drive_messages, tmp_path, capsys):
    source, other = (write_bag(drive_messages[:12], name) for name in ("in", "other"))
    command = ["run", str(source), str(tmp_path / "out"), "--overwrite"]
    assert main(command) == 0
    before = (tmp_path / "out" / "out.mcap").read_bytes()
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10**6, 10**6))
    process = subprocess.run(
        [sys.executable, "-m", "dinodepth_ros", *command],
        preexec_fn=limit_file_size,
        capture_output=True,
    )
    assert (process.returncode, b"Traceback" in process.stderr) == (1, False)
    assert (tmp_path / "out" / "out.mcap").read_bytes() == before
    assert main([*command, "--set", "depth_pixels=30000"]) == 0
    assert (tmp_path / "out" / "out.mcap").stat().st_size < len(before)
    for target in (source, other, tmp_path):
        assert main(["run", str(source), str(target), "--overwrite"]) == 1
        assert "only an earlier run's output" in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "other", "out"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_leaves_no_files(write_bag, drive_messages, tmp_path, signal_number):
    source = write_bag(drive_messages)
    command = [sys.executable, "-m", "dinodepth_ros", "run", source, tmp_path / "out"]
    with subprocess.Popen(command) as process:
        while not list(tmp_path.glob(".partial-*/out/*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == [source]


def test_latency_skips_frames_unless_depth_is_propagated(write_bag, tmp_path, capsys):
    recording = SimulatedRecording(
        SimulatedDrive(seed=2, size_px=(400, 300)), frame_count=30, rate_hz=20
    )
    source, frame_counts = write_bag(recording.generate_messages(MESSAGE_BUILDER)), []
    for carry_forward in ("false", "true"):
        options = ["--latency", "100", "--set", f"carry_forward={carry_forward}"]
        assert main(["run", str(source), str(tmp_path / carry_forward), *options]) == 0
        frame_counts.append(int(capsys.readouterr().out.split(" frames")[0].split()[-1]))
    assert frame_counts[0] == 16
    assert frame_counts[1] >= 20
