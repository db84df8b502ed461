"""The rclpy node: parameters, subscriptions and publishers around a Bridge."""

import logging
import time
from functools import partial
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node

from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.pipeline.diagnostics import DiagnosticLevel
from dinodepth_ros.pipeline.prediction import InferenceRequest
from dinodepth_ros.ros.bridge import TIMER_PERIOD_S, Bridge
from dinodepth_ros.ros.node.inference_worker import InferenceWorker
from dinodepth_ros.ros.node.parameters import NodeParameters
from dinodepth_ros.ros.node.publishers import OutputPublishers
from dinodepth_ros.ros.node.subscription import QOS_MATCH_PERIOD_S, AdaptiveSubscription, QosPolicy
from dinodepth_ros.ros.topics import NODE_NAME

DIAGNOSTICS_PERIOD_S = 1.0
MAX_DRAIN_S = 0.1  # for which an image waits while other messages keep coming

logger = logging.getLogger(__name__)


class DepthNode(Node):
    def __init__(self) -> None:
        super().__init__(NODE_NAME)
        parameters = NodeParameters(self)
        settings = parameters.settings
        session = InferenceSession(open_model(settings.model), settings.backend)
        self._outputs = OutputPublishers(self, settings)
        self._bridge = Bridge(
            settings,
            session,
            self._outputs,
            time.monotonic,
            self._submit_requests,
            self._get_robot_time_s,
            namespace=self.get_namespace(),
        )
        parameters.add_change_callback(self._bridge.configure)
        self._cameras = {stream.inputs.image_topic: stream for stream in self._bridge.cameras}
        self._images: dict[str, tuple[Any, int]] = {}  # by topic: the newest, and its arrival
        self._message_count, self._waiting_since_s = 0, 0.0
        info_topics = (stream.inputs.info_topic for stream in self._bridge.cameras)
        policies = dict.fromkeys((*self._cameras, settings.range_topic), QosPolicy.LARGE_MESSAGES)
        policies |= dict.fromkeys((*info_topics, "/tf_static"), QosPolicy.LATCHED)
        self._input_subscriptions = {
            topic: AdaptiveSubscription(
                self,
                topic,
                message_types,
                partial(self._on_message, topic),
                policies.get(topic, QosPolicy.SMALL_MESSAGES),
            )
            for topic, message_types in self._bridge.input_types.items()
        }
        self._received_s: dict[str, float] = {}  # by topic
        notify = self.create_guard_condition(self._on_predictions).trigger
        self._worker = InferenceWorker(session, notify, reserve_core=settings.carry_forward)
        self._logged_key = ""
        # On steady time, so that a silent /clock does not silence the diagnostics too.
        steady = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(DIAGNOSTICS_PERIOD_S, self._publish_diagnostics, clock=steady)
        self.create_timer(QOS_MATCH_PERIOD_S, self._match_publishers, clock=steady)
        self.create_timer(TIMER_PERIOD_S, self._bridge.on_timer, clock=steady)

    def spin(self) -> None:
        """Drain the other queues before each image, and process only each camera's newest.

        An executor takes one message per topic in turn. On a busy processor, odometry would then
        queue up behind slower images, and every result would be late.
        """
        executor = SingleThreadedExecutor()
        executor.add_node(self)
        while self.context.ok():
            message_count = self._message_count
            executor.spin_once(timeout_sec=0 if self._images else None)
            is_overdue = time.monotonic() - self._waiting_since_s > MAX_DRAIN_S
            if self._images and (self._message_count == message_count or is_overdue):
                images, self._images = self._images, {}
                for topic, image in sorted(images.items(), key=lambda item: item[1][1]):
                    self._bridge.handle_message(topic, *image)

    def destroy_node(self) -> None:
        self._worker.stop()
        super().destroy_node()

    def _get_robot_time_s(self) -> float:
        return float(self.get_clock().now().nanoseconds / 1e9 or time.monotonic())

    def _on_message(self, topic: str, message: Any) -> None:
        self._message_count += 1
        self._received_s[topic] = time.monotonic()
        arrival_ns = self.get_clock().now().nanoseconds
        if topic not in self._cameras:
            self._bridge.handle_message(topic, message, arrival_ns)
            return
        self._cameras[topic].diagnostics.dropped_frame_count += topic in self._images
        if not self._images:
            self._waiting_since_s = time.monotonic()
        self._images[topic] = message, arrival_ns

    def _match_publishers(self) -> None:
        for subscription in self._input_subscriptions.values():
            subscription.match_publishers()

    def _submit_requests(self, *requests: InferenceRequest) -> None:
        for index in self._worker.submit_requests(*requests):
            self._bridge.cameras[index].diagnostics.dropped_frame_count += 1

    def _on_predictions(self) -> None:
        for predictions in self._worker.collect_predictions():
            self._bridge.handle_predictions(*predictions)

    def _publish_diagnostics(self) -> None:
        self._worker.check_liveness()
        hints = {
            topic: subscription.diagnose_inactive_topic()
            for topic, subscription in self._input_subscriptions.items()
            if time.monotonic() - self._received_s.get(topic, 0) > DIAGNOSTICS_PERIOD_S
            and not topic.startswith("/tf")
        }
        now_ns, warnings = self.get_clock().now().nanoseconds, self._outputs.warnings
        warnings += self._bridge.scan_warnings
        if not now_ns:
            warnings.append("use_sim_time is set, but nothing has come on /clock")
        status = self._bridge.publish_diagnostics(now_ns, self.get_name(), hints, warnings)
        if status.deduplication_key != self._logged_key:
            self._logged_key = status.deduplication_key
            logger.log(
                logging.INFO if status.level == DiagnosticLevel.OK else logging.WARNING,
                status.message,
            )
