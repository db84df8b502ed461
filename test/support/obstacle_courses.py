"""Simulated rooms with obstacles in a small robot's path, held out from training."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from support.holdout_textures import generate_holdout_texture

from dinodepth_ros.datasets.simulation.renderer import Scene, Solid, render_scene
from dinodepth_ros.datasets.simulation.scene_builder import FLAT_GROUND, GroundProfile, SceneBuilder
from dinodepth_ros.datasets.simulation.scenes import populate_room
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy

CAMERA_HEIGHT_M = 0.25
BASE_FROM_CAMERA = from_xyz_rpy([0.1, 0, CAMERA_HEIGHT_M, 0, 0.1, 0]) @ BODY_FROM_OPTICAL
CAMERA_MODEL = CameraModel((400, 300), (300.0, 300.0), (199.5, 149.5))
START_X_M, OBSTACLE_X_M, GOAL_X_M = 1.0, 4.0, 6.3  # the second is the obstacle's near side
OBSTACLE_TYPES = ("box", "foot", "overhang", "step", "forks", "legs")
FLOOR_TYPES = ("plain", "glossy", "ramp", "pitching")
COURSE_TYPES = (*OBSTACLE_TYPES, *FLOOR_TYPES, "pedestrian", "clutter", "stairs")
_LENGTH_M, _WIDTH_M, _WHEELBASE_M = 10.0, 5.0, 0.25


@dataclass(frozen=True)
class ObstacleCourse:
    scene: Scene
    obstacles: list[Solid]  # including the room's walls and furniture
    target_obstacles: list[Solid]  # those placed in the robot's path
    ground: GroundProfile
    pitching_rad: float  # amplitude of a pitch oscillation that TF and odometry omit
    pedestrian: list[Solid]  # at time 0; it moves along y at 1 m/s

    def compute_base_pose(self, x_m: float, y_m: float, yaw: float, time_s: float) -> Pose:
        axles_m = x_m + np.array([-0.5, 0.5]) * _WHEELBASE_M * np.cos(yaw)
        back_m, front_m = map(self.ground.compute_height_m, axles_m)
        pitch = np.arctan2(back_m - front_m, _WHEELBASE_M) + self.pitching_rad * np.sin(7 * time_s)
        return from_xyz_rpy([x_m, y_m, (back_m + front_m) / 2, 0, pitch, yaw])

    def render_image(self, world_from_base: Pose, time_s: float) -> Array:
        """Return RGB, with lens blur."""
        offset = from_xyz_rpy([0, time_s, 0, 0, 0, 0])
        moved = [replace(s, world_from_solid=offset @ s.world_from_solid) for s in self.pedestrian]
        scene = replace(self.scene, solids=self.scene.solids + moved)
        rgb, _ = render_scene(scene, CAMERA_MODEL, world_from_base @ BASE_FROM_CAMERA)
        return cv2.GaussianBlur(rgb, (3, 3), 0.7)


def create_course(course_type: str, seed: int) -> ObstacleCourse:
    rng = np.random.default_rng([4, COURSE_TYPES.index(course_type), seed])
    builder = SceneBuilder(rng)
    ground = FLAT_GROUND
    if course_type == "step":
        ground = GroundProfile(OBSTACLE_X_M, -rng.uniform(0.15, 0.2))
    elif course_type == "stairs":  # the treads are occluded by the top edge
        ground = GroundProfile(OBSTACLE_X_M, -rng.uniform(0.5, 1.2))
    elif course_type == "ramp":  # a 1:12 slope, up or down
        ground = GroundProfile(OBSTACLE_X_M - 1, 0.15 * (-1) ** seed, 1.8)
    light_m = populate_room(builder, _LENGTH_M, _WIDTH_M, 2.2, ground)
    first_index = len(builder.solids)
    if course_type == "clutter":
        for x_m in np.linspace(2.5, 5.0, 3):
            name = str(rng.choice(["box", "foot", "overhang", "crate", "person"]))
            y_m = rng.choice([-1, 1]) * 0.7 * (name == "overhang") + rng.uniform(-0.4, 0.4)
            _add_obstacle(builder, name, x_m, y_m, narrow=True)
    elif course_type in OBSTACLE_TYPES:
        _add_obstacle(builder, course_type, OBSTACLE_X_M, 0)
    obstacles = builder.solids[2:]  # all but the floor and the ceiling
    targets = builder.solids[first_index:]
    pedestrian = _create_pedestrian(builder) if course_type == "pedestrian" else []

    floor_texture = builder.choose_texture(
        *(["plain"] if course_type == "plain" else ["plain", *["tiles"] * 4])
    )
    floor = replace(
        builder.solids[0], texture_index=floor_texture, texture_size_m=rng.uniform(1.2, 2.5)
    )
    far_texture = builder.choose_texture() if rng.random() < 0.5 else floor_texture
    builder.solids[:1] = ground.build_slabs(floor, far_texture)
    scene = builder.build_scene(light_m, generate_holdout_texture)
    if course_type == "glossy" or (
        ground is FLAT_GROUND and course_type != "plain" and rng.random() < 0.2
    ):
        scene = replace(scene, ground_reflectance=rng.uniform(0.3, 0.8))
    return ObstacleCourse(
        scene, obstacles, targets, ground, 0.04 * (course_type == "pitching"), pedestrian
    )


def _add_obstacle(
    builder: SceneBuilder, name: str, x_m: float, y_m: float, *, narrow: bool = False
) -> None:
    rng = builder.rng
    if name == "box":
        builder.set_object_pose(x_m + 0.05, y_m, rng.uniform(0, 2))
        builder.add_solid((0, 0, 0), (0.1, 0.1, 0.1), builder.choose_texture(), 0.4)
    elif name == "foot":
        builder.set_object_pose(x_m + 0.06, y_m, rng.choice([-1, 1]) * rng.normal(np.pi / 2, 0.4))
        builder.add_shoe()
    elif name == "overhang":  # a table with a rail under its top, and legs outside the robot's path
        height_m, width_m = rng.uniform(0.5, 0.75), 1.2 if narrow else 1.8
        builder.set_object_pose(x_m + 0.35, y_m)
        texture = builder.add_legged_surface(0.7, width_m, height_m)
        builder.add_solid((0, 0, height_m - 0.1), (0.64, width_m - 0.06, 0.06), texture)
    elif name == "forks":
        builder.set_object_pose(x_m + 0.55, y_m + rng.choice([-0.25, 0.25]), rng.normal(0, 0.1))
        builder.add_forks()
    elif name == "legs":
        builder.set_object_pose(x_m, y_m)
        builder.add_solid(
            (0, 0, 0), (0.02, 0.02, 0.75), builder.choose_texture("plain", "dark"), 1, "cylinder"
        )
    elif name == "crate":
        builder.set_object_pose(x_m, y_m, rng.uniform(0, 2))
        builder.add_solid((0, 0, 0), rng.uniform(0.2, 0.5, 3), builder.choose_texture())
    elif name == "person":
        builder.set_object_pose(x_m, y_m, rng.uniform(0, 7))
        builder.add_person()


def _create_pedestrian(builder: SceneBuilder) -> list[Solid]:
    """Return a person 2 m to the right of the robot's path, without adding them to the scene."""
    first_index = len(builder.solids)
    builder.set_object_pose(START_X_M + builder.rng.uniform(1.5, 2.5), -2, np.pi / 2)
    builder.add_person()
    person = builder.solids[first_index:]
    del builder.solids[first_index:]
    return person
