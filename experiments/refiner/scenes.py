"""Random scenes: a room or a street, compound objects, clutter, and a camera path through them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from . import layout, props
from .cameras import CameraPath, sample_camera_path
from .props import Part, sample_log_uniform
from .vectors import Array

SEQUENCE_LENGTHS = 1, 1, 2, 3, 4, layout.FRAME_COUNT
INDOOR_PROPS = (
    *[props.sample_furniture, props.sample_rack, props.sample_pole] * 3,
    *[props.sample_person, props.sample_cart, props.sample_plant] * 2,
    props.sample_steps,
    props.sample_ramp,
)
OUTDOOR_PROPS = (
    *[props.sample_pole] * 5,
    *[props.sample_vehicle, props.sample_tree] * 3,
    *[props.sample_person, props.sample_rack] * 2,
    props.sample_steps,
    props.sample_ramp,
)
MOBILE_PROPS = props.sample_person, props.sample_cart, props.sample_vehicle


class Group(NamedTuple):
    """Parts that share a placement, a velocity and a prior error."""

    parts: list[Part]
    x: float
    z: float
    yaw: float
    velocity: Array
    is_structure: bool = False


class Environment(NamedTuple):
    is_outdoor: bool
    extent_m: float
    camera_height_m: float
    path: CameraPath
    tangent_range: tuple[float, float]  # x / z at the left and right borders of the image


def sample_structure(rng: Generator, environment: Environment) -> list[Group]:
    """Return the ground, the walls, the ceiling, and a raised or a lower floor."""
    is_outdoor, extent, camera_height = environment[:3]
    span = 3 * extent
    left, right = (extent * sample_log_uniform(rng, 0.1, 0.8) for _ in range(2))
    height = rng.uniform(1, 12) if is_outdoor else max(rng.uniform(2.2, 4), extent / 4)
    curb_x = rng.choice([-1, 1]) * (span + rng.uniform(0.03, 0.3) * extent)
    parts = [
        Part(layout.BOX, 0, -1, 0, span, 1, span),
        Part(layout.BOX, -left - 1, 0, 0, 1, height, span),
        Part(layout.BOX, right + 1, 0, 0, 1, height, span),
        Part(layout.BOX, 0, 0, extent + 1, span, height, 1),
        Part(layout.BOX, 0, height + 1, 0, span, 1, span),
        Part(layout.BOX, curb_x, 0, 0, span, rng.uniform(0.03, 0.4) * camera_height, span),
    ]
    probabilities = [1, 0.6, 0.6, 0.7, 0, 0.5] if is_outdoor else [1, 1, 1, 1, 1, 0.15]
    if rng.random() < 0.1:  # a drop-off
        parts[0] = parts[0]._replace(half_z=camera_height * rng.uniform(3, 10))
        parts[5] = Part(layout.BOX, 0, -1 - rng.uniform(0.1, 0.5), 0, span, 1, span)
        probabilities[5] = 1
    yaw = rng.normal(0, 0.08) if is_outdoor else rng.uniform(-0.9, 0.9)
    return [
        Group([part], 0, 0, yaw, np.zeros(3), is_structure=True)
        for part, probability in zip(parts, probabilities, strict=True)
        if rng.random() < probability
    ]


def sample_object_velocity(rng: Generator, environment: Environment) -> Array:
    """Return a velocity along the camera's, against it, or in any horizontal direction."""
    velocity: Array = environment.path.velocity * [1, 0, 1]
    speed, choice = float(np.linalg.norm(velocity)), rng.random()
    if choice < 0.65 and speed > 0:
        return velocity * (rng.uniform(0.3, 1.1) if choice < 0.5 else -rng.uniform(0.3, 1.5))
    return rng.normal(0, max(speed, 0.006 * environment.extent_m), 3) * [1, 0, 1]


def sample_lead_object(rng: Generator, environment: Environment) -> Group:
    """Return a person or a vehicle ahead, which is static or moves at 0.3 to 1.0 of the speed."""
    sample_cart = props.sample_vehicle if environment.is_outdoor else props.sample_cart
    parts = props.sample_person(rng) if rng.random() < 0.4 else sample_cart(rng)
    z = parts[0].half_z + 0.5 + environment.extent_m * sample_log_uniform(rng, 0.05, 0.4)
    fraction = rng.uniform(0.3, 1.0) * (rng.random() < 0.65)
    velocity = environment.path.velocity * [fraction, 0, fraction]
    return Group(parts, rng.normal(0, 0.12) * z, z, rng.normal(0, 0.15), velocity)


def sample_clutter(rng: Generator, environment: Environment, distance_m: float) -> list[Part]:
    """Return one box, ellipsoid, cylinder, slab or strut of random size and orientation."""
    extent, choice = environment.extent_m, rng.random()
    size = sample_log_uniform(rng, 0.006, 0.06) * extent
    x, y, z = (min(size * math.exp(rng.normal(0, 0.5)), 0.25 * distance_m) for _ in range(3))
    shape = (layout.BOX, layout.BOX, layout.BOX, layout.ELLIPSOID, layout.CYLINDER)[rng.integers(5)]
    is_floating = rng.random() < 0.3
    if choice < 0.25:
        focal_px = environment.path.cameras[0, 0, layout.FOCAL]
        x = z = distance_m * sample_log_uniform(rng, 1, 8) / focal_px
        y *= 3
    elif choice < 0.35:
        y, is_floating = 0.08 * y, True
    elevation = y + is_floating * rng.uniform(0, 0.15) * extent
    pitch, roll = rng.normal(0, 0.8, 2) if is_floating and rng.random() < 0.6 else (0, 0)
    is_porous = shape == layout.ELLIPSOID and choice >= 0.35 and rng.random() < 0.4
    return [Part(shape, 0, elevation, 0, x, y, z, pitch, roll, is_porous * rng.uniform(0.1, 0.7))]


def sample_groups(rng: Generator, environment: Environment) -> list[Group]:
    groups = sample_structure(rng, environment)
    if rng.random() < 0.4:
        groups.append(sample_lead_object(rng, environment))
    part_count = sum(len(group.parts) for group in groups)
    target_count = layout.OBJECT_COUNT * rng.uniform(0.1, 1.0)
    prop_fraction = sample_log_uniform(rng, 0.04, 0.5)
    dynamic_fraction = rng.choice([0, 0, 0.05, 0.2])
    lane_m = rng.uniform(0, 3) if environment.is_outdoor else 0
    candidates = OUTDOOR_PROPS if environment.is_outdoor else INDOOR_PROPS
    while part_count < target_count:
        z = environment.extent_m * rng.uniform(0.12, 1.0) ** 1.2 + 0.3
        x = 1.2 * rng.uniform(*environment.tangent_range) * z
        x += math.copysign(lane_m, x) * (rng.random() < 0.85)
        if rng.random() < prop_fraction:
            sample_prop = candidates[rng.integers(len(candidates))]
            parts, probability = sample_prop(rng), 4 * (sample_prop in MOBILE_PROPS)
            z += 2 * rng.random() * max(part.half_x for part in parts)  # or it fills the view
        else:
            parts, probability = sample_clutter(rng, environment, z), 1
        is_dynamic = rng.random() < probability * dynamic_fraction
        velocity = sample_object_velocity(rng, environment) if is_dynamic else np.zeros(3)
        groups.append(Group(parts, x, z, rng.uniform(-math.pi, math.pi), velocity))
        part_count += len(parts)
    return groups


def sample_materials(rng: Generator, count: int, environment: Environment) -> Array:
    """Return (count, 8): the columns from COLOR to GLOSS."""

    def sample_column(low: float, high: float) -> Array:
        return np.exp(rng.uniform(math.log(low), math.log(high), count))

    is_plain = rng.random(count) < rng.uniform(0, 0.3 if environment.is_outdoor else 0.7)
    hue = np.exp(rng.normal(0, rng.uniform(0.03, 0.5), (count, 3)))
    is_glossy = rng.random(count) < 0.12
    is_glossy[0] = rng.random() < (0.1 if environment.is_outdoor else 0.4)  # the ground
    columns = [
        sample_column(0.05, 0.9)[:, None] * hue,
        rng.integers(1 << 20, size=count),
        sample_column(2, 25) / environment.extent_m,
        np.where(is_plain, sample_column(0.003, 0.06), sample_column(0.06, 0.9)),
        rng.choice(6, count, p=[0.35, 0.2, 0.12, 0.12, 0.14, 0.07]),
        rng.uniform(0.03, 0.4, count) * is_glossy,
    ]
    return np.column_stack(columns)


def build_objects(rng: Generator, groups: list[Group], environment: Environment) -> Array:
    """Return one row per part of `groups`, with materials, lifetimes and prior errors."""
    parts = np.array([part for group in groups for part in group.parts])[: layout.OBJECT_COUNT]
    count, group_count, cameras = len(parts), len(groups), environment.path.cameras
    owner = np.repeat(np.arange(group_count), [len(group.parts) for group in groups])[:count]
    x, z, yaw, is_structure = np.array([(g.x, g.z, g.yaw, g.is_structure) for g in groups])[owner].T
    velocity = np.array([group.velocity for group in groups])[owner]
    center = Rotation.from_euler("y", yaw[:, None]).apply(parts[:, 1:4] * [1, -1, 1])
    center += np.column_stack([x, np.zeros(count), z])
    rotation = Rotation.from_euler("YXZ", np.column_stack([yaw, parts[:, 7:9]])).inv()
    half_size = parts[:, 4:7]

    def sample_per_group() -> Array:
        return rng.random(group_count)[owner]

    rows = np.zeros((count, layout.OBJECT_SIZE))
    rows[:, : layout.COLOR] = np.column_stack(
        [parts[:, 0], center, half_size, rotation.as_matrix().reshape(count, 9), velocity]
    )
    has_own_material = sample_per_group() < 0.35
    material_index = np.where(has_own_material, np.arange(count), np.searchsorted(owner, owner))
    materials = sample_materials(rng, count, environment)
    rows[:, layout.COLOR : layout.POROSITY] = materials[material_index]
    rows[:, layout.POROSITY] = parts[:, 9]

    # Some objects appear or vanish between two frames, which makes the memory stale.
    change_time = cameras[rng.integers(1, 4, group_count), 0, layout.TIME][owner] - 0.01
    change = np.where(is_structure, 1, sample_per_group() / rng.choice([1e-9, 0.1, 0.3]))
    appears, vanishes = change < 0.6, (change >= 0.6) & (change < 1)
    rows[:, layout.START_TIME] = np.where(appears, change_time, -1e6)
    rows[:, layout.END_TIME] = np.where(vanishes, change_time, 1e6)
    is_dynamic = velocity.any(1) | appears
    rows[:, layout.IS_DYNAMIC] = is_dynamic

    width_rad = 2 * np.median(half_size, 1) / np.linalg.norm(center, axis=1).clip(0.3)
    is_thin = (width_rad < 0.04) & (half_size.max(1) > 3 * np.median(half_size, 1))
    is_thin &= is_structure == 0
    rows[:, layout.IS_THIN] = is_thin
    error = rng.normal(0, sample_log_uniform(rng, 0.015, 0.13), group_count)[owner]
    rows[:, layout.PRIOR_ERROR] = error * np.where(is_structure, 0.4, 1)
    miss_probability = np.where(is_thin, rng.uniform(0.1, 0.85), 0.02 * ~is_dynamic)
    is_missed = (sample_per_group() < miss_probability) & (is_structure == 0)
    opacity = np.where(is_thin, 1.5 * sample_per_group() - 0.6, sample_per_group()).clip(0, 0.9)
    rows[:, layout.PRIOR_OPACITY] = np.where(is_missed, opacity, 1)

    # Objects that a camera would enter are removed.
    views = cameras.reshape(-1, layout.CAMERA_SIZE)
    offsets = views[:, layout.POSITION : layout.POSITION + 3] - center[:, None]
    offsets -= velocity[:, None] * views[:, layout.TIME, None]
    local = np.abs(offsets @ rotation.as_matrix().transpose(0, 2, 1))
    margin_m = np.where(is_structure, 0.02, 0.03 * environment.extent_m)[:, None, None]
    rows[(local < half_size[:, None] + margin_m).all(2).any(1), layout.SHAPE] = layout.UNUSED
    return rows


def sample_scene(rng: Generator, height: int, width: int) -> dict[str, Array]:
    """Return the objects, the arrays of a CameraPath, and the sequence length."""
    is_outdoor = rng.random() < 0.35
    is_handheld = not is_outdoor and rng.random() < 0.35
    height_range = (0.4, 2.0) if is_outdoor else (0.7, 1.6) if is_handheld else (0.1, 1.3)
    extent_range = (15, 70) if is_outdoor else (2.5, 6) if is_handheld else (3.5, 16)
    camera_height_m = sample_log_uniform(rng, *height_range)
    extent_m = sample_log_uniform(rng, *extent_range)
    path = sample_camera_path(
        rng,
        (height, width),
        camera_height_m=camera_height_m,
        median_depth_m=0.3 * extent_m,
        is_handheld=is_handheld,
    )
    fx, _, cx, _ = path.intrinsics[0, 0]
    tangent_range = -cx / fx - 0.1, (width - cx) / fx + 0.1
    environment = Environment(is_outdoor, extent_m, camera_height_m, path, tangent_range)
    rows = build_objects(rng, sample_groups(rng, environment), environment)
    objects = np.zeros((layout.OBJECT_COUNT, layout.OBJECT_SIZE))
    objects[:, layout.SHAPE] = layout.UNUSED
    objects[: len(rows)] = rows
    return {
        "objects": objects,
        "cameras": path.cameras,
        "intrinsics": path.intrinsics,
        "source_from_reference": path.source_from_reference,
        "current_from_previous": path.current_from_previous,
        "length": np.array(rng.choice(SEQUENCE_LENGTHS)),
    }


def sample_scenes(seed: tuple[int, ...], count: int, height: int, width: int) -> dict[str, Array]:
    """Return `count` results of `sample_scene`, stacked, as float32."""
    rng = np.random.default_rng(seed)
    scenes = [sample_scene(rng, height, width) for _ in range(count)]
    return {key: np.array([scene[key] for scene in scenes], np.float32) for key in scenes[0]}
