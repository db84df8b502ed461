"""A long drive with injected faults, through the real node."""

import copy
from collections import Counter
from contextlib import closing

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedDrive, SimulatedRecording
from dinodepth_ros.ros import encoding
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.node.messages import create_ros_message
from dinodepth_ros.tools.bench.endurance import read_memory_mb
from dinodepth_ros.tools.node_harness import NodeHarness
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error

IMAGE, RENDERED_COUNT, PERIOD_NS = "/camera/image_raw", 41, 100_000_000
WALL_PERIOD_S, FAULT_PERIOD_FRAMES, FAULT_FRAMES = 0.03, 50, 8
FAULTS = (
    *("broken", "loop", "slip", "covered", "jump", "encoding", "repeat", "nan", "zero", "gap"),
    *("frozen", "half size", "noise", "wrong size", "frame", "lost", "future"),
)
MAX_SCALE_ERROR, MAX_ABS_REL = 0.25, 0.3  # for any one frame


class FaultInjector:
    """Each period of frames ends with one type of fault."""

    def __init__(self, builder):
        self.build, self.rng, self.index = builder, np.random.default_rng(0), 0
        self.shift_ns, self.offset_m, self.last_m, self.held = 0, np.zeros(2), np.zeros(2), None

    @property
    def fault(self):
        period, phase = divmod(self.index, FAULT_PERIOD_FRAMES)
        return FAULTS[period % len(FAULTS)] if phase >= FAULT_PERIOD_FRAMES - FAULT_FRAMES else ""

    def inject_fault(self, topic, message):
        if topic == "/tf_static":
            return [message]
        self.index += topic == IMAGE
        is_onset = (
            topic == IMAGE
            and self.index % FAULT_PERIOD_FRAMES == FAULT_PERIOD_FRAMES - FAULT_FRAMES
        )
        if is_onset and self.fault == "loop":
            self.shift_ns -= 10**13  # far enough that no stamp comes twice
        if is_onset and self.fault == "jump":
            self.offset_m += self.rng.normal(0, 5, 2)
        stamp_ns = get_message_stamp_ns(message) + self.shift_ns
        if topic == IMAGE and self.fault in ("zero", "future") and self.index % 3 == 0:
            stamp_ns = 0 if self.fault == "zero" else stamp_ns + 10**15
        message.header = self.build.build_header(stamp_ns, message.header.frame_id)
        return {IMAGE: self._corrupt_image, "/odom": self._corrupt_odometry}.get(
            topic, lambda m: [m]
        )(message)

    def _corrupt_odometry(self, message):
        position = message.pose.pose.position
        true_m = np.array([position.x, position.y])
        self.offset_m += (true_m - self.last_m) * (self.fault == "slip")
        self.last_m = true_m
        position.x, position.y = (true_m + self.offset_m).tolist()
        position.z = np.nan if self.fault == "nan" else 0.0
        return [message] * (self.fault != "gap")

    def _corrupt_image(self, message):
        rgb = np.frombuffer(message.data, np.uint8).reshape(message.height, message.width, 3)
        self.held = self.held if self.fault == "frozen" else rgb
        rgb = {
            "covered": lambda: rgb // 50,
            "noise": lambda: self.rng.integers(0, 256, rgb.shape, np.uint8),
            "half size": lambda: rgb[::2, ::2],
            "wrong size": lambda: rgb[:, :-12],
        }.get(self.fault, lambda: self.held)()
        message = self.build.build_image(
            message.header, rgb, "x" if self.fault == "encoding" else "rgb8"
        )
        message.height += self.fault == "broken"
        message.header.frame_id += "?" * (self.fault == "frame")
        return [message] * {"repeat": 2, "lost": 0}.get(self.fault, 1)


def run_soak_test(frames):
    """The robot drives back and forth at 10 Hz, which is played three times as fast."""
    recording = SimulatedRecording(
        SimulatedDrive(seed=1, size_px=(400, 300)), frame_count=RENDERED_COUNT, rate_hz=10
    )
    truths_m, builder = list(recording.ground_truth_m.values()), MessageBuilder(create_ros_message)
    types = encoding.get_output_types(Settings())
    listen = {
        t: types[t]
        for t in (encoding.DEPTH_TOPIC, encoding.PREVIEW_TOPIC, encoding.DIAGNOSTICS_TOPIC)
    }
    injector, sent, errors, wrong, memory = FaultInjector(builder), {}, [], Counter(), []
    with closing(NodeHarness(listen)) as node:
        node.warm_up_node(
            copy.deepcopy(list(recording.generate_messages(builder, 2))),
            IMAGE,
            encoding.PREVIEW_TOPIC,
        )
        for topic, message in recording.generate_messages(builder, frames):
            phase = (
                (get_message_stamp_ns(message) - START_NS) // PERIOD_NS % (2 * RENDERED_COUNT - 2)
            )
            for corrupted in injector.inject_fault(topic, message):
                node.publish(topic, corrupted)
                if topic == IMAGE:
                    render_index = RENDERED_COUNT - 1 - abs(phase - RENDERED_COUNT + 1)
                    sent[get_message_stamp_ns(corrupted)] = render_index, injector.fault
            if topic != IMAGE:
                continue
            node.spin(WALL_PERIOD_S)
            node.received_messages[encoding.PREVIEW_TOPIC].clear()
            for depth in node.received_messages.pop(encoding.DEPTH_TOPIC, ()):
                # A frame without a stamp goes out under its time of arrival.
                render_index, fault = sent.get(get_message_stamp_ns(depth)) or sent[0]
                step = 400 // depth.width
                errors.append(
                    error := compute_depth_error(
                        decode_depth(depth), truths_m[render_index][::step, ::step]
                    )
                )
                wrong[fault] += error.scale_error > MAX_SCALE_ERROR or error.abs_rel > MAX_ABS_REL
            if injector.index % FAULT_PERIOD_FRAMES == FAULT_PERIOD_FRAMES // 2:
                memory.append(read_memory_mb("VmRSS", node.process.pid))
        node.spin(1.1)
        values = {
            v.key: v.value
            for v in node.received_messages[encoding.DIAGNOSTICS_TOPIC][-1].status[0].values
        }
    return {
        "status": node.process.returncode,
        "depths": len(errors),
        "wrong": dict(+wrong),
        "abs_rel": np.mean([error.abs_rel for error in errors]),
        "worst_abs_rel": max(error.abs_rel for error in errors),
        "worst_scale_error": max(error.scale_error for error in errors),
        "memory_mb": [round(np.median(part)) for part in np.array_split(memory, 5)],
        **{name: int(values[name]) for name in ("bad_messages", "dropped_frames", "restarts")},
    }
