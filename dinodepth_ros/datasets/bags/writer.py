"""Writes messages to an MCAP bag."""

from pathlib import Path
from typing import Any

from rosbags import interfaces
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores

from dinodepth_ros.datasets.bags.storage import get_cached_typestore
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.topics import BOOL_TYPE, NODE_NAME

MAX_CLOCK_SKEW_NS = 5_000_000_000
TYPESTORE = get_cached_typestore(Stores.ROS2_HUMBLE)
LATCHED_QOS = interfaces.Qos(
    history=interfaces.QosHistory.KEEP_LAST,
    depth=10,
    reliability=interfaces.QosReliability.RELIABLE,
    durability=interfaces.QosDurability.TRANSIENT_LOCAL,
    deadline=interfaces.QosTime(0, 0),
    lifespan=interfaces.QosTime(0, 0),
    liveliness=interfaces.QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=interfaces.QosTime(0, 0),
    avoid_ros_namespace_conventions=False,
)


def create_rosbags_message(type_name: str, /, **fields: Any) -> Any:
    return TYPESTORE.types[type_name](**fields)


def serialize_message(message: Any) -> memoryview:
    return TYPESTORE.serialize_cdr(message, message.__msgtype__)


class BagWriter:
    """A message sink that expands `~` to the node name.

    A message's log time is its stamp, unless that is over MAX_CLOCK_SKEW_NS from `now_ns`, the
    time in the input bag: a looping or simulated clock would break playback.
    """

    create_message = staticmethod(create_rosbags_message)

    def __init__(self, path: Path) -> None:
        # Version 9 changed the metadata's QoS from a string to a list, which Humble rejects.
        self._writer = Writer(path, version=8, storage_plugin=StoragePlugin.MCAP)
        self._connections: dict[str, interfaces.Connection] = {}
        self.now_ns: int | None = None

    def __enter__(self) -> "BagWriter":
        self._writer.open()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._writer.__exit__(*exception_info)

    def has_subscribers(self, topic: str) -> bool:
        return True

    def publish(self, topic: str, message: Any) -> None:
        message_type = message.__msgtype__
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(
                topic.replace("~", f"/{NODE_NAME}"),
                message_type,
                typestore=TYPESTORE,
                offered_qos_profiles=[LATCHED_QOS] if topic == "/tf_static" else [],
            )
        time_ns = (self.now_ns or 0) if message_type == BOOL_TYPE else get_message_stamp_ns(message)
        if self.now_ns is not None and abs(time_ns - self.now_ns) > MAX_CLOCK_SKEW_NS:
            time_ns = self.now_ns
        self._writer.write(self._connections[topic], time_ns, serialize_message(message))
