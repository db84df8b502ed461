"""A simulated robot in a rendered hall: its images, exact poses and depth, and ROS messages."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.datasets.simulation.renderer import Scene, Solid, render_scene
from dinodepth_ros.datasets.simulation.scenes import generate_room
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import limit_image_size
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.ros.encoding import MessageBuilder

SPEED_M_PER_S = 0.6
START_NS = 1_700_000_000 * 10**9
ODOMETRY_PERIOD_NS = 20_000_000
MAX_RENDERED_PIXELS = 640 * 480


def compute_slalom_pose(time_s: float) -> Pose:
    """Return world_from_base; the hall is long enough for 20 s of it."""
    x_m = SPEED_M_PER_S * time_s
    yaw = np.arctan(0.25 * 0.9 * np.cos(0.9 * x_m))
    return from_xyz_rpy([1 + x_m, 0.25 * np.sin(0.9 * x_m), 0, 0, 0, yaw])


def get_no_objects(_time_s: float) -> list[Solid]:
    """The default `dynamic_objects`. A lambda could not be pickled for a child process."""
    return []


def compute_ring_extrinsics(camera_count: int) -> list[Pose]:
    """Return base_from_camera for cameras that face outward, pitched slightly down."""
    return [
        from_xyz_rpy([0.3 * math.cos(yaw), 0.3 * math.sin(yaw), 0.6, 0, 0.15, yaw])
        @ BODY_FROM_OPTICAL
        for yaw in np.linspace(0, 2 * np.pi, camera_count, endpoint=False)
    ]


@dataclass(frozen=True)
class SimulatedDrive:
    seed: int = 0
    size_px: Size = (640, 480)
    trajectory: Callable[[float], Pose] = compute_slalom_pose
    base_from_camera: Pose = field(
        default_factory=lambda: from_xyz_rpy([0.2, 0, 0.6, 0, 0.1, 0]) @ BODY_FROM_OPTICAL
    )
    dynamic_objects: Callable[[float], list[Solid]] = get_no_objects
    fov_deg: float | None = None  # horizontal; over 120, the lens is a fisheye

    @property
    def camera_model(self) -> CameraModel:
        width, height = self.size_px
        focal_px, is_fisheye = 0.75 * width, (self.fov_deg or 0) > 120
        if self.fov_deg:
            half_rad = math.radians(self.fov_deg / 2)
            focal_px = width / 2 / (half_rad if is_fisheye else math.tan(half_rad))
        center_px = (width - 1) / 2, (height - 1) / 2
        return CameraModel(self.size_px, (focal_px,) * 2, center_px, is_fisheye=is_fisheye)

    @cached_property
    def scene(self) -> Scene:
        rng = np.random.default_rng([2, self.seed])  # disjoint from the training scenes' seeds
        return generate_room(rng, length_m=16, width_m=6, lane_m=1.2)

    def render_frame(self, time_s: float) -> tuple[Array, Array]:
        """Return the RGB image, with lens blur, and the ground truth depth in meters."""
        scene = replace(self.scene, solids=self.scene.solids + self.dynamic_objects(time_s))
        world_from_camera = self.trajectory(time_s) @ self.base_from_camera
        rgb, depth_m = render_scene(scene, self.camera_model, world_from_camera)
        return cv2.GaussianBlur(rgb, (3, 3), 0.7), depth_m


class SimulatedRecording:
    """Prerendered frames. Without ground truth, large images are upscaled, to save time."""

    def __init__(
        self,
        drive: SimulatedDrive,
        *,
        frame_count: int,
        rate_hz: float,
        with_ground_truth: bool = True,
    ) -> None:
        self.drive, self.rate_hz = drive, rate_hz
        self.images: dict[int, Array] = {}  # by stamp
        self.ground_truth_m: dict[int, Array] = {}
        reduced_px = limit_image_size(drive.size_px, MAX_RENDERED_PIXELS)
        source = replace(drive, size_px=drive.size_px if with_ground_truth else reduced_px)
        for index in range(frame_count):
            rgb, depth_m = source.render_frame(index / rate_hz)
            self.images[self._get_stamp_ns(index)] = cv2.resize(rgb, drive.size_px)
            if with_ground_truth:
                self.ground_truth_m[self._get_stamp_ns(index)] = depth_m

    def generate_messages(
        self, builder: MessageBuilder, frame_count: int = 0, camera_name: str = "camera"
    ) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) in stamp order, on the node's default topics.

        If `frame_count` exceeds the rendered frames, the robot drives back and forth.
        """
        drive, images = self.drive, list(self.images.values())
        frame_id, frame_count = f"{camera_name}_optical_frame", frame_count or len(images)
        header = builder.build_header(START_NS, "base_link")
        yield "/tf_static", builder.build_transform(header, frame_id, drive.base_from_camera)
        end_ns = self._get_stamp_ns(frame_count - 1) + 2 * ODOMETRY_PERIOD_NS
        frames = ((self._get_stamp_ns(index), False) for index in range(frame_count))
        odometry = ((stamp_ns, True) for stamp_ns in range(START_NS, end_ns, ODOMETRY_PERIOD_NS))
        zeros, last_s = np.zeros((6, 6)), (len(images) - 1) / self.rate_hz
        for stamp_ns, is_odometry in heapq.merge(frames, odometry):
            time_s = (stamp_ns - START_NS) / 1e9
            if frame_count > len(images):
                time_s = last_s - abs(time_s % (2 * last_s) - last_s)
            header = builder.build_header(stamp_ns, "odom" if is_odometry else frame_id)
            if is_odometry:
                pose, covariances = drive.trajectory(time_s), (zeros, zeros)
                message = builder.build_odometry(header, "base_link", pose, zeros[0], covariances)
                yield "/odom", message
            else:
                rgb, camera = images[round(time_s * self.rate_hz)], drive.camera_model
                yield f"/{camera_name}/camera_info", builder.build_camera_info(header, camera)
                yield f"/{camera_name}/image_raw", builder.build_image(header, rgb, "rgb8")

    def _get_stamp_ns(self, index: int) -> int:
        return START_NS + round(index / self.rate_hz * 1e9)
