"""Seeded random encounters between a driving robot and one moving person, cart or vehicle."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame, OdometrySample, Transform
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.datasets.simulation.renderer import render_scene
from dinodepth_ros.datasets.simulation.scene_builder import SceneBuilder
from dinodepth_ros.datasets.simulation.scenes import generate_room, generate_street
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.pipeline.prediction import run_network

FRAME_COUNT, FRAME_PERIOD_S, SIZE_PX = 28, 0.1, (400, 300)
MAX_OBJECT_DEPTH_M, MAX_RATIO = 5.0, 1.25
MIN_OBJECT_FRACTION = 0.005  # of the image
MIN_CLEARANCE_M = 0.6  # the encounter ends when the object is nearer
OBJECT_TYPES = ("person", "cart", "person", "cart", "vehicle")


@dataclass(frozen=True)
class FrameScore:
    """Ratios are medians of published over true depth; NaN where nothing is published."""

    is_object_near: bool
    object_ratio: float
    object_coverage: float
    scene_ratio: float
    scene_abs_rel: float
    within_sigma: float


class Encounter:
    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng([20, seed])
        self.object_type = OBJECT_TYPES[seed % len(OBJECT_TYPES)]
        is_street = self.object_type == "vehicle"
        self.height_m = math.exp(rng.uniform(math.log(0.5 if is_street else 0.15), math.log(1.6)))
        self.pitch_rad = rng.uniform(0, 0.12) + rng.uniform(0, 0.22) * self.height_m
        self.fov_deg = rng.uniform(60, 95)
        self.speed_m_per_s = rng.uniform(1, 3) if is_street else rng.uniform(0.4, 1.1)
        self.yaw_rate_rad_per_s = rng.normal(0, 0.05)
        self.has_plain_floor = bool(rng.random() < 0.5)
        self.wheel_factor = math.exp(rng.normal(0, 0.04))
        # In three robots of ten, base_link is at the height of an axle or of the body.
        self.base_height_m = (rng.random() < 0.3) * rng.uniform(0.1, 0.5) * self.height_m
        self.speed_ratio = rng.uniform(0, 1.5)
        # Motion along the robot's path leaves no epipolar residual, so it is drawn most often.
        headings = rng.normal(0, 0.1), rng.normal(math.pi, 0.1), rng.uniform(-math.pi, math.pi)
        self.heading_rad = float(rng.choice(headings, p=[0.45, 0.15, 0.4]))
        self.start_s = (rng.random() < 0.25) * rng.uniform(0.5, 1.5)  # the object is parked before
        self._solids = _build_object(SceneBuilder(rng), self.object_type)
        self._radius_m = max(
            abs(solid.world_from_solid[0, 3]) + solid.half_size_m[0] for solid in self._solids
        )
        gap_m = rng.uniform(2, 4.5) if is_street else rng.uniform(1.2, 3.5)
        offset_m = [0.2 + gap_m + self._radius_m, rng.uniform(-0.25, 0.25) * gap_m, 0, 1]
        self._meeting_s = 0.6 * FRAME_COUNT * FRAME_PERIOD_S
        self._meeting_position_m = (self.compute_ground_pose(self._meeting_s) @ offset_m)[:2]

    @cached_property
    def scene(self):
        rng = np.random.default_rng([21, self.seed])
        if self.object_type == "vehicle":
            scene = generate_street(rng)
        else:
            scene = generate_room(rng, 14, rng.uniform(5, 9), rng.uniform(1.5, 3))
        texture_types = ("plain",) if self.has_plain_floor else ("rough", "tiles")
        texture_index = SceneBuilder(rng).choose_texture(*texture_types)
        ground = replace(scene.solids[0], texture_index=texture_index)
        reflectance = (rng.random() < 0.25) * rng.uniform(0.1, 0.4)
        return replace(scene, solids=[ground, *scene.solids[1:]], ground_reflectance=reflectance)

    @property
    def camera_model(self):
        return SimulatedDrive(size_px=SIZE_PX, fov_deg=self.fov_deg).camera_model

    @property
    def base_from_camera(self):
        z_m = self.height_m - self.base_height_m
        return from_xyz_rpy([0.2, 0, z_m, 0, self.pitch_rad, 0]) @ BODY_FROM_OPTICAL

    def compute_ground_pose(self, time_s, distance_factor=1.0):
        yaw = self.yaw_rate_rad_per_s * time_s
        chord_m = distance_factor * self.speed_m_per_s * time_s * np.sinc(yaw / 2 / np.pi)
        x_m, y_m = 1 + chord_m * math.cos(yaw / 2), chord_m * math.sin(yaw / 2)
        return from_xyz_rpy([x_m, y_m, 0, 0, 0, yaw])

    def render_frames(self):
        """Yield (rgb, depth_m, object_mask) for each frame, until the object is too near."""
        rng = np.random.default_rng([22, self.seed])
        for time_s in np.arange(FRAME_COUNT) * FRAME_PERIOD_S:
            moving_s = max(time_s, self.start_s) - self._meeting_s
            heading = np.array([math.cos(self.heading_rad), math.sin(self.heading_rad)])
            travel_m = heading * self.speed_ratio * self.speed_m_per_s * moving_s
            pose = from_xyz_rpy([*self._meeting_position_m + travel_m, 0, 0, 0, self.heading_rad])
            solids = [replace(s, world_from_solid=pose @ s.world_from_solid) for s in self._solids]
            camera = self.compute_ground_pose(time_s) @ self.base_from_camera
            camera[2, 3] = self.height_m
            scenes = (
                replace(self.scene, solids=self.scene.solids + solids),
                replace(self.scene, solids=solids, ground_reflectance=0),
            )
            (rgb, depth_m), (_, object_m) = (
                render_scene(scene, self.camera_model, camera) for scene in scenes
            )
            if object_m.min() < MIN_CLEARANCE_M:
                break
            noise = rng.integers(0, 4, rgb.shape, dtype=np.uint8)
            rgb = cv2.add(cv2.GaussianBlur(rgb, (3, 3), 0.7), noise)
            yield rgb, depth_m, np.isfinite(object_m) & (object_m <= depth_m)

    def run_pipeline(self, frames, run_inference, model, **settings):
        """Yield a DepthResult for each of `frames`."""
        pipeline, period_ns = Pipeline(Settings(**settings), model), round(FRAME_PERIOD_S * 1e9)
        pipeline.add_event(Transform(None, "base_link", "camera", self.base_from_camera))
        for index, (rgb, _, _) in enumerate(frames):
            for stamp_ns in range(index * period_ns, (index + 1) * period_ns, period_ns // 5):
                pose = self.compute_ground_pose(stamp_ns / 1e9, self.wheel_factor)
                pipeline.add_event(OdometrySample(stamp_ns, "base_link", pose))
            pipeline.add_event(Frame(index * period_ns, "camera", rgb, self.camera_model))
            while ready := pipeline.pop_frames():
                requests = pipeline.process_frames(ready).requests
                yield from pipeline.complete_frames(run_network(run_inference, requests))


def score_frame(result, true_m, object_mask):
    is_near = bool(
        object_mask.mean() > MIN_OBJECT_FRACTION
        and np.median(true_m[object_mask]) < MAX_OBJECT_DEPTH_M
    )
    if result.depth_m is None:
        return FrameScore(is_near, math.nan, 0.0, math.nan, math.nan, math.nan)
    with np.errstate(invalid="ignore"):
        ratio = result.depth_m / true_m
    on_object = ratio[object_mask & ~np.isnan(ratio)]  # +Inf counts as too far
    is_scene = ~object_mask & np.isfinite(ratio) & (ratio > 0)
    errors = np.abs(ratio[is_scene] - 1)
    return FrameScore(
        is_near,
        np.median(on_object) if len(on_object) else math.nan,
        len(on_object) / max(object_mask.sum(), 1),
        np.median(ratio[is_scene]) if len(errors) else math.nan,
        errors.mean() if len(errors) else math.nan,
        np.mean(errors <= result.sigma[is_scene]) if len(errors) else math.nan,
    )


def _build_object(builder, object_type):
    """Return the solids of an object at the origin that faces along x."""
    rng = builder.rng
    if object_type == "person":
        builder.add_person()
    elif object_type == "vehicle":
        (builder.add_car if rng.random() < 0.7 else builder.add_truck)()
    else:
        size_m = rng.uniform((0.5, 0.4, 0.4), (1.2, 1.3, 1.6))
        clearance_m = (rng.random() < 0.6) * rng.uniform(0.04, 0.15)
        texture = builder.choose_texture("print", "print", "panels", "tiles", "rough", "plain")
        builder.add_solid((0, 0, clearance_m), size_m, texture, rng.uniform(0.5, 1.5))
        for x, y in ((-1, -1), (-1, 1), (1, -1), (1, 1)) if clearance_m else ():
            center_m = x * (size_m[0] / 2 - 0.1), y * (size_m[1] / 2 - 0.06), clearance_m / 2
            dark = builder.choose_texture("dark")
            builder.add_horizontal_cylinder(center_m, clearance_m / 2, 0.05, dark, np.pi / 2)
    return builder.solids
