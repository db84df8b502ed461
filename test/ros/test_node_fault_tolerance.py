"""The real node with misconfigured publishers, subscribers, clocks and parameters."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from rclpy.serialization import serialize_message
from support.soak import FAULT_PERIOD_FRAMES, FAULTS, run_soak_test

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.inference.session import BackendStatus
from dinodepth_ros.ros import encoding, topics
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.node import inference_worker
from dinodepth_ros.ros.node.messages import create_ros_message, get_message_class
from dinodepth_ros.ros.node.publishers import BLOCKING_THRESHOLD_S, OutputPublishers
from dinodepth_ros.tools.node_harness import NodeHarness

BUILDER, TYPES = MessageBuilder(create_ros_message), encoding.get_output_types(Settings())
BEST_EFFORT_LATCHED = QoSProfile(
    depth=1, reliability=ReliabilityPolicy.BEST_EFFORT, durability=DurabilityPolicy.TRANSIENT_LOCAL
)
VIEWER = """
import rclpy
from sensor_msgs.msg import Image
rclpy.init()
node = rclpy.create_node("viewer")
node.create_subscription(Image, "/dinodepth/depth/image_rect", lambda _: print(flush=True), 5)
rclpy.spin(node)
"""


def wait_for_diagnostic(node, text, limit_s=10):
    reports = node.received_messages[encoding.DIAGNOSTICS_TOPIC]
    reports.clear()
    node.spin(limit_s, until=lambda: reports and text in reports[-1].status[0].message)
    assert text in reports[-1].status[0].message


def set_parameter(node, name, value):
    client = node.node.create_client(SetParameters, "/dinodepth/set_parameters")
    assert client.wait_for_service(20)
    parameters = [Parameter(name, value=value).to_parameter_msg()]
    future = client.call_async(SetParameters.Request(parameters=parameters))
    node.spin(20, until=future.done)
    return future.result().results[0]


@pytest.mark.live
def test_node_diagnoses_and_recovers_from_misconfigurations(recording, tmp_path):
    (_, mount), (_, info) = list(recording.generate_messages(BUILDER, 1))[:2]
    image = BUILDER.build_jpeg_image(info.header, next(iter(recording.images.values())))
    image.header = BUILDER.build_header(0, info.header.frame_id)
    listen = {
        t: TYPES[t]
        for t in (
            encoding.DEPTH_TOPIC,
            encoding.COMPRESSED_PREVIEW_TOPIC,
            encoding.DIAGNOSTICS_TOPIC,
            encoding.BLIND_TOPIC,
        )
    }
    arguments = ["-p", "use_sim_time:=true", "-p", "camera_hieght:=0.6"]
    clock = get_message_class("rosgraph_msgs/msg/Clock")()

    def publish_until(until, limit_s=40):
        """Frames without stamps, under a simulated clock."""
        for _ in range(round(limit_s / 0.2)):
            clock.clock = BUILDER.build_header(clock.clock.sec * 10**9 + 10**9, "").stamp
            node.publish("/clock", clock)
            node.publish("/camera/camera_info", info)  # each time, as best effort may lose one
            node.publish("/tf_static", mount)
            node.spin(0.05)
            node.publish("/camera/image_raw", image)
            node.spin(0.15)
            if until():
                return
        raise AssertionError(
            node.received_messages[encoding.DIAGNOSTICS_TOPIC][-1].status[0].message
        )

    with (tmp_path / "log").open("w") as log, closing(NodeHarness(listen, arguments, log)) as node:
        depths = node.received_messages[encoding.DEPTH_TOPIC]
        node.advertise_topic("/eye/image", image)
        wait_for_diagnostic(node, "nothing has come on /clock", 60)
        wait_for_diagnostic(
            node, "nothing publishes /camera/image_raw; these have the right type: /eye/image"
        )
        node.spin(1)
        assert [flag.data for flag in node.received_messages[encoding.BLIND_TOPIC][-5:]] == [
            True
        ] * 5
        node.advertise_topic("/odom", info)
        node.advertise_topic("/camera/camera_info", info, BEST_EFFORT_LATCHED)
        node.advertise_topic("/tf_static", mount, qos_profile_sensor_data)
        publish_until(lambda: node.received_messages[encoding.COMPRESSED_PREVIEW_TOPIC], 300)
        wrong_type = f"/odom is {topics.CAMERA_INFO_TYPE}, not {topics.ODOMETRY_TYPE}"
        publish_until(
            lambda: (
                wrong_type
                in node.received_messages[encoding.DIAGNOSTICS_TOPIC][-1].status[0].message
            )
        )

        assert "use 0.0 to 100.0" in set_parameter(node, "camera_height", -1).reason
        assert not set_parameter(node, "model", "other").successful
        assert not depths
        assert set_parameter(node, "camera_height", 0.6).successful
        assert set_parameter(node, "max_range", 4).successful
        publish_until(lambda: depths)
        depth_m = decode_depth(depths[-1])
        assert 3.5 < depth_m[np.isfinite(depth_m)].max() <= 4
        assert 0 < depths[-1].header.stamp.sec <= clock.clock.sec

        raw = serialize_message(mount)
        for corrupted in (raw.replace(b"optical", b"opt\xffcal"), raw[:30]):
            node.publishers["/tf_static"].publish(corrupted)
        with subprocess.Popen([sys.executable, "-c", VIEWER], stdout=subprocess.PIPE) as viewer:
            try:
                reading = threading.Thread(target=viewer.stdout.readline)
                reading.start()
                publish_until(lambda: not reading.is_alive())
                viewer.send_signal(signal.SIGSTOP)
                depths.clear()
                publish_until(lambda: len(depths) >= 10)
            finally:
                viewer.kill()
        wait_for_diagnostic(
            node, "waiting for images on /camera/image_raw; /camera/image_raw has a publisher"
        )
        node.spin(1)  # the log's line follows the diagnostics
    assert node.process.returncode == 0
    text = (tmp_path / "log").read_text()
    assert "did you mean camera_height?" in text
    assert "has a publisher" in text


@pytest.mark.live
@pytest.mark.slow
def test_injected_faults_leave_depth_accurate_or_absent():
    metrics = run_soak_test(len(FAULTS) * FAULT_PERIOD_FRAMES + FAULT_PERIOD_FRAMES // 2)
    assert (metrics["status"], metrics["restarts"], metrics["wrong"]) == (0, 0, {})
    assert metrics["depths"] > 20
    assert metrics["bad_messages"] > 20


def test_blocking_topic_is_throttled_alone():
    def create_publisher(_kind, topic, _qos):
        delay_s = 1.2 * BLOCKING_THRESHOLD_S * (topic == encoding.POINTS_TOPIC)
        return SimpleNamespace(
            get_subscription_count=lambda: 1, publish=lambda _: time.sleep(delay_s)
        )

    node = SimpleNamespace(create_publisher=create_publisher, get_namespace=lambda: "/")
    publishers = OutputPublishers(node, Settings())
    for _ in range(2):
        for topic in (encoding.POINTS_TOPIC, encoding.DEPTH_TOPIC):
            assert publishers.has_subscribers(topic)
            publishers.publish(topic, None)
    assert (
        publishers.has_subscribers(encoding.POINTS_TOPIC),
        publishers.has_subscribers(encoding.DEPTH_TOPIC),
    ) == (False, True)
    assert "~/points is on a slow link" in publishers.warnings[0]


def test_hung_inference_is_an_error_except_during_a_build(monkeypatch):
    monkeypatch.setattr(inference_worker, "INFERENCE_TIMEOUT_S", 0.0)
    entered, release = threading.Event(), threading.Event()
    network = SimpleNamespace(
        run=lambda _: (entered.set(), release.wait()),
        close=list,
        status=BackendStatus(activity="building"),
    )
    thread = inference_worker.InferenceWorker(network, list, reserve_core=False)
    thread.check_liveness()
    thread.submit_requests(
        SimpleNamespace(camera_index=0, inputs={"image": np.zeros((1, 8, 8, 3))})
    )
    entered.wait()
    thread.check_liveness()
    network.status.activity = ""
    with pytest.raises(DinoDepthError, match="hung"):
        thread.check_liveness()
    release.set()
    thread.stop()
    with pytest.raises(DinoDepthError, match="thread has ended"):
        thread.check_liveness()


def test_missing_library_names_the_interpreter():
    code = "import sys; sys.modules['cv2'] = None; from dinodepth_ros.node import start_node"
    process = subprocess.run(
        [sys.executable, "-c", f"{code}; exit(start_node())"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert f"{sys.executable} cannot import cv2" in process.stderr


def test_image_data_is_copied_in_bulk():
    pixels, calls = np.arange(90_000, dtype=np.float32).reshape(300, 300), []
    sys.setprofile(lambda *_: calls.append(1))
    message = BUILDER.build_image(BUILDER.build_header(0, ""), pixels, "32FC1")
    sys.setprofile(None)
    assert len(calls) < 5000  # rclpy's own check makes some for each byte
    assert (decode_depth(message) == pixels).all()
