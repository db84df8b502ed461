"""Assembles furniture, people, vehicles, trees and uneven ground from primitive solids."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dinodepth_ros.datasets.simulation.renderer import PrimitiveType, Scene, Solid
from dinodepth_ros.datasets.simulation.textures import TextureAtlas, generate_texture
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import from_xyz_rpy

SLAB_DEPTH_M = 2.0
TEXTURE_TYPES = ("plain", "rough", "tiles", "panels", "print")
ALL_TEXTURE_TYPES = (*TEXTURE_TYPES, "leaves", "dark")
VARIANT_COUNT = 4  # textures of each type in a scene


def translate_solids(solids: list[Solid], offset_m: Sequence[float]) -> list[Solid]:
    pose = from_xyz_rpy([*offset_m, 0, 0, 0])
    return [replace(solid, world_from_solid=pose @ solid.world_from_solid) for solid in solids]


@dataclass(frozen=True)
class GroundProfile:
    """A step or ramp: from x = `edge_m`, the ground rises by `rise_m` over `run_m`."""

    edge_m: float = math.inf
    rise_m: float = 0.0
    run_m: float = 0.0

    def compute_height_m(self, x_m: float) -> float:
        return self.rise_m * min(max((x_m - self.edge_m) / (self.run_m or 1e-9), 0), 1)

    def translate_to_ground(self, solids: list[Solid]) -> list[Solid]:
        """Translate one object's `solids` from z = 0 to the ground's height at its position."""
        height_m = self.compute_height_m(solids[0].world_from_solid[0, 3])
        return translate_solids(solids, (0, 0, height_m))

    def build_slabs(self, floor: Solid, far_texture: int) -> list[Solid]:
        """Split a flat `floor` into slabs with this profile; the first slab stays at z = 0."""
        if math.isinf(self.edge_m):
            return [floor]
        center_m, (half_m, half_width_m, _) = floor.world_from_solid[0, 3], floor.half_size_m
        edges_m = center_m - half_m, self.edge_m, self.edge_m + self.run_m, center_m + half_m
        heights_m = (0, 0), (0, self.rise_m), (self.rise_m, self.rise_m)
        slabs = []
        for index, (start_m, end_m) in enumerate(heights_m):
            if run_m := edges_m[index + 1] - edges_m[index]:
                top = edges_m[index] + run_m / 2, 0, (start_m + end_m) / 2
                pose = from_xyz_rpy([*top, 0, math.atan2(start_m - end_m, run_m), 0])
                pose = pose @ from_xyz_rpy([0, 0, -SLAB_DEPTH_M / 2, 0, 0, 0])
                length_m = math.hypot(run_m, end_m - start_m)
                size_m = np.array([length_m, 2 * half_width_m, SLAB_DEPTH_M])
                texture = far_texture if index else floor.texture_index
                slabs.append(Solid("box", pose, size_m / 2, texture, floor.texture_size_m))
        return slabs


FLAT_GROUND = GroundProfile()


class SceneBuilder:
    """Places solids relative to `world_from_object`. Seeded scenes depend on the order of draws."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.solids: list[Solid] = []
        self.world_from_object: Pose = np.eye(4)

    def set_object_pose(self, x_m: float, y_m: float, yaw: float = 0) -> None:
        self.world_from_object = from_xyz_rpy([x_m, y_m, 0, 0, 0, yaw])

    @contextmanager
    def align_to_ground(self, ground: GroundProfile) -> Iterator[None]:
        first = len(self.solids)
        yield
        self.solids[first:] = ground.translate_to_ground(self.solids[first:])

    def choose_texture(self, *texture_types: str) -> int:
        name = str(self.rng.choice(texture_types or TEXTURE_TYPES))
        return ALL_TEXTURE_TYPES.index(name) * VARIANT_COUNT + int(self.rng.integers(VARIANT_COUNT))

    def add_solid(
        self,
        bottom_m: Sequence[float],
        size_m: Sequence[float] | Array,
        texture: int,
        tile_m: float = 1,
        shape: PrimitiveType = "box",
        yaw: float = 0,
    ) -> None:
        """Add a solid whose bottom face is centered at `bottom_m`."""
        pose = from_xyz_rpy([bottom_m[0], bottom_m[1], bottom_m[2] + size_m[2] / 2, 0, 0, yaw])
        pose = self.world_from_object @ pose
        self.solids.append(Solid(shape, pose, np.array(size_m) / 2, texture, tile_m))

    def add_upright_cylinder(
        self, bottom_m: Sequence[float], diameter_m: float, height_m: float, texture: int
    ) -> None:
        self.add_solid(bottom_m, (diameter_m, diameter_m, height_m), texture, shape="cylinder")

    def add_horizontal_cylinder(
        self, center_m: Sequence[float], radius_m: float, length_m: float, texture: int, yaw: float
    ) -> None:
        pose = self.world_from_object @ from_xyz_rpy([*center_m, 0, np.pi / 2, yaw])
        half_size_m = np.array([radius_m, radius_m, length_m / 2])
        self.solids.append(Solid("cylinder", pose, half_size_m, texture, 4))

    def add_clutter(self, width_m: float, depth_m: float, height_m: float, count: int) -> None:
        rng = self.rng
        shapes: tuple[PrimitiveType, ...] = ("box", "box", "box", "cylinder", "ball")
        for _ in range(count):
            bottom_m = (*rng.uniform(-0.42, 0.42, 2) * (width_m, depth_m), height_m)
            size_m = np.exp(rng.uniform(np.log((0.05, 0.05, 0.015)), np.log(0.35)))
            shape, texture = shapes[rng.integers(len(shapes))], self.choose_texture()
            tile_m, yaw = rng.uniform(0.2, 0.8), rng.uniform(0, 3)
            self.add_solid(bottom_m, size_m, texture, tile_m, shape, yaw)

    def add_legged_surface(self, width_m: float, depth_m: float, height_m: float) -> int:
        """Return its texture index."""
        texture = self.choose_texture("plain", "rough", "tiles")
        leg_m = self.rng.uniform(0.025, 0.07)
        self.add_solid((0, 0, height_m - 0.04), (width_m, depth_m, 0.04), texture)
        for x, y in product((-1, 1), repeat=2):
            bottom_m = (x * (width_m / 2 - leg_m), y * (depth_m / 2 - leg_m), 0)
            self.add_solid(bottom_m, (leg_m, leg_m, height_m - 0.04), texture)
        return texture

    def add_table(self) -> None:
        width_m, depth_m, height_m = self.rng.uniform((0.8, 0.6, 0.45), (1.9, 1.0, 0.9))
        self.add_legged_surface(width_m, depth_m, height_m)
        self.add_clutter(width_m, depth_m, height_m, int(self.rng.integers(2, 14)))
        if self.rng.random() < 0.5:  # a monitor on a stand
            x_m, texture = self.rng.uniform(-0.3, 0.3), self.choose_texture("plain", "print")
            self.add_solid((x_m, 0.2, height_m), (0.06, 0.04, 0.12), texture)
            self.add_solid((x_m, 0.2, height_m + 0.1), (0.55, 0.04, 0.36), texture, yaw=x_m)

    def add_chair(self) -> None:
        texture = self.add_legged_surface(0.45, 0.45, 0.45)
        self.add_solid((0, 0.21, 0.45), (0.45, 0.04, 0.45), texture)

    def add_rack(self) -> None:
        width_m, height_m = self.rng.uniform((0.8, 1.2), (2.0, 2.2))
        texture = self.add_legged_surface(width_m, 0.5, height_m)
        for shelf_m in np.arange(0.1, height_m - 0.3, 0.45):
            self.add_solid((0, 0, shelf_m), (width_m, 0.5, 0.03), texture)
            self.add_clutter(width_m, 0.2, shelf_m + 0.03, 3)

    def add_crate(self) -> None:
        size_m = self.rng.uniform((0.2, 0.2, 0.1), (1.2, 0.8, float(self.rng.choice([0.7, 2.0]))))
        shape: PrimitiveType = "cylinder" if self.rng.random() < 0.25 else "box"
        self.add_solid((0, 0, 0), size_m, self.choose_texture(), self.rng.uniform(0.5, 2), shape)
        self.add_clutter(size_m[0] / 2, size_m[1] / 2, size_m[2], int(self.rng.integers(3)))

    def add_person(self) -> None:
        scale, shirt = self.rng.uniform(0.8, 1.1), self.choose_texture("plain", "rough", "print")
        pants = self.choose_texture("plain", "rough")
        for side in (-1, 1):
            stride_m = self.rng.uniform(-0.15, 0.15)
            self.add_upright_cylinder((stride_m, side * 0.1, 0), 0.14, 0.85 * scale, pants)
            self.add_solid((stride_m + 0.06, side * 0.1, 0), (0.28, 0.11, 0.09), pants, 1, "ball")
            self.add_upright_cylinder((0, side * 0.26, 0.8 * scale), 0.09, 0.6 * scale, shirt)
        self.add_solid((0, 0, 0.8 * scale), (0.28, 0.42, 0.65 * scale), shirt, 1, "cylinder")
        skin = self.choose_texture("plain")
        self.add_solid((0, 0, 1.45 * scale), (0.2, 0.18, 0.26), skin, 1, "ball")

    def add_thin_structures(self) -> None:
        """Add a railing and, at random, pallet forks just above the ground."""
        rng, texture = self.rng, self.choose_texture("plain", "rough")
        thickness_m, span_m, height_m = rng.uniform((0.012, 0.3, 0.2), (0.05, 1.6, 1.3))
        for x_m in np.linspace(-span_m / 2, span_m / 2, rng.integers(1, 6)):
            self.add_upright_cylinder((x_m, 0, 0), thickness_m, height_m, texture)
        self.add_solid((0, 0, height_m), (span_m, thickness_m, thickness_m), texture)
        for x_m in (-0.25, 0.25) if rng.random() < 0.4 else ():
            self.add_solid((x_m, -0.55, rng.uniform(0, 0.1)), (0.12, 1.1, 0.04), texture)

    def add_shoe(self) -> None:
        texture = self.choose_texture("plain", "rough", "dark")
        length_m = self.rng.uniform(0.24, 0.3)
        self.add_solid((0, 0, -0.03), (length_m, 0.11, 0.1), texture, 0.5, "ball")
        self.add_solid((-length_m / 4, 0, 0), (0.11, 0.09, 0.1), texture, 0.5, "cylinder")

    def add_forks(self) -> None:
        texture, lift_m = self.choose_texture("plain", "dark"), self.rng.uniform(0, 0.08)
        for y_m in (-0.25, 0.25):
            self.add_solid((0, y_m, lift_m), (1.1, 0.12, 0.04), texture)

    def add_litter(self) -> None:
        self.add_clutter(1.5, 1.5, 0, int(self.rng.integers(1, 6)))

    def add_undercarriage(self, size_m: Array, radius_m: float, axles: Sequence[float]) -> None:
        """Add a shadow, and wheels at `axles`, which are fractions of the length."""
        dark = self.choose_texture("dark")
        self.add_solid((0, 0, 0), (size_m[0], size_m[1] * self.rng.uniform(0.9, 1.4), 0.004), dark)
        for x, side in product(axles, (-1, 1)):
            center_m = (x * size_m[0], side * (size_m[1] / 2 - 0.13), radius_m)
            hubcap = self.choose_texture("rough")
            self.add_horizontal_cylinder(center_m, radius_m, 0.3, dark, np.pi / 2)
            self.add_horizontal_cylinder(center_m, radius_m / 2, 0.31, hubcap, np.pi / 2)

    def add_car(self) -> None:
        size = self.rng.uniform((3.6, 1.6, 0.55), (5, 1.9, 0.8))
        paint, roof_m = self.choose_texture("plain", "plain", "dark"), self.rng.uniform(0.45, 1.2)
        self.add_undercarriage(size, 0.32, (-0.3, 0.3))
        self.add_solid((0, 0, 0.25), size, paint)
        self.add_solid((0, 0, 0.5), (size[0] + 0.02, 0.5, 0.12), self.choose_texture("print"))
        cabin = (size[0] * 0.65, size[1] - 0.15, roof_m)
        self.add_solid((-0.6, 0, 0.25 + size[2]), cabin, self.choose_texture("panels", "dark"), 2.5)
        self.add_solid((-0.6, 0, 0.25 + size[2] + roof_m), (*cabin[:2], 0.06), paint)

    def add_truck(self) -> None:
        """Add a van, bus, box truck or tanker."""
        rng, choose_texture = self.rng, self.choose_texture
        length_m, width_m, _ = size_m = rng.uniform((4.5, 2, 1.6), (13, 2.5, 2.9))
        bed_m, paint = rng.uniform(0.35, 1.2), choose_texture(*TEXTURE_TYPES, "plain", "dark")
        wheel_radius_m = rng.uniform(0.35, 0.52)
        self.add_undercarriage(size_m, wheel_radius_m, (-0.35, -0.22, 0.4)[rng.integers(2) :])
        chassis, bumper = choose_texture("dark", "panels"), choose_texture("print", "tiles")
        self.add_solid((0, 0, 0.4), (length_m, width_m - 0.5, 0.8), chassis)
        self.add_solid((-length_m / 2, 0, 0.5), (0.1, width_m, 0.25), bumper)
        self.add_solid((length_m / 2 + 0.9, 0, 0.4), (1.6, width_m, 2), choose_texture("panels"), 4)
        if rng.random() < 0.2:
            radius_m = width_m / 2
            self.add_horizontal_cylinder((0, 0, bed_m + radius_m), radius_m, length_m, paint, 0)
        else:
            self.add_solid((0, 0, bed_m), size_m, paint, rng.uniform(2, 7))

    def add_tree(self) -> None:
        rng = self.rng
        height_m, leaves = rng.uniform(1.5, 7), self.choose_texture("leaves")
        self.add_upright_cylinder((0, 0, 0), 0.35, height_m + 1, self.choose_texture("rough"))
        for _ in range(14):
            bottom_m = rng.normal((0, 0, height_m * 1.2), height_m * np.array([0.25, 0.25, 0.35]))
            self.add_solid(list(bottom_m), rng.uniform(0.2, 0.7, 3) * height_m, leaves, 3, "ball")

    def add_pole(self) -> None:
        height_m, thickness_m = self.rng.uniform((1, 0.06), (7, 0.25))
        self.add_upright_cylinder((0, 0, 0), thickness_m, height_m, self.choose_texture())
        sign_size_m = (0.05, *self.rng.uniform(0.1, 0.9, 2))
        self.add_solid((0, 0, height_m), sign_size_m, self.choose_texture("print"))

    def build_scene(
        self,
        light_m: Array,
        texture_generator: Callable[[np.random.Generator, str], Array] = generate_texture,
    ) -> Scene:
        rng = self.rng
        tiles = [texture_generator(rng, t) for t in ALL_TEXTURE_TYPES for _ in range(VARIANT_COUNT)]
        blue = rng.uniform(0, 1) * np.array([[50, 25, 0], [150, 90, 10]])
        sky_rgb = (255 - blue) * rng.uniform(0.7, 1.05)
        return Scene(self.solids, TextureAtlas(tiles), light_m, rng.uniform(0.35, 0.75), sky_rgb)
