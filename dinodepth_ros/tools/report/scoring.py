"""Scores the published depth against a bag's ground truth, per ray and without alignment."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from dinodepth_ros.core.calibration import read_calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.ground_truth import get_ground_truth_topic
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.inputs import decode_camera_info
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.encoding import DEPTH_INFO_TOPIC, DEPTH_TOPIC, SIGMA_TOPIC
from dinodepth_ros.ros.topics import IMAGE_TYPES, get_camera_info_topic, is_rectified_topic
from dinodepth_ros.tools.report.time_series import TimeSeries
from dinodepth_ros.training.evaluation.metrics import DELTA_THRESHOLD

MIN_PIXELS = 100

logger = logging.getLogger(__name__)


class DepthScorer:
    """Reads the ground truth incrementally, so it holds one depth image at a time."""

    def __init__(self, bag: BagReader, settings: Settings, image_topic: str) -> None:
        self._settings, self._image_topic = settings, image_topic
        info_topic = get_camera_info_topic(image_topic)
        self._topic = topic = get_ground_truth_topic(info_topic)
        is_image = bag.topic_types.get(topic) in IMAGE_TYPES
        self._message_count = bag.get_message_count(topic) if is_image else 0
        self._messages = (message for _, message in bag.read_messages([topic] if is_image else []))
        self._next = next(self._messages, None)
        self._sums = Counter[str]()
        self._series, self._scored_count, self._has_warned = TimeSeries(), 0, False
        self._info = next((message for _, message in bag.read_messages([info_topic])), None)

    def get_mean_metric(self, name: str) -> float:
        return self._sums[name] / self._scored_count if self._scored_count else math.nan

    def add_frame(self, time_s: float, stamp_ns: int, messages: Mapping[str, Any]) -> None:
        stamp_ns -= round(self._settings.time_offset * 1e9)
        while self._next and get_header_stamp_ns(self._next.header) < stamp_ns:
            self._next = next(self._messages, None)
        if not self._next or get_header_stamp_ns(self._next.header) != stamp_ns:
            return
        ground_truth, self._next = self._next, next(self._messages, None)
        try:
            metrics = _compute_metrics(*self._sample_depth(decode_depth(ground_truth), messages))
        except DinoDepthError as error:
            if not self._has_warned:
                logger.warning("Some of %s cannot be used: %s", self._topic, error)
            self._has_warned = True
            return
        if metrics:
            self._scored_count += 1
            self._sums.update(metrics)
            self._series.append_row(time_s=time_s, abs_rel=metrics["abs_rel"], bias=metrics["bias"])

    def to_dict(self) -> dict[str, Any] | None:
        if not self._message_count:
            return None
        means = {name: self.get_mean_metric(name) for name in self._sums}
        return {
            "topic": self._topic,
            "frames": self._message_count,
            "scored_frames": self._scored_count,
            "metrics": means | {"coverage": self._sums["coverage"] / self._message_count},
            "series": self._series.to_columns(),
        }

    def _sample_depth(self, true_m: Array, messages: Mapping[str, Any]) -> Array:
        """Return (3, N): ground truth, and the published depth and sigma or NaN."""
        if file := self._settings.calibration_file:
            calibration = read_calibration(file, self._image_topic)
        else:
            calibration = decode_camera_info(self._info)
        is_rectified = is_rectified_topic(self._image_topic)
        camera = calibration.create_camera_model(get_image_size(true_m), rectified=is_rectified)
        maps = np.stack([decode_depth(messages[topic]) for topic in (DEPTH_TOPIC, SIGMA_TOPIC)])
        pinhole = parse_pinhole_model(messages[DEPTH_INFO_TOPIC])
        rows, columns = np.nonzero(np.isfinite(true_m) & (true_m > 0))
        samples = np.full((3, len(rows)), np.nan)
        if len(rows):
            rays = camera.unproject_pixels(np.column_stack([columns, rows]))
            pixels, inside = pinhole.project_points(rays)
            x, y = np.minimum(np.rint(pixels[inside]), np.array(pinhole.size_px) - 1).astype(int).T
            samples[0], samples[1:, inside] = true_m[rows, columns], maps[:, y, x]
        return samples


def parse_pinhole_model(info: Any) -> CameraModel:
    """`info` is the CameraInfo of a published depth image."""
    return CameraModel((info.width, info.height), (info.k[0], info.k[4]), (info.k[2], info.k[5]))


def _compute_metrics(true_m: Array, depth_m: Array, sigma: Array) -> dict[str, float]:
    is_valid = np.isfinite(depth_m) & (depth_m > 0)
    if is_valid.sum() < MIN_PIXELS:
        return {}
    is_near = (true_m <= np.quantile(true_m, 0.25)) & (depth_m > 0)  # +Inf counts as too far
    is_too_far = depth_m[is_near] > DELTA_THRESHOLD * true_m[is_near]
    ratio = depth_m[is_valid] / true_m[is_valid]
    bias = math.log(np.median(ratio))
    return {
        "abs_rel": float(np.abs(ratio - 1).mean()),
        "delta1": float(np.mean(np.maximum(ratio, 1 / ratio) < DELTA_THRESHOLD)),
        "near_too_far": int(is_too_far.sum()) / max(len(is_too_far), 1),
        "scale_error": abs(bias),
        "bias": bias,
        "within_sigma": float(np.mean(np.abs(ratio - 1) < sigma[is_valid])),
        "coverage": float(is_valid.mean()),
    }
