"""Procedural solid textures, for a CPU and for CUDA."""

import math

from . import layout
from .vectors import (
    HALF,
    ONE,
    ZERO,
    Array,
    Vector,
    add_scaled,
    clamp_unit,
    compile_function,
    f32,
    i32,
    scale_vector,
    u32,
)

OCTAVE_COUNT = 8


@compile_function
def hash_cell(x: int, y: int, z: int, seed: int) -> float:
    """Return a pseudorandom value in [-1, 1)."""
    bits = u32(x * 374761393 + y * 668265263 + z * 2246822519 + seed * 3266489917)
    bits = u32(u32(bits ^ (bits >> u32(15))) * u32(2246822519))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(3266489917))
    return f32(u32(bits >> u32(8))) * f32(1 / 8388608) - ONE


@compile_function
def sample_noise(point: Vector, seed: int, sharpness: float) -> float:
    """Return value noise in [-1, 1). A high `sharpness` gives tiles with hard borders."""
    x, y, z = f32(math.floor(point[0])), f32(math.floor(point[1])), f32(math.floor(point[2]))
    weight_x = clamp_unit((point[0] - x - HALF) * sharpness + HALF)
    weight_y = clamp_unit((point[1] - y - HALF) * sharpness + HALF)
    weight_z = clamp_unit((point[2] - z - HALF) * sharpness + HALF)
    total = ZERO
    for corner in range(8):
        dx, dy, dz = corner & 1, (corner >> 1) & 1, corner >> 2
        weight = weight_x if dx else ONE - weight_x
        weight *= weight_y if dy else ONE - weight_y
        weight *= weight_z if dz else ONE - weight_z
        total += weight * hash_cell(i32(x) + dx, i32(y) + dy, i32(z) + dz, seed)
    return total


@compile_function
def compute_albedo(row: Array, point: Vector, footprint_m: float) -> Vector:
    """Return the RGB albedo at `point`, without the octaves finer than `footprint_m`."""
    seed, texture = i32(row[layout.SEED]), i32(row[layout.TEXTURE])
    frequency = row[layout.FREQUENCY]
    sharpness = f32(12) if texture >= layout.TILES else ONE
    tint = ZERO, ZERO, ZERO
    for octave in range(OCTAVE_COUNT):
        fade = clamp_unit(f32(1.6) - f32(2) * frequency * footprint_m)
        if fade <= ZERO:
            break
        gain = hash_cell(octave, 0, 0, seed)
        x, y, z = add_scaled((f32(0.37), f32(0.41), f32(0.29)), point, frequency)
        if texture == layout.STRIPES:
            y, z = y * f32(0.04), z * f32(seed & 1) + f32(0.3)
        value = sample_noise((x, y, z), seed + octave, sharpness)
        if texture == layout.PATCHES or (texture == layout.PATCHED_TILES and octave < 3):
            value = clamp_unit((value - f32(0.35)) * f32(20)) * (ONE if gain > f32(0.3) else -ONE)
        if texture == layout.GRID:
            value *= f32(0.15)
            if octave == 2:
                x, y, z = scale_vector((x, y, z), f32(2 * math.pi))
                wave = max(math.sin(x), max(math.sin(y), math.sin(z)))
                value -= f32(3) * clamp_unit(f32(12) * wave - f32(10.5))
        red, blue = hash_cell(octave, 1, 0, seed), hash_cell(octave, 2, 0, seed)
        hue = ONE + HALF * red, ONE, ONE + HALF * blue
        tint = add_scaled(tint, hue, value * fade * (f32(0.25) + gain * gain))
        frequency *= f32(2.1)
    tint = scale_vector(tint, row[layout.CONTRAST])
    return (
        row[layout.COLOR] * math.exp(tint[0]),
        row[layout.COLOR + 1] * math.exp(tint[1]),
        row[layout.COLOR + 2] * math.exp(tint[2]),
    )
