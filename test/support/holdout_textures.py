"""Textures that are held out from training: boards, terrazzo, checkerboard, paving and weave."""

import cv2
import numpy as np

from dinodepth_ros.datasets.simulation.textures import TEXTURE_SIZE_PX, generate_color
from dinodepth_ros.geometry.arrays import Array

_ROWS, _COLUMNS = np.mgrid[:TEXTURE_SIZE_PX, :TEXTURE_SIZE_PX]


def generate_holdout_texture(rng: np.random.Generator, texture_type: str) -> Array:
    """Return an RGB texture; this replaces the training generator in `build_scene`."""
    color, second_color = generate_color(rng), generate_color(rng)
    if texture_type in ("plain", "dark"):  # uniform, with faint streaks
        color *= 25 / color.mean() if texture_type == "dark" else 1
        tile = color * (1 + 0.012 * _generate_streaks(rng, 32))[..., None]
    else:
        weight = _GENERATORS[rng.integers(len(_GENERATORS))](rng)[..., None] * rng.uniform(0.4, 1)
        tile = (color + weight * (second_color - color)) * (1 - 0.25 * weight)
        tile *= (1 + 0.04 * _generate_streaks(rng, 128))[..., None]
    return np.asarray(np.clip(tile, 0, 255), dtype=np.uint8)


def _generate_streaks(rng: np.random.Generator, cell_count: int) -> Array:
    coarse = np.tile(rng.normal(size=(cell_count, cell_count // 4)), (3, 3))
    center = slice(TEXTURE_SIZE_PX, -TEXTURE_SIZE_PX)
    return cv2.resize(coarse, (3 * TEXTURE_SIZE_PX,) * 2)[center, center]


def _generate_boards(rng: np.random.Generator) -> Array:
    board = _ROWS // 16
    column = (_COLUMNS + rng.integers(TEXTURE_SIZE_PX, size=16)[board]) % TEXTURE_SIZE_PX
    tone = rng.uniform(0, 0.5, (16, 2))[board, column // 128] + 0.1 * _generate_streaks(rng, 128)
    weight = np.where((_ROWS % 16 == 0) | (column % 128 == 0), 1, tone)
    return weight.T if rng.random() < 0.5 else weight


def _generate_terrazzo(rng: np.random.Generator) -> Array:
    weight = np.zeros((TEXTURE_SIZE_PX, TEXTURE_SIZE_PX))
    circles = rng.integers((0, 0, 1), (TEXTURE_SIZE_PX, TEXTURE_SIZE_PX, 7), (500, 3))
    for x, y, radius in circles.tolist():
        cv2.circle(weight, (x, y), radius, (rng.uniform(0.2, 1),), -1)
    return weight


def _generate_checkerboard(rng: np.random.Generator) -> Array:
    side_px = rng.choice([32, 64])
    return np.asarray(((_ROWS + _COLUMNS) // side_px + (_ROWS - _COLUMNS) // side_px) % 2, float)


def _generate_paving(rng: np.random.Generator) -> Array:
    seeds = np.ones((TEXTURE_SIZE_PX, TEXTURE_SIZE_PX), np.uint8)
    seeds[tuple(rng.integers(TEXTURE_SIZE_PX, size=(2, 40)))] = 0
    stones = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)[1]
    is_joint = (stones != np.roll(stones, 2, 0)) | (stones != np.roll(stones, 2, 1))
    return np.where(is_joint, 1, rng.uniform(0, 0.4, 41)[stones.astype(int)])


def _generate_weave(rng: np.random.Generator) -> Array:
    warp, weft = np.repeat(rng.uniform(0, 0.5, (2, 64)), 4, axis=1)
    return np.asarray(warp[:, None] + weft)


# Each returns the per-pixel blend weight of the second color.
_GENERATORS = (
    _generate_boards,
    _generate_terrazzo,
    _generate_checkerboard,
    _generate_paving,
    _generate_weave,
)
