"""Random compound objects, as lists of primitives. Each stands on y = 0 at the origin."""

import math
from typing import NamedTuple

from numpy.random import Generator

from .layout import BOX, CYLINDER, ELLIPSOID


class Part(NamedTuple):
    """One primitive. `elevation` is its center's height above the ground. Units: m and rad."""

    shape: int
    x: float
    elevation: float
    z: float
    half_x: float
    half_y: float
    half_z: float
    pitch: float = 0.0
    roll: float = 0.0
    porosity: float = 0.0


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_furniture(rng: Generator) -> list[Part]:
    """Return a table or a chair."""
    is_chair = rng.random() < 0.5
    x, z = (0.22, 0.22) if is_chair else (rng.uniform(0.3, 0.9), rng.uniform(0.25, 0.5))
    top = rng.uniform(0.4, 0.55) if is_chair else rng.uniform(0.5, 1.0)
    radius, shape = sample_log_uniform(rng, 0.008, 0.035), BOX if rng.random() < 0.5 else CYLINDER
    parts = [Part(BOX, 0, top, 0, x + radius, rng.uniform(0.01, 0.04), z + radius)]
    for leg_x, leg_z in (-x, -z), (-x, z), (x, -z), (x, z):
        half_y = top if is_chair and leg_z > 0 else top / 2
        parts.append(Part(shape, leg_x, half_y, leg_z, radius, half_y, radius))
    if is_chair:
        parts.append(Part(BOX, 0, 1.7 * top, z, x, rng.uniform(0.1, 0.4) * top, 0.04))
    else:
        for _ in range(rng.integers(4)):
            size = rng.uniform(0.03, 0.22, 3)
            parts.append(Part(BOX, rng.uniform(-x, x), top + size[1], rng.uniform(-z, z), *size))
    return parts


def sample_person(rng: Generator) -> list[Part]:
    unit, stride = rng.uniform(0.65, 1.1), rng.normal(0, 0.2)
    parts = [
        Part(ELLIPSOID, 0, 1.17 * unit, 0, 0.23 * unit, 0.42 * unit, 0.15 * unit),
        Part(ELLIPSOID, 0, 1.66 * unit, 0, 0.09 * unit, 0.12 * unit, 0.1 * unit),
    ]
    for side in -1, 1:
        leg, arm, swing = 0.08 * unit, 0.05 * unit, side * stride
        z = 0.45 * unit * swing
        parts.append(Part(CYLINDER, side * 1.3 * leg, 0.45 * unit, z, leg, 0.5 * unit, leg, swing))
        parts.append(Part(ELLIPSOID, side * 5 * arm, 1.1 * unit, 0, arm, 0.38 * unit, arm, -swing))
    return parts


def sample_cart(rng: Generator, size_m: float = 0.4) -> list[Part]:
    """Return a box on wheels, with a half width near `size_m`."""
    x, y, z = size_m * rng.uniform([0.6, 0.4, 0.8], [1.5, 1.3, 2.2])
    wheel = size_m * rng.uniform(0.05, 0.35)
    parts = [Part(BOX if rng.random() < 0.85 else ELLIPSOID, 0, wheel + y, 0, x, y, z)]
    if rng.random() < 0.5:
        parts.append(Part(BOX, 0, wheel + 2.3 * y, 0, 0.85 * x, 0.4 * y, 0.55 * z))
    for side in -0.85, 0.85:
        parts.append(Part(ELLIPSOID, side * x, wheel, -0.7 * z, wheel / 2, wheel, wheel))
    return parts


def sample_vehicle(rng: Generator) -> list[Part]:
    return sample_cart(rng, 0.85)


def sample_rack(rng: Generator) -> list[Part]:
    """Return a fence, railing or scaffold of vertical, horizontal and diagonal struts."""
    x, y = rng.uniform(0.4, 2.0), rng.uniform(0.3, 1.4)
    radius, shape = sample_log_uniform(rng, 0.008, 0.04), BOX if rng.random() < 0.5 else CYLINDER
    post_count, rail_count = int(rng.integers(2, 7)), int(rng.integers(1, 4))
    parts = [
        Part(shape, x * (2 * index / (post_count - 1) - 1), y, 0, radius, y, radius)
        for index in range(post_count)
    ]
    for index in range(rail_count):
        elevation = 2 * y * (index + 1) / rail_count
        parts.append(Part(shape, 0, elevation, 0, radius, x, radius, roll=math.pi / 2))
    if rng.random() < 0.5:
        parts.append(Part(shape, 0, y, 0, radius, math.hypot(x, y), radius, roll=math.atan2(x, y)))
    return parts


def sample_pole(rng: Generator) -> list[Part]:
    """Return a bollard or a pole, which may carry a sign."""
    radius, y = sample_log_uniform(rng, 0.012, 0.1), sample_log_uniform(rng, 0.3, 2.0)
    parts = [Part(CYLINDER if rng.random() < 0.7 else BOX, 0, y, 0, radius, y, radius)]
    if rng.random() < 0.25:
        parts.append(Part(BOX, 0, 2 * y, 0, rng.uniform(0.1, 0.4), rng.uniform(0.1, 0.4), 0.02))
    return parts


def sample_plant(rng: Generator, size_m: float = 0.3) -> list[Part]:
    """Return a stem with porous foliage of a radius near `size_m`."""
    y, radius = size_m * rng.uniform(0.2, 1.3), size_m * rng.uniform(0.03, 0.12)
    parts = [Part(CYLINDER, 0, y, 0, radius, y, radius)]
    for _ in range(3):
        x, rise, z = rng.normal(0, 0.35 * size_m, 3)
        half_x, half_y, half_z = size_m * rng.uniform(0.5, 1.2, 3)
        porosity = rng.uniform(0.2, 0.8)
        parts.append(Part(ELLIPSOID, x, 2.3 * y + rise, z, half_x, half_y, half_z, 0, 0, porosity))
    return parts


def sample_tree(rng: Generator) -> list[Part]:
    return sample_plant(rng, rng.uniform(0.6, 2.2))


def sample_steps(rng: Generator) -> list[Part]:
    x, rise, run = rng.uniform(0.5, 2.0), rng.uniform(0.08, 0.2), rng.uniform(0.25, 0.4)
    count = int(rng.integers(1, 7))
    return [
        Part(BOX, 0, (index + 0.5) * rise, index * run / 2, x, rise / 2, (count - index) * run / 2)
        for index in range(count)
    ]


def sample_ramp(rng: Generator) -> list[Part]:
    slope, z = rng.uniform(0.05, 0.35), rng.uniform(1, 3)
    return [Part(BOX, 0, z * math.sin(slope) - 0.5, 0, rng.uniform(0.6, 2.5), 0.5, z, slope)]
