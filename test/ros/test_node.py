"""The real node as its own process, over real DDS."""

import dataclasses
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.qos import qos_profile_sensor_data
from support.model_files import create_fake_gpu_environment, save_small_onnx
from support.pipeline_harness import create_scan_messages
from support.rig_harness import (
    create_camera,
    generate_rig_messages,
    get_stationary_pose,
    replace_trajectory,
)

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.depth.postprocessing import POINT_DTYPE
from dinodepth_ros.ros import encoding
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.node.messages import LATCHED_QOS, create_ros_message
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.tools.node_harness import NodeHarness, restrict_to_loopback
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error

pytestmark = pytest.mark.live
TYPES = encoding.get_output_types(Settings())


def to_rclpy(value):
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if f.name != "__msgtype__"]
        return create_ros_message(
            value.__msgtype__, **{n: to_rclpy(getattr(value, n)) for n in names}
        )
    return list(map(to_rclpy, value)) if isinstance(value, list) else value


def index_by_stamp(messages):
    return {get_message_stamp_ns(message): message for message in messages}


def compute_median_ratio(*messages):
    """Pixel by pixel, since an image's own median jumps between near and far surfaces."""
    first_m, second_m = map(decode_depth, messages)
    both = np.isfinite(first_m) & np.isfinite(second_m)
    return np.median(first_m[both] / second_m[both])


def get_last_status(node):
    return node.received_messages[encoding.DIAGNOSTICS_TOPIC][-1].status[0]


@pytest.mark.slow
def test_live_node_agrees_with_the_offline_run(data, tmp_path):
    source, image = data / "bags" / "kitti_0009", "/camera/image_raw/compressed"
    assert main(["run", str(source), str(tmp_path / "out"), "--odom", "/wheel_odom"]) == 0
    with BagReader(tmp_path / "out") as bag:
        offline = index_by_stamp(
            message for _, message in bag.read_messages(["/dinodepth/depth/image_rect"])
        )
    with BagReader(source) as bag:
        topics = [image, "/camera/camera_info", "/wheel_odom", "/tf_static"]
        messages = [(topic, to_rclpy(message)) for topic, message in bag.read_messages(topics)]

    arguments = ["-p", f"image_topics:=[{image}]", "-p", "odom_topic:=/wheel_odom"]
    with (tmp_path / "log").open("w") as log, closing(NodeHarness(TYPES, arguments, log)) as node:
        node.warm_up_node(messages, image, output_topic=encoding.PREVIEW_TOPIC)
        node.play_messages(messages)
    assert node.process.returncode == 0
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert all(
        bool(node.received_messages[topic]) != topic.startswith("~/flow/") for topic in TYPES
    )
    assert any(
        array.status[0].level == b"\0"
        for array in node.received_messages[encoding.DIAGNOSTICS_TOPIC]
    )

    depths, clouds, infos = (
        index_by_stamp(node.received_messages[topic])
        for topic in (encoding.DEPTH_TOPIC, encoding.POINTS_TOPIC, encoding.DEPTH_INFO_TOPIC)
    )
    common = depths.keys() & clouds.keys() & infos.keys() & offline.keys()
    assert len(common) >= 3  # as few as a slow processor has time for
    for stamp_ns in common:
        assert compute_median_ratio(depths[stamp_ns], offline[stamp_ns]) == pytest.approx(
            1, abs=0.05
        )
        cloud = np.frombuffer(clouds[stamp_ns].data, POINT_DTYPE)
        assert len(cloud) > 1000
        pixels = infos[stamp_ns].k.reshape(3, 3) @ [cloud[axis] / cloud["z"] for axis in "xyz"]
        x, y = np.rint(pixels[:2]).astype(int)
        assert (decode_depth(depths[stamp_ns])[y, x] == cloud["z"]).all()


def test_live_rig():
    cameras = replace_trajectory(
        [create_camera(n, [0.2, y_m, 0.6, 0, 0.1, 0]) for n, y_m in (("a", 0.1), ("b", -0.1))],
        get_stationary_pose,
    )
    messages = [
        (t, to_rclpy(m)) for t, m, _ in generate_rig_messages(cameras, 3000) if t != "/odom"
    ]
    for topic, message in messages:
        if topic != "/tf_static":
            message.header.stamp.sec += 10**6  # so that the warm-up has time before it
    names = "/a/image_raw", "/b/image_raw", "/dead/image_raw"
    arguments = ["-p", f"image_topics:=[{','.join(names)}]", "-p", "odom_topic:=none"]
    types = encoding.get_output_types(Settings(image_topics=names))
    listen = (
        "~/a/depth/preview",
        "~/b/depth/image_rect",
        encoding.POINTS_TOPIC,
        encoding.PANORAMA_TOPIC,
    )
    with closing(
        NodeHarness({t: types[t] for t in (*listen, encoding.DIAGNOSTICS_TOPIC)}, arguments)
    ) as node:
        node.warm_up_node(messages, names[0], output_topic=listen[0])
        node.play_messages(messages)
        node.spin(10, until=lambda: all(node.received_messages[topic] for topic in listen))
    assert node.process.returncode == 0
    assert node.received_messages[encoding.POINTS_TOPIC][-1].header.frame_id == "base_link"
    assert (
        np.isfinite(decode_depth(node.received_messages[encoding.PANORAMA_TOPIC][-1])).mean() > 0.05
    )
    depth_m = decode_depth(node.received_messages["~/b/depth/image_rect"][-1])
    assert compute_depth_error(depth_m, cameras[1].drive.render_frame(0)[1]).abs_rel < 0.15
    assert "waiting for images on /dead/image_raw; nothing" in get_last_status(node).message


def test_diagnostics_name_the_missing_input_and_a_burst_ends_on_its_newest_frame(recording):
    build = MessageBuilder(create_ros_message)
    rgb = next(iter(recording.images.values()))[::4, ::4]
    images = [
        build.build_image(build.build_header(10**13 + i, "camera"), rgb, "rgb8") for i in range(30)
    ]
    listen = {
        topic: TYPES[topic]
        for topic in (encoding.PREVIEW_TOPIC, encoding.DIAGNOSTICS_TOPIC, encoding.DEPTH_TOPIC)
    }
    with closing(
        NodeHarness(listen, ["-r", "/camera/image_raw:=/eye/image", "-p", "max_range:=9"])
    ) as node:
        node.spin(60, until=lambda: node.received_messages[encoding.DIAGNOSTICS_TOPIC])
        assert get_last_status(node).message.startswith("waiting for images on /eye/image; nothing")
        node.warm_up_node(
            [("/eye/image", images[0])], "/eye/image", output_topic=encoding.PREVIEW_TOPIC
        )
        for image in images:
            node.publish("/eye/image", image)
            node.spin(0.005)
        previews = node.received_messages[encoding.PREVIEW_TOPIC]
        node.spin(5, until=lambda: 10**13 + 29 in index_by_stamp(previews))
        node.spin(1.1)
        output = "".join(
            array.status[0].message for array in node.received_messages[encoding.DIAGNOSTICS_TOPIC]
        )
        assert "no CameraInfo on /eye/camera_info" in output
    stamps = list(index_by_stamp(node.received_messages[encoding.PREVIEW_TOPIC]))
    assert stamps[-1] == 10**13 + 29
    values = {item.key: item.value for item in get_last_status(node).values}
    assert (int(values["dropped_frames"]) > 0) == (len(stamps) < 30)
    assert not node.received_messages[encoding.DEPTH_TOPIC]


def test_latched_calibration_and_driver_restart_as_best_effort(recording):
    build, topic = MessageBuilder(create_ros_message), "/camera/image_raw"
    rgb = next(iter(recording.images.values()))[::4, ::4]
    image = build.build_image(build.build_header(10**13, "camera"), rgb, "rgb8")
    info = build.build_camera_info(image.header, recording.drive.camera_model)
    with closing(
        NodeHarness({encoding.COLOR_INFO_TOPIC: TYPES[encoding.COLOR_INFO_TOPIC]})
    ) as node:
        node.advertise_topic("/camera/camera_info", info, LATCHED_QOS)
        node.publish("/camera/camera_info", info)  # once, before the node is up
        node.warm_up_node([(topic, image)], topic, output_topic=encoding.COLOR_INFO_TOPIC)
        node.advertise_topic(topic, image, qos_profile_sensor_data)
        for _ in range(12):
            image.header.stamp.sec += 1
            node.publish(topic, image)
            node.spin(0.2)
        infos = node.received_messages[encoding.COLOR_INFO_TOPIC]
        node.spin(10, until=lambda: infos[-1].header.stamp.sec > 10**4)  # on a slow processor
    last = infos[-1]
    assert last.header.stamp.sec > 10**4
    assert last.k[0] == recording.drive.camera_model.focal_px[0] / 4


def test_range_sensor_gives_scale_without_odometry(recording):
    build = MessageBuilder(create_ros_message)
    mount, *readings = create_scan_messages(recording, build)
    messages = [pair for pair in recording.generate_messages(build) if pair[0] != "/odom"]
    messages[0][1].transforms += mount[1].transforms
    messages = sorted(readings + messages, key=lambda pair: get_message_stamp_ns(pair[1]))
    arguments = ["-p", "odom_topic:=none", "-p", "range_topic:=/scan"]
    with closing(NodeHarness(TYPES, arguments)) as node:
        node.warm_up_node(messages, "/camera/image_raw", output_topic=encoding.PREVIEW_TOPIC)
        node.play_messages(messages)
    depths = index_by_stamp(node.received_messages[encoding.DEPTH_TOPIC])
    assert len(depths) >= 2
    for stamp_ns, depth in depths.items():
        assert (
            compute_depth_error(decode_depth(depth), recording.ground_truth_m[stamp_ns]).scale_error
            < 0.15
        )


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("model:=/nowhere", "no model"),
        ("backend:=gpu", "one of auto"),
        ("mount:=[0.2, 0, 1, 0, 0, 0]", "same type"),
        ("odom_topic:=a b", "'a b'"),
    ],
)
def test_invalid_parameter_gives_one_error(parameter, message):
    restrict_to_loopback()
    command = [sys.executable, "-m", "dinodepth_ros.node", "--ros-args", "-p", parameter]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_network_failure_ends_the_node(recording, lite, tmp_path):
    directory = shutil.copytree(lite.source.head_path.parent, tmp_path / "model")
    (directory / "head.safetensors").write_text("cut short")
    messages = list(recording.generate_messages(MessageBuilder(create_ros_message)))[:3]
    with (
        closing(NodeHarness({}, ["-p", f"model:={directory}"])) as node,
        pytest.raises(DinoDepthError, match="ended with status 1"),
    ):
        node.warm_up_node(messages, "/camera/image_raw", output_topic=encoding.PREVIEW_TOPIC)


def test_diagnostics_continue_during_an_engine_build(recording, tmp_path, monkeypatch):
    for name, value in create_fake_gpu_environment(build_s=3, fp16="wrong").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    messages = list(recording.generate_messages(MessageBuilder(create_ros_message)))[:3]
    with closing(NodeHarness(TYPES, ["-p", f"model:={save_small_onnx(tmp_path)}"])) as node:
        reports = node.received_messages[encoding.DIAGNOSTICS_TOPIC]
        node.warm_up_node(messages, "/camera/image_raw", output_topic=encoding.PREVIEW_TOPIC)
        node.spin(10, until=lambda: node.received_messages[encoding.DIAGNOSTICS_TOPIC])
        assert get_last_status(node).message.startswith("rejected tensorrt fp16; ")
        assert get_last_status(node).hardware_id == "tensorrt"
    output = [report.status[0].message for report in reports]
    for build in ("fp16", "fp32"):
        assert sum(f"Building a TensorRT engine in {build} for" in text for text in output) >= 2


def test_demo(tmp_path):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    lines = (tmp_path / "demo.txt").read_text().splitlines()
    metrics = {name: float(value) for name, value in map(str.split, lines[1:4])}
    assert int(lines[0].split()[3]) >= 5  # frames
    assert metrics["abs_rel"] < 0.12
    assert metrics["coverage"] > 0.85
    assert (tmp_path / "demo.png").stat().st_size > 100_000
