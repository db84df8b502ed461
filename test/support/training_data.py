"""Simulated training data, and measurements of the models that are trained on it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import torch

from dinodepth_ros.datasets.bags.writer import BagWriter, create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.datasets.simulation.scene_builder import SceneBuilder
from dinodepth_ros.datasets.simulation.scenes import generate_street
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import INVERSE_DEPTH
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.training.model_io import load_candidate_models

SMALL_MODEL_OPTIONS = "--patches 108 --batch 2"
MESSAGE_BUILDER = MessageBuilder(create_rosbags_message)
SPEED_M_PER_S = 7.0


@dataclass(frozen=True)
class StreetDrive(SimulatedDrive):
    @cached_property
    def scene(self):
        return generate_street(np.random.default_rng([3, self.seed]))


def create_traffic_drive(seed):
    """A car follows a truck at about the same speed."""
    builder = SceneBuilder(np.random.default_rng([4, seed]))
    builder.add_truck()
    rear_m = min(s.world_from_solid[0, 3] - s.half_size_m[0] for s in builder.solids)
    builder.add_solid((rear_m, 0, 0.8), (0.05, 2.2, 2), builder.choose_texture("print"), 2)

    def compute_car_pose(time_s):
        return from_xyz_rpy([SPEED_M_PER_S * time_s, 0.2 * np.sin(time_s), 0, 0, 0, 0])

    def create_truck(time_s):
        gap_m = 9 + 0.6 * np.sin(1.5 * time_s + seed) - rear_m
        pose = from_xyz_rpy([SPEED_M_PER_S * time_s + gap_m, 0, 0, 0, 0, 0])
        return [replace(s, world_from_solid=pose @ s.world_from_solid) for s in builder.solids]

    base_from_camera = from_xyz_rpy([0, 0, 1.5, 0, 0.05, 0]) @ BODY_FROM_OPTICAL
    return StreetDrive(seed, (480, 270), compute_car_pose, base_from_camera, create_truck)


def write_messages(path, messages):
    with BagWriter(path) as writer:
        for topic, message in messages:
            writer.publish(topic, message)
    return path


def record_bag(path, drive, frame_count, rate_hz):
    recording = SimulatedRecording(drive, frame_count=frame_count, rate_hz=rate_hz)
    return write_messages(path, recording.generate_messages(MESSAGE_BUILDER))


def append_ground_truth(recording, messages):
    """Return `messages`, followed by the true depth of every fourth frame."""
    messages = list(messages)
    for stamp_ns, depth_m in list(recording.ground_truth_m.items())[::4]:
        depth_mm = np.where(depth_m < 65, depth_m * 1000, 0).astype(np.uint16)
        header = MESSAGE_BUILDER.build_header(stamp_ns, "camera_optical_frame")
        message = MESSAGE_BUILDER.build_jpeg_image(header, np.zeros((8, 8, 3), "u1"))
        data = np.concatenate([np.zeros(12, "u1"), cv2.imencode(".png", depth_mm)[1].ravel()])
        message = replace(message, format="16UC1; compressedDepth png", data=data)
        messages.append(("/truth/camera/depth/compressedDepth", message))
    return messages


def generate_right_camera_messages(recording, baseline_m=0.15):
    drive, builder = recording.drive, MESSAGE_BUILDER
    base_from_right = drive.base_from_camera @ from_xyz_rpy([baseline_m, 0, 0, 0, 0, 0])
    images = SimulatedRecording(
        replace(drive, base_from_camera=base_from_right),
        frame_count=len(recording.images),
        rate_hz=recording.rate_hz,
    ).images
    header = builder.build_header(min(images), "base_link")
    yield "/tf_static", builder.build_transform(header, "right", base_from_right)
    for stamp_ns, rgb in images.items():
        header = builder.build_header(stamp_ns, "right")
        yield "/camera_right/camera_info", builder.build_camera_info(header, drive.camera_model)
        yield "/camera_right/image_raw", builder.build_image(header, rgb, "rgb8")


def build_train_arguments(data, output_directory, options="", **path_options):
    """`options` is split at whitespace. Each keyword adds `--KEYWORD PATH`."""
    paths = [f"--{name}={path}" for name, path in {"out": output_directory, **path_options}.items()]
    return ["train", str(data), *paths, *options.split()]


def run_training(*arguments, **path_options):
    """Run `dinodepth train` in this process, and return its exit code."""
    return main(build_train_arguments(*arguments, **path_options))


def parse_aligned_errors(summary):
    """Return the aligned AbsRel of the baseline and of the new model."""
    return tuple(map(float, re.search(r"aligned AbsRel ([\d.]+) -> (\d\.\d+)", summary).groups()))


def load_candidate_model(model):
    (candidate,) = load_candidate_models([open_model(str(model))], torch.device("cpu"))
    return candidate


def predict_depth_ratio(candidate, rgb, true_m):
    """Return predicted over true depth, for each pixel."""
    inverse_depth = candidate.run(candidate.model_spec.prepare_inputs(rgb))[INVERSE_DEPTH][0]
    return 1 / (cv2.resize(inverse_depth, get_image_size(true_m)) * np.minimum(true_m, 1e3))


def compute_vehicle_depth_ratio(model, drive, times_s=(0.5, 1.5, 2.5, 3.5)):
    """Return the truck's predicted over true depth, with the scale aligned on the static scene."""
    candidate, ratios = load_candidate_model(model), []
    static_drive = replace(drive, dynamic_objects=lambda _: [])
    for time_s in times_s:
        rgb, true_m = drive.render_frame(time_s)
        ratio = predict_depth_ratio(candidate, rgb, true_m)
        is_vehicle = true_m < static_drive.render_frame(time_s)[1]
        ratios.append(np.median(ratio[is_vehicle]) / np.median(ratio[~is_vehicle & (true_m < 30)]))
    return float(np.median(ratios))
