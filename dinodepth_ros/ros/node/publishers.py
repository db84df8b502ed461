"""The node's publishers. A topic whose subscriber is on a slow link is throttled."""

import time
from typing import Any

from rclpy.node import Node

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.encoding import (
    COMPRESSED_PREVIEW_TOPIC,
    POINTS_TOPIC,
    TF_STATIC_TOPIC,
    get_output_types,
)
from dinodepth_ros.ros.node.messages import LATCHED_QOS, create_ros_message, get_message_class

QUEUE_DEPTH = 5
# A large topic whose publishing blocks is paused for BACKOFF_FACTOR times that duration.
BLOCKING_THRESHOLD_S, BACKOFF_FACTOR, MAX_BACKOFF_S = 0.1, 20, 30.0
WARNING_DURATION_S = 3.0


class OutputPublishers:
    create_message = staticmethod(create_ros_message)

    def __init__(self, node: Node, settings: Settings) -> None:
        self._node, self._types = node, get_output_types(settings, node.get_namespace())
        self._publishers = {
            topic: node.create_publisher(get_message_class(message_type), topic, QUEUE_DEPTH)
            for topic, message_type in self._types.items()
        }
        self._throttled_until_s: dict[str, float] = {}  # by topic
        self._blocked: set[str] = set()  # the topics whose last message blocked

    @property
    def warnings(self) -> list[str]:
        return [
            f"a subscriber to {topic} is on a slow link, so it is sent seldom: "
            f"view {COMPRESSED_PREVIEW_TOPIC} there"
            for topic, until_s in self._throttled_until_s.items()
            if time.monotonic() < until_s + WARNING_DURATION_S
        ]

    def has_subscribers(self, topic: str) -> bool:
        is_throttled = time.monotonic() < self._throttled_until_s.get(topic, 0)
        return not is_throttled and bool(self._publishers[topic].get_subscription_count())

    def publish(self, topic: str, message: Any) -> None:
        if topic == TF_STATIC_TOPIC and topic not in self._publishers:
            self._publishers[topic] = self._node.create_publisher(type(message), topic, LATCHED_QOS)
        start_s = time.monotonic()
        self._publishers[topic].publish(message)
        # DDS writes to the socket on this thread, and waits while the link's queue is full.
        elapsed_s = time.monotonic() - start_s
        is_large = self._types.get(topic) == topics.IMAGE_TYPE or topic.endswith(POINTS_TOPIC[1:])
        if elapsed_s < BLOCKING_THRESHOLD_S or not is_large:
            self._blocked.discard(topic)
        elif topic in self._blocked or elapsed_s > 3 * BLOCKING_THRESHOLD_S:
            self._throttled_until_s[topic] = start_s + min(
                BACKOFF_FACTOR * elapsed_s, MAX_BACKOFF_S
            )
        else:  # one short delay may be CPU load
            self._blocked.add(topic)
