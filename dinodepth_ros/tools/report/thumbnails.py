"""Evenly spaced thumbnails of one camera's frames."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.ros.decoding.images import ImageDecoder, decode_depth
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.encoding import (
    COLOR_TOPIC,
    DEPTH_INFO_TOPIC,
    DEPTH_TOPIC,
    POINTS_TOPIC,
    PREVIEW_TOPIC,
)
from dinodepth_ros.tools.report.encoding import (
    MAX_IMAGE_PIXELS,
    encode_depth_thumbnail,
    encode_peripheral_points,
    encode_thumbnail,
)
from dinodepth_ros.tools.report.scoring import parse_pinhole_model

MAX_THUMBNAIL_COUNT = 128  # of all cameras together


class ThumbnailSampler:
    def __init__(self, bag: BagReader, settings: Settings, topic: str) -> None:
        """`settings` are the whole rig's."""
        self._bag, self._topic, self._offset_ns = bag, topic, round(settings.time_offset * 1e9)
        capacity = MAX_THUMBNAIL_COUNT // len(settings.image_topics)
        self._buffer = DecimatingBuffer[tuple[int, dict[str, Any]]](capacity)

    def add_frame(
        self,
        time_s: float,
        stamp_ns: int,
        messages: Mapping[str, Any],
        base_from_camera: Pose | None,
        reason: str,
    ) -> None:
        thumbnail: dict[str, Any] = {"time_s": time_s, "reason": reason}
        self._buffer.add_item((stamp_ns, thumbnail))
        if self._buffer.items[-1][1] is not thumbnail:  # skipped by decimation
            return
        if COLOR_TOPIC in messages:
            thumbnail["image"] = encode_thumbnail(_decode_rgb(messages[COLOR_TOPIC]))
        if DEPTH_TOPIC in messages:
            pinhole = parse_pinhole_model(messages[DEPTH_INFO_TOPIC])
            depth_m = decode_depth(messages[DEPTH_TOPIC])
            thumbnail["depth"] = encode_depth_thumbnail(depth_m, pinhole)
            thumbnail["periphery"] = encode_peripheral_points(messages[POINTS_TOPIC], pinhole)
            thumbnail["base_from_camera"] = base_from_camera
        else:
            thumbnail["preview"] = encode_thumbnail(_decode_rgb(messages[PREVIEW_TOPIC]))

    def load_unrectified_images(self) -> None:
        """Read an uncalibrated camera's images from the bag, because they are not published."""
        missing = {stamp_ns: item for stamp_ns, item in self._buffer.items if "image" not in item}
        if not missing:
            return
        decoder = ImageDecoder(MAX_IMAGE_PIXELS)
        for _, message, arrival_ns in self._bag.read_timestamped_messages([self._topic]):
            stamp_ns = (get_header_stamp_ns(message.header) or arrival_ns) + self._offset_ns
            if thumbnail := missing.get(stamp_ns):
                with suppress(BadMessageError):
                    thumbnail["image"] = encode_thumbnail(decoder.decode_image(message)[0])

    def to_list(self) -> list[dict[str, Any]]:
        return [thumbnail for _, thumbnail in self._buffer.items]


def _decode_rgb(message: Any) -> Array:
    return np.asarray(message.data).reshape(message.height, message.width, 3)
