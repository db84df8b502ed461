"""Runs the pipeline on rendered scenes, with the real network or a fake one."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
from support.memoization import render_cached_frame

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import (
    Frame,
    OdometrySample,
    RangeScan,
    Transform,
)
from dinodepth_ros.datasets.simulation.renderer import Solid, render_scene
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.pipeline.prediction import Prediction
from dinodepth_ros.tools.run.runner import LatencySimulator
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error

FRAME_PERIOD_NS = 100_000_000
SMALL_SIZE_PX = (400, 300)
MIN_COVERAGE = 0.7  # depth discontinuities invalidate up to a quarter of a rendered frame
BASE_FROM_LASER = from_xyz_rpy([0.1, 0, 0.45, 0, 0, 0])


def create_box(world_from_base, size_m, tile_m=0.8):
    """A box with a printed texture, by the middle of its underside."""
    pose = world_from_base @ from_xyz_rpy([0, 0, size_m[2] / 2, 0, 0, 0])
    return Solid("box", pose, np.array(size_m) / 2, 16, tile_m)


def create_range_sensor(drive, *, age_s=0.0, scale_factor=1.0, is_single_beam=False):
    """Events of a planar scanner that looks forward, or of one narrow beam."""
    camera_model = CameraModel((81, 1), (2000, 2000) if is_single_beam else (50, 50), (40, 0))
    rays = camera_model.unproject_pixels(camera_model.get_pixel_coordinates())

    def generate_events(time_s):
        pose = drive.trajectory(time_s - age_s) @ BASE_FROM_LASER @ BODY_FROM_OPTICAL
        scene = replace(drive.scene, solids=drive.scene.solids + drive.dynamic_objects(time_s))
        depth_m = render_scene(scene, camera_model, pose)[1].reshape(-1, 1)
        points_m = (
            rays * depth_m.min() if is_single_beam else rays / rays[:, 2:] * depth_m
        ) * scale_factor
        stamp_ns = round((time_s - age_s) * 1e9)
        scan = RangeScan(
            stamp_ns, "laser", points_m @ BODY_FROM_OPTICAL[:3, :3].T, np.zeros(81), is_single_beam
        )
        return [Transform(None, "base_link", "laser", BASE_FROM_LASER), scan]

    return generate_events


def assert_depth_accurate(depth_m, true_m, limit=0.12, min_coverage=MIN_COVERAGE, label="depth"):
    """Require finite depth on `min_coverage` of the pixels, and a mean relative error < `limit`.

    An infinite depth means "out of range" (REP 117), so where `true_m` is finite its error is 1.
    """
    assert depth_m is not None, f"{label}: depth_m is None"
    error = compute_depth_error(depth_m, true_m)
    assert error.coverage >= min_coverage, f"{label}: coverage {error.coverage} < {min_coverage}"
    infinite_fraction = np.isinf(depth_m[np.isfinite(true_m)]).mean()
    mean_error = np.average([error.abs_rel, 1], weights=[error.coverage, infinite_fraction])
    assert mean_error < limit, f"{label}: mean relative error {mean_error} >= {limit}"


class PipelineHarness:
    """A drive at 10 Hz. `odometry` and `transform_image` may corrupt the sensor data.

    `extra_events(time_s)` gives further events. Without a `network`, ground truth replaces it.
    Unless it `marks_ground`, no height is learned, and the scale depends on odometry alone.
    """

    spec = ModelSpec()

    def __init__(
        self,
        drive,
        frames,
        *,
        odometry=None,
        transform_image=None,
        reported_extrinsics=None,
        extra_events=None,
        network=None,
        jitter_s=0,
        latency_s=0,
        marks_ground=True,
        **settings,
    ):
        self.drive, self.network, self.marks_ground = drive, network, marks_ground
        self.requests_by_stamp = {}  # the delayed network receives only the stamp
        by_stamp = SimpleNamespace(
            run=lambda x: self.predict_maps(self.requests_by_stamp[x["image"].item()])
        )
        self.delayed_network = latency_s and LatencySimulator(by_stamp, latency_s)
        self.pipeline = Pipeline(Settings(**settings), self.spec)
        self.depth_results, self.motion_results = [], []
        self.true_depths_m, self.frame_indices = {}, {}  # by stamp
        mount = drive.base_from_camera if reported_extrinsics is None else reported_extrinsics
        self.push_event(Transform(None, "base_link", "camera", mount))
        rng = np.random.default_rng(0)
        noise = rng.integers(0, 4, (drive.size_px[1] + 50, drive.size_px[0], 3), dtype=np.uint8)
        for index in range(frames):
            time_s = index / 10
            stamp_ns = index * FRAME_PERIOD_NS + round(rng.uniform(0, 2 * jitter_s) * 1e9)
            rgb, self.true_depths_m[stamp_ns] = render_cached_frame(drive, time_s)
            self.frame_indices[stamp_ns] = index
            rgb = cv2.add(rgb, noise[index % 50 :][: len(rgb)])
            for event in extra_events(time_s) if extra_events else ():
                self.push_event(event)
            rgb = transform_image(time_s, rgb) if transform_image else rgb
            for prediction in (
                self.delayed_network.collect_predictions(stamp_ns) if self.delayed_network else ()
            ):
                request = self.requests_by_stamp[prediction.request.stamp_ns]
                self.complete_frame(request, prediction.outputs)
            self.push_event(Frame(stamp_ns, "camera", rgb, drive.camera_model))
            for part in range(5) if settings.get("odom_topic") != "none" else ():
                pose = (odometry or drive.trajectory)(time_s + part / 50)
                if pose is not None:
                    self.push_event(
                        OdometrySample(
                            index * FRAME_PERIOD_NS + part * FRAME_PERIOD_NS // 5, "base_link", pose
                        )
                    )
        self.pipeline.synchronizer.flush()
        self.process_ready_frames()

    def push_event(self, event):
        self.pipeline.add_event(event)
        self.process_ready_frames()

    def process_ready_frames(self):
        while frames := self.pipeline.pop_frames():
            output = self.pipeline.process_frames(frames)
            self.motion_results += filter(None, [output.motion])
            self.depth_results += output.propagated
            (request,) = output.requests
            if self.delayed_network:
                self.requests_by_stamp[request.stamp_ns] = request
                inputs = {"image": np.array([request.stamp_ns])}
                self.delayed_network.submit_requests(replace(request, inputs=inputs))
            else:
                self.complete_frame(request, self.predict_maps(request))

    def complete_frame(self, request, outputs):
        self.depth_results += self.pipeline.complete_frames([Prediction(request, outputs)])

    def predict_maps(self, frame):
        if self.network:
            maps = self.network.run(frame.inputs)
        else:
            true_m = self.true_depths_m[frame.stamp_ns]
            maps = create_fake_prediction(true_m, frame.stamp_ns, self.drive)
        return maps | {"floor": maps["floor"] * self.marks_ground}

    def compute_errors(self):
        """Return abs_rel by frame index, for the frames that have meters."""
        errors = {
            self.frame_indices[result.stamp_ns]: compute_depth_error(
                result.depth_m, self.true_depths_m[result.stamp_ns]
            ).abs_rel
            for result in self.depth_results
            if result.depth_m is not None
        }
        assert np.isfinite(list(errors.values())).all(), f"a frame has no finite depth: {errors}"
        return errors

    def compute_depth_ratio(self, index, region):
        """The median of published over true depth in part of a frame."""
        result = self.depth_results[index]
        return np.nanmedian(result.depth_m[region] / self.true_depths_m[result.stamp_ns][region])

    def assert_accurate_or_invalid(self, metric_frames, limit=0.12, min_coverage=MIN_COVERAGE):
        """Require depth for `metric_frames`, and coverage and accuracy wherever there is depth."""
        assert metric_frames, "metric_frames is empty: use assert_no_depth"
        assert set(metric_frames) - self.compute_errors().keys() == set()
        for result in self.depth_results:
            if result.depth_m is not None:
                true_m, label = (
                    self.true_depths_m[result.stamp_ns],
                    f"frame {self.frame_indices[result.stamp_ns]}",
                )
                assert_depth_accurate(result.depth_m, true_m, limit, min_coverage, label)

    def assert_no_depth(self, frames, *codes):
        """Require a result for each of `frames`, with no depth and a status code in `codes`."""
        assert frames, "frames is empty"
        results = {self.frame_indices[result.stamp_ns]: result for result in self.depth_results}
        assert set(frames) - results.keys() == set()
        for index in frames:
            assert results[index].depth_m is None, f"frame {index} has depth"
            status = results[index].metric_depth
            assert status.code in codes, f"frame {index}: {status}"


def create_fake_prediction(depth_m, seed, drive):
    """What a good network would give: inverse depth, a little warped, at an arbitrary scale."""
    relative = cv2.resize(1 / depth_m, None, fx=0.5, fy=0.5)
    camera_model = drive.camera_model.resize_to(relative.shape[::-1])
    slope = -drive.base_from_camera[2, :3] @ np.linalg.inv(camera_model.matrix)
    rows, columns = np.ogrid[: relative.shape[0], : relative.shape[1]]
    below_m = (slope[0] * columns + slope[1] * rows + slope[2]) / relative
    floor = below_m > 0.97 * drive.base_from_camera[2, 3]
    rng = np.random.default_rng(seed)
    relative *= cv2.resize(rng.normal(1, 0.03, (3, 4)), camera_model.size_px) * rng.uniform(0.2, 5)
    maps = relative, np.zeros_like(relative), floor, np.full_like(relative, 0.03)
    names = "inverse_depth", "sky", "floor", "error"
    return {name: value[None].astype(np.float32) for name, value in zip(names, maps, strict=True)}


def create_scan_messages(recording, build):
    """A LaserScan for each image, from a scanner at the camera's position."""
    camera_model, messages = recording.drive.camera_model, []
    angles = np.linspace(-0.55, 0.55, 111, dtype=np.float32)
    columns = np.rint(camera_model.center_px[0] - camera_model.focal_px[0] * np.tan(angles)).astype(
        int
    )
    for stamp_ns, depth_m in recording.ground_truth_m.items():
        scan = build._create_message(
            "sensor_msgs/msg/LaserScan",
            header=build.build_header(stamp_ns, "laser"),
            **dict.fromkeys(("time_increment", "scan_time", "range_min"), 0.0),
            angle_min=-0.55,
            angle_max=0.55,
            angle_increment=0.01,
            range_max=30.0,
            ranges=depth_m[len(depth_m) // 2, columns] / np.cos(angles),
            intensities=angles[:0],
        )
        messages.append(("/scan", scan))
    pose = recording.drive.base_from_camera @ BODY_FROM_OPTICAL.T
    return [
        (
            "/tf_static",
            build.build_transform(
                build.build_header(min(recording.images), "base_link"), "laser", pose
            ),
        ),
        *messages,
    ]
