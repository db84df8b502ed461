"""Plays messages into a Bridge whose network is the ground truth of a rendered drive."""

import copy
import dataclasses
from collections import defaultdict
from types import SimpleNamespace

from support.pipeline_harness import assert_depth_accurate, create_fake_prediction

from dinodepth_ros.core.settings import parse_settings
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.inference.session import BackendStatus
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.prediction import Prediction
from dinodepth_ros.ros import encoding
from dinodepth_ros.ros.bridge import Bridge
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import MessageBuilder

MESSAGE_BUILDER = MessageBuilder(create_rosbags_message)
IMAGE_TOPIC, CAMERA_INFO_TOPIC = "/camera/image_raw", "/camera/camera_info"


def copy_with_arrival_times(messages):
    """(topic, message, time of arrival), free to be changed but for the pixels."""
    return [
        (t, dataclasses.replace(m, header=copy.deepcopy(m.header)), get_message_stamp_ns(m))
        if t == IMAGE_TOPIC
        else (t, copy.deepcopy(m), get_message_stamp_ns(m))
        for t, m in messages
    ]


def set_stamp(message, stamp_ns):
    message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp_ns, 10**9)


class BridgeHarness:
    """An image's time of arrival selects its entry in `true_depths_m`."""

    create_message = staticmethod(create_rosbags_message)
    subscribed_topics = encoding.DEPTH_TOPIC, encoding.VISUAL_ODOM_TOPIC

    def __init__(self, drive, true_depths_m, arrivals=(), **settings):
        self.drive, self.true_depths_m, self.published = drive, true_depths_m, defaultdict(list)
        self._now_ns, self._true_depths_by_stamp = 0, {}
        model = SimpleNamespace(spec=ModelSpec())
        self.bridge = Bridge(
            parse_settings(settings),
            SimpleNamespace(model=model, status=BackendStatus()),
            self,
            lambda: self._now_ns / 1e9,
            self._predict_frames,
        )
        self.play_messages(arrivals)

    def play_messages(self, arrivals):
        for topic, message, self._now_ns in arrivals:
            if topic in self.bridge.input_types:
                self.bridge.handle_message(topic, message, self._now_ns)
        self.bridge.flush()
        self.diagnostic_status = self.bridge.publish_diagnostics(self._now_ns, "test")

    def has_subscribers(self, topic):
        return topic in self.subscribed_topics

    def publish(self, topic, message):
        self.published[topic].append(message)

    def _predict_frames(self, *requests):
        self.bridge.handle_predictions(*map(self._predict_frame, requests))

    def _predict_frame(self, request):
        arrival_ns = self._now_ns - 1e9 * self.bridge.cameras[0].compute_latency_s(request.stamp_ns)
        key = min(self.true_depths_m, key=lambda key: abs(key - arrival_ns))
        true_m = self._true_depths_by_stamp[request.stamp_ns] = self.true_depths_m[key]
        return Prediction(request, create_fake_prediction(true_m, 0, self.drive))

    @property
    def depths_m(self):
        return [decode_depth(message) for message in self.published[encoding.DEPTH_TOPIC]]

    def assert_accurate(self, min_frame_count, limit=0.12):
        assert self.bridge.diagnostics.restart_count == 0
        assert len(self.published[encoding.DEPTH_TOPIC]) >= min_frame_count > 0, (
            self.diagnostic_status.message
        )
        for message in self.published[encoding.DEPTH_TOPIC]:
            stamp_ns = get_message_stamp_ns(message)
            true_m, label = self._true_depths_by_stamp[stamp_ns], f"stamp_ns {stamp_ns}"
            assert_depth_accurate(decode_depth(message), true_m, limit, label=label)
