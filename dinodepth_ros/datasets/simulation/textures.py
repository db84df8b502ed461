"""Random tiling textures, with mipmaps against aliasing (Williams, 1983)."""

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array

TEXTURE_SIZE_PX = 256
MIP_LEVEL_COUNT = 7
CELL_SIZE_PX = TEXTURE_SIZE_PX + 2  # a tile and its wrapped border


def generate_color(rng: np.random.Generator) -> Array:
    """Return an RGB color, usually of low saturation."""
    tint = rng.normal(0, rng.choice([0.04, 0.12, 0.35]), 3) + np.array([0.04, 0, -0.04])
    return np.asarray(np.clip(rng.uniform(25, 235) * (1 + tint), 5, 250))


def _generate_noise(rng: np.random.Generator, exponent: float) -> Array:
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIZE_PX)[:, None], np.fft.rfftfreq(TEXTURE_SIZE_PX))
    spectrum = np.fft.rfft2(rng.normal(size=(TEXTURE_SIZE_PX, TEXTURE_SIZE_PX)))
    noise = np.fft.irfft2(spectrum / (frequency + 0.01) ** exponent)
    return np.asarray((noise - noise.mean()) / noise.std())


def generate_texture(rng: np.random.Generator, texture_type: str) -> Array:
    """Return a (256, 256, 3) tile: plain, rough, leaves, dark, tiles, panels or print."""
    tile = np.tile(generate_color(rng), (TEXTURE_SIZE_PX, TEXTURE_SIZE_PX, 1))
    if texture_type == "leaves":
        tile[:] = rng.uniform((25, 40, 15), (70, 90, 40)) * rng.uniform(0.5, 1.6)
        tile *= np.exp(0.6 * _generate_noise(rng, rng.uniform(0.8, 1.2)))[..., None]
    elif texture_type == "dark":
        tile *= rng.uniform(10, 40) / tile.mean()
    elif texture_type == "tiles":
        width, height = rng.choice([32, 64, 128, 256]), rng.choice([16, 32, 64, 128])
        joint_color, stagger = generate_color(rng) * 0.6, rng.integers(2)
        for row, y in enumerate(range(0, TEXTURE_SIZE_PX, height)):
            for x in range(0, TEXTURE_SIZE_PX, width):
                tile[y : y + height, x : x + width] *= rng.uniform(0.8, 1.15)
                tile[y : y + height, x : x + 2] = joint_color
            tile[y : y + height] = np.roll(tile[y : y + height], row % 2 * stagger * width // 2, 1)
            tile[y : y + 2] = joint_color
    elif texture_type == "panels":
        step, pane_color = rng.choice([64, 128]), generate_color(rng) * 0.5
        width, height = (rng.uniform(0.35, 0.85, 2) * step).astype(int)
        for y in range(4, TEXTURE_SIZE_PX, step):
            for x in range(4, TEXTURE_SIZE_PX, step):
                tile[y : y + height, x : x + width] = pane_color * rng.uniform(0.6, 1.5)
    elif texture_type == "print":
        for _ in range(rng.integers(4, 60)):
            x, y = rng.integers(0, TEXTURE_SIZE_PX, 2).tolist()
            width, height = rng.integers(3, rng.choice([20, 70]), 2)
            tile[y : y + height, x : x + width] = generate_color(rng)
    grain = {"plain": 0.02, "rough": 0.3}.get(texture_type, 0.1) * rng.uniform(0.3, 1)
    tile *= 1 + grain * _generate_noise(rng, rng.uniform(0.7, 1.6))[..., None]
    return np.asarray(np.clip(tile, 0, 255), dtype=np.uint8)


class TextureAtlas:
    """All of a scene's textures in one image, so that one remap samples them."""

    def __init__(self, tiles: list[Array]) -> None:
        rows = []
        for tile in tiles:
            cells = []
            for level in range(MIP_LEVEL_COUNT):
                side = TEXTURE_SIZE_PX >> level
                mipmap = cv2.resize(tile, (side, side), interpolation=cv2.INTER_AREA)
                padding = CELL_SIZE_PX - side - 1
                cells.append(cv2.copyMakeBorder(mipmap, 1, padding, 1, padding, cv2.BORDER_WRAP))
            rows.append(np.hstack(cells))
        self._image = np.vstack(rows)

    def sample_texture(self, texture: Array, u: Array, v: Array, footprint: Array) -> Array:
        """Trilinear filtering. All are (H, W); `u`, `v` and `footprint` are in tile widths."""
        level = np.clip(np.log2(footprint * TEXTURE_SIZE_PX + 1e-9), 0, MIP_LEVEL_COUNT - 1.001)
        lower = np.floor(level)
        u, v = u - np.floor(u), v - np.floor(v)
        samples = []
        for mip_level in (lower, lower + 1):
            side = TEXTURE_SIZE_PX / np.exp2(mip_level)
            x = (mip_level * CELL_SIZE_PX + 0.5 + u * side).astype(np.float32)
            y = (texture * CELL_SIZE_PX + 0.5 + v * side).astype(np.float32)
            samples.append(cv2.remap(self._image, x, y, cv2.INTER_LINEAR).astype(np.float32))
        return np.asarray(samples[0] + (samples[1] - samples[0]) * (level - lower)[..., None])
