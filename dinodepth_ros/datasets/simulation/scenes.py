"""Random rooms and streets. The ground is z = 0, and a lane along the x axis is left free."""

import numpy as np

from dinodepth_ros.datasets.simulation.renderer import Scene
from dinodepth_ros.datasets.simulation.scene_builder import (
    FLAT_GROUND,
    TEXTURE_TYPES,
    GroundProfile,
    SceneBuilder,
    translate_solids,
)
from dinodepth_ros.geometry.arrays import Array


def generate_room(
    rng: np.random.Generator, length_m: float, width_m: float, lane_m: float
) -> Scene:
    """Return a furnished room that spans 0 to `length_m` in x and is centered in y."""
    builder = SceneBuilder(rng)
    return builder.build_scene(populate_room(builder, length_m, width_m, lane_m))


def populate_room(
    builder: SceneBuilder,
    length_m: float,
    width_m: float,
    lane_m: float,
    ground: GroundProfile = FLAT_GROUND,
) -> Array:
    """Add a flat floor slab, the ceiling, and the rest on `ground`. Return the light's position."""
    rng, choose_texture = builder.rng, builder.choose_texture
    height_m, center_m = rng.uniform(2.4, 4.5), length_m / 2
    slab_size_m, lowest_m = (length_m + 1, width_m + 1, 0.2), min(ground.rise_m, 0)
    floor_texture = choose_texture("plain", "rough", "tiles", "tiles")
    builder.add_solid((center_m, 0, -0.2), slab_size_m, floor_texture, 2)
    builder.add_solid((center_m, 0, height_m), slab_size_m, choose_texture("plain", "tiles"), 3)
    for x_m, y_m, yaw, span_m in (
        (0, 0, np.pi / 2, width_m),
        (length_m, 0, -np.pi / 2, width_m),
        (center_m, width_m / 2, 0, length_m),
        (center_m, -width_m / 2, np.pi, length_m),
    ):
        builder.set_object_pose(x_m, y_m, yaw)
        size_m = span_m + 1, 0.2, height_m - lowest_m
        builder.add_solid((0, 0.1, lowest_m), size_m, choose_texture(*TEXTURE_TYPES, "plain"), 3)
        for _ in range(int(span_m / 2)):  # doors, posters and cabinets
            bottom_m = (rng.uniform(-0.45, 0.45) * span_m, 0, float(rng.choice([0, 1.1])))
            panel_width_m, thickness_m = rng.uniform(0.4, 1.4), float(rng.choice([0.02, 0.05, 0.5]))
            size_m = panel_width_m, thickness_m, rng.uniform(0.5, 2)
            with builder.align_to_ground(ground):
                builder.add_solid(bottom_m, size_m, choose_texture(), rng.uniform(0.7, 2))
    factories = [builder.add_table, builder.add_table, builder.add_chair, builder.add_rack]
    factories += [builder.add_crate, builder.add_crate, builder.add_person]
    factories += [builder.add_thin_structures, builder.add_litter]
    if rng.random() < 0.2 and ground is FLAT_GROUND:
        _add_rack_aisle(builder, length_m, max(lane_m / 2 + 0.3, rng.uniform(0.9, 1.8)))
    for _ in range(int(rng.uniform(0.15, 0.4) * min(length_m * width_m, 90)) + 1):
        y_m = rng.choice([-1, 1]) * rng.uniform(min(lane_m / 2 + 0.9, width_m / 2), width_m / 2)
        x_m = rng.uniform(0, length_m)
        builder.set_object_pose(x_m, y_m, rng.normal(0, 0.3) + (y_m < 0) * np.pi)
        with builder.align_to_ground(ground):
            factories[rng.integers(len(factories))]()
    return rng.uniform((0, -1, height_m - 0.8), (length_m, 1, height_m - 0.2))


def _add_rack_aisle(builder: SceneBuilder, length_m: float, half_width_m: float) -> None:
    template = SceneBuilder(builder.rng)
    template.add_rack()
    for x_m in np.arange(1, min(length_m, 14), 2 * template.solids[0].half_size_m[0] + 0.05):
        for y_m in (-half_width_m, half_width_m):
            builder.solids += translate_solids(template.solids, (x_m, y_m, 0))


def generate_street(rng: np.random.Generator, traffic_density: float = 0) -> Scene:
    """Return a street that spans -20 to 120 m in x. `traffic_density` is in [0, 1]."""
    builder = SceneBuilder(rng)
    curb_m = rng.uniform(3.5, 8)
    builder.add_solid((0, 0, -1), (800, 800, 1), builder.choose_texture("rough"), 5)
    factories = [builder.add_car, builder.add_car, builder.add_tree, builder.add_tree]
    factories += [builder.add_pole, builder.add_person]
    for side in (-1, 1):
        builder.set_object_pose(0, 0)
        sidewalk = builder.choose_texture("rough", "tiles", "leaves")
        builder.add_solid((50, side * (curb_m + 10), 0), (140, 20, 0.12), sidewalk, 3)
        x_m, building_density = -20.0, rng.uniform(-0.3, 1.2)
        while x_m < 120:
            size_m = rng.uniform((6, 8, 3), (25, 14, 20))
            if rng.random() < building_density:
                y_m = side * (curb_m + rng.uniform(2, 8) + size_m[1] / 2)
                facade = builder.choose_texture("panels", "panels", "tiles")
                builder.add_solid((x_m + size_m[0] / 2, y_m, 0), size_m, facade, rng.uniform(5, 10))
            x_m += size_m[0] + rng.uniform(0, 5)
        for _ in range(int(25 * max(1 - building_density, 0))):
            builder.set_object_pose(rng.uniform(-10, 120), side * rng.uniform(curb_m, 45))
            builder.add_tree()
        for _ in range(rng.integers(6, 22)):
            y_m = side * rng.uniform(2.6, curb_m + 5)
            builder.set_object_pose(rng.uniform(-5, 80), y_m, rng.normal(0, 0.1))
            factories[rng.integers(len(factories))]()
    for y_m in (-3.3, 0, 3.3) if traffic_density else ():
        for x_m in np.arange(rng.uniform(-10, 0), 80, 11):
            if rng.random() < traffic_density:
                builder.set_object_pose(x_m, y_m + rng.normal(0, 0.3), rng.normal(0, 0.03))
                (builder.add_truck if rng.random() < (0.45 if y_m else 0.2) else builder.add_car)()
    return builder.build_scene(rng.uniform((-1e3, -1e3, 500), 1e3))
