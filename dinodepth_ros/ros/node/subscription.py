"""A subscription that adapts its QoS to the publishers, and diagnoses an inactive topic."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from dinodepth_ros.core.dds import PROFILE_PATH, get_profile_variable
from dinodepth_ros.ros.node.messages import get_message_class

LARGE_QUEUE_DEPTH, SMALL_QUEUE_DEPTH = 2, 100
RECORDING_DEPTH_FACTOR = 5
QOS_MATCH_PERIOD_S = 0.25  # between calls of `match_publishers`


class QosPolicy(Enum):
    SMALL_MESSAGES = auto()  # best effort, which every publisher matches
    LATCHED = auto()  # likewise; a second subscription gets the transient-local history
    LARGE_MESSAGES = auto()  # reliable if offered: Fast DDS's best effort loses many


class AdaptiveSubscription:
    def __init__(
        self,
        node: Node,
        topic: str,
        types: Sequence[str],
        callback: Callable[[Any], None],
        policy: QosPolicy,
        *,
        recording: bool = False,
    ) -> None:
        """Of several `types`, the publisher chooses.

        For `recording`, messages stay serialized, and the queues are deeper.
        """
        self._recording = recording
        self._node, self._topic, self._types = node, node.resolve_topic_name(topic), types
        self._callback, self._policy, self._type = callback, policy, types[0]
        self._subscriptions: dict[tuple[str, ReliabilityPolicy, DurabilityPolicy], Any] = {}
        self.match_publishers()

    @property
    def message_type(self) -> str:
        return self._type

    def match_publishers(self) -> None:
        """Resubscribe if the publishers' type or QoS has changed."""
        endpoints = self._node.get_publishers_info_by_topic(self._topic)
        publishers = [publisher for publisher in endpoints if publisher.topic_type in self._types]
        if publishers and all(publisher.topic_type != self._type for publisher in publishers):
            self._type = publishers[0].topic_type
        offers = [publisher.qos_profile for publisher in publishers]
        required = {(self._type, *policies) for policies in self._choose_qos(offers)}
        for key in self._subscriptions.keys() - required:
            self._node.destroy_subscription(self._subscriptions.pop(key))
        depth = LARGE_QUEUE_DEPTH if self._policy is QosPolicy.LARGE_MESSAGES else SMALL_QUEUE_DEPTH
        depth *= RECORDING_DEPTH_FACTOR if self._recording else 1
        for key in required - self._subscriptions.keys():
            qos = QoSProfile(depth=depth, reliability=key[1], durability=key[2])
            self._subscriptions[key] = self._node.create_subscription(
                get_message_class(self._type), self._topic, self._callback, qos, raw=self._recording
            )

    def diagnose_inactive_topic(self) -> str:
        types = {info.topic_type for info in self._node.get_publishers_info_by_topic(self._topic)}
        if types & set(self._types):
            text = f"{self._topic} has a publisher, so check that it sends"
            if self._policy is QosPolicy.LARGE_MESSAGES:
                text += f"; for raw images, set {get_profile_variable()}={PROFILE_PATH} for the "
                text += "driver too"
            return text
        if types:
            return f"{self._topic} is {', '.join(sorted(types))}, not {' or '.join(self._types)}"
        others = [
            name
            for name, topic_types in self._node.get_topic_names_and_types()
            if set(topic_types) & set(self._types)
            and self._node.count_publishers(name)
            and not name.startswith(f"{self._node.get_fully_qualified_name()}/")
        ]
        suggestion = f"these have the right type: {', '.join(sorted(others)[:8])}"
        return f"nothing publishes {self._topic}; {suggestion if others else 'check ROS_DOMAIN_ID'}"

    def _choose_qos(
        self, offers: list[QoSProfile]
    ) -> set[tuple[ReliabilityPolicy, DurabilityPolicy]]:
        default = ReliabilityPolicy.BEST_EFFORT, DurabilityPolicy.VOLATILE
        latched = [
            offer for offer in offers if offer.durability == DurabilityPolicy.TRANSIENT_LOCAL
        ]
        if self._policy is QosPolicy.LATCHED and latched:
            return {default, (_choose_reliability(latched), DurabilityPolicy.TRANSIENT_LOCAL)}
        if self._policy is QosPolicy.LARGE_MESSAGES and offers:
            is_latched = len(latched) == len(offers)
            durability = DurabilityPolicy.TRANSIENT_LOCAL if is_latched else default[1]
            return {(_choose_reliability(offers), durability)}
        return {default}


def _choose_reliability(offers: list[QoSProfile]) -> ReliabilityPolicy:
    is_reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
    return ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
