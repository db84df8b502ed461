"""Starts the real node as its own process and plays messages to it, on loopback only."""

import copy
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from tempfile import NamedTemporaryFile
from typing import IO, Any

import rclpy
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor

from dinodepth_ros.core.dds import PROFILE_PATH, PROFILE_VARIABLES
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.node.messages import LATCHED_QOS, get_message_class
from dinodepth_ros.ros.topics import NODE_NAME

START_TIMEOUT_S = 300  # the first start downloads the backbone and exports the model


@cache
def _create_loopback_profile() -> IO[str]:
    """The profile for large images without its network transport; rmw adds one for localhost."""
    file = NamedTemporaryFile("w", suffix=".xml")  # noqa: SIM115 (it lasts as long as the process)
    file.write(
        PROFILE_PATH.read_text().replace("        <transport_id>network</transport_id>\n", "")
    )
    file.flush()
    return file


def restrict_to_loopback() -> None:
    """Keep this process and its children off the network, and out of any robot's domain."""
    for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "CYCLONEDDS_URI"):
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(PROFILE_VARIABLES, _create_loopback_profile().name))
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ["ROS_DOMAIN_ID"] = str(60 + os.getpid() % 40)


class NodeHarness:
    def __init__(
        self,
        listen: Mapping[str, str],
        ros_arguments: Sequence[str] = (),
        log: IO[str] | None = None,
        program: Sequence[str] = ("-m", "dinodepth_ros.node"),
    ) -> None:
        """`listen` maps the output topics to record to their type names."""
        restrict_to_loopback()
        self.received_messages: defaultdict[str, list[Any]] = defaultdict(list)
        self.arrival_times_s: defaultdict[str, list[float]] = defaultdict(list)
        self._context = Context()
        rclpy.init(
            args=[], context=self._context, signal_handler_options=rclpy.SignalHandlerOptions.NO
        )
        self.node = rclpy.create_node("node_harness", context=self._context)
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self.publishers: dict[str, Any] = {}
        for topic, message_type in listen.items():
            name = topic.replace("~", f"/{NODE_NAME}")
            self.node.create_subscription(
                get_message_class(message_type), name, partial(self._on_message, topic), 50
            )
        command = [sys.executable, *program, "--ros-args", *ros_arguments]
        self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def close(self) -> int:
        """Stop the node as Ctrl-C would, and return its exit status."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(timeout=15)
        finally:
            self.process.kill()
            self._executor.shutdown()
            self.node.destroy_node()
            self._context.try_shutdown()

    def advertise_topic(self, topic: str, message: Any, qos: Any = None) -> None:
        """Create a publisher with `qos`, or else with a driver's default."""
        if qos is not None and topic in self.publishers:
            self.node.destroy_publisher(self.publishers.pop(topic))
        if topic not in self.publishers:
            qos = qos or (LATCHED_QOS if topic == "/tf_static" else 10)
            self.publishers[topic] = self.node.create_publisher(type(message), topic, qos)

    def publish(self, topic: str, message: Any) -> None:
        self.advertise_topic(topic, message)
        self.publishers[topic].publish(message)

    def spin(self, duration_s: float, until: Callable[[], object] = lambda: False) -> None:
        end_s = time.monotonic() + duration_s
        while (remaining_s := end_s - time.monotonic()) > 0 and not until():
            if self.process.poll() is not None:
                raise DinoDepthError(f"the node ended with status {self.process.returncode}")
            self._executor.spin_once(timeout_sec=min(remaining_s, 0.1))

    def warm_up_node(
        self, messages: Sequence[tuple[str, Any]], image_topic: str, output_topic: str
    ) -> float:
        """Repeat the first image, stamped long before, until the node publishes on `output_topic`.

        Return the time of that message.
        """
        for topic, message in messages:
            self.advertise_topic(topic, message)
        image = copy.deepcopy(next(message for topic, message in messages if topic == image_topic))
        image.header.stamp.sec -= 10 * START_TIMEOUT_S
        for _ in range(4 * START_TIMEOUT_S):
            image.header.stamp.sec += 1
            self.publish(image_topic, image)
            self.spin(0.25)
            if self.received_messages[output_topic]:
                first_s = self.arrival_times_s[output_topic][0]
                self.spin(0.5)
                self.received_messages.clear()
                self.arrival_times_s.clear()
                return first_s
        raise DinoDepthError(f"the node published nothing on {output_topic}")

    def play_messages(self, messages: Iterable[tuple[str, Any]]) -> float:
        """Publish in real time by the stamps, and return the monotonic clock minus the stamps."""
        offset_s = None
        for topic, message in messages:
            if topic != "/tf_static":
                due_s = get_message_stamp_ns(message) / 1e9
                offset_s = time.monotonic() - due_s if offset_s is None else offset_s
                self.spin(due_s + offset_s - time.monotonic())
            self.publish(topic, message)
        self.spin(1.0)
        return offset_s or 0.0

    def _on_message(self, topic: str, message: Any) -> None:
        self.received_messages[topic].append(message)
        self.arrival_times_s[topic].append(time.monotonic())
