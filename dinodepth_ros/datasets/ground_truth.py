"""Reads a bag's ground truth depth, and reprojects it into the rectified image."""

import math
from itertools import islice

import numpy as np

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.depth_labels import invert_depth, rasterize_inverse_depth
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.inputs import InputDecoder
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns


def get_ground_truth_topic(info_topic: str) -> str:
    return f"/truth{info_topic.removesuffix('/camera_info')}/depth/compressedDepth"


class GroundTruthReader:
    """Holds at most `max_count` evenly spaced depth images. Falsy if the bag has none."""

    def __init__(self, bag: BagReader, decoder: InputDecoder, max_count: int) -> None:
        self.topic = get_ground_truth_topic(decoder.info_topic)
        stride = max(1, math.ceil(bag.get_message_count(self.topic) / max_count))
        offset_ns = round(decoder.settings.time_offset * 1e9)
        self._messages = {
            get_header_stamp_ns(message.header) + offset_ns: message
            for _, message in islice(bag.read_messages([self.topic]), 0, None, stride)
        }

    def __bool__(self) -> bool:
        return bool(self._messages)

    def lookup_depth(self, stamp_ns: int, source: CameraModel, target: CameraModel) -> Array | None:
        if stamp_ns not in self._messages:
            return None
        depth_m = np.nan_to_num(decode_depth(self._messages[stamp_ns]), posinf=0, neginf=0)
        return reproject_depth(depth_m, source, target)


def reproject_depth(depth_m: Array, source: CameraModel, target: CameraModel) -> Array:
    """Forward-warp each pixel, because resampling would lose sparse labels. 0 is unknown."""
    rows, columns = np.nonzero(depth_m)
    if not len(rows):
        return np.zeros(target.size_px[::-1], dtype=np.float32)
    source = source.resize_to(get_image_size(depth_m))
    rays = source.unproject_pixels(np.column_stack([columns, rows]))
    points_m = rays / rays[:, 2:] * depth_m[rows, columns, None]
    return invert_depth(rasterize_inverse_depth(points_m, target))
