"""The rclpy node that records the depth node's inputs. It takes the same parameters."""

import logging
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, ParameterEvent
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings, parse_settings
from dinodepth_ros.core.tokens import split_tokens
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.node.messages import get_message_class
from dinodepth_ros.ros.node.parameters import NodeParameters, validate_topic_names
from dinodepth_ros.ros.node.subscription import QOS_MATCH_PERIOD_S, AdaptiveSubscription, QosPolicy
from dinodepth_ros.tools.record.disk_quota import QuotaExceededError
from dinodepth_ros.tools.record.recorder import AsyncBagWriter, Recorder

DEFAULT_MAX_GB = 20.0
WARNING_PERIOD_S = 5.0
_QOS_POLICIES = {  # by topic or message type; the default is LARGE_MESSAGES
    "/tf_static": QosPolicy.LATCHED,
    "/tf": QosPolicy.SMALL_MESSAGES,
    topics.CAMERA_INFO_TYPE: QosPolicy.LATCHED,
    topics.ODOMETRY_TYPE: QosPolicy.SMALL_MESSAGES,
    "sensor_msgs/msg/Imu": QosPolicy.SMALL_MESSAGES,
}
_DYNAMIC_SETTINGS = {item.name for item in fields(Settings) if item.metadata.get("live")}

logger = logging.getLogger(__name__)


class RecordNode(Node):
    def __init__(self) -> None:
        super().__init__(f"{topics.NODE_NAME}_recorder")
        self._settings = settings = self._resolve_topics(NodeParameters(self).settings)
        self._root, extra_topics, max_gb = self._declare_record_parameters()
        self._recorder = Recorder(self._root, settings, max_gb)
        self._writer = AsyncBagWriter(self._recorder)
        self._inputs: dict[str, AdaptiveSubscription] = {}  # by topic
        self._warn_once = cache(logger.warning)
        self._reported_drop_count = 0

        for topic in settings.image_topics:
            self._subscribe(topic, *topics.get_image_types(topic))
            self._subscribe(topics.get_camera_info_topic(topic), topics.CAMERA_INFO_TYPE)
            extra_topics -= {f"{topic}/compressed", topic.removesuffix("/compressed")}
        self._subscribe("/tf_static", topics.TF_TYPE)
        self._subscribe("/tf", topics.TF_TYPE)
        if settings.odom_topic != NO_ODOMETRY:
            self._subscribe(settings.odom_topic, topics.ODOMETRY_TYPE)
        if settings.range_topic:
            self._subscribe(settings.range_topic, *topics.RANGE_TYPES)
        self._untyped_topics = extra_topics - self._inputs.keys()  # until they have a publisher
        self._inactive_topics = (extra_topics | self._inputs.keys()) - {"/tf", "/tf_static"}
        if settings.calibration_file:
            self._inactive_topics -= set(map(topics.get_camera_info_topic, settings.image_topics))

        self.create_subscription(ParameterEvent, "/parameter_events", self._on_parameter_event, 100)
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(QOS_MATCH_PERIOD_S, self._match_publishers, clock=steady_clock)
        self.create_timer(WARNING_PERIOD_S, self._log_warnings, clock=steady_clock)

    def spin(self) -> None:
        executor = SingleThreadedExecutor()
        executor.add_node(self)
        while self.context.ok() and not self._writer.error:
            executor.spin_once()
        if isinstance(error := self._writer.error, QuotaExceededError):
            logger.warning("Recording stopped: %s", error)
        elif isinstance(error, OSError):
            raise DinoDepthError(f"cannot continue recording into {self._root}: {error}")
        elif error:
            raise error

    def destroy_node(self) -> None:
        previous_error = self._writer.error
        self._writer.close()
        # Use print, because ROS logging is shut down after SIGINT.
        if self._writer.error is not previous_error:
            print(f"The end of the recording is missing: {self._writer.error}")
        if directory := self._recorder.recording_directory:
            print(f"Recorded {self._recorder.image_count} images to {directory}", flush=True)
        else:
            print(f"Recorded nothing: no image was received on {self._settings.image_topics[0]}")
        super().destroy_node()

    def _resolve_topics(self, settings: Settings) -> Settings:
        if settings.odom_topic != NO_ODOMETRY:
            settings = replace(settings, odom_topic=self.resolve_topic_name(settings.odom_topic))
        range_topic = settings.range_topic and self.resolve_topic_name(settings.range_topic)
        return replace(settings, range_topic=range_topic)

    def _declare_record_parameters(self) -> tuple[Path, set[str], float]:
        """Return the values of `record`, `record_topics` and `record_max_gb`."""

        def declare_parameter(name: str, default: Any, text: str) -> Any:
            descriptor = ParameterDescriptor(description=text, read_only=True, dynamic_typing=True)
            return self.declare_parameter(name, default, descriptor).value

        root = str(declare_parameter("record", "", "The directory for the recordings"))
        names = declare_parameter("record_topics", "", "Extra topics, such as lidar or depth")
        max_gb = declare_parameter("record_max_gb", DEFAULT_MAX_GB, "The limit on all recordings")
        if not root:
            raise DinoDepthError("specify the directory to record into, with -p record:=DIR")
        try:
            if not float(max_gb) > 0:
                raise ValueError
        except (TypeError, ValueError):
            raise DinoDepthError(f"record_max_gb is {max_gb!r}; use a positive number") from None
        names = split_tokens(str(names or ""))  # a list or a string
        validate_topic_names(names, "record_topics: ")
        return expand_user_path(root), set(map(self.resolve_topic_name, names)), float(max_gb)

    def _subscribe(self, topic: str, *message_types: str) -> None:
        if topic not in self._inputs:
            key = topic if topic in _QOS_POLICIES else message_types[0]
            policy = _QOS_POLICIES.get(key, QosPolicy.LARGE_MESSAGES)
            self._inputs[topic] = AdaptiveSubscription(
                self, topic, message_types, partial(self._on_message, topic), policy, recording=True
            )

    def _subscribe_extra_topic(self, topic: str, message_type: str) -> None:
        try:
            get_message_class(message_type)
        except (ImportError, AttributeError):
            logger.warning("Not recording %s: source the workspace of %s", topic, message_type)
            self._inactive_topics.discard(topic)
            return
        if message_type in topics.IMAGE_TYPES:
            info_topic = topics.get_camera_info_topic(topic.removesuffix("/compressedDepth"))
            self._subscribe(info_topic, topics.CAMERA_INFO_TYPE)
        self._subscribe(topic, message_type)

    def _match_publishers(self) -> None:
        for topic in sorted(self._untyped_topics):
            if publishers := self.get_publishers_info_by_topic(topic):
                self._untyped_topics.remove(topic)
                self._subscribe_extra_topic(topic, publishers[0].topic_type)
        for subscription in self._inputs.values():
            subscription.match_publishers()

    def _on_message(self, topic: str, data: bytes) -> None:
        self._inactive_topics.discard(topic)
        time_ns = self.get_clock().now().nanoseconds
        self._writer.add_message(topic, self._inputs[topic].message_type, data, time_ns)

    def _on_parameter_event(self, event: Any) -> None:
        """Record the settings, such as `mount`, that change on the running depth node."""
        if event.node == f"{self.get_namespace().rstrip('/')}/{topics.NODE_NAME}":
            values = {
                parameter.name: "" if parameter.value is None else parameter.value
                for parameter in map(Parameter.from_parameter_msg, event.changed_parameters)
                if parameter.name in _DYNAMIC_SETTINGS
            }
            with suppress(DinoDepthError):  # the depth node was started with other settings
                self._settings = settings = parse_settings(asdict(self._settings) | values)
                self._writer.update_settings(**{name: getattr(settings, name) for name in values})

    def _log_warnings(self) -> None:
        for topic in sorted(self._inactive_topics):
            subscription = self._inputs.get(topic)
            cause = subscription.diagnose_inactive_topic() if subscription else "no publisher"
            self._warn_once(f"Nothing to record on {topic} so far: {cause}")
        if not self.get_clock().now().nanoseconds:
            self._warn_once("Not recording yet: use_sim_time is set, but /clock has no messages")
        if count := self._writer.dropped_count - self._reported_drop_count:
            self._reported_drop_count += count
            logger.warning("The disk or processor is too slow: dropped %d large messages", count)
