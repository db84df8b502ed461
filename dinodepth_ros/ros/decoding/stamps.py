"""Message stamps in nanoseconds, with the arrival time as the fallback for a zero stamp."""

from typing import Any

from dinodepth_ros.core.errors import BadMessageError

MAX_STAMP_NS = 2**31 * 10**9


def get_header_stamp_ns(header: Any) -> int:
    return int(header.stamp.sec * 10**9 + header.stamp.nanosec)


def get_message_stamp_ns(message: Any) -> int:
    """Return the stamp of the header, or of a TFMessage's first transform."""
    stamped = message if hasattr(message, "header") else message.transforms[0]
    return get_header_stamp_ns(stamped.header)


class StampResolver:
    def __init__(self) -> None:
        self.arrival_ns = 0  # of the message being decoded, on the robot's clock
        self.unstamped_topics: set[str] = set()  # their messages are stamped on arrival
        self._last_ns: dict[str, int] = {}  # by topic

    def resolve_stamp_ns(self, topic: str, header: Any, offset_s: float = 0) -> int:
        last_ns, header_ns = self._last_ns.get(topic), get_header_stamp_ns(header)
        self._last_ns[topic] = header_ns
        if header_ns:
            self.unstamped_topics.discard(topic)
        elif last_ns:  # an isolated zero is an error; consecutive zeros use the fallback
            raise BadMessageError(f"a message on {topic} has no stamp")
        else:
            self.unstamped_topics.add(topic)
        stamp_ns = (header_ns or self.arrival_ns) + round(offset_s * 1e9)
        if not 0 <= stamp_ns < MAX_STAMP_NS:
            cause = " with time_offset" if offset_s else ""
            raise BadMessageError(f"a message on {topic} is stamped {stamp_ns / 1e9:.0f} s{cause}")
        return stamp_ns
