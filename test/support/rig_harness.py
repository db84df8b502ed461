"""Plays rendered cameras of any lens, extrinsics and rate into a Bridge."""

from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

import cv2
import numpy as np
from support.bridge_harness import MESSAGE_BUILDER
from support.memoization import render_cached_frame
from support.pipeline_harness import MIN_COVERAGE

from dinodepth_ros.core.settings import parse_settings
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_ring_extrinsics
from dinodepth_ros.depth.parameters import POSTPROCESSING
from dinodepth_ros.geometry.camera_model import get_unit_depth_rays
from dinodepth_ros.geometry.rectification import compute_remap_table
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.inference.session import BackendStatus
from dinodepth_ros.models.spec import MAP_OUTPUTS, ModelSpec
from dinodepth_ros.pipeline.prediction import Prediction, run_network
from dinodepth_ros.ros.bridge import Bridge
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns

START_NS = 10**10


@dataclass(frozen=True)
class SimulatedCamera:
    name: str
    drive: SimulatedDrive
    period_ms: int = 100
    first_ms: int = 0
    last_ms: int = 10**6


def create_camera(name, xyz_rpy, size_px=(320, 240), fov_deg=90, seed=2, **timing):
    extrinsics = from_xyz_rpy(xyz_rpy) @ BODY_FROM_OPTICAL
    return SimulatedCamera(
        name, SimulatedDrive(seed, size_px, base_from_camera=extrinsics, fov_deg=fov_deg), **timing
    )


def get_stationary_pose(_time_s):
    return from_xyz_rpy([4, 0, 0, 0, 0, 0])


def create_camera_ring():
    drives = (
        SimulatedDrive(2, (320, 240), base_from_camera=m, fov_deg=90)
        for m in compute_ring_extrinsics(6)
    )
    return [SimulatedCamera(f"c{index}", drive) for index, drive in enumerate(drives)]


def replace_trajectory(cameras, trajectory):
    return [
        replace(simulated, drive=replace(simulated.drive, trajectory=trajectory))
        for simulated in cameras
    ]


def generate_rig_messages(cameras, until_ms):
    """Yield (topic, message, time of arrival)."""
    for simulated in cameras:
        header = MESSAGE_BUILDER.build_header(START_NS, "base_link")
        yield (
            "/tf_static",
            MESSAGE_BUILDER.build_transform(
                header, simulated.name, simulated.drive.base_from_camera
            ),
            START_NS,
        )
    zeros = np.zeros((6, 6))
    for ms in range(until_ms + 20):
        now_ns = START_NS + ms * 10**6
        if ms % 20 == 0:
            header, pose = (
                MESSAGE_BUILDER.build_header(now_ns, "odom"),
                cameras[0].drive.trajectory(ms / 1e3),
            )
            odometry = MESSAGE_BUILDER.build_odometry(
                header, "base_link", pose, zeros[0], (zeros,) * 2
            )
            yield "/odom", odometry, now_ns
        for simulated in cameras:
            if (
                simulated.first_ms <= ms <= min(simulated.last_ms, until_ms)
                and (ms - simulated.first_ms) % simulated.period_ms == 0
            ):
                header, rgb = (
                    MESSAGE_BUILDER.build_header(now_ns, simulated.name),
                    render_cached_frame(simulated.drive, ms / 1e3)[0],
                )
                yield (
                    f"/{simulated.name}/camera_info",
                    MESSAGE_BUILDER.build_camera_info(header, simulated.drive.camera_model),
                    now_ns,
                )
                yield (
                    f"/{simulated.name}/image_raw",
                    MESSAGE_BUILDER.build_image(header, rgb, "rgb8"),
                    now_ns,
                )


class RigHarness:
    """Without a `network`, each tile gets its ground truth, warped and at a random scale."""

    create_message = staticmethod(create_rosbags_message)

    def __init__(
        self,
        cameras,
        until_ms,
        *,
        network=None,
        transform_messages=iter,
        topic_suffixes=(),
        **settings,
    ):
        self.cameras, self.network, self.topic_suffixes = cameras, network, topic_suffixes
        self.published, self.batches, self.now_ns = defaultdict(list), [], 0
        settings = parse_settings(
            {"image_topics": [f"/{simulated.name}/image_raw" for simulated in cameras], **settings}
        )
        session = SimpleNamespace(model=SimpleNamespace(spec=ModelSpec()), status=BackendStatus())
        self.bridge = Bridge(
            settings, session, self, lambda: self.now_ns / 1e9, self._predict_frames
        )
        for topic, message, self.now_ns in transform_messages(
            generate_rig_messages(cameras, until_ms)
        ):
            if topic in self.bridge.input_types:
                self.bridge.handle_message(topic, message, self.now_ns)
            if topic == "/odom":
                self.bridge.on_timer()
        self.bridge.flush()
        self.diagnostic_status = self.bridge.publish_diagnostics(self.now_ns, "test")
        assert not any(camera.diagnostics.restart_count for camera in self.bridge.cameras)

    def has_subscribers(self, topic):
        return topic.endswith(("/points", *self.topic_suffixes))

    def publish(self, topic, message):
        self.published[topic].append(message)

    def _predict_frames(self, *requests):
        self.batches.append(requests)
        if self.network:
            self.bridge.handle_predictions(*run_network(self.network.run, requests))
        else:
            self.bridge.handle_predictions(
                *(
                    Prediction(request, self._create_fake_prediction(request))
                    for request in requests
                )
            )

    def render_true_depth(self, camera, stamp_ns):
        return render_cached_frame(self.cameras[camera].drive, (stamp_ns - START_NS) / 1e9)[1]

    def _create_fake_prediction(self, request):
        drive, maps = self.cameras[request.camera_index].drive, []
        rng = np.random.default_rng([request.camera_index, request.stamp_ns])
        range_m = self.render_true_depth(request.camera_index, request.stamp_ns)
        range_m = range_m * np.linalg.norm(get_unit_depth_rays(drive.camera_model), axis=2)
        for tile in request.tiles.tiles if request.tiles else ():
            camera_model = tile.camera_model.resize_to(
                tuple(side // 2 for side in tile.camera_model.size_px)
            )
            remap_table, rays = (
                compute_remap_table(drive.camera_model, camera_model, tile.camera_from_tile)[0],
                get_unit_depth_rays(camera_model),
            )
            tile_range_m = cv2.remap(
                range_m, remap_table, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE
            )
            relative = np.linalg.norm(rays, axis=2) / tile_range_m
            below_m = -(rays @ (drive.base_from_camera[2, :3] @ tile.camera_from_tile)) / relative
            floor = below_m > 0.97 * drive.base_from_camera[2, 3]
            relative *= cv2.resize(rng.normal(1, 0.03, (3, 4)), camera_model.size_px) * rng.uniform(
                0.2, 5
            )
            maps.append([relative, 0 * relative, floor, 0 * relative + 0.03])
        maps = np.array(maps or np.ones((1, 4, 8, 8)), np.float32)
        return dict(zip(MAP_OUTPUTS, maps.swapaxes(0, 1), strict=True))

    def resolve_topic(self, camera, name):
        return self.bridge.cameras[camera].resolve_topic(f"~/{name}")

    def compute_errors(self, camera=0):
        """Return each cloud's mean relative error in range, by its time in milliseconds."""
        errors, camera_model = {}, self.cameras[camera].drive.camera_model
        for message in self.published[self.resolve_topic(camera, "points")]:
            points_m, stamp_ns = decode_points(message), get_message_stamp_ns(message)
            assert len(points_m) >= MIN_COVERAGE * POSTPROCESSING.target_point_count, (
                f"{len(points_m)} points at {stamp_ns}"
            )
            pixels = (
                np.rint(camera_model.project_points(points_m)[0])
                .astype(int)
                .clip(0, np.array(camera_model.size_px) - 1)
            )
            truth_m = self.render_true_depth(camera, stamp_ns) * np.linalg.norm(
                get_unit_depth_rays(camera_model), axis=2
            )
            ratio = np.linalg.norm(points_m, axis=1) / truth_m[pixels[:, 1], pixels[:, 0]]
            errors[(stamp_ns - START_NS) // 10**6] = float(np.abs(ratio - 1).mean())
        return errors

    def decode_depth_images(self, camera=0):
        return [
            decode_depth(m) for m in self.published[self.resolve_topic(camera, "depth/image_rect")]
        ]


def decode_points(cloud):
    return np.frombuffer(cloud.data, "<f4").reshape(cloud.width, -1)[:, :3].astype(float)
